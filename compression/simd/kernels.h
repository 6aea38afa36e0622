#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "gradwire/compression/format/element.h"
#include "gradwire/compression/format/value_grid.h"

// Passes over at most one block, on the best instruction set that the processor has. Every
// instruction set gives the same bits. Nothing needs alignment.
namespace gradwire::simd {

Magnitude MaxMagnitude(std::span<const float> values);

// Sums in 16 lanes of float32, whatever the vector width, and then across them in order.
double SumOfSquares(std::span<const float> values);

// Applies `step` to each element and, unless `peaks` is null, writes the peaks of the new `v`.
// `input` may be `v` itself.
void Accumulate(const MomentumStep& step, std::span<const float> input, float* u, float* v,
                float* peaks);

void FindPeaks(std::span<const float> values, float* peaks);

// target += scale * values
void AddScaled(std::span<const float> values, float scale, float* target);

// first = second = base + scale * values
void AddScaledToBoth(std::span<const float> base, const float* values, float scale, float* first,
                     float* second);

// The same for the anchors, with no `values` if they are null. The weights become CarriedElement.
void Carry(std::span<const float> base, const float* values, float scale, float* anchor,
           float* weights);

// Applies ChangeElement to each element.
void TakeChange(std::span<const float> weights, float ahead, float* anchor, float* pending);

struct LeadArrays {
  const float* replica;
  const float* residual;
  float* anchor;
  float* pending;
  float* change;
};

// TakeChange into `change`. Then the weights and anchors become LeadElement.
void Lead(std::span<float> weights, float ahead, float share, const LeadArrays& arrays);

// Sums FingerprintElement over `values`, the first of which has the index `first`.
std::uint32_t Fingerprint(std::span<const float> values, std::uint64_t first);

// Counts the magnitudes in [low, high].
std::size_t CountBetween(std::span<const float> values, Magnitude low, Magnitude high);

// Increments counts[(m - low) >> shift] for each magnitude m that lands inside `counts`.
void CountDigits(std::span<const float> values, Magnitude low, int shift,
                 std::span<std::uint64_t> counts);

// Writes the ascending positions of the magnitudes of at least `low`, and returns their number.
// `positions` needs room for all of `values`.
std::size_t FindAtLeast(std::span<const float> values, Magnitude low, std::uint16_t* positions);

// The same, reading only the given ascending runs. Their peaks become those of what is not found.
std::size_t FindAtLeastInRuns(std::span<const float> values, std::span<const std::uint16_t> runs,
                              Magnitude low, std::uint16_t* positions, float* peaks);

struct Sieved {
  std::size_t within = 0;
  std::size_t above = 0;
};

// Copies the values whose magnitudes lie in [low, high] to `band`, which needs room for all.
Sieved Sieve(std::span<const float> values, Magnitude low, Magnitude high, float* band);

// Replaces each value with its nearest level, and writes that level's code.
void RoundToGrid(const ValueGrid& grid, std::span<float> values, std::uint32_t* codes);

// The instruction set in use, such as "AVX2".
const char* TargetName();

// For benchmarks: those that this processor has, the best first, and a switch to one of them. It is
// for the whole process, and no kernel may be running.
std::vector<std::string> TargetNames();
void UseTarget(const std::string& name);

}  // namespace gradwire::simd
