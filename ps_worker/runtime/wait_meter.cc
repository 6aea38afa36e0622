#include "gradwire/ps_worker/runtime/wait_meter.h"

#include <cmath>

#include "gradwire/base/text.h"

namespace gradwire {
namespace {

constexpr double kWindowSeconds = 60;
constexpr double kHighShare = 0.3;

}  // namespace

std::optional<std::string> WaitMeter::EndStep(double now, bool warming_up, bool fits_link) {
  latest_ = {now, waited_};
  if (warming_up || !window_start_) window_start_ = latest_;
  if (advised_ || now - window_start_->time < kWindowSeconds) return {};
  const Mark start = *std::exchange(window_start_, latest_);
  const double share = (waited_ - start.waited) / (now - start.time);
  if (share < kHighShare) return {};
  advised_ = true;
  return Cat("waiting took ", std::lround(100 * share), "% of the last ",
             std::lround(now - start.time), " s. If a rank is slow, `gradwire status --job` ",
             "names it. If the link is, take more samples in a step, or start a job with ",
             fits_link ? "more local_steps" : R"(plan="fit")");
}

}  // namespace gradwire
