// gradwire._core: the worker library, over DLPack arrays. It links neither LibTorch nor RocksDB.

#include <nanobind/stl/array.h>

#include <atomic>
#include <bit>

#include "glue.h"
#include "gradwire/base/version.h"
#include "gradwire/compression/cuda/device.h"
#include "gradwire/compression/simd/kernels.h"
#include "gradwire/ps_worker/worker.h"
#include "gradwire/schema/option_table.h"

namespace gradwire {
namespace {

using Group = std::array<double, 6>;  // The fields of an SgdGroup.
using Stamp = std::tuple<std::uint64_t, std::uint64_t, std::uint32_t, std::uint64_t, std::uint32_t,
                         std::uint32_t, std::string, std::uint64_t, decltype(WorkerState::cadence),
                         float, nb::bytes>;
using PackedStance = std::tuple<std::uint64_t, std::uint32_t, bool, bool>;
using Spec = std::tuple<std::string, Shape, bool>;  // A Parameter without its values.
using SavedTensor = std::tuple<std::string, Shape, std::map<std::string, Input>>;

using Weights = nb::ndarray<float, nb::c_contig>;
using AnyFloats = nb::ndarray<nb::ro, nb::c_contig>;

constexpr nb::dlpack::dtype kFloat16{static_cast<std::uint8_t>(nb::dlpack::dtype_code::Float), 16,
                                     1};
constexpr nb::dlpack::dtype kBfloat16{static_cast<std::uint8_t>(nb::dlpack::dtype_code::Bfloat), 16,
                                      1};

// DLPack's name for where a worker's arrays are.
struct Place {
  int type = nb::device::cpu::value;
  int id = 0;

  explicit Place(const std::optional<DeviceOptions>& device) {
    if (!device || device->index == DeviceOptions::kEmulated) return;
    type = nb::device::cuda::value;
    id = device->index;
  }

  template <typename NdArray>
  NdArray Checked(const NdArray& array) const {
    if (array.device_type() == type && array.device_id() == id) return array;
    throw nb::type_error("an array is not on the device that the worker uses");
  }
};

Gradient GradientOf(const AnyFloats& array, std::size_t group) {
  if (array.dtype() == nb::dtype<float>()) {
    return {{static_cast<const float*>(array.data()), array.size()}, group};
  }
  const std::span bits(static_cast<const std::uint16_t*>(array.data()), array.size());
  if (array.dtype() == kFloat16) return {.group = group, .float16 = bits};
  if (array.dtype() == kBfloat16) return {.group = group, .bfloat16 = bits};
  throw nb::type_error("a gradient must be float32, float16 or bfloat16");
}

// Flat, and valid only until the worker's next call.
nb::object ViewOf(std::span<const float> values) {
  return nb::steal(
      PyMemoryView_FromMemory(const_cast<char*>(reinterpret_cast<const char*>(values.data())),
                              static_cast<Py_ssize_t>(values.size_bytes()), PyBUF_WRITE));
}

using StreamOf = std::function<std::uintptr_t(int device)>;
using Memory = nb::ndarray<std::uint8_t>;
using Allocate = std::function<Memory(int device, std::size_t bytes)>;

// If it raises, as when the device is full, the worker's call ends with that exception.
std::shared_ptr<void> Borrow(const Allocate& allocate, int device, std::size_t bytes) {
  Result<Memory> memory = CallPython([&]() -> Result<Memory> {
    if (PyErr_Occurred() != nullptr) throw nb::python_error();
    return allocate(device, bytes);
  });
  if (!memory.ok()) return nullptr;
  return {std::make_shared<Memory>(*memory), memory->data()};
}

// A worker, with the arrays that it writes to and the functions that it calls.
class BoundWorker {
 public:
  // Asks for the trainer's stream first, since Python must not run in the middle of a step.
  template <typename Work>
  auto OnStream(const Work& work) const {
    if (device_) stream_ = std::bit_cast<void*>(stream_of_(device_->index));
    return WithoutGil(work);
  }

  // `arrays` is empty, and there is no `read` or `write`, for a worker that only averages.
  BoundWorker(WorkerOptions options, const std::vector<Spec>& specs, std::vector<Weights> arrays,
              std::optional<Reader> read, std::optional<Writer> write,
              const std::function<void(std::string)>& publish,
              const std::function<std::string()>& fetch, StreamOf stream_of,
              const Allocate& allocate)
      : device_(options.device),
        stream_of_(std::move(stream_of)),
        place_(options.device),
        arrays_(std::move(arrays)),
        read_(std::move(read)),
        write_(std::move(write)) {
    std::vector<Parameter> parameters;
    parameters.reserve(specs.size());
    for (const auto& [name, shape, frozen] : specs) {
      parameters.push_back({name, shape,
                            arrays_.empty() ? std::span<float>()
                                            : SpanOf(place_.Checked(arrays_.at(parameters.size()))),
                            frozen});
    }
    if (read_ && write_) {
      options.extras = AccessThrough(*read_, *write_);
      options.extras.read_aside = [read = options.extras.read] {
        const nb::gil_scoped_acquire acquired;
        Result<Extras> extras = read(/*whole=*/false);
        PyErr_Clear();  // This thread has nobody to raise it to.
        return extras;
      };
    }
    options.interrupted = SignalRaised;
    if (options.device) {
      options.device->stream = [this] { return stream_.load(); };
      options.device->allocate = std::bind_front(Borrow, allocate, options.device->index);
    }
    if (publish && fetch) {
      options.rendezvous.publish = [&](const std::string& offer) {
        publish(offer);
        return Status();
      };
      options.rendezvous.fetch = [&]() -> Result<std::string> { return fetch(); };
    }
    worker_ = ValueOf(OnStream([&] { return Worker::Connect(options, parameters); }));
  }

  // A thread of the worker's may be waiting for the GIL.
  ~BoundWorker() {
    WithoutGil([this] { worker_.reset(); });
  }
  BoundWorker(const BoundWorker&) = delete;
  BoundWorker& operator=(const BoundWorker&) = delete;

  Worker* operator->() const { return worker_.get(); }

  void Call(Status (Worker::*method)()) const {
    Raise(OnStream([&] { return (*worker_.*method)(); }));
  }

  // A parameter without a gradient has a negative group, and no entry in `arrays`.
  [[nodiscard]] StepOrder BeginStep(const std::vector<AnyFloats>& arrays,
                                    const std::vector<int>& group_of,
                                    const std::vector<Group>& options,
                                    std::optional<float> scale) const {
    std::vector<Gradient> gradients(group_of.size());
    for (std::size_t i = 0, next = 0; i < group_of.size(); ++i) {
      if (group_of[i] < 0) continue;
      gradients[i] = GradientOf(place_.Checked(arrays.at(next++)), group_of[i]);
    }
    std::vector<SgdGroup> groups;
    groups.reserve(options.size());
    for (const auto& [rate, momentum, decay, nesterov, maximize, dampening] : options) {
      groups.push_back({rate, momentum, decay, nesterov != 0, maximize != 0, dampening});
    }
    return ValueOf(OnStream([&] { return worker_->BeginStep(gradients, groups, scale); }));
  }

  // For each parameter, None, or its mean and learning rate. A mean is a flat tensor over the
  // worker's memory, and holds until the next call.
  [[nodiscard]] nb::typed<nb::list, nb::any> Means(std::size_t parameters) const {
    nb::list means;
    for (std::size_t i = 0; i < parameters; ++i) {
      const auto [values, rate] = worker_->mean(i);
      if (values.empty()) {
        means.append(nb::none());
        continue;
      }
      const nb::ndarray<nb::pytorch, float> mean(const_cast<float*>(values.data()), {values.size()},
                                                 {}, {}, nb::dtype<float>(), place_.type,
                                                 place_.id);
      means.append(nb::make_tuple(nb::cast(mean, nb::rv_policy::reference), rate));
    }
    return means;
  }

  // For each parameter, None or a view.
  [[nodiscard]] nb::typed<nb::list, nb::any> SharedWeights() const {
    nb::list views;
    for (const auto values : ValueOf(OnStream([&] { return worker_->SharedWeights(); })))
      views.append(values.empty() ? nb::none() : ViewOf(values));
    return views;
  }

  // `means` has so many `rows` of each parameter. If there are changes, it gets the scales.
  [[nodiscard]] bool PoolMoments(const std::vector<std::size_t>& rows, const Array& means,
                                 const Array& additions) const {
    std::vector<std::span<const float>> spans;
    spans.reserve(rows.size());
    const float* next = means.data();
    for (const std::size_t count : rows)
      spans.emplace_back(std::exchange(next, next + count), count);
    const MomentChanges changes = ValueOf(OnStream([&] { return worker_->PoolMoments(spans); }));
    std::ranges::copy(changes.scales, means.data());
    std::ranges::copy(changes.additions, additions.data());
    return !changes.scales.empty();
  }

  // For each tensor, its name, its shape, and the views of its arrays by name.
  [[nodiscard]] std::tuple<Stamp, nb::typed<nb::list, nb::any>> Save() const {
    const WorkerState state = ValueOf(OnStream([&] { return worker_->State(); }));
    nb::list tensors;
    for (const TensorState& tensor : state.tensors) {
      const nb::dict views;
      for (const auto& [name, array] : kStateArrays) {
        if (!(tensor.*array).empty())
          views[nb::str(name.data(), name.size())] = ViewOf(tensor.*array);
      }
      tensors.append(nb::make_tuple(tensor.name, tensor.shape, views));
    }
    return {{state.run, state.round, state.rank, state.incarnation, state.local_steps,
             state.skipped_steps, state.method, state.missed_rounds, state.cadence, state.workers,
             nb::bytes(state.moments.data(), state.moments.size())},
            tensors};
  }

  [[nodiscard]] bool Load(const Stamp& stamp, const std::vector<SavedTensor>& tensors) const {
    WorkerState state;
    nb::bytes moments;
    std::tie(state.run, state.round, state.rank, state.incarnation, state.local_steps,
             state.skipped_steps, state.method, state.missed_rounds, state.cadence, state.workers,
             moments) = stamp;
    state.moments.assign(moments.c_str(), moments.c_str() + moments.size());
    for (const auto& [name, shape, arrays] : tensors) {
      TensorState& tensor = state.tensors.emplace_back(TensorState{name, shape});
      for (const auto& [key, array] : kStateArrays) {
        const auto found = arrays.find(std::string(key));
        if (found != arrays.end()) tensor.*array = SpanOf(found->second);
      }
    }
    return ValueOf(OnStream([&] { return worker_->Load(state); }));
  }

 private:
  std::optional<DeviceOptions> device_;
  StreamOf stream_of_;
  mutable std::atomic<void*> stream_ = nullptr;
  Place place_;
  std::vector<Weights> arrays_;
  std::optional<Reader> read_;
  std::optional<Writer> write_;
  std::unique_ptr<Worker> worker_;
};

// By part and parameter, a start and an end.
using Ranges = std::vector<std::vector<std::array<std::uint64_t, 2>>>;
Ranges Divide(const WorkerOptions& options, const std::vector<Spec>& specs, std::uint32_t most) {
  std::vector<Parameter> parameters;
  parameters.reserve(specs.size());
  for (const auto& [name, shape, frozen] : specs) parameters.push_back({name, shape, {}, frozen});
  Ranges ranges;
  for (const std::vector<Stretch>& part : ValueOf(Worker::Divide(options, parameters, most))) {
    ranges.emplace_back();
    for (const auto& [start, size] : part) ranges.back().push_back({start, start + size});
  }
  return ranges;
}

void BindOptions(nb::module_& module) {
  nb::class_<WorkerOptions> options(module, "Options");
  options.def(nb::init<>());
  options.def_rw("knobs", &WorkerOptions::knobs);
  option::ForEach<option::kAnyHolder>([&]<typename T>(const option::Row<T>& row, auto field, auto) {
    options.def_prop_rw(
        row.name, [field](const WorkerOptions& o) { return field(o); },
        [field](WorkerOptions& o, const T& value) { field(o) = value; }, row.help);
  });
  nb::enum_<Scheme>(module, "Scheme")
      .value("DGC", Scheme::kDgc)
      .value("DELTA", Scheme::kDelta)
      .value("GRADIENT", Scheme::kGradient);
  options.def("settle_plan", [](WorkerOptions& o) {
    o.interrupted = SignalRaised;
    Raise(WithoutGil([&] { return Worker::SettlePlan(o); }));
    return o.plan;
  });
  options.def("scheme", [](const WorkerOptions& o) { return ValueOf(Worker::SchemeOf(o)); });
  options.def(
      "choose_device",
      [](WorkerOptions& o, const std::vector<int>& places) {
        const std::optional<int> index = ValueOf(Worker::DeviceFor(o, places));
        if (index) o.device = {*index};
        return index.has_value();
      },
      "places"_a);
  options.def("set_part",
              [](WorkerOptions& o, std::uint32_t index, std::uint32_t count, std::uint64_t seed) {
                o.part = {index, count, seed};
              });
  options.def("divide", &Divide, "specs"_a, "most"_a);
  options.def(
      "describe_optimizer",
      [](WorkerOptions& o, bool sgd, bool adaptive, double momentum, bool has_modes,
         std::uint64_t elements, bool normalizes_momentum) {
        o.optimizer = {sgd, adaptive, momentum, has_modes, elements, normalizes_momentum};
      },
      "sgd"_a, "adaptive"_a, "momentum"_a, "has_modes"_a, "elements"_a, "normalizes_momentum"_a);
}

nb::typed<nb::dict, std::string, double> StatsOf(const BoundWorker& worker) {
  const WorkerStats stats = worker->stats();
  nb::dict dict;
  dict["round"] = stats.round;
  dict["steps"] = stats.steps;
  dict["bytes_pushed"] = stats.bytes_pushed;
  dict["bytes_pulled"] = stats.bytes_pulled;
  dict["dense_bytes_pushed"] = stats.dense_bytes_pushed;
  dict["dense_bytes_pulled"] = stats.dense_bytes_pulled;
  dict["compression_ratio"] = stats.compression_ratio;
  dict["last_compression_ratio"] = stats.last_compression_ratio;
  dict["density"] = stats.density;
  dict["compress_seconds"] = stats.compress_seconds;
  dict["exchange_seconds"] = stats.exchange_seconds;
  dict["waiting_share"] = stats.waiting_share;
  dict["pushes_handed_back"] = stats.pushes_handed_back;
  dict["resends"] = stats.resends;
  dict["residual_norm"] = stats.residual_norm;
  return dict;
}

void BindWorker(nb::module_& module) {
  nb::class_<NextStep>(module, "NextStep")
      .def(nb::init<bool, bool, bool>())
      .def_ro("takes_gradients", &NextStep::takes_gradients)
      .def_ro("reads_weights", &NextStep::reads_weights)
      .def_ro("moves_weights", &NextStep::moves_weights);
  nb::enum_<Pooling>(module, "Pooling")
      .value("NONE", Pooling::kNone)
      .value("BY_ROW", Pooling::kByRow)
      .value("BY_ELEMENT", Pooling::kByElement);
  nb::enum_<StepSource>(module, "StepSource")
      .value("NOTHING", StepSource::kNothing)
      .value("OWN_GRADIENTS", StepSource::kOwnGradients)
      .value("MEANS", StepSource::kMeans);
  nb::class_<StepOrder>(module, "StepOrder")
      .def(nb::init<StepSource, std::vector<double>, double, bool>())
      .def_ro("source", &StepOrder::source)
      .def_ro("learning_rates", &StepOrder::learning_rates)
      .def_ro("decay_scale", &StepOrder::decay_scale)
      .def_ro("weights_written", &StepOrder::weights_written);
  using W = const BoundWorker&;
  nb::class_<BoundWorker>(module, "Worker")
      .def(nb::init<WorkerOptions, const std::vector<Spec>&, std::vector<Weights>,
                    std::optional<Reader>, std::optional<Writer>,
                    const std::function<void(std::string)>&, const std::function<std::string()>&,
                    StreamOf, const Allocate&>(),
           "options"_a, "specs"_a, "arrays"_a.noconvert(), "read"_a.none(), "write"_a.none(),
           "publish"_a.none(), "fetch"_a.none(), "stream_of"_a, "allocate"_a)
      .def_prop_ro("missed", [](W w) { return w->missed(); })
      .def_prop_ro("shares_optimizer", [](W w) { return w->shares_optimizer(); })
      .def_prop_ro("exact", [](W w) { return w->exact(); })
      .def_prop_ro("rank", [](W w) { return w->rank(); })
      .def_prop_ro("world_size", [](W w) { return w->world_size(); })
      .def_prop_ro("hosts_shard", [](W w) { return w->hosts_shard(); })
      .def_prop_ro("closed", [](W w) { return w->closed(); })
      .def("stats", &StatsOf)
      .def("next_step", [](W w) { return w->next_step(); })
      .def("begin_step", &BoundWorker::BeginStep, "arrays"_a.noconvert(), "group_of"_a, "groups"_a,
           "scale"_a.none())
      .def("report",
           [](W w, const std::string& name, double value) { Raise(w->Report(name, value)); })
      .def("set_momentum",
           [](W w, std::size_t parameter, const Input& values) {
             Raise(w.OnStream([&] { return w->SetMomentum(parameter, SpanOf(values)); }));
           })
      .def("average_gradients",
           [](W w, const Array& values) {
             Raise(w.OnStream([&] { return w->AverageGradients(SpanOf(values)); }));
           })
      .def("pooling", [](W w) { return w->pooling(); })
      .def("pool_moments", &BoundWorker::PoolMoments)
      .def("shared_weights", &BoundWorker::SharedWeights)
      .def("take_shared_weights", [](W w) { w.Call(&Worker::TakeSharedWeights); })
      .def("note_saved", [](W w) { w->NoteSaved(); })
      .def("sync", [](W w) { w.Call(&Worker::Sync); })
      .def("flush", [](W w) { w.Call(&Worker::Flush); })
      .def("prepare", [](W w) { w.Call(&Worker::Prepare); })
      .def("stance",
           [](W w) {
             const auto [round, steps_due, edited, stopping] = w->stance();
             return PackedStance(round, steps_due, edited, stopping);
           })
      .def("align",
           [](W w, std::uint64_t round, std::uint32_t steps_due, bool edited, bool stopping) {
             w->Align({round, steps_due, edited, stopping});
           })
      .def("set_note",
           [](W w, const std::string& note) {
             Raise(w.OnStream([&] { return w->SetNote({note.begin(), note.end()}); }));
           })
      .def("notes",
           [](W w) {
             const std::vector<std::uint8_t> notes =
                 ValueOf(w.OnStream([&] { return w->Notes(); }));
             return nb::bytes(notes.data(), notes.size());
           })
      .def("end_local_step",
           [](W w, const std::vector<std::size_t>& untrained) {
             Raise(w.OnStream([&] { return w->EndLocalStep(untrained); }));
           })
      .def("means", &BoundWorker::Means)
      .def("checkpoint", [](W w) { return ValueOf(w.OnStream([&] { return w->Checkpoint(); })); })
      .def("save", &BoundWorker::Save)
      .def("load", &BoundWorker::Load, "stamp"_a, "tensors"_a.noconvert())
      .def("close",
           [](W w, bool finished) { Raise(w.OnStream([&] { return w->Close(finished); })); })
      .def("abandon", [](W w) { WithoutGil([&] { w->Abandon(); }); });
}

}  // namespace
}  // namespace gradwire

NB_MODULE(_core, module) {
  // Trainers often hold their optimizer until the interpreter is gone.
  nanobind::set_leak_warnings(false);
  module.attr("VERSION") = gradwire::kVersion;
  module.attr("HAS_CUDA") = gradwire::cuda::HasCuda();
  module.attr("AUTO_PACE") = gradwire::kAutoPace;
  module.attr("ON_HOST") = gradwire::DeviceOptions::kHost;
  module.attr("EMULATED") = gradwire::DeviceOptions::kEmulated;
  module.def("instruction_sets", gradwire::simd::TargetNames);
  module.def("use_instruction_set", gradwire::simd::UseTarget);
  gradwire::BindOptions(module);
  gradwire::BindWorker(module);
  gradwire::BindCodecs(module);
  gradwire::BindFederation(module);
  gradwire::BindCollectives(module);
}
