#include "gradwire/ps_worker/runtime/link_fitter.h"

#include <algorithm>
#include <cmath>

#include "gradwire/base/limits.h"

namespace gradwire {
namespace {

// The first rounds wait for ranks to start, for memory and for TCP.
constexpr int kRoundsSkipped = 3;
constexpr std::size_t kRoundsMeasured = 8;

// Without overlap, so many times a round's length leaves a tenth of the time for waiting.
constexpr double kRoundsBetween = 9;

constexpr double kFewestSteps = 2;

}  // namespace

std::optional<std::uint32_t> LinkFitter::AddRound(double seconds, std::uint64_t steps,
                                                  double step_seconds) {
  if (skipped_ < kRoundsSkipped) {
    ++skipped_;
    first_steps_ = steps;
    first_step_seconds_ = step_seconds;
    return {};
  }
  if (rounds_.size() == kRoundsMeasured) return {};
  rounds_.push_back(seconds);
  if (rounds_.size() < kRoundsMeasured) return {};
  std::ranges::sort(rounds_);
  // The second longest, since a lossy link is often slow and one hiccup proves nothing.
  const double round = rounds_[kRoundsMeasured - 2] * (overlaps_ ? 1 : kRoundsBetween);
  const double stepping = std::max(step_seconds - first_step_seconds_, 1e-9);
  const double needed = std::ceil(round * static_cast<double>(steps - first_steps_) / stepping);
  return static_cast<std::uint32_t>(std::clamp<double>(needed, kFewestSteps, kMostFittedSteps));
}

}  // namespace gradwire
