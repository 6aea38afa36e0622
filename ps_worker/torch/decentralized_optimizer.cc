#include "gradwire/ps_worker/torch/decentralized_optimizer.h"

#include "gradwire/base/text.h"
#include "gradwire/ps_worker/torch/lending.h"
#include "gradwire/ps_worker/torch/rendezvous.h"

namespace gradwire {
namespace {

constexpr std::int64_t kDecentralizedVersion = 1;
constexpr const char* kDecentralizedKey = "gradwire_decentralized";

}  // namespace

PeerGroup ConnectPeers(PeerOptions options) {
  if (!options.publish) {
    const Rendezvous store = StoreRendezvous(options);
    options.publish = store.publish;
    options.fetch = store.fetch;
  }
  return Throw(PeerGroup::Connect(options));
}

DecentralizedOptimizer::DecentralizedOptimizer(std::unique_ptr<torch::optim::Optimizer> inner,
                                               const torch::nn::Module& model,
                                               const DecentralizedOptions& options, PeerGroup group)
    : torch::optim::Optimizer(std::vector<torch::optim::OptimizerParamGroup>(),
                              inner->defaults().clone()),
      inner_(std::move(inner)),
      model_(&model),
      replicas_(std::make_unique<Replicas>(
          Throw(Replicas::Of(model, /*stepped_here=*/true, /*with_frozen=*/true)))),
      group_(std::move(group)) {
  CopyGroups(*inner_, *this);
  LendGroups(*this, *inner_, *replicas_);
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
  training_ = Throw(Decentralized::Open(group_, std::move(arrays), options));
  Publish();
}

DecentralizedOptimizer::~DecentralizedOptimizer() = default;

void DecentralizedOptimizer::Stage() const {
  Throw(replicas_->BringHome());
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
  if (training_->closed()) Throw(training_->Step());  // It says why.
  torch::Tensor loss;
  if (closure) {
    const at::AutoGradMode with_grad(true);
    loss = closure();
  }
  for (std::size_t i = 0; i < frozen_.size(); ++i) {
    const Replicas::Slot& slot = replicas_->slots()[i];
    if (!frozen_[i] || !slot.parameter.grad().defined()) continue;
    Throw(Error(StatusCode::kInvalidArgument, Quote(slot.name), " has a gradient, but was ",
                "frozen when the optimizer was created. Close it, and create another"));
  }
  Throw(replicas_->BringHome());
  replicas_->CollectWrites();
  StepMasters(*inner_, *replicas_, LendGroups(*this, *inner_, *replicas_), 1, closure, loss);
  replicas_->Stage();
  const Status status = training_->Step();
  replicas_->Publish();
  Throw(status);
  return loss;
}

void DecentralizedOptimizer::report(std::string_view name, double value) {
  Throw(training_->Report(name, value));
}

void DecentralizedOptimizer::sync() {
  Stage();
  Throw(training_->Sync());
  Publish();
}

void DecentralizedOptimizer::close() {
  if (!training_->closed()) sync();
  Throw(training_->Close());
}

void DecentralizedOptimizer::save(torch::serialize::OutputArchive& archive) const {
  Stage();
  DecentralizedState state = Throw(training_->Save());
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
  SaveGroups(*this, archive);
  LendGroups(*this, *inner_, *replicas_);
  SaveInner(*inner_, archive);
}

void DecentralizedOptimizer::load(torch::serialize::InputArchive& archive) {
  c10::IValue value;
  if (!archive.try_read(kDecentralizedKey, value) ||
      value.toTupleRef().elements().at(0).toInt() != kDecentralizedVersion) {
    Throw(Error(StatusCode::kMismatch, "the archive is not a DecentralizedOptimizer's of format ",
                "version ", kDecentralizedVersion));
  }
  const auto& fields = value.toTupleRef().elements();
  CheckGroups(*this, fields.at(4).toInt());
  DecentralizedState state{fields.at(1).toStringRef(),
                           static_cast<std::uint64_t>(fields.at(2).toInt())};
  for (const auto& entry : fields.at(3).toGenericDict()) {
    const torch::Tensor array = Plain(entry.value().toTensor());
    state.arrays[entry.key().toStringRef()].assign(SpanOf(array).begin(), SpanOf(array).end());
  }
  Stage();
  Throw(training_->Load(state));
  Publish();
  LoadGroups(*this, archive);
  LendGroups(*this, *inner_, *replicas_);
  LoadInner(*inner_, archive);
}

}  // namespace gradwire
