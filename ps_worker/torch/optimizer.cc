#include "gradwire/ps_worker/torch/optimizer.h"

#include <ATen/Parallel.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <unordered_map>
#include <unordered_set>

#include "gradwire/base/bytes.h"
#include "gradwire/base/clock.h"
#include "gradwire/base/environment.h"
#include "gradwire/base/limits.h"

namespace gradwire {
namespace {

constexpr std::int64_t kStateVersion = 1;

void Throw(const Status& status) {
  if (!status.ok()) throw Exception(status);
}

torch::Tensor Plain(const torch::Tensor& tensor) {
  return (tensor.is_sparse() ? tensor.to_dense() : tensor.detach())
      .to(torch::kCPU, torch::kFloat32)
      .contiguous();
}

std::span<float> SpanOf(const torch::Tensor& tensor) {
  return {tensor.data_ptr<float>(), static_cast<std::size_t>(tensor.numel())};
}

torch::Tensor TensorOf(std::span<const float> values) {
  torch::Tensor tensor = torch::empty({std::ssize(values)}, torch::kFloat32);
  std::copy(values.begin(), values.end(), tensor.data_ptr<float>());
  return tensor;
}

// Through the store of torchrun's agent, or one that rank 0 starts where there is no agent. It
// mirrors _rendezvous.py, since the Python module cannot link LibTorch's client of that store.
Rendezvous StoreRendezvous(double timeout) {
  const auto store = std::make_shared<c10::intrusive_ptr<c10d::TCPStore>>();
  const auto meet = [=](const std::string* offer) -> Result<std::string> {
    static std::atomic<int> optimizers = 0;
    const std::string key =
        Cat("gradwire/", Environment("TORCHELASTIC_RESTART_COUNT"), "/", optimizers++);
    try {
      c10d::TCPStoreOptions options;
      options.port = static_cast<std::uint16_t>(std::stoi(Environment("MASTER_PORT")));
      options.isServer = offer != nullptr && Environment("TORCHELASTIC_USE_AGENT_STORE") != "True";
      options.waitWorkers = false;
      options.multiTenant = true;
      options.timeout = FromSeconds(timeout);
      *store = c10::make_intrusive<c10d::TCPStore>(Environment("MASTER_ADDR"), options);
      if (offer != nullptr) (*store)->set(key, Bytes(offer->begin(), offer->end()));
      return (*store)->get_to_str(key);
    } catch (const std::exception& error) {
      return Error(StatusCode::kUnavailable,
                   "the ranks did not find rank 0's shard. Check that it ",
                   "has started, and MASTER_ADDR and MASTER_PORT: ", error.what());
    }
  };
  return {[=](const std::string& offer) { return meet(&offer).status(); },
          [=] { return meet(nullptr); }};
}

}  // namespace

Optimizer::Optimizer(const torch::optim::SGD& sgd, const torch::nn::Module& model,
                     WorkerOptions options)
    : torch::optim::Optimizer(sgd.param_groups(), sgd.defaults().clone()) {
  std::vector<Parameter> parameters;
  std::unordered_set<const void*> seen;  // LibTorch lists a tied weight under each of its names.
  for (const auto& item : model.named_parameters()) {
    const torch::Tensor& parameter = item.value();
    if (!parameter.defined() || !seen.insert(parameter.unsafeGetTensorImpl()).second) continue;
    if (!parameter.is_floating_point() || parameter.dtype() == torch::kFloat64) {
      Throw(
          Error(StatusCode::kInvalidArgument, Quote(item.key()), " is ", parameter.dtype(),
                ", but gradwire trains in float32. Convert the model to that or a narrower float"));
    }
    slots_.push_back({item.key(), parameter, Plain(parameter), parameter.data_ptr()});
    parameters.push_back({item.key(), parameter.sizes().vec(), SpanOf(slots_.back().replica)});
  }
  if (!options.threads) {
    options.threads = std::min<std::int64_t>(at::get_num_threads(), kMaxThreads);
  }
  if (!options.rendezvous.publish && !Environment("MASTER_ADDR").empty() &&
      !Environment("MASTER_PORT").empty()) {
    options.rendezvous = StoreRendezvous(options.timeout);
  }
  Result<std::unique_ptr<Worker>> worker = Worker::Connect(options, parameters);
  Throw(worker.status());
  worker_ = std::move(*worker);
  Publish();
}

void Optimizer::Publish() {
  const torch::NoGradGuard no_grad;
  for (Slot& slot : slots_) {
    if (slot.replica.data_ptr() == slot.memory) {
      slot.parameter.unsafeGetTensorImpl()->bump_version();
    } else {
      slot.parameter.copy_(slot.replica);
    }
    slot.version = slot.parameter._version();
  }
}

template <typename Call>
void Optimizer::Update(const Call& call) {
  for (const Slot& slot : slots_) {
    if (slot.parameter.data_ptr() != slot.memory) {
      Throw(Error(StatusCode::kInvalidArgument, Quote(slot.name), " has moved to other memory. ",
                  "Move and convert the model before creating the optimizer"));
    }
    if (slot.parameter._version() == slot.version) continue;
    worker_->NoteWrite();
    if (slot.replica.data_ptr() != slot.memory &&
        !slot.parameter.equal(slot.replica.to(slot.parameter))) {
      slot.replica.copy_(slot.parameter.detach());
    }
  }
  const Status status = call();
  Publish();
  Throw(status);
}

torch::Tensor Optimizer::step(LossClosure closure) {
  torch::Tensor loss;
  if (closure) {
    const at::AutoGradMode with_grad(true);
    loss = closure();
  }
  std::vector<SgdGroup> groups;
  std::unordered_map<const void*, std::size_t> group_of;
  for (const torch::optim::OptimizerParamGroup& group : param_groups_) {
    for (const torch::Tensor& p : group.params()) group_of[p.unsafeGetTensorImpl()] = groups.size();
    const auto& sgd = dynamic_cast<const torch::optim::SGDOptions&>(group.options());
    groups.push_back(
        {sgd.lr(), sgd.momentum(), sgd.weight_decay(), sgd.nesterov(), false, sgd.dampening()});
  }
  std::vector<torch::Tensor> plain;
  std::vector<Gradient> gradients(slots_.size());
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    const auto group = group_of.extract(slots_[i].parameter.unsafeGetTensorImpl());
    if (group.empty() || !slots_[i].parameter.grad().defined()) continue;
    gradients[i] = {SpanOf(plain.emplace_back(Plain(slots_[i].parameter.grad()))), group.mapped()};
  }
  if (!group_of.empty()) {
    Throw(
        Error(StatusCode::kInvalidArgument, "the optimizer has ", group_of.size(),
              " parameters that are not the model's. Give gradwire a module that holds them all"));
  }
  Update([&] { return worker_->Step(gradients, groups); });
  return loss;
}

void Optimizer::report(std::string_view name, double value) { Throw(worker_->Report(name, value)); }

void Optimizer::sync() {
  Update([&] { return worker_->Sync(); });
}

bool Optimizer::checkpoint() {
  bool pinned = false;
  Update([&] {
    Result<bool> result = worker_->Checkpoint();
    pinned = result.ok() && *result;
    return result.status();
  });
  return pinned;
}

void Optimizer::close() {
  // A model that has moved, to be saved perhaps, is no longer the worker's to update.
  const auto moved = [](const Slot& slot) { return slot.parameter.data_ptr() != slot.memory; };
  if (worker_->closed() || std::any_of(slots_.begin(), slots_.end(), moved))
    return Throw(worker_->Close());
  Update([&] { return worker_->Close(); });
}

void Optimizer::save(torch::serialize::OutputArchive& archive) const {
  Result<WorkerState> current = worker_->State();
  Throw(current.status());
  const WorkerState& state = *current;
  const std::vector<std::int64_t> header = {kStateVersion,
                                            std::bit_cast<std::int64_t>(state.run),
                                            static_cast<std::int64_t>(state.round),
                                            state.rank,
                                            std::bit_cast<std::int64_t>(state.incarnation),
                                            std::ssize(state.tensors),
                                            std::ssize(param_groups_)};
  archive.write("gradwire", c10::IValue(header));
  for (std::size_t i = 0; i < state.tensors.size(); ++i) {
    const TensorState& t = state.tensors[i];
    archive.write(Cat("tensor", i), c10::ivalue::Tuple::create(
                                        t.name, t.shape, TensorOf(t.weights), TensorOf(t.momentum),
                                        TensorOf(t.residual), TensorOf(t.decay_momentum)));
  }
  for (std::size_t g = 0; g < param_groups_.size(); ++g) {
    torch::serialize::OutputArchive group(archive.compilation_unit());
    param_groups_[g].options().serialize(group);
    archive.write(Cat("group", g), group);
  }
}

void Optimizer::load(torch::serialize::InputArchive& archive) {
  c10::IValue value;
  const auto header =
      archive.try_read("gradwire", value) ? value.toIntVector() : std::vector<std::int64_t>();
  if (header.size() < 7 || header[0] != kStateVersion) {
    Throw(Error(StatusCode::kMismatch,
                "the archive is not a gradwire optimizer's of format version ", kStateVersion,
                ". Load one that this or an earlier release saved"));
  }
  if (header[6] != std::ssize(param_groups_)) {
    Throw(Error(StatusCode::kMismatch, "the saved state has ", header[6],
                " parameter groups, but this optimizer has ", param_groups_.size()));
  }
  WorkerState state{std::bit_cast<std::uint64_t>(header[1]),
                    static_cast<std::uint64_t>(header[2]),
                    static_cast<std::uint32_t>(header[3]),
                    std::bit_cast<std::uint64_t>(header[4]),
                    {}};
  std::vector<torch::Tensor> arrays;
  for (std::int64_t i = 0; i < header[5]; ++i) {
    archive.read(Cat("tensor", i), value);
    const auto& fields = value.toTupleRef().elements();
    const auto array = [&](std::size_t f) {
      return SpanOf(arrays.emplace_back(Plain(fields.at(f).toTensor())));
    };
    state.tensors.push_back({fields.at(0).toStringRef(), fields.at(1).toIntVector(), array(2),
                             array(3), array(4), array(5)});
  }
  Update([&] { return worker_->Load(state); });
  for (std::size_t g = 0; g < param_groups_.size(); ++g) {
    torch::serialize::InputArchive group;
    archive.read(Cat("group", g), group);
    param_groups_[g].options().serialize(group);
  }
}

}  // namespace gradwire
