// The part of gradwire._core by which ranks know their place and find each other.

#include "glue.h"
#include "gradwire/transport/offer.h"

namespace gradwire {
namespace {

using MaybeNumber = std::optional<std::int64_t>;
using PackedGroup = std::tuple<std::int64_t, std::int64_t, std::optional<std::string>>;
using PackedRuntime = std::tuple<std::optional<PackedGroup>, MaybeNumber>;

void AskRuntime(std::function<PackedRuntime()> ask) {
  AskRuntimeThrough([ask = std::move(ask)] {
    const auto [group, spawn_index] = ask();
    Runtime runtime{.spawn_index = spawn_index};
    if (group) runtime.group = {std::get<0>(*group), std::get<1>(*group), std::get<2>(*group)};
    return runtime;
  });
}

// An OSError is a failure that may pass. Other exceptions end the wait, as do gradwire's own.
template <typename Call>
auto UnlessUnavailable(const Call& call) -> decltype(call()) {
  try {
    return call();
  } catch (const nb::python_error& error) {
    const nb::gil_scoped_acquire acquired;
    if (!error.matches(PyExc_OSError) || error.matches(PyExc_RuntimeError)) throw;
    return Status(StatusCode::kUnavailable, nb::str(error.value()).c_str());
  }
}

using StoreSet = std::function<void(std::string, std::string)>;
using StoreGet = std::function<std::string(std::string)>;

Noticeboard BoardOver(MaybeNumber world_size, const std::string& group, const StoreSet& set,
                      const StoreGet& get) {
  return {world_size, group,
          [&set](const std::string& key, const std::string& value) {
            return UnlessUnavailable([&] { return set(key, value), Status(); });
          },
          [&get](const std::string& key) {
            return UnlessUnavailable([&] { return Result<std::string>(get(key)); });
          }};
}

}  // namespace

void BindLaunch(nb::module_& module) {
  module.def("ask_runtime_through", &AskRuntime, "ask"_a);
  nb::class_<Launch>(module, "Launch")
      .def_static(
          "find",
          [](MaybeNumber rank, MaybeNumber world_size) {
            return ValueOf(Launch::Find({rank, world_size}));
          },
          "rank"_a = nb::none(), "world_size"_a = nb::none())
      .def_static("of_site", [] { return ValueOf(Launch::OfSite()); })
      .def_ro("rank", &Launch::rank)
      .def_ro("world_size", &Launch::world_size)
      .def_ro("origin", &Launch::origin);
  nb::class_<Venue>(module, "Venue")
      .def_static(
          "find", [](MaybeNumber world_size) { return ValueOf(Venue::Find(world_size)); },
          "world_size"_a.none())
      .def_prop_ro("has_store", &Venue::has_store)
      .def_ro("in_group", &Venue::in_group)
      .def_ro("host", &Venue::host)
      .def_ro("port", &Venue::port)
      .def_ro("served", &Venue::served);
  module.def(
      "post_offer",
      [](MaybeNumber world_size, const std::string& group, const StoreSet& set,
         const std::string& offer) {
        const StoreGet unused;
        Raise(WithoutGil([&] { return BoardOver(world_size, group, set, unused).Post(offer); }));
      },
      "world_size"_a.none(), "group"_a, "set"_a, "offer"_a);
  module.def(
      "await_offer",
      [](MaybeNumber world_size, const std::string& group, const StoreSet& set, const StoreGet& get,
         double timeout, MaybeNumber once_for) {
        return ValueOf(WithoutGil([&] {
          return BoardOver(world_size, group, set, get).Await(timeout, once_for, SignalRaised);
        }));
      },
      "world_size"_a.none(), "group"_a, "set"_a, "get"_a, "timeout"_a, "once_for"_a.none());
}

}  // namespace gradwire
