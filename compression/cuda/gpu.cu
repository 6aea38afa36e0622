#include <cuda.h>
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <vector>

#include "gradwire/base/text.h"
#include "gradwire/compression/cuda/device.h"
#include "gradwire/compression/cuda/kernels/all.h"

namespace gradwire::cuda {
namespace {

template <typename Arguments>
__global__ void __launch_bounds__(kLanes) Kernel(const Arguments arguments) {
  Team team;
  Run(arguments, team);
}

// The runtime has loaded the driver by the time that it has opened a device.
template <typename Function>
Function* InDriver(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  GRADWIRE_CHECK(driver != nullptr);
  return reinterpret_cast<Function*>(dlsym(driver, name));
}

class Gpu final : public Device {
 public:
  // With a `parent` it is the queue beside that.
  Gpu(int index, Loan loan, const Gpu* parent)
      : index_(index), loan_(std::move(loan)), parent_(parent) {
    cudaDeviceProp properties{};
    if (!Check(cudaGetDeviceProperties(&properties, index), "be opened")) return;
    name_ = Cat(name_, " (", properties.name, ")");
    get_context_ = InDriver<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
    set_context_ = InDriver<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
    Enter();
    Check(cudaEventCreateWithFlags(&posted_, cudaEventDisableTiming), "be opened");
    // The other ranks wait for this work. CUDA takes a priority out of range for the highest.
    if (parent != nullptr)
      Check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, -100), "be opened");
    Leave();
  }

  ~Gpu() override {
    if (posted_ == nullptr) return;
    std::ignore = Wait();
    Enter();
    on_device_.clear();
    for (void* const memory : pinned_) cudaFreeHost(memory);
    if (parent_ != nullptr) cudaStreamDestroy(stream_);
    cudaEventDestroy(posted_);
    Leave();
  }

  // A trainer's allocator may give memory that work on one of its streams is still using.
  void* Allocate(std::size_t bytes) override {
    if (!Begin()) return nullptr;
    std::shared_ptr<void> memory;
    if (loan_.allocate) {
      memory = loan_.allocate(bytes);
    } else if (void* own = nullptr; cudaMalloc(&own, bytes) == cudaSuccess) {
      memory.reset(own, cudaFree);
    }
    const cudaError_t error = memory ? cudaDeviceSynchronize() : cudaErrorMemoryAllocation;
    if (!Check(error, Cat("allocate ", bytes, " bytes"))) return nullptr;
    return on_device_.emplace_back(std::move(memory)).get();
  }

  // With unified addressing, which all 64-bit Linux has, kernels use the host's pointer.
  void* AllocatePinned(std::size_t bytes) override {
    void* memory = nullptr;
    if (!Begin()) return nullptr;
    if (!Check(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped), Cat("pin ", bytes, " bytes"))) {
      return nullptr;
    }
    return pinned_.emplace_back(memory);
  }

  void Copy(void* to, const void* from, std::size_t bytes) override {
    if (bytes == 0 || !Begin()) return;
    Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "copy");
  }

  void Clear(void* memory, std::size_t bytes) override {
    if (bytes > 0 && Begin()) Check(cudaMemsetAsync(memory, 0, bytes, stream_), "clear memory");
  }

  void Run(const Launch& launch, std::size_t teams) override {
    if (teams == 0 || !Begin()) return;
    const auto start = [&]<typename Arguments>(const Arguments& arguments) {
      Kernel<Arguments><<<static_cast<unsigned>(teams), kLanes, 0, stream_>>>(arguments);
    };
    std::visit(start, launch);
    Check(cudaGetLastError(), "start a kernel");
  }

  Status Wait() override {
    const bool unfinished = std::exchange(unfinished_, false);
    if (std::exchange(begun_, false)) {
      Check(cudaStreamSynchronize(stream_), "finish its work");
    } else if (unfinished) {
      Enter();  // The trainer may have destroyed its stream by now.
      Check(cudaEventSynchronize(posted_), "finish its work");
    } else {
      return status_;
    }
    Leave();
    return status_;
  }

  Status Post() override {
    if (loan_.always_waits) return Wait();
    if (!std::exchange(begun_, false)) return status_;
    unfinished_ = Check(cudaEventRecord(posted_, stream_), "queue its work");
    Leave();
    return status_;
  }

  std::unique_ptr<Device> Beside() override {
    return std::make_unique<Gpu>(index_, Loan{.allocate = loan_.allocate}, this);
  }

  [[nodiscard]] bool ok() const override { return status_.ok(); }
  [[nodiscard]] std::string name() const override { return name_; }

 private:
  bool Begin() {
    if (ok() && !std::exchange(begun_, true)) {
      if (loan_.stream) stream_ = static_cast<cudaStream_t>(loan_.stream());
      Enter();
      Check(cudaStreamWaitEvent(stream_, (parent_ ? parent_ : this)->posted_), "queue its work");
    }
    return ok();
  }

  // The thread's current context is the trainer's too. To go back by cudaSetDevice would make one
  // on device 0 for a trainer that has never chosen a device. Without the relaxed mode, a wait on
  // this thread would spoil a graph that the trainer is capturing on another.
  void Enter() {
    Check(get_context_(&previous_), "be opened");
    Check(cudaSetDevice(index_), "be opened");
    Check(cudaThreadExchangeStreamCaptureMode(&capture_mode_), "be opened");
  }

  void Leave() {
    Check(cudaThreadExchangeStreamCaptureMode(&capture_mode_), "be left");
    Check(set_context_(previous_), "be left");
  }

  // The runtime's errors have the driver's numbers.
  bool Check(CUresult error, std::string_view action) {
    return Check(static_cast<cudaError_t>(error), action);
  }

  bool Check(cudaError_t error, std::string_view action) {
    if (error == cudaSuccess) return true;
    cudaGetLastError();  // Or another worker's next launch would seem to have failed.
    if (!ok()) return false;
    status_ = Error(StatusCode::kUnavailable, name_, " could not ", action, ": ",
                    cudaGetErrorString(error), ". gradwire was built with CUDA ",
                    CUDART_VERSION / 1000, ". To compress on the host, set on_device to false");
    return false;
  }

  int index_;
  Loan loan_;
  const Gpu* parent_;
  std::string name_ = Cat("CUDA device ", index_);
  cudaStream_t stream_ = nullptr;
  decltype(&cuCtxGetCurrent) get_context_ = nullptr;
  decltype(&cuCtxSetCurrent) set_context_ = nullptr;
  CUcontext previous_ = nullptr;
  cudaStreamCaptureMode capture_mode_ = cudaStreamCaptureModeRelaxed;
  cudaEvent_t posted_ = nullptr;
  bool begun_ = false;
  bool unfinished_ = false;  // Work has been posted since the last Wait.
  Status status_;
  std::vector<std::shared_ptr<void>> on_device_;
  std::vector<void*> pinned_;
};

}  // namespace

bool HasCuda() { return true; }

Result<std::unique_ptr<Device>> OpenGpu(int index, Loan loan) {
  std::unique_ptr<Device> gpu = std::make_unique<Gpu>(index, std::move(loan), nullptr);
  GRADWIRE_TRY(gpu->Wait());
  return {std::move(gpu)};
}

}  // namespace gradwire::cuda
