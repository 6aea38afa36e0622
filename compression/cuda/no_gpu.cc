// Takes the place of gpu.cu in a build without the CUDA toolkit.

#include "gradwire/compression/cuda/device.h"

namespace gradwire::cuda {

bool HasCuda() { return false; }

Result<std::unique_ptr<Device>> OpenGpu(int /*index*/, Loan /*loan*/) {
  return Status(StatusCode::kUnavailable,
                "this gradwire was built without CUDA. Build it again with nvcc on PATH");
}

}  // namespace gradwire::cuda
