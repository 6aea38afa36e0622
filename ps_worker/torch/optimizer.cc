#include "gradwire/ps_worker/torch/optimizer.h"

#include <ATen/Parallel.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>

#include <algorithm>
#include <cmath>

#include "gradwire/base/limits.h"
#include "gradwire/base/text.h"
#include "gradwire/ps_worker/torch/archive.h"
#include "gradwire/ps_worker/torch/lending.h"
#include "gradwire/ps_worker/torch/placement.h"
#include "gradwire/ps_worker/torch/plain_state.h"
#include "gradwire/ps_worker/torch/rendezvous.h"
#include "gradwire/ps_worker/torch/second_moments.h"

namespace gradwire {
namespace {

namespace optim = torch::optim;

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

std::uint64_t TrainedElements(const optim::Optimizer& optimizer) {
  std::uint64_t elements = 0;
  for (const auto& group : optimizer.param_groups()) {
    for (const torch::Tensor& each : group.params())
      elements += each.requires_grad() ? each.numel() : 0;
  }
  return elements;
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

std::vector<std::size_t> Untrained(const Replicas& replicas, const Groups& groups) {
  std::vector<bool> grouped(replicas.slots().size());
  for (const std::vector<std::size_t>& group : groups) {
    for (const std::size_t i : group) grouped[i] = true;
  }
  std::vector<std::size_t> positions;
  for (std::size_t i = 0; i < grouped.size(); ++i) {
    if (!grouped[i] || !replicas.slots()[i].parameter.requires_grad()) positions.push_back(i);
  }
  return positions;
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
  options.optimizer.elements = TrainedElements(*inner_);
  Throw(Worker::SettlePlan(options));
  stepped_here_ = Throw(Worker::SchemeOf(options)) != Scheme::kDgc;
  const torch::Device device = Throw(Place(model, options));
  on_device_ = options.device.has_value();
  replicas_ = std::make_unique<Replicas>(
      Throw(Replicas::Of(model, stepped_here_, options.share_frozen.value_or(true), device)));
  for (const Replicas::Slot& slot : replicas_->slots()) {
    if (!stepped_here_ || slot.master.is_same(slot.parameter) ||
        inner_->state().count(slot.parameter.unsafeGetTensorImpl()) == 0)
      continue;
    Throw(Error(
        StatusCode::kInvalidArgument, "the optimizer already has state for ", Quote(slot.name),
        ", which is not float32. Use a float32 model, or an optimizer that starts without any"));
  }
  LendGroups(*this, *inner_, *replicas_);
  if (!options.threads)
    options.threads = std::min<std::int64_t>(at::get_num_threads(), kMaxThreads);
  if (!options.rendezvous.publish) options.rendezvous = StoreRendezvous(options.timeout);
  options.extras = Access();
  worker_ = Throw(Worker::Connect(options, replicas_->parameters()));
  replicas_->Publish();
  if (!stepped_here_) HandOverMomentum();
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
      GRADWIRE_LET(state, PlainStateOf(*inner_));
      extras.optimizer_state = std::move(state);
    }
    return std::move(extras);
  };
  const auto write = [this](const Extras& extras, bool whole) -> Status {
    GRADWIRE_TRY(replicas_->WriteBuffers(extras.buffers));
    if (!whole) return {};
    replicas_->Publish();
    inner_->state().clear();
    if (extras.optimizer_state.empty()) return {};
    return LoadState(extras.optimizer_state, replicas_->slots()[0].master.device(), *inner_);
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

Result<StepOrder> Optimizer::BeginStep(const Groups& groups, std::optional<float> scale) {
  const bool pushes = scale && worker_->next_step().takes_gradients;
  std::vector<SgdGroup> described;
  std::vector<torch::Tensor> kept(replicas_->slots().size());
  std::vector<Gradient> gradients(replicas_->slots().size());
  for (std::size_t g = 0; g < groups.size(); ++g) {
    const optim::OptimizerOptions& options = param_groups_[g].options();
    described.push_back({options.get_lr()});
    if (!stepped_here_) {
      const auto& sgd = dynamic_cast<const optim::SGDOptions&>(options);
      described[g] = {sgd.lr(),       sgd.momentum(), sgd.weight_decay(),
                      sgd.nesterov(), false,          sgd.dampening()};
    }
    for (const std::size_t i : groups[g]) {
      const torch::Tensor& gradient = replicas_->slots()[i].parameter.grad();
      if (pushes && gradient.defined()) gradients[i] = GradientOf(gradient, g, on_device_, kept[i]);
    }
  }
  return worker_->BeginStep(gradients, described, scale);
}

// The inner optimizer's groups are copies, which the next step replaces.
void Optimizer::AdjustRates(const StepOrder& order) {
  for (std::size_t g = 0; g < param_groups_.size(); ++g) {
    optim::OptimizerOptions& options = inner_->param_groups()[g].options();
    if (!order.learning_rates.empty()) options.set_lr(order.learning_rates[g]);
    if (auto* const adamw = dynamic_cast<optim::AdamWOptions*>(&options))
      adamw->weight_decay(adamw->weight_decay() * order.decay_scale);
  }
}

void Optimizer::StepFromMeans(const Groups& groups) {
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

void Optimizer::TakeStep(const Groups& groups, std::optional<float> scale,
                         const LossClosure& closure, const torch::Tensor& loss) {
  const NextStep next = worker_->next_step();
  Throw(replicas_->BringHome());
  replicas_->CollectWrites();
  if (next.reads_weights) replicas_->Stage();
  Result<StepOrder> order = BeginStep(groups, scale);
  // With an error, the worker may have put the job's weights back.
  if (order.ok() ? order->weights_written : next.reads_weights) replicas_->Publish();
  Throw(order.status());
  if (order->source == StepSource::kMeans) StepFromMeans(groups);
  if (order->source != StepSource::kOwnGradients) return;
  AdjustRates(*order);
  StepMasters(*inner_, *replicas_, groups, scale.value_or(1), closure, loss);
  Throw(PoolSecondMoments(*inner_, *replicas_, groups, *worker_));
  if (next.moves_weights)
    return Update([&] { return worker_->EndLocalStep(Untrained(*replicas_, groups)); });
  replicas_->Stage();
  Throw(worker_->EndLocalStep());
}

torch::Tensor Optimizer::step(LossClosure closure) {
  torch::Tensor loss;
  if (closure) {
    const at::AutoGradMode with_grad(true);
    loss = closure();
  }
  TakeStep(LendGroups(*this, *inner_, *replicas_), 1, closure, loss);
  return loss;
}

bool Optimizer::step_scaled(double loss_scale) {
  if (!std::isnormal(static_cast<float>(1 / loss_scale)) || loss_scale < 0)
    Throw(Error(StatusCode::kInvalidArgument, "the loss's scale is ", loss_scale));
  const Groups groups = LendGroups(*this, *inner_, *replicas_);
  const bool finite = CheckGradients(*replicas_, groups).ok();
  TakeStep(groups, finite ? std::optional<float>(1 / loss_scale) : std::nullopt, nullptr, {});
  return finite;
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

void Optimizer::flush() {
  Update([&] { return worker_->Flush(); });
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
  SaveGroups(*this, archive);
  if (stepped_here_) SaveInner(*inner_, archive);
}

void Optimizer::load(torch::serialize::InputArchive& archive) {
  const SavedWorker saved = Throw(ReadArchive(archive));
  CheckGroups(*this, saved.groups);
  LendGroups(*this, *inner_, *replicas_);
  const bool restored = Update([&] { return worker_->Load(saved.state); });
  if (restored && share_buffers_) Throw(replicas_->WriteBuffers(saved.buffers));
  LoadGroups(*this, archive);
  if (!stepped_here_ || (!restored && worker_->shares_optimizer())) return;
  if (!LoadInner(*inner_, archive)) TakeMomentum(saved.state);
}

// Under the recipe "dgc" the worker had it, and the inner optimizer had no state.
void Optimizer::TakeMomentum(const WorkerState& state) {
  for (const TensorState& tensor : state.tensors) {
    if (tensor.momentum.empty() || state.rank != worker_->rank()) continue;
    const Replicas::Slot& slot =
        *std::ranges::find(replicas_->slots(), tensor.name, &Replicas::Slot::name);
    auto own = std::make_unique<optim::SGDParamState>();
    own->momentum_buffer(torch::empty_like(slot.master));
    Real(own->momentum_buffer())
        .copy_(torch::from_blob(const_cast<float*>(tensor.momentum.data()), tensor.shape));
    inner_->state()[slot.master.unsafeGetTensorImpl()] = std::move(own);
  }
}

}  // namespace gradwire
