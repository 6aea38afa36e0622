#include <sys/mman.h>
#include <unistd.h>

#include <cfenv>
#include <mutex>
#include <vector>

#include "gradwire/base/text.h"
#include "gradwire/compression/cuda/device.h"
#include "gradwire/compression/cuda/kernels/all.h"

namespace gradwire::cuda {
namespace {

// An emulated device's memory, which its queues share. It starts as junk and ends at a page that
// faults, and the host cannot touch what is the device's alone.
class GuardedMemory {
 public:
  ~GuardedMemory() {
    for (const Mapping& each : mappings_) munmap(each.start, each.bytes + page_);
  }

  void* Map(std::size_t wanted, bool open) {
    const std::lock_guard lock(mutex_);
    const std::size_t bytes = (wanted + page_ - 1) / page_ * page_;
    void* const memory =
        mmap(nullptr, bytes + page_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED || mprotect(memory, bytes, PROT_READ | PROT_WRITE) != 0) {
      if (memory != MAP_FAILED) munmap(memory, bytes + page_);
      return nullptr;
    }
    std::memset(memory, 0xff, bytes);
    if (!open) mprotect(memory, bytes, PROT_NONE);
    mappings_.push_back({static_cast<char*>(memory), bytes, open});
    return mappings_.back().start + bytes - wanted;
  }

  void Open(const void* memory) {
    const std::lock_guard lock(mutex_);
    for (Mapping& each : mappings_) {
      if (memory < each.start || memory >= each.start + each.bytes) continue;
      each.open = true;
      mprotect(each.start, each.bytes, PROT_READ | PROT_WRITE);
    }
  }

  void RunAsDevice(const std::vector<std::function<void()>>& queue) {
    const std::lock_guard lock(mutex_);
    std::fenv_t callers{};
    std::fegetenv(&callers);
    std::fesetenv(FE_DFL_ENV);
    Protect(PROT_READ | PROT_WRITE);
    for (const std::function<void()>& work : queue) work();
    Protect(PROT_NONE);
    std::fesetenv(&callers);
  }

 private:
  struct Mapping {
    char* start;
    std::size_t bytes;
    bool open;  // To the host.
  };

  void Protect(int access) const {
    for (const Mapping& each : mappings_) {
      if (!each.open) mprotect(each.start, each.bytes, access);
    }
  }

  const std::size_t page_ = sysconf(_SC_PAGESIZE);
  std::mutex mutex_;
  std::vector<Mapping> mappings_;
};

// It is as strict as it can cheaply be, so that mistakes show without a GPU: work is put off until
// Wait or Post.
class Emulator final : public Device {
 public:
  Emulator(Loan loan, std::shared_ptr<GuardedMemory> memory)
      : loan_(std::move(loan)), memory_(std::move(memory)) {}

  void* Allocate(std::size_t bytes) override {
    if (!ok()) return nullptr;
    if (!loan_.allocate) return Checked(memory_->Map(bytes, /*open=*/false), bytes);
    void* const memory = Checked(borrowed_.emplace_back(loan_.allocate(bytes)).get(), bytes);
    return memory == nullptr ? nullptr : std::memset(memory, 0xff, bytes);
  }

  void* AllocatePinned(std::size_t bytes) override {
    return ok() ? Checked(memory_->Map(bytes, /*open=*/true), bytes) : nullptr;
  }

  void Lend(const void* memory) override { memory_->Open(memory); }

  void Copy(void* to, const void* from, std::size_t bytes) override {
    if (bytes > 0) queue_.emplace_back([=] { std::memcpy(to, from, bytes); });
  }

  void Clear(void* memory, std::size_t bytes) override {
    if (bytes > 0) queue_.emplace_back([=] { std::memset(memory, 0, bytes); });
  }

  void Run(const Launch& launch, std::size_t teams) override {
    queue_.emplace_back([=] {
      for (std::size_t index = teams; index-- > 0;) {
        Team team(static_cast<std::uint32_t>(index));
        std::visit([&](const auto& arguments) { cuda::Run(arguments, team); }, launch);
      }
    });
  }

  Status Wait() override {
    const std::vector<std::function<void()>> queue = std::exchange(queue_, {});
    if (!queue.empty() && ok()) memory_->RunAsDevice(queue);
    return status_;
  }

  // The trainer's own work runs at once, so this must too.
  Status Post() override { return Wait(); }

  std::unique_ptr<Device> Beside() override { return std::make_unique<Emulator>(loan_, memory_); }

  [[nodiscard]] bool ok() const override { return status_.ok(); }
  [[nodiscard]] std::string name() const override { return "the emulated device"; }

 private:
  void* Checked(void* memory, std::size_t bytes) {
    if (memory == nullptr)
      status_ = Error(StatusCode::kUnavailable, name(), " could not allocate ", bytes, " bytes");
    return memory;
  }

  Loan loan_;
  std::shared_ptr<GuardedMemory> memory_;
  std::vector<std::shared_ptr<void>> borrowed_;
  std::vector<std::function<void()>> queue_;
  Status status_;
};

}  // namespace

std::unique_ptr<Device> OpenEmulator(Loan loan) {
  return std::make_unique<Emulator>(std::move(loan), std::make_shared<GuardedMemory>());
}

}  // namespace gradwire::cuda
