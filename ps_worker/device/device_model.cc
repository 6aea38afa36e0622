#include "gradwire/ps_worker/device/device_model.h"

#include "gradwire/compression/cuda/self_check.h"
#include "gradwire/schema/settings.h"

namespace gradwire {

Result<std::unique_ptr<DeviceModel>> DeviceModel::Open(const WorkerConfig& config,
                                                       const Model& model,
                                                       const std::vector<Share>& shares,
                                                       Slices parameters) {
  const DeviceOptions& options = config.device.value();
  const cuda::Loan loan{options.stream, options.allocate, options.always_waits};
  GRADWIRE_LET(device, options.index == DeviceOptions::kEmulated
                           ? cuda::OpenEmulator(loan)
                           : cuda::OpenCheckedGpu(options.index, loan));
  std::vector<cuda::TensorPlan> plans;
  for (const TensorSpec& spec : model.tensors()) plans.push_back({spec.shape.size(), {}});
  for (const Block& block : AllBlocks(shares))
    plans[block.tensor].block_sizes.push_back(block.size);
  std::unique_ptr<DeviceModel> opened(
      new DeviceModel(std::move(device), config, plans, std::move(parameters)));
  GRADWIRE_TRY(opened->ReadParameters());
  return opened;
}

DeviceModel::DeviceModel(std::unique_ptr<cuda::Device> device, const WorkerConfig& config,
                         std::span<const cuda::TensorPlan> plans, Slices parameters)
    : device_(std::move(device)),
      beside_(config.settings.overlap ? device_->Beside() : nullptr),
      tiling_(*device_, plans),
      tiling_beside_(beside_ ? std::optional(cuda::Tiling(*beside_, plans)) : std::nullopt),
      pool_(config.threads),
      patcher_(exchange_tiling(), pool_),
      holds_means_(!ShardsHoldWeights(config.settings)),
      changes_(tiling_.blocks().size()) {
  if (!parameters.empty()) parameters_.emplace(tiling_, std::move(parameters));
  if (!ReplacesSgd(config.settings)) own_replica_.emplace(tiling_);
  if (own_replica_ && parameters_) Keep(&*parameters_);
  Index(replica());
  if (holds_means_) replica().Lend();
}

void DeviceModel::Index(const cuda::Twin& twin) {
  for (std::size_t t = 0; t < twin.host().size(); ++t) {
    if (!twin.host()[t].empty()) places_[twin.host()[t].data()] = twin.on_device()[t].data();
  }
}

void DeviceModel::Keep(const cuda::Twin* twin) {
  if (twin == nullptr) return;
  state_.push_back(twin);
  Index(*twin);
}

void DeviceModel::AddLater(const cuda::Twin& twin, std::size_t block, Entries entries) {
  additions_.push_back({&twin, block, std::move(entries)});
}

void DeviceModel::ClearMeans() {
  for (std::size_t b = 0; b < changes_.size(); ++b) {
    const cuda::Part& block = tiling_.blocks()[b];
    const std::span<float> means = replica().host()[block.tensor].subspan(block.start, block.size);
    if (changes_[b].all) ClearFloats(means);
    for (const std::uint16_t position : changes_[b].positions) means[position] = 0;
    changes_[b].Reset();
  }
  cleared_ = true;
}

Status DeviceModel::Publish() {
  if (std::exchange(cleared_, false)) replica().Clear();
  for (std::size_t b = 0; b < changes_.size(); ++b) {
    BlockChanges& changes = changes_[b];
    if (!std::exchange(changes.unseen, false)) continue;
    changes.all ? patcher_.CopyAll(replica(), b) : patcher_.Copy(replica(), b, changes.positions);
  }
  for (const Addition& each : additions_) patcher_.Add(*each.twin, each.block, each.entries, 1);
  Status flushed = patcher_.Flush();
  additions_.clear();
  if (!holds_means_) std::ranges::for_each(changes_, &BlockChanges::Reset);
  return flushed;
}

Status DeviceModel::Wait() {
  Status own = device_->Wait();
  const Status other = beside_ ? beside_->Wait() : Status();
  return own.ok() ? other : own;
}

Status DeviceModel::ReadParameters() {
  GRADWIRE_TRY(Publish());
  if (parameters_) parameters_->Download();
  return Wait();
}

Status DeviceModel::WriteParameters() {
  if (parameters_) parameters_->Upload();
  return device_->Wait();
}

Status DeviceModel::ReadState() {
  GRADWIRE_TRY(Publish());
  for (const cuda::Twin* const twin : state_) {
    twin->Download();
    GRADWIRE_TRY(Wait());
  }
  return {};
}

// The Publish that ends the worker's call reports any error.
void DeviceModel::WriteState(const Slices& arrays) {
  std::ignore = Publish();
  for (const std::span<float> array : arrays) {
    const auto place = places_.find(array.data());
    if (place != places_.end()) device_->Copy(place->second, array.data(), array.size_bytes());
  }
  std::ignore = device_->Wait();
}

Status DeviceModel::Read(const Slices& arrays) {
  for (const std::span<float> array : arrays) {
    const auto place = places_.find(array.data());
    if (place != places_.end()) device_->Copy(array.data(), place->second, array.size_bytes());
  }
  return device_->Wait();
}

}  // namespace gradwire
