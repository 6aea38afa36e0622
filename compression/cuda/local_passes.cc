#include "gradwire/compression/cuda/local_passes.h"

namespace gradwire::cuda {

LocalPasses::LocalPasses(const Tiling& tiling, const Twin& weights, bool leads)
    : tiling_(tiling),
      weights_(weights),
      anchor_(tiling),
      pending_(tiling),
      chosen_(tiling.device(), tiling.tensors().size()),
      findings_(tiling.device(), tiling.tensors().size()) {
  if (leads) led_.emplace(tiling);
}

// The last pass may not have read its choice yet.
Result<LocalTensors> LocalPasses::Choose(Chosen tensors, Chosen second) {
  GRADWIRE_TRY(tiling_.device().Wait());
  std::ranges::fill(chosen_.host(), Choice::kNo);
  for (const std::size_t t : tensors) chosen_.host()[t] = Choice::kYes;
  for (const std::size_t t : second) chosen_.host()[t] = Choice::kBoth;
  chosen_.Upload();
  return LocalTensors{tiling_.tiles_on_device(), chosen_.on_device(), weights_.table(),
                      anchor_.table(), pending_.table()};
}

Status LocalPasses::Post(const Launch& launch) {
  tiling_.device().Run(launch, tiling_.tiles());
  return tiling_.device().Post();
}

Result<std::vector<std::size_t>> LocalPasses::Survey(Chosen tensors, Sign sign,
                                                     const Twin* pending) {
  Device& device = tiling_.device();
  GRADWIRE_LET(local, Choose(tensors));
  if (pending != nullptr) local.pending = pending->table();
  device.Clear(findings_.on_device(), findings_.host().size_bytes());
  device.Run(cuda::Survey{local, sign, findings_.on_device()}, tiling_.tiles());
  findings_.Download();
  GRADWIRE_TRY(device.Wait());
  std::vector<std::size_t> found(tensors.begin(), tensors.end());
  std::erase_if(found, [this](std::size_t t) { return findings_.host()[t] == 0; });
  return found;
}

Status LocalPasses::SetAside(Chosen tensors) {
  GRADWIRE_LET(local, Choose(tensors));
  return Post(cuda::SetAside{local});
}

Status LocalPasses::TakeChange(Chosen tensors, float ahead) {
  GRADWIRE_LET(local, Choose(tensors));
  return Post(cuda::TakeChange{local, ahead});
}

Status LocalPasses::Rebase(const Twin& replica, const Twin* residual, Chosen tensors,
                           Chosen sharing, float share, bool carries) {
  GRADWIRE_LET(local, Choose(tensors, sharing));
  return Post(
      cuda::Rebase{local, replica.table(), residual ? residual->table() : nullptr, share, carries});
}

Status LocalPasses::Lead(const Twin& replica, const Twin* residual, Chosen tensors, Chosen moved,
                         float ahead, float share) {
  GRADWIRE_LET(local, Choose(tensors, moved));
  const cuda::Rebase rebase{local, replica.table(), residual ? residual->table() : nullptr, share,
                            /*carries=*/false};
  return Post(cuda::Lead{rebase, ahead, led().table()});
}

void Fingerprinter::Queue(const Twin& values) {
  Device& device = tiling_.device();
  device.Clear(sums_.on_device(), tiling_.tensors().size() * sizeof(std::uint64_t));
  device.Run(Fingerprint{tiling_.tiles_on_device(), values.table(), sums_.on_device()},
             tiling_.tiles());
  sums_.Download();
}

Result<std::vector<std::uint32_t>> Fingerprinter::Of(const Twin& values) {
  Queue(values);
  return Finish();
}

Status Fingerprinter::Start(const Twin& values) {
  Queue(values);
  return tiling_.device().Post();
}

Result<std::vector<std::uint32_t>> Fingerprinter::Finish() {
  GRADWIRE_TRY(tiling_.device().Wait());
  return std::vector<std::uint32_t>(sums_.host().begin(), sums_.host().end());
}

}  // namespace gradwire::cuda
