#include "gradwire/ps_worker/runtime/wait_meter.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "gradwire/base/text.h"

namespace gradwire {
namespace {

constexpr double kWindowSeconds = 60;
constexpr double kHighShare = 0.3;
constexpr std::size_t kRecentSteps = 9;

}  // namespace

double WaitMeter::step_seconds() const {
  if (recent_steps_.empty()) return 0;
  std::vector sorted(recent_steps_.begin(), recent_steps_.end());
  std::ranges::sort(sorted);
  return std::max(sorted[sorted.size() / 2], 0.0);
}

std::optional<std::string> WaitMeter::EndStep(double now, bool warming_up, bool fits_link) {
  // The first step has no forward pass in it.
  if (window_start_) recent_steps_.push_back(now - latest_.time - (waited_ - latest_.waited));
  if (recent_steps_.size() > kRecentSteps) recent_steps_.pop_front();
  latest_ = {now, waited_};
  if (warming_up || !window_start_) window_start_ = latest_;
  if (advised_ || now - window_start_->time < kWindowSeconds) return {};
  const Mark start = *std::exchange(window_start_, latest_);
  const double share = (waited_ - start.waited) / (now - start.time);
  if (share < kHighShare) return {};
  advised_ = true;
  return Cat("waiting took ", std::lround(100 * share), "% of the last ",
             std::lround(now - start.time), " s. If a rank is slow, `gradwire status --job` ",
             "names it, and pace=\"auto\" lets it take fewer steps. If the link is, take more "
             "samples in a step, or start a job with ",
             fits_link ? "more local_steps" : R"(plan="fit")");
}

}  // namespace gradwire
