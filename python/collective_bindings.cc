// The part of gradwire._core for training without a server.

#include <nanobind/stl/pair.h>
#include <nanobind/stl/unique_ptr.h>

#include "glue.h"
#include "gradwire/base/float_buffer.h"
#include "gradwire/collectives/all_reduce.h"
#include "gradwire/collectives/decentralized.h"
#include "gradwire/transport/fork_shield.h"

#define GRADWIRE_FIELD(type, name) def_rw(#name, &type::name)

namespace gradwire {
namespace {

using NewTensor = nb::ndarray<nb::pytorch, float>;
using NamedArray = std::tuple<std::string, Shape, Array>;

// Gives a tensor over `values`, which `owner` keeps alive.
template <typename Owner>
NewTensor TensorOver(std::unique_ptr<Owner> owner, std::span<float> values) {
  const nb::capsule deleter(owner.release(),
                            [](void* held) noexcept { delete static_cast<Owner*>(held); });
  return {values.data(), {values.size()}, deleter};
}

NewTensor TensorFrom(std::vector<float> values) {
  values.reserve(1);  // An empty tensor needs an address too.
  auto owner = std::make_unique<std::vector<float>>(std::move(values));
  const std::span<float> span = *owner;
  return TensorOver(std::move(owner), span);
}

// Makes an operation's results. First touching a large one costs more than computing it, so it has
// huge pages, and the memory of the last that was dropped serves again. The GIL guards that.
class Results {
 public:
  explicit Results(std::size_t size) : size_(size) {}

  // With any contents.
  NewTensor Make() {
    auto lease =
        std::make_unique<Lease>(*spare_ ? std::move(**spare_) : FloatBuffer(size_), spare_);
    spare_->reset();
    const std::span<float> span = lease->buffer.span();
    return TensorOver(std::move(lease), span);
  }

 private:
  using Spare = std::optional<FloatBuffer>;

  struct Lease {
    Lease(FloatBuffer lent, std::weak_ptr<Spare> lender)
        : buffer(std::move(lent)), home(std::move(lender)) {}
    ~Lease() {
      if (const std::shared_ptr<Spare> spare = home.lock()) *spare = std::move(buffer);
    }

    FloatBuffer buffer;
    std::weak_ptr<Spare> home;
  };

  std::size_t size_;
  std::shared_ptr<Spare> spare_ = std::make_shared<Spare>();
};

template <typename Call>
void RunFreely(const Call& call) {
  Raise(WithoutGil(call));
}

template <typename Operation, typename Options>
std::unique_ptr<Operation> OpenOn(const PeerGroup& group, std::int64_t size, Options options) {
  return ValueOf(WithoutGil([&] { return Operation::Open(group, size, options); }));
}

PeerGroup ConnectGroup(PeerOptions options, const std::function<void(std::string)>& publish,
                       const std::function<std::string()>& fetch) {
  options.interrupted = SignalRaised;
  if (publish && fetch) {  // They are called only before Connect returns.
    options.publish = [&](const std::string& offer) {
      publish(offer);
      return Status();
    };
    options.fetch = [&]() -> Result<std::string> { return fetch(); };
  }
  return ValueOf(WithoutGil([&] { return PeerGroup::Connect(options); }));
}

// The caller keeps the arrays alive.
std::unique_ptr<Decentralized> OpenTraining(const PeerGroup& group, DecentralizedOptions options,
                                            const std::vector<NamedArray>& trained,
                                            const std::vector<NamedArray>& buffers,
                                            const std::vector<NamedArray>& frozen) {
  const auto convert = [](const std::vector<NamedArray>& named) {
    std::vector<ModelArrays::Array> arrays;
    arrays.reserve(named.size());
    for (const auto& [name, shape, array] : named) arrays.push_back({name, shape, SpanOf(array)});
    return arrays;
  };
  const ModelArrays model{convert(trained), convert(buffers), convert(frozen)};
  return ValueOf(WithoutGil([&] { return Decentralized::Open(group, model, options); }));
}

std::tuple<std::string, std::uint64_t, std::map<std::string, NewTensor>> SaveTraining(
    Decentralized& training) {
  DecentralizedState state = ValueOf(WithoutGil([&] { return training.Save(); }));
  std::map<std::string, NewTensor> tensors;
  for (auto& [name, values] : state.arrays) tensors[name] = TensorFrom(std::move(values));
  return {state.settings, state.steps, tensors};
}

void LoadTraining(Decentralized& training, const std::string& settings, std::uint64_t steps,
                  const std::map<std::string, Input>& arrays) {
  DecentralizedState state{settings, steps};
  for (const auto& [name, array] : arrays) {
    state.arrays[name].assign(array.data(), array.data() + array.size());
  }
  RunFreely([&] { return training.Load(state); });
}

nb::typed<nb::dict, std::string, double> PeerStatsOf(const PeerOperation& operation) {
  const PeerStats stats = operation.stats();
  nb::dict dict;
  dict["steps"] = stats.steps;
  dict["bytes_sent"] = stats.bytes_sent;
  dict["bytes_received"] = stats.bytes_received;
  dict["dense_bytes_sent"] = stats.dense_bytes_sent;
  dict["compression_ratio"] = stats.compression_ratio;
  dict["messages_dropped"] = stats.messages_dropped;
  dict["neighbour_distance"] = stats.neighbour_distance;
  dict["wait_seconds"] = stats.wait_seconds;
  return dict;
}

void BindCollectiveOptions(nb::module_& module) {
  nb::class_<PeerOptions>(module, "PeerOptions")
      .def(nb::init<>())
      .GRADWIRE_FIELD(PeerOptions, peers)
      .GRADWIRE_FIELD(PeerOptions, rank)
      .GRADWIRE_FIELD(PeerOptions, world_size)
      .GRADWIRE_FIELD(PeerOptions, listen)
      .GRADWIRE_FIELD(PeerOptions, token)
      .GRADWIRE_FIELD(PeerOptions, token_file)
      .GRADWIRE_FIELD(PeerOptions, insecure)
      .GRADWIRE_FIELD(PeerOptions, timeout)
      .GRADWIRE_FIELD(PeerOptions, round_timeout);
  nb::class_<TopologySpec>(module, "TopologySpec")
      .def(nb::init<>())
      .GRADWIRE_FIELD(TopologySpec, name)
      .GRADWIRE_FIELD(TopologySpec, file)
      .GRADWIRE_FIELD(TopologySpec, edges)
      .GRADWIRE_FIELD(TopologySpec, gossip_matrix)
      .GRADWIRE_FIELD(TopologySpec, network_root_node);
  nb::class_<AllReduceOptions>(module, "AllReduceOptions")
      .def(nb::init<>())
      .GRADWIRE_FIELD(AllReduceOptions, algorithm)
      .GRADWIRE_FIELD(AllReduceOptions, density)
      .GRADWIRE_FIELD(AllReduceOptions, threshold)
      .GRADWIRE_FIELD(AllReduceOptions, size_factor)
      .GRADWIRE_FIELD(AllReduceOptions, coding)
      .GRADWIRE_FIELD(AllReduceOptions, chief_rank)
      .GRADWIRE_FIELD(AllReduceOptions, tag);
  nb::class_<AveragingOptions>(module, "AveragingOptions")
      .def(nb::init<>())
      .GRADWIRE_FIELD(AveragingOptions, topology)
      .GRADWIRE_FIELD(AveragingOptions, message_drop_prob)
      .GRADWIRE_FIELD(AveragingOptions, round_deadline)
      .GRADWIRE_FIELD(AveragingOptions, seed)
      .GRADWIRE_FIELD(AveragingOptions, normalization_mode)
      .GRADWIRE_FIELD(AveragingOptions, overlap)
      .GRADWIRE_FIELD(AveragingOptions, tag);
  nb::class_<DecentralizedOptions>(module, "DecentralizedOptions")
      .def(nb::init<>())
      .GRADWIRE_FIELD(DecentralizedOptions, algorithm)
      .GRADWIRE_FIELD(DecentralizedOptions, averaging)
      .GRADWIRE_FIELD(DecentralizedOptions, comm_op)
      .GRADWIRE_FIELD(DecentralizedOptions, density)
      .GRADWIRE_FIELD(DecentralizedOptions, quantize_level)
      .GRADWIRE_FIELD(DecentralizedOptions, is_biased)
      .GRADWIRE_FIELD(DecentralizedOptions, consensus_stepsize)
      .GRADWIRE_FIELD(DecentralizedOptions, consensus_strength)
      .GRADWIRE_FIELD(DecentralizedOptions, relaysum_model_update_ref_state);
}

void BindTopology(nb::module_& module) {
  nb::class_<Topology>(module, "Topology")
      .def_static("stripes",
                  [](const TopologySpec& spec, std::int64_t world_size) {
                    return ValueOf(Topology::From(spec, world_size));
                  })
      .def_prop_ro("neighbours",
                   [](const Topology& topology) {
                     std::vector<std::vector<std::uint32_t>> lists(topology.size());
                     for (std::uint32_t i = 0; i < lists.size(); ++i)
                       lists[i] = topology.neighbours(i);
                     return lists;
                   })
      .def_prop_ro("is_tree", [](const Topology& t) { return !t.varies() && !t.FindCycle(); })
      .def("mixing_matrix", &Topology::MixingMatrix)
      .def("spectral_gap", &Topology::SpectralGap, nb::call_guard<nb::gil_scoped_release>());
}

void BindOperations(nb::module_& module) {
  const auto exact = "values"_a.noconvert();
  nb::class_<PeerOperation>(module, "PeerOperation")
      .def_prop_ro("closed", &PeerOperation::closed)
      .def("stats", &PeerStatsOf)
      .def("report", [](PeerOperation& o, const std::string& name,
                        double value) { Raise(o.Report(name, value)); })
      .def("close", [](PeerOperation& o) { RunFreely([&] { return o.Close(); }); });

  nb::class_<AllReduce, PeerOperation>(module, "AllReduce")
      .def_static("open", &OpenOn<AllReduce, AllReduceOptions>)
      .def_prop_ro("density", &AllReduce::density)
      .def("set_density", [](AllReduce& o, double density) { Raise(o.SetDensity(density)); })
      .def(
          "apply",
          [](AllReduce& o, const Input& in, const Array& out) {
            RunFreely([&] { return o.Apply(SpanOf(in), SpanOf(out)); });
          },
          exact, "out"_a.noconvert())
      .def(
          "flush",
          [](AllReduce& o, const Array& out) { RunFreely([&] { return o.Flush(SpanOf(out)); }); },
          exact)
      .def("reset", [](AllReduce& o) { Raise(o.Reset()); })
      .def("residual",
           [](AllReduce& o) {
             return TensorFrom({o.residual().begin(), o.residual().end()});
           })
      .def(
          "set_residual", [](AllReduce& o, const Input& in) { Raise(o.SetResidual(SpanOf(in))); },
          exact);

  nb::class_<Gossip, PeerOperation>(module, "Gossip")
      .def_static("open", &OpenOn<Gossip, AveragingOptions>)
      .def(
          "send", [](Gossip& o, const Input& in) { RunFreely([&] { return o.Send(SpanOf(in)); }); },
          exact)
      .def(
          "update",
          [](Gossip& o, const Array& x) { RunFreely([&] { return o.Update(SpanOf(x)); }); }, exact);

  nb::class_<RelaySum, PeerOperation>(module, "RelaySum")
      .def_static("open", &OpenOn<RelaySum, AveragingOptions>)
      .def(
          "set_initial_state",
          [](RelaySum& o, const Input& in) { Raise(o.SetInitialState(SpanOf(in))); }, exact)
      .def(
          "send",
          [](RelaySum& o, const Input& in) { RunFreely([&] { return o.Send(SpanOf(in)); }); },
          exact)
      .def(
          "receive_average",
          [](RelaySum& o, const Array& out) {
            RunFreely([&] { return o.ReceiveAverage(SpanOf(out)); });
          },
          exact);

  nb::class_<Decentralized, PeerOperation>(module, "Decentralized")
      .def_static("open", &OpenTraining, "group"_a, "options"_a, "trained"_a.noconvert(),
                  "buffers"_a.noconvert(), "frozen"_a.noconvert())
      .def("step", [](Decentralized& o) { RunFreely([&] { return o.Step(); }); })
      .def("sync", [](Decentralized& o) { RunFreely([&] { return o.Sync(); }); })
      .def("save", &SaveTraining)
      .def("load", &LoadTraining, "settings"_a, "steps"_a, "arrays"_a.noconvert());
}

}  // namespace

void BindCollectives(nb::module_& module) {
  nb::class_<ForkShield>(module, "PortShield")
      .def("__init__", [](ForkShield* self, std::string host, std::uint16_t port) {
        new (self) ForkShield(ForkShield::End::kOwn, {std::move(host), port});
      });
  BindCollectiveOptions(module);
  BindTopology(module);
  nb::class_<Results>(module, "Results").def(nb::init<std::size_t>()).def("make", &Results::Make);
  nb::class_<PeerGroup>(module, "PeerGroup")
      .def_static("connect", &ConnectGroup, "options"_a, "publish"_a.none(), "fetch"_a.none())
      .def_prop_ro("rank", &PeerGroup::rank)
      .def_prop_ro("world_size", &PeerGroup::world_size)
      .def_prop_ro("healthy", &PeerGroup::healthy)
      .def("metrics", &PeerGroup::Metrics)
      .def("close", [](const PeerGroup& group) { RunFreely([&] { return group.Close(); }); });
  BindOperations(module);
}

}  // namespace gradwire

#undef GRADWIRE_FIELD
