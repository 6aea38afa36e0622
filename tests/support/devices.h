#pragma once

#include <gtest/gtest.h>

#include "gradwire/compression/cuda/device.h"
#include "gradwire/ps_worker/options.h"

namespace gradwire::testing {

// A test that runs on the emulator, and on the first GPU if there is one.
class OnEachDevice : public ::testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    auto opened = GetParam() == DeviceOptions::kEmulated ? cuda::OpenEmulator()
                                                         : cuda::OpenGpu(GetParam(), {});
    if (!opened.ok()) GTEST_SKIP() << opened.status().message();
    device_ = std::move(*opened);
  }

  std::unique_ptr<cuda::Device> device_;
};

#define INSTANTIATE_ON_EACH_DEVICE(suite)                                           \
  INSTANTIATE_TEST_SUITE_P(, suite, ::testing::Values(DeviceOptions::kEmulated, 0), \
                           [](const auto& each) { return each.param == 0 ? "Gpu" : "Emulator"; })

}  // namespace gradwire::testing
