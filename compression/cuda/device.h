#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "gradwire/base/status.h"
#include "gradwire/compression/cuda/launches.h"

namespace gradwire::cuda {

// Memory and a queue of work. Use it from one thread at a time.
//
// Work runs in order, and has ended when Wait returns. Host memory that it reads or writes must be
// left alone until then. The first error is final: later calls do nothing, and Wait repeats it.
// Wait or Post must follow any work before the thread goes back to the trainer.
class Device {
 public:
  // Frees all that was allocated. Nothing is freed earlier, as that would stall the whole device.
  virtual ~Device() = default;

  // Null after an error. Kernels can use both kinds, and the host only the pinned.
  virtual void* Allocate(std::size_t bytes) = 0;
  virtual void* AllocatePinned(std::size_t bytes) = 0;

  // Says that the trainer will use the allocation that holds `memory`. A GPU need not know.
  virtual void Lend(const void* /*memory*/) {}

  // Either end of a copy may be on the host.
  virtual void Copy(void* to, const void* from, std::size_t bytes) = 0;
  virtual void Clear(void* memory, std::size_t bytes) = 0;
  virtual void Run(const Launch& launch, std::size_t teams) = 0;
  virtual Status Wait() = 0;

  // Does not wait. The work so far comes before whatever the trainer queues next, and before all
  // later work of this queue and of those beside it.
  virtual Status Post() = 0;

  // A queue for another thread, whose work runs while the trainer's does. Each can use the other's
  // memory. It must be destroyed first.
  virtual std::unique_ptr<Device> Beside() = 0;

  [[nodiscard]] virtual bool ok() const = 0;
  [[nodiscard]] virtual std::string name() const = 0;
};

// What a trainer lends to a device.
struct Loan {
  // Gives a cudaStream_t, for the first work after each Wait or Post. Unset: the default stream.
  std::function<void*()> stream;
  // Gives so many bytes on the device, or null. Unset: the device allocates for itself.
  std::function<std::shared_ptr<void>(std::size_t)> allocate;
  bool always_waits = false;  // The trainer's work is on another stream, so Post must wait too.
};

// Whether this build has the kernels for a GPU.
bool HasCuda();

Result<std::unique_ptr<Device>> OpenGpu(int index, Loan loan);

// Runs the kernels' source on the calling thread: slowly, and with the bits that a GPU must give.
std::unique_ptr<Device> OpenEmulator(Loan loan = {});

}  // namespace gradwire::cuda
