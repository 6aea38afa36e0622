#pragma once

#include <cstdint>
#include <variant>

#include "gradwire/compression/format/element.h"

// Each kernel's arguments, and the tables that they point to. All pointers are a device's. One
// launch covers the whole model, with a team of threads for each tile, block or scope.
namespace gradwire::cuda {

inline constexpr std::uint32_t kLanes = 256;  // The threads of a team.

// A cell is this many neighbouring elements, and its peak is their largest magnitude. A tile has a
// cell for each lane, and a block has up to this many tiles.
inline constexpr std::uint32_t kCellElements = 16;
inline constexpr std::uint32_t kTileElements = kLanes * kCellElements;
static_assert(kCellElements * kTileElements == kMaxBlockElements);

// A block or a tile.
struct Part {
  std::uint64_t start;  // In its tensor.
  std::uint32_t tensor;
  std::uint32_t size;
  std::uint32_t first_tile;
};

using Tensors = float* const*;

enum class Precision : std::uint8_t { kFloat32, kFloat16, kBfloat16 };

struct Source {
  const void* values = nullptr;  // Null: the tensor is left alone.
  Precision precision = Precision::kFloat32;
  MomentumStep step;
};

// What a step does with one tensor.
struct Order {
  Source source;
  std::uint32_t scope = 0;
  int value_bits = 0;
  bool masks = false;
  Magnitude largest = 0;  // Becomes that of the gradient, if it is not finite.
};

// Once a kernel has set a flag, the later ones do nothing.
struct Verdict {
  std::uint32_t bad_gradient = 0;
  std::uint32_t overflow = 0;
  std::uint64_t words = 0;  // Of output so far.
};

// For each tile: finds NaN and infinity in the gradients.
struct Inspect {
  const Part* tiles;
  Order* orders;
  Verdict* verdict;
};

// For each block: the bits of simd::SumOfSquares, of `tensors` or else of the gradients.
struct SumSquares {
  const Part* blocks;
  const Order* orders;
  Tensors tensors;
  double* sums;
};

// Selection finds the k-th largest magnitude a digit at a time, from a histogram for each scope.
inline constexpr std::uint32_t kBins = 2048;
inline constexpr int kDigits = 3;
inline constexpr int kOfPeaks = -1;  // In place of a digit: the first one of the cells' peaks.

// Blocks whose elements compete: those of a range whose tensors name this scope.
struct Scope {
  // Starts as k. In the end, how many that equal the threshold are picked. 0 picks all but zeros.
  std::uint64_t rank = 0;
  std::uint32_t first_block = 0;
  std::uint32_t end_block = 0;
  bool narrow = false;      // See IsNarrow.
  bool rationed = false;    // More than `rank` equal the threshold.
  Magnitude floor = 1;      // At least k peaks reach it, so only those cells hold candidates.
  Magnitude threshold = 0;  // The digits so far.
};

// What the kernels of a top-k step share.
struct Selection {
  const Part* blocks;
  const Order* orders;
  Scope* scopes;
  std::uint64_t* histograms;  // All zero between steps.
  Tensors accumulator;
  Tensors momentum;  // Null without momentum.
  Magnitude* peaks;
  std::uint32_t* ties;  // By block.
  Verdict* verdict;
};

// For each tile: momentum, accumulation, the peaks and their histogram, in one pass.
struct Accumulate {
  Selection s;
  const Part* tiles;
  float decay;
};

// For each block: counts one digit of the candidates that have the digits so far.
struct CountDigit {
  Selection s;
  int digit;
};

// For each scope: reads that digit off the histogram, and clears it.
struct ResolveDigit {
  Selection s;
  int digit;
};

// If ties are rationed: for each block, counts them; for each scope, gives them to the first.
struct CountTies {
  Selection s;
};
struct RationTies {
  Selection s;
};

struct Extent {
  std::uint64_t word;
  std::uint64_t bytes;
};

// For each block: writes the bytes of EncodeBlock, and takes what they hold from the accumulator.
struct Take {
  Selection s;
  std::uint64_t capacity;  // Of the output, in words. A right selection never fills it.
  std::uint32_t* scratch;
  std::uint32_t* out;  // Pinned, as is the next.
  Extent* extents;
};

struct BucketBlock {
  std::uint64_t word;  // Where its scales start in the output.
  std::uint64_t dice;
};

// For each block: encodes it as a BucketCoding says, from the gradient and any residual.
struct CodeBuckets {
  const Part* blocks;
  const Order* orders;
  const BucketBlock* places;
  Tensors residual;  // Null without one.
  float beta;
  std::uint32_t bucket;
  int width;
  std::uint32_t levels;  // 0 unless it is QSGD.
  bool shrinks;
  const std::uint32_t* table;
  const float* book;
  std::uint32_t* out;
  Verdict* verdict;
};

struct Patch {
  float* block;
  std::uint32_t first;  // Among the positions and values.
  std::uint32_t count;
  bool whole;  // It has no positions.
  bool adds;   // `scale` times the values. Otherwise they replace what is there.
  float scale;
};

// For each patch.
struct ApplyPatches {
  const Patch* patches;
  const std::uint16_t* positions;
  const float* values;
};

// Whether a launch is about a tensor, and whether that is also among those of its second list.
enum class Choice : std::uint8_t { kNo, kYes, kBoth };

// The arrays of the recipe "delta".
struct LocalTensors {
  const Part* tiles;
  const Choice* chosen;
  Tensors weights;
  Tensors anchor;
  Tensors pending;
};

enum class Sign : std::uint8_t { kMoved, kMovedOrPending, kMovedBeyondFinite };

// These are for each tile, and do what LocalArrays describes.
struct Survey {
  LocalTensors local;
  Sign sign;
  std::uint32_t* findings;  // By tensor: 1 if any of its elements shows it.
};
struct SetAside {
  LocalTensors local;
};
struct TakeChange {
  LocalTensors local;
  float ahead;
};
struct Rebase {
  LocalTensors local;
  Tensors replica;
  Tensors residual;
  float share;
  bool carries;
};
struct Lead {
  Rebase rebase;
  float ahead;
  Tensors change;
};

// For each tile: adds FingerprintElement of its elements to its tensor's sum.
struct Fingerprint {
  const Part* tiles;
  Tensors values;
  std::uint64_t* sums;  // Only the lower halves count.
};

using Launch = std::variant<Inspect, SumSquares, Accumulate, CountDigit, ResolveDigit, CountTies,
                            RationTies, Take, CodeBuckets, ApplyPatches, Survey, SetAside,
                            TakeChange, Rebase, Lead, Fingerprint>;

}  // namespace gradwire::cuda
