#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>

#include "gradwire/base/float_buffer.h"
#include "gradwire/schema/extras.h"
#include "gradwire/schema/model.h"

// The safetensors format: the length of a JSON header in 8 bytes, the header, and raw tensors.
namespace gradwire::cli {

struct ModelFile {
  Model model;
  FloatBuffer values;  // In the model's order.
  Extras extras;       // Without an optimizer's state.
};

// Takes float32, float16 and bfloat16 tensors, which float32 holds exactly. All are parameters
// unless the metadata of WriteSafetensors says otherwise.
Result<ModelFile> ReadSafetensors(const std::filesystem::path& path);

// Replaces `path` whole or not at all.
Status WriteSafetensors(const std::filesystem::path& path, const ModelFile& model,
                        const std::map<std::string, std::string>& metadata);

}  // namespace gradwire::cli
