#pragma once

#include <memory>
#include <optional>
#include <unordered_map>

#include "gradwire/compression/cuda/patcher.h"
#include "gradwire/ps_worker/config/config.h"
#include "gradwire/ps_worker/session/replica_logs.h"
#include "gradwire/schema/job_generated.h"
#include "gradwire/schema/layout.h"
#include "gradwire/schema/pages.h"

namespace gradwire {

// The arrays of a worker whose trainer is on a device, and when they cross to the host or back.
//
// The protocol works on a replica in host memory, as for any worker, so hashes, downloads and
// re-seeding need no device. What a round writes there is logged, and Publish copies just those
// elements to the device's replica. All else lives on the device, and crosses only for saved states
// and deposits.
//
// An exchange that overlaps has a queue of its own, on which it compresses and publishes. Until it
// has ended, the trainer's thread may use only Read and what it has made with tiling().
class DeviceModel {
 public:
  // `parameters` are the trainer's, by tensor, or none at all if the worker only averages.
  static Result<std::unique_ptr<DeviceModel>> Open(const WorkerConfig& config, const Model& model,
                                                   const std::vector<Share>& shares,
                                                   Slices parameters);

  [[nodiscard]] const cuda::Tiling& tiling() const { return tiling_; }
  [[nodiscard]] const cuda::Tiling& exchange_tiling() const {
    return tiling_beside_ ? *tiling_beside_ : tiling_;
  }
  [[nodiscard]] const std::optional<cuda::Twin>& parameters() const { return parameters_; }
  [[nodiscard]] const cuda::Twin& replica() const {
    return own_replica_ ? *own_replica_ : *parameters_;
  }
  [[nodiscard]] ChangeLog& changes() { return changes_; }

  // Makes the next Publish add entries to a block.
  void AddLater(const cuda::Twin& twin, std::size_t block, Entries entries);

  // In the recipe "gradient", where the replica is the inbox of the means.
  void ClearMeans();

  // Brings the device up to date, and reports any error that the exchange's queue has had.
  Status Publish();

  // For both queues.
  Status Wait();

  // From the device to the host's side of the parameters, and back.
  Status ReadParameters();
  Status WriteParameters();

  // Makes `twin`, unless it is null, part of the state: ReadState then fills its host's side.
  void Keep(const cuda::Twin* twin);
  Status ReadState();

  // Copy these tensors of the state to or from the device, given their host's side. Others are
  // ignored. The second does not publish, so it may run during an exchange.
  void WriteState(const Slices& arrays);
  Status Read(const Slices& arrays);

 private:
  struct Addition {
    const cuda::Twin* twin;
    std::size_t block;
    Entries entries;
  };

  DeviceModel(std::unique_ptr<cuda::Device> device, const WorkerConfig& config,
              std::span<const cuda::TensorPlan> plans, Slices parameters);

  void Index(const cuda::Twin& twin);

  std::unique_ptr<cuda::Device> device_;
  std::unique_ptr<cuda::Device> beside_;  // With overlap, as is its tiling.
  cuda::Tiling tiling_;
  std::optional<cuda::Tiling> tiling_beside_;
  ThreadPool pool_;
  cuda::Patcher patcher_;
  std::optional<cuda::Twin> parameters_;
  std::optional<cuda::Twin> own_replica_;  // Under DGC it is the parameters instead.
  bool holds_means_;
  bool cleared_ = false;  // The host's means, since the last Publish.
  ChangeLog changes_;     // Of the means, all since they were cleared.
  std::vector<Addition> additions_;
  std::vector<const cuda::Twin*> state_;
  std::unordered_map<const float*, float*> places_;  // Each tensor's, by where it is on the host.
};

}  // namespace gradwire
