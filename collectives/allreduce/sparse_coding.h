#pragma once

#include <array>

#include "gradwire/collectives/plan/floats.h"

// docs/internals/formats.md describes the bytes.
namespace gradwire::collectives {

enum class SparseCoding { kIndexPairs, kRunLength };
inline constexpr std::array<std::string_view, 2> kSparseCodingNames = {"index-pairs", "run-length"};

// Some elements of a vector.
struct Sparse {
  std::size_t size = 0;
  std::vector<std::uint32_t> indices;  // Ascending.
  Floats values;

  [[nodiscard]] Bytes Encode(SparseCoding coding) const;

  // Accepts any bytes. On success all indices are below `size` and all values are finite.
  static Result<Sparse> Decode(SparseCoding coding, ByteView bytes, std::size_t size);

  void AddTo(std::span<float> vector) const;
};

}  // namespace gradwire::collectives
