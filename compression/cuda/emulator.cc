#include <sys/mman.h>
#include <unistd.h>

#include <cfenv>
#include <vector>

#include "gradwire/base/text.h"
#include "gradwire/compression/cuda/device.h"
#include "gradwire/compression/cuda/kernels/all.h"

namespace gradwire::cuda {
namespace {

// It is as strict as it can cheaply be, so that mistakes show without a GPU. Work is put off until
// Wait. Memory starts as junk and ends at a page that faults, and the host cannot touch the
// device's.
class Emulator final : public Device {
 public:
  ~Emulator() override {
    for (const Mapping& each : mappings_) munmap(each.start, each.bytes + page_);
  }

  void* Allocate(std::size_t bytes) override { return Map(bytes, /*open=*/false); }
  void* AllocatePinned(std::size_t bytes) override { return Map(bytes, /*open=*/true); }

  void Lend(const void* memory) override {
    for (Mapping& each : mappings_) {
      if (memory < each.start || memory >= each.start + each.bytes) continue;
      each.open = true;
      mprotect(each.start, each.bytes, PROT_READ | PROT_WRITE);
    }
  }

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
    if (queue.empty() || !ok()) return status_;
    std::fenv_t callers{};
    std::fegetenv(&callers);
    std::fesetenv(FE_DFL_ENV);
    Protect(PROT_READ | PROT_WRITE);
    for (const std::function<void()>& work : queue) work();
    Protect(PROT_NONE);
    std::fesetenv(&callers);
    return status_;
  }

  [[nodiscard]] bool ok() const override { return status_.ok(); }
  [[nodiscard]] std::string name() const override { return "the emulated device"; }

 private:
  struct Mapping {
    char* start;
    std::size_t bytes;
    bool open;  // To the host.
  };

  void* Map(std::size_t wanted, bool open) {
    if (!ok()) return nullptr;
    const std::size_t bytes = (wanted + page_ - 1) / page_ * page_;
    void* const memory =
        mmap(nullptr, bytes + page_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED || mprotect(memory, bytes, PROT_READ | PROT_WRITE) != 0) {
      if (memory != MAP_FAILED) munmap(memory, bytes + page_);
      status_ = Error(StatusCode::kUnavailable, name(), " could not allocate ", wanted, " bytes");
      return nullptr;
    }
    std::memset(memory, 0xff, bytes);
    if (!open) mprotect(memory, bytes, PROT_NONE);
    mappings_.push_back({static_cast<char*>(memory), bytes, open});
    return mappings_.back().start + bytes - wanted;
  }

  void Protect(int access) const {
    for (const Mapping& each : mappings_) {
      if (!each.open) mprotect(each.start, each.bytes, access);
    }
  }

  const std::size_t page_ = sysconf(_SC_PAGESIZE);
  std::vector<Mapping> mappings_;
  std::vector<std::function<void()>> queue_;
  Status status_;
};

}  // namespace

std::unique_ptr<Device> OpenEmulator() { return std::make_unique<Emulator>(); }

}  // namespace gradwire::cuda
