#include "gradwire/ps_worker/device/device_model.h"

#include "gradwire/compression/cuda/self_check.h"
#include "gradwire/schema/settings.h"

namespace gradwire {

Result<std::unique_ptr<DeviceModel>> DeviceModel::Open(const DeviceOptions& options,
                                                       const wire::SettingsT& settings,
                                                       const Model& model,
                                                       const std::vector<Share>& shares,
                                                       Slices parameters) {
  GRADWIRE_LET(device, options.index == DeviceOptions::kEmulated
                           ? cuda::OpenEmulator()
                           : cuda::OpenCheckedGpu(options.index, options.stream));
  std::vector<cuda::TensorPlan> plans;
  for (const TensorSpec& spec : model.tensors()) plans.push_back({spec.shape.size(), {}});
  for (const Block& block : AllBlocks(shares))
    plans[block.tensor].block_sizes.push_back(block.size);
  std::unique_ptr<DeviceModel> opened(
      new DeviceModel(std::move(device), settings, plans, std::move(parameters)));
  GRADWIRE_TRY(opened->ReadParameters());
  return opened;
}

DeviceModel::DeviceModel(std::unique_ptr<cuda::Device> device, const wire::SettingsT& settings,
                         std::span<const cuda::TensorPlan> plans, Slices parameters)
    : device_(std::move(device)),
      tiling_(*device_, plans),
      patcher_(tiling_),
      holds_means_(!ShardsHoldWeights(settings)),
      changes_(tiling_.blocks().size()) {
  if (!parameters.empty()) parameters_.emplace(tiling_, std::move(parameters));
  if (!ReplacesSgd(settings)) own_replica_.emplace(tiling_);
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

void DeviceModel::AddLater(const cuda::Twin& twin, std::size_t block, Entries entries,
                           float scale) {
  additions_.push_back({&twin, block, std::move(entries), scale});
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
    if (!holds_means_) changes.Reset();
  }
  for (const Addition& each : std::exchange(additions_, {})) {
    patcher_.Add(*each.twin, each.block, each.entries, each.scale);
  }
  return patcher_.Flush();
}

Status DeviceModel::ReadParameters() {
  GRADWIRE_TRY(Publish());
  if (parameters_) parameters_->Download();
  return device_->Wait();
}

Status DeviceModel::WriteParameters() {
  if (parameters_) parameters_->Upload();
  return device_->Wait();
}

Status DeviceModel::ReadState() {
  GRADWIRE_TRY(Publish());
  for (const cuda::Twin* const twin : state_) twin->Download();
  return device_->Wait();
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
