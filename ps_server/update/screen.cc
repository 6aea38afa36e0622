#include "gradwire/ps_server/update/screen.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <limits>

#include "gradwire/base/text.h"
#include "gradwire/ps_server/update/bearings.h"
#include "gradwire/schema/message.h"

namespace gradwire {
namespace {

// A push may be this many times its worker's level, and a newcomer's that many times more. Under
// the default plans, healthy ones stay below 2.
constexpr double kMostJump = 6;
constexpr double kNewcomersRoom = 5;

// Sizes that vary much get more room, up to kMostJump times their peak: the level counts as so many
// spreads higher.
constexpr double kSpreads = 4;
constexpr double kSpreadRounds = 32;

// A fault that builds up must not carry the peak with it. The peak fades slowly, because one hard
// batch late in a run can push as much as the first batches did.
constexpr double kPeakGrowth = 1.02;
constexpr double kPeakFading = 0.999;

// With that room, a worker may stay kMostJump times above its level for this many rounds.
constexpr std::uint32_t kLongestStreak = 32;
constexpr double kLevelDrift = 1.01;

// A residual passes a fault on for many rounds, so after an offence only so much counts as calm.
constexpr double kCalm = 3;
constexpr std::uint32_t kStrikesToSetAside = 4;
constexpr std::uint32_t kMostStrikes = 32;

// Robust screening clips to these multiples of the median norm and the median largest value.
constexpr double kRobustNorm = 2;
constexpr double kRobustValue = 4;

// It judges directions by about so many rounds. An accord is out of line if it is short of the
// median by this share of that, and by this many of its standard errors.
constexpr std::uint32_t kAccordRounds = 64;
constexpr double kAccordShortfall = 0.7;
constexpr double kAccordErrors = 10;

constexpr double kLargestFloat = std::numeric_limits<float>::max();

// One push that is no pass.
struct Case {
  [[nodiscard]] const wire::PushT& push() const { return *held->held.push; }

  const HeldPush* held = nullptr;
  wire::ConductT conduct;
  double size = 0;  // Its norm, for a whole round of steps.
  double share = 1;
  std::string offence = {};
};

// The lower one, so that half of the values may be as large as they like. 0 if there are none.
double LowerMedian(std::vector<double> values) {
  if (values.empty()) return 0;
  const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

double UpperMedian(std::vector<double> values) {
  for (double& each : values) each = -each;
  return -LowerMedian(std::move(values));
}

// Over the trusted workers that have sent this shard something. While none has a past, a tie cannot
// tell whether one half is too loud or the other too quiet.
double Typical(std::span<const Case> cases, const auto& value_of) {
  std::vector<double> values;
  for (const Case& each : cases) {
    if (!each.conduct.aside && each.size > 0) values.push_back(value_of(each));
  }
  const bool known = std::ranges::any_of(cases, [](const Case& c) { return c.conduct.peak > 0; });
  return known ? LowerMedian(std::move(values)) : UpperMedian(std::move(values));
}

std::vector<Case> CasesOf(std::span<const HeldPush> pushes, const Conducts& conducts,
                          bool by_rate) {
  std::vector<Case> cases;
  for (const HeldPush& held : pushes) {
    const wire::PushT& push = *held.held.push;
    if (!push.hyper) continue;
    Case& each = cases.emplace_back(Case{&held, {}});
    const auto known = conducts.find(push.worker->rank());
    if (known != conducts.end() &&
        known->second.worker->incarnation() == push.worker->incarnation())
      each.conduct = known->second;
    each.conduct.worker = Box(*push.worker);
    float rate = 0;
    for (const wire::Group& group : push.hyper->groups)
      rate = std::max(rate, group.learning_rate());
    each.size = std::sqrt(held.size.squares) / push.pace / (by_rate && rate > 0 ? rate : 1);
  }
  // A client with more samples takes more steps.
  const double samples = Typical(cases, [](const Case& each) { return each.push().samples; });
  for (Case& each : cases) each.size /= std::max(1.0, each.push().samples / std::max(samples, 1.0));
  return cases;
}

// Like log2 and exp2, but straight between whole numbers, so that every C library gives one result.
double Doublings(double factor) {
  int exponent = 0;
  const double fraction = std::frexp(factor, &exponent);
  return exponent + 2 * fraction - 2;
}

double Doubled(double times) {
  return std::ldexp(1 + times - std::floor(times), static_cast<int>(times));
}

std::string Times(double factor) { return Cat(std::setprecision(3), factor, " times"); }

void JudgeSize(Case& each, double typical) {
  wire::ConductT& conduct = each.conduct;
  const bool newcomer = conduct.peak == 0;
  const double peak = std::max<double>(typical, conduct.peak);
  const double level = newcomer ? typical : std::max<double>(typical, conduct.level);
  if (each.size == 0 || peak == 0) return;
  conduct.streak = each.size > kMostJump * level ? conduct.streak + 1 : 0;
  const double expected = newcomer ? kNewcomersRoom * level
                                   : std::min(peak, level * Doubled(kSpreads * conduct.spread));
  if (each.size > kMostJump * expected || conduct.streak > kLongestStreak ||
      (conduct.strikes > 0 && each.size > kCalm * level)) {
    each.offence = Cat("it is ", Times(each.size / level), " as large as usual");
  }
  const double seen = each.offence.empty() ? each.size : 0;
  if (seen > 0) {
    const double missed = std::abs(Doublings(seen / level));
    conduct.spread += static_cast<float>((missed - conduct.spread) / kSpreadRounds);
  }
  const auto follow = [&](double from, double fading, double growth) {
    const double next = newcomer ? seen : std::clamp(seen, fading * from, growth * from);
    return static_cast<float>(std::min(std::max(next, typical), kLargestFloat));
  };
  conduct.peak = follow(peak, kPeakFading, kPeakGrowth);
  conduct.level = follow(level, 1 / kLevelDrift, kLevelDrift);
}

// All workers take the learning rates of the one that leads, so its own pushes would not stand out.
void JudgeRates(std::span<Case> cases) {
  const auto precedence = [](const Case& each) { return Precedence(*each.held); };
  const auto rate_of = [](const Case& each) {
    const std::vector<float> rates = OwnRates(each.push(), /*rates_in_groups=*/true);
    return rates.empty() ? 0.0 : std::ranges::max(rates);
  };
  if (cases.empty()) return;
  const auto first = precedence(*std::ranges::min_element(cases, {}, precedence));
  std::vector<Case*> equals;
  std::vector<double> rates;
  for (Case& each : cases) {
    if (precedence(each) != first) continue;
    equals.push_back(&each);
    rates.push_back(rate_of(each));
  }
  const double lower = LowerMedian(rates);
  const double upper = UpperMedian(rates);
  for (Case* const each : equals) {
    // A tie goes against it only if its pushes have jumped too.
    const double usual = each->conduct.strikes > 0 ? lower : upper;
    if (usual > 0 && rate_of(*each) > kMostJump * usual) {
      each->offence = Cat("its learning rate is ", Times(rate_of(*each) / usual), " the others'");
    } else if (each->offence.empty() && !each->conduct.aside) {
      return;
    }
  }
}

void JudgeEdits(std::span<Case> cases) {
  const auto is_wild = [](const Case& each) { return each.held->size.largest_edit >= kWildEdit; };
  if (2 * std::ranges::count_if(cases, is_wild) > std::ssize(cases)) return;
  for (Case& each : cases) {
    if (is_wild(each)) each.offence = Cat("it sets a weight to ", each.held->size.largest_edit);
  }
}

void JudgeAccord(std::span<Case* const> cases, std::span<const Bearing> bearings) {
  const auto typical = [&](const auto& value_of) {
    std::vector<double> values;
    for (std::size_t p = 0; p < cases.size(); ++p) {
      if (!cases[p]->conduct.aside) values.push_back(value_of(p));
    }
    return UpperMedian(std::move(values));
  };
  const auto accord_of = [&](std::size_t p) -> double { return cases[p]->conduct.accord; };
  const double shared = typical([&](std::size_t p) { return bearings[p].cosine - accord_of(p); });
  for (std::size_t p = 0; p < cases.size(); ++p) {
    wire::ConductT& conduct = cases[p]->conduct;
    conduct.compared = std::min(conduct.compared + 1, kAccordRounds);
    const double surprise = bearings[p].cosine - conduct.accord;
    conduct.accord += static_cast<float>(surprise / conduct.compared);
    conduct.scatter += static_cast<float>(
        ((surprise - shared) * (surprise - shared) - conduct.scatter) / conduct.compared);
  }
  const double usual = typical(accord_of);
  const double scatter = -typical([&](std::size_t p) { return -1.0 * cases[p]->conduct.scatter; });
  for (Case* const each : cases) {
    const double error = std::sqrt(scatter / (each->conduct.compared * 2));
    const double shortfall = usual - each->conduct.accord;
    // Where the others do not agree either, there is no cause to take it back.
    const bool astray = each->conduct.aside
                            ? shortfall > std::max(kAccordShortfall * usual / 2, error)
                            : usual > error && shortfall > kAccordShortfall * usual &&
                                  shortfall > kAccordErrors * error;
    if (!astray || each->conduct.compared < kAccordRounds || !each->offence.empty()) continue;
    each->offence = Cat(std::setprecision(2), "its cosine with the others has been ",
                        each->conduct.accord, ", where theirs is ", usual);
  }
}

void JudgeRobustly(std::span<Case> cases, double typical, const Share& share, ThreadPool& pool) {
  std::vector<Case*> seen;
  std::vector<Sighting> sightings;
  for (Case& each : cases) {
    const double norm = std::sqrt(each.held->size.squares);
    if (!std::isnormal(static_cast<float>(std::min(norm, kLargestFloat)))) continue;
    if (!each.offence.empty()) continue;
    seen.push_back(&each);
    sightings.push_back({&each.held->update, norm, !each.conduct.aside});
  }
  const std::vector<Bearing> bearings = BearingsOf(sightings, share, pool);
  std::vector<double> largest;
  for (std::size_t p = 0; p < seen.size(); ++p) {
    if (sightings[p].trusted) largest.push_back(bearings[p].largest);
  }
  if (largest.size() < 2) return;
  const double most = kRobustValue * LowerMedian(largest);
  for (std::size_t p = 0; p < seen.size(); ++p) {
    seen[p]->share =
        std::min({1.0, kRobustNorm * typical / seen[p]->size, most / bearings[p].largest});
  }
  if (seen.size() >= 3) JudgeAccord(seen, bearings);
}

void Sentence(Case& each, std::vector<Finding>& findings) {
  wire::ConductT& conduct = each.conduct;
  const std::uint32_t rank = conduct.worker->rank();
  const bool offends = !each.offence.empty();
  const bool first = offends && conduct.strikes == 0;
  conduct.strikes = offends ? std::min(conduct.strikes + 1, kMostStrikes)
                            : conduct.strikes - std::min(conduct.strikes, 1U);
  if (!conduct.aside && conduct.strikes >= kStrikesToSetAside) {
    conduct.aside = true;
    conduct.strikes = kMostStrikes / 2;
    findings.push_back({rank, Finding::Kind::kSetAside, each.offence});
  } else if (conduct.aside && conduct.strikes == 0) {
    conduct.aside = false;
    findings.push_back({rank, Finding::Kind::kTakenBack, {}});
  }
  if (!offends && !conduct.aside) return;
  each.share = 0;
  findings.push_back({rank, Finding::Kind::kLeftOut, first ? each.offence : ""});
}

}  // namespace

Verdict Screen(const wire::SettingsT& settings, std::span<const HeldPush> pushes,
               const Conducts& conducts, bool by_rate, const Share& share, ThreadPool& pool) {
  Verdict verdict;
  if (settings.screening == wire::Screening::Off) return verdict;
  std::vector<Case> cases = CasesOf(pushes, conducts, by_rate);
  const double typical = Typical(cases, [](const Case& each) { return each.size; });
  if (std::isinf(typical)) return verdict;  // Most have diverged, and the job is to say so.
  for (Case& each : cases) JudgeSize(each, typical);
  JudgeEdits(cases);
  if (!settings.federated) JudgeRates(cases);
  if (settings.screening == wire::Screening::Robust) JudgeRobustly(cases, typical, share, pool);
  for (Case& each : cases) {
    Sentence(each, verdict.findings);
    if (!settings.federated) verdict.conducts.push_back(each.conduct);
    if (each.share == 1) continue;
    verdict.shares.resize(pushes.size(), 1);
    verdict.shares[each.held - pushes.data()] = static_cast<float>(each.share);
  }
  return verdict;
}

}  // namespace gradwire
