#pragma once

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
  std::vector<std::uint8_t> optimizer_state;   // In the trainer's own format.
  std::set<std::string>
      complex;  // Parameters whose last dimension is a real and an imaginary part.

  // Whether the model is more than its parameters' floats.
  [[nodiscard]] bool completes_model() const {
    return !buffers.empty() || !aliases.empty() || !complex.empty();
  }
};

// The size of one element of a Buffer's type, or 0 if there is no such type.
std::size_t ElementBytes(std::string_view type);

// In format 1, gradwire's optimizers gave their state as a ZIP archive of torch's, which holds
// code. A worker passes one on only from a job that the first release created.
inline bool IsArchive(std::span<const std::uint8_t> state) {
  return state.size() >= 2 && state[0] == 'P' && state[1] == 'K';
}

Status CheckExtras(const Extras& extras);

// Extras travel as if they were floats. docs/internals/formats.md has the format.
std::vector<float> PackExtras(const Extras& extras);
Result<Extras> UnpackExtras(std::span<const float> packed);

}  // namespace gradwire
