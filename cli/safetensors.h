#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <span>
#include <string>

#include "gradwire/base/float_buffer.h"
#include "gradwire/schema/extras.h"
#include "gradwire/schema/model.h"

// The safetensors format: the length of a JSON header in 8 bytes, the header, and raw tensors.
namespace gradwire::cli {

struct ModelFile {
  Model model;
  FloatBuffer values;                   // In the model's order.
  Extras extras;                        // Without an optimizer's state.
  std::set<std::string> left_out = {};  // Parameters that are not written.
};

// Takes every type that PyTorch has. Parameters become float32, and complex ones pairs of those in
// a last dimension. The metadata of WriteSafetensors says which tensors are buffers. Without it,
// they are the integers, the booleans and the running statistics of normalization layers.
Result<ModelFile> ReadSafetensors(const std::filesystem::path& path);

// Replaces `path` whole or not at all.
Status WriteSafetensors(const std::filesystem::path& path, const ModelFile& model,
                        const std::map<std::string, std::string>& metadata);

}  // namespace gradwire::cli
