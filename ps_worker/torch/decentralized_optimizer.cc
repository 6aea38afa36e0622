#include "gradwire/ps_worker/torch/decentralized_optimizer.h"

#include "gradwire/base/text.h"
#include "gradwire/ps_worker/torch/rendezvous.h"
#include "gradwire/ps_worker/torch/replicas.h"

namespace gradwire {
namespace {

constexpr std::int64_t kDecentralizedVersion = 1;
constexpr const char* kDecentralizedKey = "gradwire_decentralized";

void Require(const Status& status) {
  if (!status.ok()) throw Exception(status);
}

template <typename T>
T Require(Result<T> result) {
  Require(result.status());
  return std::move(*result);
}

}  // namespace

PeerGroup ConnectPeers(PeerOptions options) {
  if (!options.publish) {
    const Rendezvous store = StoreRendezvous(options);
    options.publish = store.publish;
    options.fetch = store.fetch;
  }
  return Require(PeerGroup::Connect(options));
}

DecentralizedOptimizer::DecentralizedOptimizer(std::unique_ptr<torch::optim::Optimizer> inner,
                                               const torch::nn::Module& model,
                                               const DecentralizedOptions& options, PeerGroup group)
    : torch::optim::Optimizer(std::vector<torch::optim::OptimizerParamGroup>(),
                              inner->defaults().clone()),
      inner_(std::move(inner)),
      model_(&model),
      replicas_(std::make_unique<Replicas>(
          Require(Replicas::Of(model, /*stepped_here=*/true, /*with_frozen=*/true)))),
      group_(std::move(group)) {
  for (const auto& each : inner_->param_groups()) param_groups_.push_back(each);
  LendGroups();
  ModelArrays arrays;
  for (const Replicas::Slot& slot : replicas_->slots()) {
    frozen_.push_back(!slot.parameter.requires_grad());
    (frozen_.back() ? arrays.frozen : arrays.trained)
        .push_back({slot.name, slot.replica.sizes().vec(), SpanOf(slot.replica)});
  }
  for (const auto& item : model.named_buffers()) {
    if (!item.value().defined() || !item.value().is_floating_point()) continue;
    const torch::Tensor& copy = buffers_[item.key()] = Plain(item.value()).clone();
    arrays.buffers.push_back({item.key(), copy.sizes().vec(), SpanOf(copy)});
  }
  training_ = Require(Decentralized::Open(group_, std::move(arrays), options));
  Publish();
}

DecentralizedOptimizer::~DecentralizedOptimizer() = default;

void DecentralizedOptimizer::LendGroups() const {
  inner_->param_groups().clear();
  for (const torch::optim::OptimizerParamGroup& group : param_groups_) {
    for (torch::Tensor& parameter : inner_->param_groups().emplace_back(group).params()) {
      if (replicas_->LeavesOut(parameter)) continue;
      parameter = replicas_->slots()[Require(replicas_->Find(parameter))].master;
    }
  }
}

void DecentralizedOptimizer::LendGradients() const {
  for (std::size_t i = 0; i < frozen_.size(); ++i) {
    const Replicas::Slot& slot = replicas_->slots()[i];
    const torch::Tensor& gradient = slot.parameter.grad();
    slot.master.mutable_grad() = gradient.defined() ? gradient.to(slot.master.dtype()) : gradient;
    if (!gradient.defined()) continue;
    if (frozen_[i]) {
      Require(Error(StatusCode::kInvalidArgument, Quote(slot.name), " has a gradient, but was ",
                    "frozen when the optimizer was created. Close it, and create another"));
    }
    const torch::Tensor values = gradient.is_sparse() ? gradient._values() : gradient;
    if (values.sum().isfinite().item<bool>() || values.isfinite().all().item<bool>()) continue;
    Require(Error(StatusCode::kNotFinite, "the gradient of ", Quote(slot.name), " holds NaN or ",
                  "infinity, so this step changed nothing. Check the batch and the loss"));
  }
}

void DecentralizedOptimizer::Stage() const {
  Require(replicas_->BringHome());
  replicas_->CollectWrites();
  replicas_->Stage();
  const auto named = model_->named_buffers();
  for (const auto& [name, copy] : buffers_) copy.copy_(named[name].detach());
}

void DecentralizedOptimizer::Publish() const {
  replicas_->Publish();
  const auto named = model_->named_buffers();
  for (const auto& [name, copy] : buffers_) {
    if (!Plain(named[name]).equal(copy)) named[name].detach().copy_(copy);
  }
}

torch::Tensor DecentralizedOptimizer::step(LossClosure closure) {
  if (training_->closed()) Require(training_->Step());  // It says why.
  Require(replicas_->BringHome());
  replicas_->CollectWrites();
  LendGroups();
  torch::Tensor loss;
  if (closure) {
    loss = inner_->step([&] {
      replicas_->PublishMasters();  // An optimizer such as L-BFGS asks more than once.
      torch::Tensor value = closure();
      LendGradients();
      return value;
    });
  } else {
    LendGradients();
    inner_->step();
  }
  replicas_->Stage();
  const Status status = training_->Step();
  replicas_->Publish();
  Require(status);
  return loss;
}

void DecentralizedOptimizer::report(std::string_view name, double value) {
  Require(training_->Report(name, value));
}

void DecentralizedOptimizer::sync() {
  Stage();
  Require(training_->Sync());
  Publish();
}

void DecentralizedOptimizer::close() {
  if (!training_->closed()) sync();
  Require(training_->Close());
}

void DecentralizedOptimizer::save(torch::serialize::OutputArchive& archive) const {
  Stage();
  DecentralizedState state = Require(training_->Save());
  c10::Dict<std::string, torch::Tensor> arrays;
  for (auto& [name, values] : state.arrays) {
    const torch::Tensor array = torch::empty({std::ssize(values)}, torch::kFloat32);
    std::copy(values.begin(), values.end(), array.data_ptr<float>());
    arrays.insert(name, array);
  }
  archive.write(kDecentralizedKey,
                c10::ivalue::Tuple::create({kDecentralizedVersion, state.settings,
                                            static_cast<std::int64_t>(state.steps), arrays,
                                            static_cast<std::int64_t>(param_groups_.size())}));
  for (std::size_t g = 0; g < param_groups_.size(); ++g) {
    torch::serialize::OutputArchive group(archive.compilation_unit());
    param_groups_[g].options().serialize(group);
    archive.write(Cat("group", g), group);
  }
  LendGroups();
  torch::serialize::OutputArchive inner(archive.compilation_unit());
  inner_->save(inner);
  archive.write("inner", inner);
}

void DecentralizedOptimizer::load(torch::serialize::InputArchive& archive) {
  c10::IValue value;
  if (!archive.try_read(kDecentralizedKey, value) ||
      value.toTupleRef().elements().at(0).toInt() != kDecentralizedVersion) {
    Require(Error(StatusCode::kMismatch, "the archive is not a DecentralizedOptimizer's of format ",
                  "version ", kDecentralizedVersion));
  }
  const auto& fields = value.toTupleRef().elements();
  if (fields.at(4).toInt() != std::ssize(param_groups_)) {
    Require(Error(StatusCode::kMismatch, "the saved state has ", fields.at(4).toInt(),
                  " parameter groups, but this optimizer has ", param_groups_.size()));
  }
  DecentralizedState state{fields.at(1).toStringRef(),
                           static_cast<std::uint64_t>(fields.at(2).toInt())};
  for (const auto& entry : fields.at(3).toGenericDict()) {
    const torch::Tensor array = Plain(entry.value().toTensor());
    state.arrays[entry.key().toStringRef()].assign(SpanOf(array).begin(), SpanOf(array).end());
  }
  Stage();
  Require(training_->Load(state));
  Publish();
  for (std::size_t g = 0; g < param_groups_.size(); ++g) {
    torch::serialize::InputArchive group;
    archive.read(Cat("group", g), group);
    param_groups_[g].options().serialize(group);
  }
  LendGroups();
  torch::serialize::InputArchive inner;
  archive.read("inner", inner);
  inner_->state().clear();
  inner_->load(inner);
}

}  // namespace gradwire
