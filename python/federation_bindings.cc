// The part of gradwire._core for federated rounds.

#include "glue.h"
#include "gradwire/ps_worker/federated/federation.h"

namespace gradwire {
namespace {

// A federation, with the arrays that it writes to and the functions that it calls.
class BoundFederation {
 public:
  BoundFederation(FederationOptions options,
                  const std::vector<std::tuple<std::string, Shape>>& specs,
                  std::vector<Array> arrays, Reader read, Writer write)
      : arrays_(std::move(arrays)), read_(std::move(read)), write_(std::move(write)) {
    std::vector<Parameter> parameters;
    parameters.reserve(specs.size());
    for (const auto& [name, shape] : specs) {
      parameters.push_back({name, shape, SpanOf(arrays_.at(parameters.size()))});
    }
    options.common.extras = AccessThrough(read_, write_);
    options.common.interrupted = SignalRaised;
    federation_ = ValueOf(WithoutGil([&] { return Federation::Connect(options, parameters); }));
  }

  Federation* operator->() const { return federation_.get(); }

  void Call(Status (Federation::*method)()) const {
    Raise(WithoutGil([&] { return (*federation_.*method)(); }));
  }

  // `owners` has the position of each gradient's parameter.
  [[nodiscard]] bool Push(std::int64_t client, std::optional<std::int64_t> samples,
                          double lr_factor, const std::vector<Input>& gradients,
                          const std::vector<std::size_t>& owners) const {
    Contribution contribution{samples, {}, lr_factor};
    if (!owners.empty()) contribution.gradients.resize(arrays_.size());
    for (std::size_t i = 0; i < owners.size(); ++i) {
      contribution.gradients.at(owners[i]) = SpanOf(gradients.at(i));
    }
    return ValueOf(WithoutGil([&] { return federation_->Push(client, contribution); }));
  }

 private:
  std::vector<Array> arrays_;
  Reader read_;
  Writer write_;
  std::unique_ptr<Federation> federation_;
};

nb::typed<nb::dict, std::string, double> FederationStatsOf(const BoundFederation& federation) {
  const FederationStats stats = federation->stats();
  nb::dict dict;
  dict["round"] = federation->round();
  dict["pushes"] = stats.pushes;
  dict["pushes_handed_back"] = stats.pushes_handed_back;
  dict["resends"] = stats.resends;
  dict["bytes_pushed"] = stats.bytes_pushed;
  dict["bytes_pulled"] = stats.bytes_pulled;
  dict["dense_bytes_pushed"] = stats.dense_bytes_pushed;
  dict["dense_bytes_pulled"] = stats.dense_bytes_pulled;
  dict["compression_ratio"] = stats.compression_ratio;
  return dict;
}

}  // namespace

void BindFederation(nb::module_& module) {
  BindLaunch(module);
  nb::class_<FederationOptions>(module, "FederationOptions")
      .def(nb::init<>())
      .def_rw("num_users", &FederationOptions::num_users)
      .def_rw("client_id", &FederationOptions::client_id)
      .def_rw("frac", &FederationOptions::frac)
      .def_rw("min_clients", &FederationOptions::min_clients)
      .def_rw("weighted", &FederationOptions::weighted)
      .def_rw("state_dir", &FederationOptions::state_dir)
      .def_rw("first_download", &FederationOptions::first_download)
      .def_rw("common", &FederationOptions::common);

  using F = const BoundFederation&;
  nb::class_<BoundFederation>(module, "Federation")
      .def(nb::init<FederationOptions, const std::vector<std::tuple<std::string, Shape>>&,
                    std::vector<Array>, Reader, Writer>(),
           "options"_a, "specs"_a, "arrays"_a.noconvert(), "read"_a, "write"_a)
      .def_prop_ro("round", [](F f) { return f->round(); })
      .def_prop_ro("drawn", [](F f) { return f->drawn(); })
      .def_prop_ro("takes_gradients", [](F f) { return f->takes_gradients(); })
      .def_prop_ro("exact", [](F f) { return f->exact(); })
      .def_prop_ro("closed", [](F f) { return f->closed(); })
      .def("stats", &FederationStatsOf)
      .def("push", &BoundFederation::Push, "client"_a, "samples"_a.none(), "lr_factor"_a,
           "gradients"_a.noconvert(), "owners"_a)
      .def("skip", [](F f, std::int64_t id) { Raise(WithoutGil([&] { return f->Skip(id); })); })
      .def("next_round", [](F f) { return ValueOf(WithoutGil([&] { return f->NextRound(); })); })
      .def("report",
           [](F f, const std::string& name, double value) { Raise(f->Report(name, value)); })
      .def("sync", [](F f) { f.Call(&Federation::Sync); })
      .def("finish", [](F f) { f.Call(&Federation::Finish); })
      .def("close", [](F f) { f.Call(&Federation::Close); });
}

}  // namespace gradwire
