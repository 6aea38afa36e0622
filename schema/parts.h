#pragma once

#include <cstdint>
#include <vector>

#include "gradwire/schema/job_generated.h"
#include "gradwire/schema/layout.h"
#include "gradwire/schema/stretch.h"

// Several processes may be one rank, so that none holds the whole model. Each is a *part*, with
// some of the job's blocks. The job's layout stays as it is, so ranks may differ in their parts.
namespace gradwire {

// For each of all the model's `blocks`, its part. A part has neighbouring blocks of each tensor, as
// FSDP has neighbouring rows, and about as many as every other part. This is part of the protocol.
std::vector<std::uint32_t> OwnersOf(const std::vector<Block>& blocks, std::uint32_t parts);

// A part as a model of its own, with the same tensors. Its blocks are the job's, numbered anew.
struct ModelPart {
  static Result<ModelPart> Cut(const Model& whole, std::uint32_t shards, wire::Part part);

  Model model;
  std::vector<Share> shares;
};

// By part and tensor. There are `most` parts, or one for each block if those are fewer.
Result<std::vector<std::vector<Stretch>>> StretchesOf(const Model& whole, std::uint32_t shards,
                                                      std::uint32_t most);

// Why a job with these settings needs each rank to hold whole tensors. Empty if it does not.
std::string ObstacleToParts(const wire::SettingsT& settings);

}  // namespace gradwire
