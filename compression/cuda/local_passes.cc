#include "gradwire/compression/cuda/local_passes.h"

namespace gradwire::cuda {

LocalPasses::LocalPasses(const Tiling& tiling, const Twin& weights)
    : tiling_(tiling),
      weights_(weights),
      anchor_(tiling),
      pending_(tiling),
      chosen_(tiling.device(), tiling.tensors().size()),
      findings_(tiling.device(), tiling.tensors().size()) {}

template <typename Kernel, typename... Rest>
Status LocalPasses::Run(Chosen tensors, Rest... rest) {
  Device& device = tiling_.device();
  if (!device.ok()) return device.Wait();
  std::ranges::fill(chosen_.host(), 0);
  for (const std::size_t t : tensors) chosen_.host()[t] = 1;
  chosen_.Upload();
  const LocalTensors local{tiling_.tiles_on_device(), chosen_.on_device(), weights_.table(),
                           anchor_.table(), pending_.table()};
  device.Run(Kernel{local, rest...}, tiling_.tiles());
  if (std::is_same_v<Kernel, cuda::Survey>) findings_.Download();
  return device.Wait();
}

Result<std::vector<std::uint32_t>> LocalPasses::Survey(Chosen tensors) {
  tiling_.device().Clear(findings_.on_device(), tiling_.tensors().size() * sizeof(std::uint32_t));
  GRADWIRE_TRY(Run<cuda::Survey>(tensors, findings_.on_device()));
  return std::vector(findings_.host().begin(), findings_.host().end());
}

Status LocalPasses::SetAside(Chosen tensors) { return Run<cuda::SetAside>(tensors); }

Status LocalPasses::TakeChange(Chosen tensors, float ahead) {
  return Run<cuda::TakeChange>(tensors, ahead);
}

Status LocalPasses::Rebase(const Twin& replica, const Twin* residual, Chosen sharing, float share) {
  return Run<cuda::Rebase>(sharing, replica.table(), residual ? residual->table() : nullptr, share);
}

Result<std::vector<std::uint32_t>> Fingerprinter::Of(const Twin& values) {
  Device& device = tiling_.device();
  device.Clear(sums_.on_device(), tiling_.tensors().size() * sizeof(std::uint64_t));
  device.Run(Fingerprint{tiling_.tiles_on_device(), values.table(), sums_.on_device()},
             tiling_.tiles());
  sums_.Download();
  GRADWIRE_TRY(device.Wait());
  return std::vector<std::uint32_t>(sums_.host().begin(), sums_.host().end());
}

}  // namespace gradwire::cuda
