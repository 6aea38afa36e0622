#pragma once

#include <torch/nn/module.h>

#include <span>
#include <string>
#include <vector>

#include "gradwire/ps_worker/options.h"
#include "gradwire/ps_worker/types.h"

namespace gradwire {

// The tensor as contiguous float32 on `device`: a view if it already is, and otherwise a copy.
torch::Tensor Plain(const torch::Tensor& tensor, torch::Device device = torch::kCPU);
std::span<float> SpanOf(const torch::Tensor& plain);

// A module's parameters and buffers as the worker sees them.
class Mirror {
 public:
  // Three forms of one parameter, which usually are one piece of memory.
  struct Slot {
    std::string name;
    torch::Tensor parameter;
    torch::Tensor master;   // Float32, since a narrower float would round small steps away.
    torch::Tensor replica;  // The worker's: also contiguous, and on device().
    const void* memory = nullptr;
    std::int64_t version = 0;
    bool always_frozen = false;
  };

  // With `stepped_here` an optimizer needs the masters, so they stay on their devices.
  static Result<Mirror> Of(const torch::nn::Module& model, bool stepped_here, bool with_frozen,
                           torch::Device device = torch::kCPU);

  [[nodiscard]] torch::Device device() const { return device_; }
  [[nodiscard]] const std::vector<Slot>& slots() const { return slots_; }
  [[nodiscard]] std::vector<Parameter> parameters() const;
  [[nodiscard]] Result<std::size_t> Find(const torch::Tensor& parameter) const;

  // Fails if a parameter now lives in other memory.
  Status CheckPlaces() const;

  // Whether the trainer has written to the parameters. Stages what it wrote.
  bool CollectWrites();

  // Remembers the masters at these positions, by their sums. Edited then tells which of them have
  // changed since, even through a view that has no version.
  void Watch(std::vector<std::size_t> positions);
  [[nodiscard]] const std::vector<std::size_t>& watched() const { return watched_; }
  [[nodiscard]] std::vector<std::size_t> Edited() const;

  // From the masters to the replicas; from the replicas to the model; from the masters to it.
  void Stage();
  void Publish();
  void PublishMasters();

  // Without an optimizer's state.
  [[nodiscard]] Result<Extras> ReadBuffers(bool share_buffers) const;
  Status WriteBuffers(const std::vector<Buffer>& buffers) const;

 private:
  Mirror(const torch::nn::Module& model, torch::Device device) : model_(&model), device_(device) {}

  [[nodiscard]] torch::Tensor Sums() const;

  const torch::nn::Module* model_;
  torch::Device device_;
  std::vector<std::size_t> watched_;
  torch::Tensor sums_;
  std::vector<Slot> slots_;
  std::unordered_map<const void*, std::size_t> positions_;
  std::map<std::string, std::string> aliases_;
};

}  // namespace gradwire
