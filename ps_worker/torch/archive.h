#pragma once

#include <torch/serialize/archive.h>

#include <vector>

#include "gradwire/ps_worker/types.h"
#include "gradwire/schema/extras.h"

// A worker's state in a LibTorch archive. docs/internals/storage.md lists the fields.
namespace gradwire {

struct SavedWorker {
  WorkerState state;
  std::vector<Buffer> buffers;
  std::size_t groups = 0;
  std::vector<torch::Tensor> arrays;  // Once read, what `state` points into.
};

void WriteArchive(const SavedWorker& saved, torch::serialize::OutputArchive& archive);
Result<SavedWorker> ReadArchive(torch::serialize::InputArchive& archive);

}  // namespace gradwire
