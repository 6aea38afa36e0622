#include "gradwire/ps_worker/encoding/placement.h"

#include <mutex>
#include <set>

#include "gradwire/base/log.h"
#include "gradwire/ps_worker/encoding/push_encoder.h"

namespace gradwire {
namespace {

std::string ReasonToStage(const wire::SettingsT& settings, const std::set<int>& places) {
  if (places.size() > 1) return "the parameters are not all on one GPU";
  if (*places.begin() != DeviceOptions::kEmulated && !cuda::HasCuda()) {
    return "this gradwire was built without nvcc";
  }
  const std::string obstacle = PushEncoder::DeviceObstacle(settings);
  return obstacle.empty() ? "" : Cat(obstacle, " has no GPU kernel");
}

}  // namespace

std::optional<int> ChooseDevice(const wire::SettingsT& settings, std::span<const int> places) {
  const std::set<int> distinct(places.begin(), places.end());
  if (distinct.empty() || distinct == std::set{DeviceOptions::kHost}) return {};
  const std::string reason = ReasonToStage(settings, distinct);
  if (reason.empty()) return places[0];
  static std::mutex mutex;
  static std::set<std::string> logged;
  if (const std::lock_guard lock(mutex); logged.insert(reason).second) {
    LogWarning(reason, ", so whole tensors are copied to the host and back for each exchange");
  }
  return {};
}

}  // namespace gradwire
