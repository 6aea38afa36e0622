#pragma once

#include <torch/nn/module.h>

#include <span>
#include <string>
#include <unordered_set>
#include <vector>

#include "gradwire/ps_worker/options.h"
#include "gradwire/ps_worker/types.h"

namespace gradwire {

// A complex tensor as pairs of real numbers, in a last dimension. Any other as it is.
torch::Tensor Real(const torch::Tensor& tensor);

// That as contiguous float32 on `device`: a view if it already is, and otherwise a copy.
torch::Tensor Plain(const torch::Tensor& tensor, torch::Device device = torch::kCPU);
std::span<float> SpanOf(const torch::Tensor& plain);

// A module's parameters and buffers as the worker sees them.
class Replicas {
 public:
  // Three forms of one parameter, which usually are one piece of memory.
  struct Slot {
    std::string name;
    torch::Tensor parameter;
    torch::Tensor master;  // At least float32, since a narrower float would round small steps away.
    torch::Tensor replica;  // The worker's: float32, contiguous, and on device().
    torch::Tensor home;     // The parameter's first memory.
  };

  // With `stepped_here` an optimizer needs the masters, so they stay on their devices.
  static Result<Replicas> Of(const torch::nn::Module& model, bool stepped_here, bool with_frozen,
                             torch::Device device = torch::kCPU);

  [[nodiscard]] torch::Device device() const { return device_; }
  [[nodiscard]] const std::vector<Slot>& slots() const { return slots_; }
  [[nodiscard]] std::vector<Parameter> parameters() const;
  [[nodiscard]] Result<std::size_t> Find(const torch::Tensor& parameter) const;

  // Whether it is a frozen parameter of the model that has no slot.
  [[nodiscard]] bool LeavesOut(const torch::Tensor& parameter) const;

  // Moves parameters that were given other memory back to their homes, with their new values. It
  // fails for one that has another device, type or shape.
  Status BringHome();

  // Fails if a parameter is away with other values than its home has. One with the same, as after
  // flatten_parameters(), goes back.
  Status CheckPlaces() const;

  // Passes whatever the trainer has written to narrow parameters on to their masters.
  void CollectWrites();

  // From the masters to the replicas; from the replicas to the model; from the masters to it.
  void Stage();
  void Publish();
  void PublishMasters();

  // Without an optimizer's state.
  [[nodiscard]] Result<Extras> ReadBuffers(bool share_buffers) const;
  Status WriteBuffers(const std::vector<Buffer>& buffers) const;

 private:
  Replicas(const torch::nn::Module& model, torch::Device device)
      : model_(&model), device_(device) {}

  // With the frozen parameters of types that cannot be trained.
  [[nodiscard]] std::vector<std::pair<std::string, torch::Tensor>> Buffers() const;

  const torch::nn::Module* model_;
  torch::Device device_;
  std::vector<std::pair<std::string, torch::Tensor>> untrainable_;
  std::unordered_set<const void*> left_out_;
  std::vector<Slot> slots_;
  std::unordered_map<const void*, std::size_t> positions_;
  std::map<std::string, std::string> aliases_;
};

}  // namespace gradwire
