#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <span>

#include "gradwire/ps_worker/options.h"

// What the files of gradwire._core share: errors, arrays, the GIL, and calls back into Python.
namespace gradwire {

namespace nb = nanobind;
using namespace nb::literals;

using Array = nb::ndarray<float, nb::c_contig, nb::device::cpu>;
using Input = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;
using Shape = std::vector<std::int64_t>;
using PackedBuffer = std::tuple<std::string, std::string, Shape, nb::bytes>;
using PackedExtras = std::tuple<std::vector<PackedBuffer>, std::map<std::string, std::string>,
                                std::vector<std::string>, nb::bytes>;
using Reader = nb::typed<nb::callable, PackedExtras(bool)>;
using Writer = nb::typed<nb::callable, void(PackedExtras, bool)>;

// By StatusCode. They are in gradwire.errors.
inline constexpr std::array kErrorClasses = {"Error",         "InvalidArgumentError",
                                             "MismatchError", "NotFiniteError",
                                             "Error",         "UnavailableError",
                                             "LimitError",    "DeniedError",
                                             "FencedError",   "Error",
                                             "Error"};

inline void Raise(const Status& status) {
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

template <typename T>
T ValueOf(Result<T> result) {
  Raise(result.status());
  return std::move(*result);
}

inline std::vector<std::uint8_t> BytesOf(const nb::bytes& bytes) {
  const auto* const data = static_cast<const std::uint8_t*>(bytes.data());
  return {data, data + bytes.size()};
}

// An exception must not unwind the worker. It stays pending, and Raise passes it on.
template <typename Call>
auto CallPython(const Call& call) -> decltype(call()) {
  const nb::gil_scoped_acquire acquired;
  try {
    return call();
  } catch (nb::python_error& error) {
    error.restore();
    return Status(StatusCode::kCancelled, "the trainer's buffers or optimizer raised an error");
  }
}

inline ExtrasAccess AccessThrough(nb::handle reader, nb::handle writer) {
  const auto read = [reader](bool whole) -> Result<Extras> {
    const auto [buffers, aliases, complex, optimizer_state] = nb::cast<PackedExtras>(reader(whole));
    Extras extras{{}, aliases, BytesOf(optimizer_state), {complex.begin(), complex.end()}};
    for (const auto& [name, type, shape, bytes] : buffers)
      extras.buffers.push_back({name, type, shape, BytesOf(bytes)});
    return extras;
  };
  const auto write = [writer](const Extras& extras, bool whole) {
    const auto pack = [](const auto& bytes) { return nb::bytes(bytes.data(), bytes.size()); };
    std::vector<PackedBuffer> buffers;
    buffers.reserve(extras.buffers.size());
    for (const Buffer& b : extras.buffers)
      buffers.emplace_back(b.name, b.type, b.shape, pack(b.bytes));
    writer(PackedExtras(buffers, extras.aliases, {}, pack(extras.optimizer_state)), whole);
    return Status();
  };
  return {[read](bool whole) { return CallPython([&] { return read(whole); }); },
          [write](const Extras& extras, bool whole) {
            return CallPython([&] { return write(extras, whole); });
          }};
}

// For WorkerOptions::interrupted.
inline bool SignalRaised() {
  const nb::gil_scoped_acquire acquired;
  return PyErr_CheckSignals() != 0;
}

void BindCodecs(nb::module_& module);
void BindFederation(nb::module_& module);
void BindLaunch(nb::module_& module);
void BindCollectives(nb::module_& module);

}  // namespace gradwire
