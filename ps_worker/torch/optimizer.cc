#include "gradwire/ps_worker/torch/optimizer.h"

#include <ATen/Parallel.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>

#include <algorithm>
#include <sstream>

#include "gradwire/base/limits.h"
#include "gradwire/base/text.h"
#include "gradwire/ps_worker/torch/archive.h"
#include "gradwire/ps_worker/torch/placement.h"
#include "gradwire/ps_worker/torch/rendezvous.h"
#include "gradwire/ps_worker/torch/replicas.h"

namespace gradwire {
namespace {

namespace optim = torch::optim;
using Groups = std::vector<std::vector<std::size_t>>;

void Throw(const Status& status) {
  if (!status.ok()) throw Exception(status);
}

template <typename T>
T Throw(Result<T> result) {
  Throw(result.status());
  return std::move(*result);
}

// Whether its step is just the one that the shards can take in its place.
bool IsPlainSgd(const optim::Optimizer& optimizer) {
  return typeid(optimizer) == typeid(optim::SGD) &&
         std::ranges::none_of(optimizer.param_groups(), [](const auto& group) {
           const auto& sgd = dynamic_cast<const optim::SGDOptions&>(group.options());
           return sgd.dampening() != 0 && sgd.momentum() != 0;
         });
}

OptimizerTraits OptimizerTraitsOf(const optim::Optimizer& optimizer) {
  const auto& groups = optimizer.param_groups();
  const optim::OptimizerOptions& options =
      groups.empty() ? optimizer.defaults() : groups[0].options();
  if (const auto* o = dynamic_cast<const optim::SGDOptions*>(&options))
    return {IsPlainSgd(optimizer), false, o->momentum()};
  if (const auto* o = dynamic_cast<const optim::AdamOptions*>(&options))
    return {false, true, std::get<0>(o->betas())};
  if (const auto* o = dynamic_cast<const optim::AdamWOptions*>(&options))
    return {false, true, std::get<0>(o->betas())};
  if (const auto* o = dynamic_cast<const optim::RMSpropOptions*>(&options))
    return {false, true, o->momentum()};
  return {false, dynamic_cast<const optim::AdagradOptions*>(&options) != nullptr, 0};
}

// The base class's constructor would take an option that equals its type's default for an unset
// one.
void CopyGroups(const optim::Optimizer& from, optim::Optimizer& to) {
  to.param_groups().clear();
  for (const optim::OptimizerParamGroup& group : from.param_groups())
    to.param_groups().push_back(group);
}

std::unique_ptr<optim::SGD> CopyOf(const optim::SGD& sgd) {
  if (typeid(sgd) != typeid(optim::SGD)) {
    Throw(Error(StatusCode::kInvalidArgument, "a class derived from SGD cannot be copied with its ",
                "step. Give it to gradwire::Optimizer in a std::unique_ptr"));
  }
  auto copy = std::make_unique<optim::SGD>(std::vector<optim::OptimizerParamGroup>(),
                                           dynamic_cast<const optim::SGDOptions&>(sgd.defaults()));
  CopyGroups(sgd, *copy);
  for (const auto& [key, state] : sgd.state()) copy->state()[key] = state->clone();
  return copy;
}

std::vector<std::size_t> Untrained(const Replicas& mirror, const Groups& groups) {
  std::vector<bool> grouped(mirror.slots().size());
  for (const std::vector<std::size_t>& group : groups) {
    for (const std::size_t i : group) grouped[i] = true;
  }
  std::vector<std::size_t> positions;
  for (std::size_t i = 0; i < grouped.size(); ++i) {
    if (!grouped[i] || !mirror.slots()[i].parameter.requires_grad()) positions.push_back(i);
  }
  return positions;
}

// Gives the masters their gradients, once all are known not to spoil the optimizer.
void HandOver(const Replicas& mirror, const Groups& groups) {
  for (const std::vector<std::size_t>& group : groups) {
    for (const std::size_t i : group) {
      const Replicas::Slot& slot = mirror.slots()[i];
      const torch::Tensor& gradient = slot.parameter.grad();
      slot.master.mutable_grad() = gradient.defined() ? gradient.to(slot.master.dtype()) : gradient;
      if (!gradient.defined()) continue;
      const torch::Tensor values = gradient.is_sparse() ? gradient._values() : gradient;
      // A sum is the cheapest pass that any NaN or infinity shows in.
      if (values.sum().isfinite().item<bool>() || values.isfinite().all().item<bool>()) continue;
      Throw(Error(StatusCode::kNotFinite, "the gradient of ", Quote(slot.name), " holds NaN or ",
                  "infinity, so this step changed nothing. Check the batch and the loss, or lower ",
                  "the learning rate"));
    }
  }
}

}  // namespace

Optimizer::Optimizer(const optim::SGD& sgd, const torch::nn::Module& model, WorkerOptions options)
    : Optimizer(CopyOf(sgd), model, std::move(options)) {}

Optimizer::Optimizer(std::unique_ptr<optim::Optimizer> inner, const torch::nn::Module& model,
                     WorkerOptions options)
    : optim::Optimizer(std::vector<optim::OptimizerParamGroup>(), inner->defaults().clone()),
      inner_(std::move(inner)),
      share_buffers_(options.share_buffers) {
  CopyGroups(*inner_, *this);
  options.optimizer = OptimizerTraitsOf(*inner_);
  const bool stepped_here = Throw(Worker::SchemeOf(options)) != Scheme::kDgc;
  const torch::Device device = Throw(Place(model, options));
  on_device_ = options.device.has_value();
  replicas_ = std::make_unique<Replicas>(
      Throw(Replicas::Of(model, stepped_here, options.share_frozen, device)));
  for (const Replicas::Slot& slot : replicas_->slots()) {
    if (!stepped_here || slot.master.is_same(slot.parameter) ||
        inner_->state().count(slot.parameter.unsafeGetTensorImpl()) == 0)
      continue;
    Throw(Error(
        StatusCode::kInvalidArgument, "the optimizer already has state for ", Quote(slot.name),
        ", which is not float32. Use a float32 model, or an optimizer that starts without any"));
  }
  LendGroups();
  if (!options.threads)
    options.threads = std::min<std::int64_t>(at::get_num_threads(), kMaxThreads);
  if (!options.rendezvous.publish) options.rendezvous = StoreRendezvous(options.timeout);
  options.extras = Access();
  worker_ = Throw(Worker::Connect(options, replicas_->parameters()));
  replicas_->Publish();
  if (!stepped_here) HandOverMomentum();
}

Optimizer::~Optimizer() = default;

void Optimizer::HandOverMomentum() {
  for (std::size_t i = 0; i < replicas_->slots().size(); ++i) {
    const auto found = inner_->state().find(replicas_->slots()[i].parameter.unsafeGetTensorImpl());
    if (found == inner_->state().end()) continue;
    const auto& state = dynamic_cast<const optim::SGDParamState&>(*found->second);
    Throw(worker_->SetMomentum(i, SpanOf(Plain(state.momentum_buffer()))));
  }
  inner_->state().clear();
}

ExtrasAccess Optimizer::Access() {
  const auto read = [this](bool whole) -> Result<Extras> {
    GRADWIRE_LET(extras, replicas_->ReadBuffers(share_buffers_));
    if (whole) replicas_->Stage();
    if (whole && !inner_->state().empty()) {
      torch::serialize::OutputArchive archive;
      inner_->save(archive);
      archive.save_to([&bytes = extras.optimizer_state](const void* data, std::size_t size) {
        const auto* const first = static_cast<const std::uint8_t*>(data);
        bytes.insert(bytes.end(), first, first + size);
        return size;
      });
    }
    return std::move(extras);
  };
  const auto write = [this](const Extras& extras, bool whole) -> Status {
    GRADWIRE_TRY(replicas_->WriteBuffers(extras.buffers));
    if (!whole) return {};
    replicas_->Publish();
    inner_->state().clear();
    if (extras.optimizer_state.empty()) return {};
    try {
      torch::serialize::InputArchive archive;
      archive.load_from(reinterpret_cast<const char*>(extras.optimizer_state.data()),
                        extras.optimizer_state.size(), replicas_->slots()[0].master.device());
      inner_->load(archive);
    } catch (const c10::Error& error) {
      return Error(StatusCode::kMismatch,
                   "another worker's optimizer state does not load. Use the ",
                   "same optimizer and language on all: ", error.what_without_backtrace());
    }
    return {};
  };
  return {read, write, [this] { return replicas_->ReadBuffers(share_buffers_); }};
}

template <typename Call>
auto Optimizer::Update(const Call& call) {
  Throw(replicas_->CheckPlaces());
  replicas_->CollectWrites();
  replicas_->Stage();
  auto result = call();
  replicas_->Publish();
  return Throw(std::move(result));
}

Groups Optimizer::LendGroups() {
  CopyGroups(*this, *inner_);
  Groups groups;
  for (optim::OptimizerParamGroup& group : inner_->param_groups()) {
    std::vector<std::size_t>& positions = groups.emplace_back();
    for (torch::Tensor& parameter : group.params()) {
      if (replicas_->LeavesOut(parameter)) continue;
      positions.push_back(Throw(replicas_->Find(parameter)));
      parameter = replicas_->slots()[positions.back()].master;
    }
  }
  return groups;
}

Status Optimizer::Push(const Groups& groups) {
  std::vector<SgdGroup> described;
  std::vector<torch::Tensor> kept(replicas_->slots().size());
  std::vector<Gradient> gradients(replicas_->slots().size());
  for (std::size_t g = 0; g < groups.size(); ++g) {
    const optim::OptimizerOptions& options = param_groups_[g].options();
    described.push_back({options.get_lr()});
    if (worker_->scheme() == Scheme::kDgc) {
      const auto& sgd = dynamic_cast<const optim::SGDOptions&>(options);
      described[g] = {sgd.lr(),       sgd.momentum(), sgd.weight_decay(),
                      sgd.nesterov(), false,          sgd.dampening()};
    }
    for (const std::size_t i : groups[g]) {
      const torch::Tensor& gradient = replicas_->slots()[i].parameter.grad();
      if (gradient.defined()) gradients[i] = GradientOf(gradient, g, on_device_, kept[i]);
    }
  }
  return worker_->Step(gradients, described);
}

void Optimizer::StepLocally(const Groups& groups, const LossClosure& closure, torch::Tensor loss) {
  replicas_->Stage();
  Result<bool> exchanges = worker_->BeginLocalStep();
  if (exchanges.status().code() == StatusCode::kMismatch) replicas_->Publish();
  Throw(exchanges.status());
  AdjustRates();
  HandOver(*replicas_, groups);
  // An optimizer such as L-BFGS asks more than once.
  const auto evaluate = [&, first = true]() mutable {
    if (std::exchange(first, false)) return loss;
    replicas_->PublishMasters();
    loss = closure();
    HandOver(*replicas_, groups);
    return loss;
  };
  inner_->step(closure ? LossClosure(evaluate) : nullptr);
  replicas_->PublishMasters();
  if (*exchanges)
    return Update([&] { return worker_->EndLocalStep(Untrained(*replicas_, groups)); });
  replicas_->Stage();
  Throw(worker_->EndLocalStep());
}

// The inner optimizer's groups are copies, which the next step replaces.
void Optimizer::AdjustRates() {
  std::vector<double> own;
  own.reserve(param_groups_.size());
  for (const optim::OptimizerParamGroup& group : param_groups_)
    own.push_back(group.options().get_lr());
  const LocalRates rates = Throw(worker_->RatesFor(own));
  for (std::size_t g = 0; g < own.size(); ++g) {
    optim::OptimizerOptions& options = inner_->param_groups()[g].options();
    if (!rates.learning_rates.empty()) options.set_lr(rates.learning_rates[g]);
    if (auto* const adamw = dynamic_cast<optim::AdamWOptions*>(&options))
      adamw->weight_decay(adamw->weight_decay() * rates.decay_scale);
  }
}

void Optimizer::StepFromMeans(const Groups& groups) {
  if (worker_->missed()) return;
  for (std::size_t g = 0; g < groups.size(); ++g) {
    for (const std::size_t i : groups[g]) {
      const torch::Tensor& master = replicas_->slots()[i].master;
      const auto [values, rate] = worker_->mean(i);
      master.mutable_grad().reset();
      if (values.empty()) continue;
      master.mutable_grad() = torch::empty_like(master);
      Real(master.grad())
          .copy_(torch::from_blob(const_cast<float*>(values.data()),
                                  replicas_->slots()[i].replica.sizes(), replicas_->device()));
      inner_->param_groups()[g].options().set_lr(rate);
    }
  }
  inner_->step();
  replicas_->PublishMasters();
}

torch::Tensor Optimizer::step(LossClosure closure) {
  torch::Tensor loss;
  if (closure) {
    const at::AutoGradMode with_grad(true);
    loss = closure();
  }
  const Groups groups = LendGroups();
  Throw(replicas_->BringHome());
  if (worker_->scheme() == Scheme::kDgc) {
    Update([&] { return Push(groups); });
    return loss;
  }
  replicas_->CollectWrites();
  if (worker_->scheme() == Scheme::kDelta) {
    StepLocally(groups, closure, loss);
  } else {
    Throw(Push(groups));
    StepFromMeans(groups);
  }
  return loss;
}

void Optimizer::report(std::string_view name, double value) { Throw(worker_->Report(name, value)); }

// A rank whose gradients are not finite takes no part, since its step is about to fail.
void Optimizer::average_gradients() {
  const torch::NoGradGuard no_grad;
  std::vector<const Replicas::Slot*> trained;
  std::vector<torch::Tensor> parts;  // For each, whether it has a gradient, and then that.
  for (const Replicas::Slot& slot : replicas_->slots()) {
    if (!slot.parameter.requires_grad()) continue;
    const torch::Tensor& gradient = slot.parameter.grad();
    trained.push_back(&slot);
    parts.push_back(torch::full({1}, gradient.defined() ? 1.0F : 0.0F));
    parts.push_back(gradient.defined() ? Plain(gradient).flatten()
                                       : torch::zeros(slot.replica.numel()));
  }
  if (parts.empty()) return;
  const torch::Tensor flat = torch::cat(parts);
  if (!flat.isfinite().all().item<bool>()) return;
  Throw(worker_->AverageGradients(SpanOf(flat)));
  std::int64_t start = 0;
  for (const Replicas::Slot* const slot : trained) {
    const std::int64_t first = std::exchange(start, start + 1 + slot->replica.numel());
    if (flat[first].item<float>() == 0) continue;
    slot->parameter.mutable_grad() = torch::empty_like(slot->parameter);
    Real(slot->parameter.grad()).copy_(flat.slice(0, first + 1, start).view(slot->replica.sizes()));
  }
}

// LibTorch does not show when a model is saved, and this is what precedes it.
void Optimizer::sync() {
  Update([&] { return worker_->Sync(); });
  worker_->NoteSaved();
}

bool Optimizer::checkpoint() {
  return Update([&] { return worker_->Checkpoint(); });
}

void Optimizer::close() {
  // A model that has moved, to be saved perhaps, is no longer the worker's to update.
  if (worker_->closed() || !replicas_->BringHome().ok()) return Throw(worker_->Close());
  Update([&] { return worker_->Close(); });
}

void Optimizer::save(torch::serialize::OutputArchive& archive) const {
  if (!worker_->closed() && replicas_->CheckPlaces().ok()) {
    replicas_->CollectWrites();
    replicas_->Stage();
  }
  WriteArchive({Throw(worker_->State()), Throw(replicas_->ReadBuffers(share_buffers_)).buffers,
                param_groups_.size()},
               archive);
  for (std::size_t g = 0; g < param_groups_.size(); ++g) {
    torch::serialize::OutputArchive group(archive.compilation_unit());
    param_groups_[g].options().serialize(group);
    archive.write(Cat("group", g), group);
  }
  if (worker_->scheme() == Scheme::kDgc) return;
  torch::serialize::OutputArchive inner(archive.compilation_unit());
  inner_->save(inner);
  archive.write("inner", inner);
}

void Optimizer::load(torch::serialize::InputArchive& archive) {
  const SavedWorker saved = Throw(ReadArchive(archive));
  if (saved.groups != param_groups_.size()) {
    Throw(Error(StatusCode::kMismatch, "the saved state has ", saved.groups,
                " parameter groups, but this optimizer has ", param_groups_.size()));
  }
  LendGroups();
  const bool restored = Update([&] { return worker_->Load(saved.state); });
  if (restored && share_buffers_) Throw(replicas_->WriteBuffers(saved.buffers));
  for (std::size_t g = 0; g < param_groups_.size(); ++g) {
    torch::serialize::InputArchive group;
    archive.read(Cat("group", g), group);
    param_groups_[g].options().serialize(group);
  }
  // Under kGradient, a worker that joins the others has taken the state of their optimizer.
  if (worker_->scheme() == Scheme::kDelta || (worker_->scheme() == Scheme::kGradient && restored)) {
    torch::serialize::InputArchive inner;
    archive.read("inner", inner);
    inner_->state().clear();
    inner_->load(inner);
  }
}

}  // namespace gradwire
