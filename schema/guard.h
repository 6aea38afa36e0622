#pragma once

#include <cstddef>
#include <cstdint>

#include "gradwire/schema/job_generated.h"

namespace gradwire {

// Where compression keeps up, most of what each worker sends is the noise of its own batches, and
// the pushes are unlike each other. Where it does not, what all workers want piles up in their
// residuals, or swings back and forth because it arrives late. Then the pushes agree.
struct Agreement {
  void operator+=(const Agreement& other) {
    squares += other.squares;
    products += other.products;
  }

  // The mean correlation of two of so many pushes, from 0 to 1.
  [[nodiscard]] double Among(std::size_t pushes) const;

  double squares = 0;   // Of all values of all pushes.
  double products = 0;  // Of the values that each pair of pushes has for the same element.
};

// Whether the shards measure it.
bool ComparesPushes(const wire::SettingsT& settings);

// Pressure builds up in rounds that agree much, and falls more slowly in the others. Discord builds
// up in rounds whose pushes oppose each other. `boost` is the round's, as in RoundPlan.
wire::Guard NextGuard(const wire::SettingsT& settings, const wire::Guard& guard,
                      const Agreement& agreement, std::size_t pushes, double boost);

// As one shard with the blocks of both would have it, but with the higher pressure.
wire::Guard Merged(const wire::Guard& first, const wire::Guard& second);

// How many times denser the next round is to be. Each whole unit of pressure doubles that.
double GuardBoost(const wire::SettingsT& settings, const wire::Guard& guard);

// Whether discord has lasted for too long to be chance.
bool ShowsSkewedData(const wire::Guard& guard, std::uint64_t round);

bool IsPossible(const wire::Guard& guard);

}  // namespace gradwire
