#pragma once

#include <cmath>
#include <optional>

#include "gradwire/base/limits.h"
#include "gradwire/base/text.h"
#include "gradwire/compression/format/value_grid.h"
#include "gradwire/schema/settings.h"

// The rows of options.inc, and the words that they use. That file explains the columns.
namespace gradwire::option {

inline constexpr unsigned kOwn = 1, kJob = 2, kCodec = 4, kAnyHolder = kOwn | kJob | kCodec;
inline constexpr unsigned kAll = 0, kDelta = 1, kRounds = 2, kSelection = 4, kTrainers = 8;

struct Range {
  Range(bool within, std::string text) : holds(within), must(std::move(text)) {}

  bool holds;
  std::string must;                         // Follows "but must be".
  std::span<const std::string_view> names;  // Of an enum's values.
};

inline Range Any() { return {true, ""}; }
inline Range BelowOne(double v) { return {v >= 0 && v < 1, "at least 0 and below 1"}; }
inline Range Fraction(double v, std::string_view what = "") {
  return {v > 0 && v <= 1, Cat(what, "above 0 and at most 1")};
}
inline Range From(double v, double least, double most, std::string_view unit = "") {
  return {v >= least && v <= most, Cat("from ", least, " to ", most, unit)};
}
inline Range Seconds(double v, double least = 0.001) {
  return From(v, least, kMaxSeconds, " seconds");
}
inline Range Count(std::int64_t v, std::int64_t least, std::int64_t most) {
  return {v >= least && v <= most, v < least ? Cat("at least ", least) : Cat("at most ", most)};
}
inline Range PerStage(const std::vector<double>& v, std::size_t stages) {
  return {(v.size() <= 1 || v.size() == stages) &&
              std::ranges::all_of(v, [](double each) { return Fraction(each).holds; }),
          "one number above 0 and at most 1, or one for each of warmup_epochs"};
}
inline Range Pace(double v, const wire::SettingsT& s) {
  if (!TraitsOf(s).steps_locally) return {false, R"(unset unless the recipe is "delta")"};
  return {v == 0 || (v > 0 && v <= 1 && StepsAtPace(s.local_steps, v) > 0),
          Cat(R"("auto", or from 1/)", s.local_steps, " to 1 with ", s.local_steps,
              " local_steps. For a slower worker, raise those on all workers")};
}
Range OneOf(auto v, std::span<const std::string_view> names) {
  Range range(static_cast<std::size_t>(v) < names.size(), Join(names, " or "));
  range.names = names;
  return range;
}

template <typename Type>
struct Row {
  const char* name;
  Type fallback;
  unsigned applies;
  const char* help;
};

// Calls visit(row, field, range) for each option with one of these holders. field(x) is the member
// of x that has the option's name, and range(v, s) judges a value.
template <unsigned kHolders>
void ForEach(const auto& visit) {
#define GRADWIRE_FIELD(...)
#define GRADWIRE_OPTION(name, type, fallback, holder, applies, range, help)                 \
  if constexpr ((kHolders & (holder)) != 0)                                                 \
    visit(                                                                                  \
        Row<type>{#name, fallback, applies, help}, [](auto& x) -> auto& { return x.name; }, \
        []([[maybe_unused]] const auto& v, [[maybe_unused]] const auto& s) { return range; });
#include "gradwire/schema/options.inc"
}

}  // namespace gradwire::option
