#pragma once

#include <cstdint>
#include <vector>

#include "gradwire/compression/cuda/device.h"

namespace gradwire::cuda {

enum class Texture { kSmooth, kTied, kMostlyZero, kZero, kHeavyTailed, kTiny };

// A value of that texture, from a random number.
float Draw(Texture texture, std::uint32_t draw);

// A made-up model and its gradients. Its tensors take turns at being float32, float16 and bfloat16.
struct Trial {
  std::vector<std::uint32_t> sizes;
  std::vector<Texture> textures;  // One for each step.
  std::uint64_t seed = 0;
};

// Runs every kernel on `device` and on the emulator, and names the first result whose bits differ.
Status CompareWithEmulator(Device& device, const Trial& trial);

Trial FirstUseTrial();

// OpenGpu. The first time for each GPU, it compares on that small trial.
Result<std::unique_ptr<Device>> OpenCheckedGpu(int index, const Loan& loan);

}  // namespace gradwire::cuda
