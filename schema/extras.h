#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "gradwire/base/status.h"

namespace gradwire {

// An array of the model that is not trained, such as BatchNorm's statistics.
struct Buffer {
  std::string name;
  // As in safetensors: F32 or F64, which are averaged; or an integer, BOOL or C64.
  std::string type;
  std::vector<std::int64_t> shape;
  std::vector<std::uint8_t> bytes;
};

// What a trainer has besides its parameters.
struct Extras {
  std::vector<Buffer> buffers;
  std::map<std::string, std::string> aliases;  // Other names of tied parameters and buffers.
  std::vector<std::uint8_t> optimizer_state;   // See IsPlainState.
  std::set<std::string>
      complex;  // Parameters whose last dimension is a real and an imaginary part.

  // Whether the model is more than its parameters' floats.
  [[nodiscard]] bool completes_model() const {
    return !buffers.empty() || !aliases.empty() || !complex.empty();
  }
};

// The size of one element of a Buffer's type, or 0 if there is no such type.
std::size_t ElementBytes(std::string_view type);

// An optimizer's state begins with this, and is then only JSON and numbers. Format 1 had an archive
// of torch's. docs/internals/formats.md has both.
inline constexpr std::string_view kPlainStateMark = "gwstate2";

inline bool IsPlainState(std::span<const std::uint8_t> state) {
  return state.size() >= kPlainStateMark.size() &&
         std::equal(kPlainStateMark.begin(), kPlainStateMark.end(), state.begin());
}

Status CheckExtras(const Extras& extras);

// Extras travel as if they were floats. docs/internals/formats.md has the format.
std::vector<float> PackExtras(const Extras& extras);
Result<Extras> UnpackExtras(std::span<const float> packed);

}  // namespace gradwire
