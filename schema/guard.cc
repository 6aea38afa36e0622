#include "gradwire/schema/guard.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "gradwire/schema/round_plan.h"

namespace gradwire {
namespace {

// Runs that train well stay below half of this once their first steps are past.
constexpr double kMostAgreement = 0.15;

// With no agreement at all, a doubling then lasts 33 rounds.
constexpr double kRelief = 0.2;

constexpr double kMostPressure = 16;

// A float counts exactly up to here.
constexpr double kMostDiscord = 1 << 24;

// The share of the pushes' squares that cancels in their sum, over the density, since sparse pushes
// seldom meet. That was 1 to 2.6 on skewed labels, whatever the model. The batches of one epoch
// also cancel once the model fits their sum, but that stayed below 0.2 on 8,000 samples.
double DiscordOf(const Agreement& agreement, double density) {
  constexpr double kMostHarmless = 0.3;
  constexpr double kDensityThatHidesNothing = 0.5;
  if (agreement.squares == 0) return 0;
  const double cancelled = -2 * agreement.products / agreement.squares;
  const double excess = cancelled / std::min(density, kDensityThatHidesNothing) - kMostHarmless;
  return std::clamp(2 * excess, -2.0, 1.0);
}

wire::Guard GuardOf(double agreement, double squares, double pressure, double discord) {
  const double norm = std::min<double>(std::sqrt(squares), std::numeric_limits<float>::max());
  return {static_cast<float>(agreement), static_cast<float>(norm), static_cast<float>(pressure),
          static_cast<float>(std::clamp(discord, 0.0, kMostDiscord))};
}

}  // namespace

double Agreement::Among(std::size_t pushes) const {
  if (pushes < 2 || squares == 0) return 0;
  return std::clamp(2 * products / (squares * static_cast<double>(pushes - 1)), 0.0, 1.0);
}

bool ComparesPushes(const wire::SettingsT& settings) {
  return settings.guard > 1 || settings.outer_restraint > 0;
}

wire::Guard NextGuard(const wire::SettingsT& settings, const wire::Guard& guard,
                      const Agreement& agreement, std::size_t pushes, double boost) {
  const double excess = agreement.Among(pushes) - kMostAgreement;
  const double pressure = guard.pressure() + (excess > 0 ? excess : kRelief * excess);
  // Pressure that cannot raise the density would only hold it up for longer.
  const bool spent =
      boost >= RoundPlan::MostBoost(settings) || GuardBoost(settings, guard) >= settings.guard;
  const double most = spent ? std::floor(guard.pressure()) + 0.99 : kMostPressure;
  const double discord = guard.discord() + DiscordOf(agreement, boost * settings.density);
  return GuardOf(agreement.Among(pushes), agreement.squares, std::clamp(pressure, 0.0, most),
                 discord);
}

wire::Guard Merged(const wire::Guard& first, const wire::Guard& second) {
  const auto squares = [](const wire::Guard& each) { return 1.0 * each.norm() * each.norm(); };
  const double both = squares(first) + squares(second);
  const auto mean = [&](double one, double other) {
    return both > 0 ? (one * squares(first) + other * squares(second)) / both : 0;
  };
  return GuardOf(mean(first.agreement(), second.agreement()), both,
                 std::max(first.pressure(), second.pressure()),
                 mean(first.discord(), second.discord()));
}

double GuardBoost(const wire::SettingsT& settings, const wire::Guard& guard) {
  return std::min(std::ldexp(1.0, static_cast<int>(guard.pressure())), settings.guard);
}

// The bar rises so that a long run has hardly more chances of a false alarm than a short one.
bool ShowsSkewedData(const wire::Guard& guard, std::uint64_t round) {
  constexpr double kLeastDiscord = 16;
  return guard.discord() >= kLeastDiscord + std::sqrt(static_cast<double>(round));
}

bool IsPossible(const wire::Guard& guard) {
  return guard.agreement() >= 0 && guard.agreement() <= 1 && std::isfinite(guard.norm()) &&
         guard.pressure() >= 0 && guard.pressure() <= kMostPressure && guard.discord() >= 0 &&
         guard.discord() <= kMostDiscord;
}

}  // namespace gradwire
