// The part of gradwire._core that gradwire.quantize calls, and the names of the codecs' knobs.

#include <set>

#include "glue.h"
#include "gradwire/base/text.h"
#include "gradwire/compression/codecs/memory.h"
#include "gradwire/compression/codecs/quantizer.h"
#include "gradwire/compression/codecs/registry.h"

namespace gradwire {
namespace {

template <typename Element>
using ArrayOf = nb::ndarray<Element, nb::c_contig, nb::device::cpu>;

template <typename Source>
void QuantizeArray(const Quantizer& quantizer, const std::string& name,
                   const ArrayOf<const Source>& values, const Array& absmax,
                   const ArrayOf<std::uint8_t>& codes) {
  Raise(WithoutGil([&] {
    return quantizer.Quantize(SpanOf(values), SpanOf(absmax), SpanOf(codes)).Within(Quote(name));
  }));
}

void DequantizeArray(const Quantizer& quantizer, const std::string& name, const Input& book,
                     const Input& absmax, const ArrayOf<const std::uint8_t>& codes,
                     const Array& values) {
  Raise(WithoutGil([&] {
    return quantizer.Dequantize(SpanOf(book), SpanOf(absmax), SpanOf(codes), SpanOf(values))
        .Within(Quote(name));
  }));
}

std::vector<std::string> CodecNames() {
  std::vector<std::string> names;
  for (const CodecKind& kind : AllCodecs()) names.emplace_back(kind.name);
  return names;
}

std::vector<std::string> KnobNames() {
  std::set<std::string> names;
  const auto add = [&](auto kinds) {
    for (const auto& kind : kinds) {
      for (const Knob& knob : kind.knobs) names.emplace(knob.name);
    }
  };
  add(AllCodecs());
  add(AllMemories());
  return {names.begin(), names.end()};
}

}  // namespace

void BindCodecs(nb::module_& module) {
  using Q = const Quantizer&;
  module.def("codec_names", CodecNames);
  module.def("knob_names", KnobNames);
  nb::class_<Quantizer>(module, "Quantizer")
      .def_static("find", [](const std::string& type) { return ValueOf(Quantizer::Find(type)); })
      .def_prop_ro("name", [](Q q) { return std::string(q.name()); })
      .def_prop_ro("bits", &Quantizer::bits)
      .def_prop_ro("book", [](Q q) { return std::vector(q.book().begin(), q.book().end()); })
      .def("absmax_count", &Quantizer::AbsmaxCount)
      .def("code_bytes", &Quantizer::CodeBytes)
      .def("quantize_floats", QuantizeArray<float>, "name"_a, "values"_a.noconvert(),
           "absmax"_a.noconvert(), "codes"_a.noconvert())
      .def("quantize_doubles", QuantizeArray<double>, "name"_a, "values"_a.noconvert(),
           "absmax"_a.noconvert(), "codes"_a.noconvert())
      .def("dequantize", DequantizeArray, "name"_a, "book"_a.noconvert(), "absmax"_a.noconvert(),
           "codes"_a.noconvert(), "values"_a.noconvert());
}

}  // namespace gradwire
