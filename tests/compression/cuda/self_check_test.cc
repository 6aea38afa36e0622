#include "gradwire/compression/cuda/self_check.h"

#include "gradwire/compression/codecs/parts/arithmetic.h"
#include "tests/support/devices.h"
#include "tests/support/status_matchers.h"

namespace gradwire::testing {
namespace {

// An emulator with one kind of kernel that never runs, or with room for only so many allocations.
class FaultyDevice final : public cuda::Device {
 public:
  FaultyDevice(std::size_t broken_kernel, int allocations)
      : broken_(broken_kernel), allocations_(allocations) {}

  void* Allocate(std::size_t bytes) override { return inner_->Allocate(Asked(bytes)); }
  void* AllocatePinned(std::size_t bytes) override { return inner_->AllocatePinned(Asked(bytes)); }
  void Copy(void* to, const void* from, std::size_t bytes) override {
    inner_->Copy(to, from, bytes);
  }
  void Clear(void* memory, std::size_t bytes) override { inner_->Clear(memory, bytes); }
  void Run(const cuda::Launch& launch, std::size_t teams) override {
    if (launch.index() != broken_) inner_->Run(launch, teams);
  }
  Status Wait() override { return inner_->Wait(); }
  Status Post() override { return inner_->Post(); }
  std::unique_ptr<Device> Beside() override { return inner_->Beside(); }
  [[nodiscard]] bool ok() const override { return inner_->ok(); }
  [[nodiscard]] std::string name() const override { return "a faulty device"; }

 private:
  std::size_t Asked(std::size_t bytes) { return allocations_-- > 0 ? bytes : SIZE_MAX / 2; }

  std::unique_ptr<cuda::Device> inner_ = cuda::OpenEmulator();
  std::size_t broken_;
  int allocations_;
};

using SelfCheck = OnEachDevice;
INSTANTIATE_ON_EACH_DEVICE(SelfCheck);

TEST_P(SelfCheck, Passes) { EXPECT_OK(cuda::CompareWithEmulator(*device_, cuda::FirstUseTrial())); }

// The emulator would only be compared with itself.
using GpuCheck = OnEachDevice;
INSTANTIATE_TEST_SUITE_P(, GpuCheck, ::testing::Values(0), [](const auto&) { return "Gpu"; });

TEST_P(GpuCheck, PassesOnAwkwardModels) {
  using enum cuda::Texture;
  std::vector<std::uint32_t> small(700);
  for (std::uint32_t t = 0; t < small.size(); ++t) small[t] = 1 + Dice().At(t) % 300;
  const std::vector all = {kZero, kMostlyZero, kTied, kTied, kTiny, kSmooth, kHeavyTailed};
  for (const cuda::Trial& trial : std::vector<cuda::Trial>{
           {{1, 2, 15, 16, 17, 0, 255, 257, 4095, 4096, 4097, 65'535, 65'536, 65'537}, all},
           {small, all, 1},
           {{1'000'003, 77}, {kTied, kZero, kTied}, 2},
           {{100'001, 5000, 5000}, {kTiny, kTiny}, 3}}) {
    EXPECT_OK(cuda::CompareWithEmulator(*device_, trial)) << "trial " << trial.seed;
  }
}

TEST(FaultyDevices, AreCaughtByTheCheckAtFirstUse) {
  using namespace cuda;
  for (const Launch& kernel :
       {Launch(Inspect()), Launch(SumSquares()), Launch(CountDigit()), Launch(RationTies()),
        Launch(CodeBuckets()), Launch(ApplyPatches()), Launch(Survey()), Launch(SetAside()),
        Launch(TakeChange()), Launch(Rebase()), Launch(Lead()), Launch(Fingerprint())}) {
    FaultyDevice device(kernel.index(), INT_MAX);
    const Status status = CompareWithEmulator(device, FirstUseTrial());
    EXPECT_EQ(status.code(), StatusCode::kMismatch) << "kernel " << kernel.index();
    EXPECT_THAT(status.message(),
                ::testing::HasSubstr("on a faulty device gradwire's kernels differ"));
  }
}

TEST(FaultyDevices, ThatRunOutOfMemoryAnywhereGiveAnError) {
  int allocations = 0;
  for (;; ++allocations) {
    FaultyDevice device(SIZE_MAX, allocations);
    const Status status = cuda::CompareWithEmulator(device, {{100, 7}, {cuda::Texture::kSmooth}});
    if (status.ok()) break;
    ASSERT_THAT(status.message(), ::testing::HasSubstr("could not allocate"));
  }
  EXPECT_GT(allocations, 50);
}

TEST(Gpus, ThatAreNotThereGiveAnErrorWithARemedy) {
  const Status status = cuda::OpenCheckedGpu(100, {}).status();
  EXPECT_EQ(status.code(), StatusCode::kUnavailable);
  EXPECT_THAT(status.message(),
              ::testing::HasSubstr(cuda::HasCuda() ? "set on_device to false" : "with nvcc"));
}

}  // namespace
}  // namespace gradwire::testing
