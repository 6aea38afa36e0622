// gradwire._core: the worker library, over DLPack arrays. It links neither LibTorch nor RocksDB.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "gradwire/base/version.h"
#include "gradwire/ps_worker/worker.h"

namespace gradwire {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

using Array = nb::ndarray<float, nb::c_contig, nb::device::cpu>;
using Input = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;
using Shape = std::vector<std::int64_t>;
using Group = std::tuple<double, double, double, bool, bool, double>;
using Stamp = std::tuple<std::uint64_t, std::uint64_t, std::uint32_t, std::uint64_t>;
using SavedTensor = std::tuple<std::string, Shape, Input, Input, Input, Input>;

// By StatusCode. They are in gradwire.errors.
constexpr std::array kErrorClasses = {"Error",         "InvalidArgumentError",
                                      "MismatchError", "NotFiniteError",
                                      "Error",         "UnavailableError",
                                      "LimitError",    "DeniedError",
                                      "FencedError",   "Error",
                                      "Error"};

void Raise(const Status& status) {
  if (status.ok()) return;
  if (PyErr_Occurred() == nullptr) {  // Otherwise a signal's handler has raised.
    const char* const name = kErrorClasses.at(static_cast<std::size_t>(status.code()));
    const nb::object type = nb::module_::import_("gradwire.errors").attr(name);
    const std::string& text = status.message();
    const nb::object message =
        nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
    PyErr_SetObject(type.ptr(), message.ptr());
  }
  throw nb::python_error();
}

template <typename Call>
auto WithoutGil(const Call& call) {
  const nb::gil_scoped_release released;
  return call();
}

template <typename NdArray>
auto SpanOf(const NdArray& array) {
  return std::span(array.data(), array.size());
}

// A worker, with the arrays that it writes to.
class BoundWorker {
 public:
  BoundWorker(WorkerOptions options, const std::vector<std::string>& names,
              std::vector<Array> arrays, const std::function<void(std::string)>& publish,
              const std::function<std::string()>& fetch)
      : arrays_(std::move(arrays)) {
    std::vector<Parameter> parameters;
    for (std::size_t i = 0; i < arrays_.size(); ++i) {
      const Array& array = arrays_[i];
      parameters.push_back(
          {names.at(i), Shape(array.shape_ptr(), array.shape_ptr() + array.ndim()), SpanOf(array)});
    }
    options.interrupted = [] {
      const nb::gil_scoped_acquire acquired;
      return PyErr_CheckSignals() != 0;
    };
    if (publish && fetch) {
      options.rendezvous.publish = [&](const std::string& offer) {
        publish(offer);
        return Status();
      };
      options.rendezvous.fetch = [&]() -> Result<std::string> { return fetch(); };
    }
    auto connected = WithoutGil([&] { return Worker::Connect(options, parameters); });
    Raise(connected.status());
    worker_ = std::move(*connected);
  }

  Worker* operator->() const { return worker_.get(); }

  void Call(Status (Worker::*method)()) const {
    Raise(WithoutGil([&] { return (*worker_.*method)(); }));
  }

  // A parameter without a gradient has a negative group, and no entry in `arrays`.
  void Step(const std::vector<Input>& arrays, const std::vector<int>& group_of,
            const std::vector<Group>& options, float scale) const {
    std::vector<Gradient> gradients(group_of.size());
    for (std::size_t i = 0, next = 0; i < group_of.size(); ++i) {
      if (group_of[i] < 0) continue;
      gradients[i] = {SpanOf(arrays.at(next++)), static_cast<std::size_t>(group_of[i])};
    }
    std::vector<SgdGroup> groups;
    groups.reserve(options.size());
    for (const auto& [rate, momentum, decay, nesterov, maximize, dampening] : options) {
      groups.push_back({rate, momentum, decay, nesterov, maximize, dampening});
    }
    Raise(WithoutGil([&] { return worker_->Step(gradients, groups, scale); }));
  }

  [[nodiscard]] bool Checkpoint() const {
    Result<bool> pinned = WithoutGil([&] { return worker_->Checkpoint(); });
    Raise(pinned.status());
    return *pinned;
  }

  // Each tensor's four arrays are flat views, which the caller must copy.
  [[nodiscard]] std::tuple<Stamp, nb::typed<nb::list, nb::any>> Save() const {
    Result<WorkerState> current = worker_->State();
    Raise(current.status());
    const WorkerState& state = *current;
    const auto view = [](std::span<const float> values) {
      return nb::steal(PyMemoryView_FromMemory(
          const_cast<char*>(values.empty() ? "" : reinterpret_cast<const char*>(values.data())),
          static_cast<Py_ssize_t>(values.size_bytes()), PyBUF_WRITE));
    };
    nb::list tensors;
    for (const TensorState& t : state.tensors) {
      tensors.append(nb::make_tuple(t.name, t.shape, view(t.weights), view(t.momentum),
                                    view(t.residual), view(t.decay_momentum)));
    }
    return {{state.run, state.round, state.rank, state.incarnation}, tensors};
  }

  void Load(const Stamp& stamp, const std::vector<SavedTensor>& tensors) const {
    WorkerState state;
    std::tie(state.run, state.round, state.rank, state.incarnation) = stamp;
    for (const auto& [name, shape, weights, momentum, residual, decay] : tensors) {
      state.tensors.push_back(
          {name, shape, SpanOf(weights), SpanOf(momentum), SpanOf(residual), SpanOf(decay)});
    }
    Raise(WithoutGil([&] { return worker_->Load(state); }));
  }

 private:
  std::vector<Array> arrays_;
  std::unique_ptr<Worker> worker_;
};

void BindOptions(nb::module_& module) {
  nb::class_<WorkerOptions> options(module, "Options");
  options.def(nb::init<>());
#define GRADWIRE_OPTION(name) options.def_rw(#name, &WorkerOptions::name)
  GRADWIRE_OPTION(servers);
  GRADWIRE_OPTION(job);
  GRADWIRE_OPTION(if_exists);
  GRADWIRE_OPTION(rank);
  GRADWIRE_OPTION(world_size);
  GRADWIRE_OPTION(token);
  GRADWIRE_OPTION(token_file);
  GRADWIRE_OPTION(recipe);
  GRADWIRE_OPTION(density);
  GRADWIRE_OPTION(pull_density);
  GRADWIRE_OPTION(value_bits);
  GRADWIRE_OPTION(warmup_steps);
  GRADWIRE_OPTION(local_steps);
  GRADWIRE_OPTION(warmup_epochs);
  GRADWIRE_OPTION(warmup_coeff);
  GRADWIRE_OPTION(pull_overshoot);
  GRADWIRE_OPTION(per_tensor);
  GRADWIRE_OPTION(dense_layers);
  GRADWIRE_OPTION(momentum_masking);
  GRADWIRE_OPTION(gradient_clipping);
  GRADWIRE_OPTION(sample_ratio);
  GRADWIRE_OPTION(strided_sample);
  GRADWIRE_OPTION(max_adaptation_iters);
  GRADWIRE_OPTION(compress_lower_bound);
  GRADWIRE_OPTION(compress_upper_bound);
  GRADWIRE_OPTION(resample);
  GRADWIRE_OPTION(seed);
  GRADWIRE_OPTION(quorum);
  GRADWIRE_OPTION(round_deadline);
  GRADWIRE_OPTION(max_staleness);
  GRADWIRE_OPTION(timeout);
  GRADWIRE_OPTION(round_timeout);
  GRADWIRE_OPTION(lease);
  GRADWIRE_OPTION(threads);
#undef GRADWIRE_OPTION
}

nb::typed<nb::dict, std::string, double> StatsOf(const BoundWorker& worker) {
  const WorkerStats stats = worker->stats();
  nb::dict dict;
  dict["round"] = stats.round;
  dict["bytes_pushed"] = stats.bytes_pushed;
  dict["bytes_pulled"] = stats.bytes_pulled;
  dict["dense_bytes_pushed"] = stats.dense_bytes_pushed;
  dict["dense_bytes_pulled"] = stats.dense_bytes_pulled;
  dict["compression_ratio"] = stats.compression_ratio;
  dict["last_compression_ratio"] = stats.last_compression_ratio;
  dict["density"] = stats.density;
  dict["compress_seconds"] = stats.compress_seconds;
  dict["exchange_seconds"] = stats.exchange_seconds;
  dict["pushes_handed_back"] = stats.pushes_handed_back;
  dict["resends"] = stats.resends;
  dict["residual_norm"] = stats.residual_norm;
  return dict;
}

void BindWorker(nb::module_& module) {
  using W = const BoundWorker&;
  nb::class_<BoundWorker>(module, "Worker")
      .def(nb::init<WorkerOptions, const std::vector<std::string>&, std::vector<Array>,
                    const std::function<void(std::string)>&, const std::function<std::string()>&>(),
           "options"_a, "names"_a, "arrays"_a.noconvert(), "publish"_a.none(), "fetch"_a.none())
      .def_prop_ro("rank", [](W w) { return w->rank(); })
      .def_prop_ro("world_size", [](W w) { return w->world_size(); })
      .def_prop_ro("hosts_shard", [](W w) { return w->hosts_shard(); })
      .def_prop_ro("closed", [](W w) { return w->closed(); })
      .def("stats", &StatsOf)
      .def("step", &BoundWorker::Step, "arrays"_a.noconvert(), "group_of"_a, "groups"_a, "scale"_a)
      .def("report",
           [](W w, const std::string& name, double value) { Raise(w->Report(name, value)); })
      .def("pass_round", [](W w) { w.Call(&Worker::Pass); })
      .def("note_write", [](W w) { w->NoteWrite(); })
      .def("sync", [](W w) { w.Call(&Worker::Sync); })
      .def("checkpoint", &BoundWorker::Checkpoint)
      .def("save", &BoundWorker::Save)
      .def("load", &BoundWorker::Load, "stamp"_a, "tensors"_a.noconvert())
      .def("close", [](W w) { w.Call(&Worker::Close); })
      .def("abandon", [](W w) { WithoutGil([&] { w->Abandon(); }); });
}

}  // namespace
}  // namespace gradwire

NB_MODULE(_core, module) {
  // Trainers often hold their optimizer until the interpreter is gone.
  nanobind::set_leak_warnings(false);
  module.attr("VERSION") = gradwire::kVersion;
  gradwire::BindOptions(module);
  gradwire::BindWorker(module);
}
