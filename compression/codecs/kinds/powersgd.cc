// PowerSGD (Vogels et al., 2019). A tensor is a matrix A, whose first dimension counts the rows.
// One exchange averages P = A Q, and a second Q = A' P; the result is P Q'. Each factor travels
// column by column, exactly, in the place of the tensor's first elements.

#include <algorithm>
#include <cmath>

#include "gradwire/compression/codecs/parts/body.h"
#include "gradwire/compression/codecs/parts/sparse.h"
#include "gradwire/compression/simd/codec_kernels.h"
#include "gradwire/compression/simd/kernels.h"

namespace gradwire {
namespace {

constexpr Knob kRankKnob{"compress_rank", 1, Knob::kWhole, 1, 4096};
constexpr std::size_t kRowsPerTask = 64;
constexpr std::size_t kColumnsPerTask = 1024;

// The state is Q, which the next step starts from, and then P.
struct Factors {
  Factors(const Knobs& knobs, std::span<const std::int64_t> shape, std::span<float> memory = {})
      : rows(shape[0]), state(memory) {
    for (const std::int64_t extent : shape.subspan(1)) columns *= extent;
    rank = std::min({rows, columns, static_cast<std::size_t>(kRankKnob.In(knobs))});
  }

  [[nodiscard]] std::span<float> q() const { return state.first(rank * columns); }
  [[nodiscard]] std::span<float> p() const { return state.subspan(rank * columns); }
  [[nodiscard]] std::span<float> q(std::size_t c) const {
    return q().subspan(c * columns, columns);
  }
  [[nodiscard]] std::span<float> p(std::size_t c) const { return p().subspan(c * rows, rows); }

  template <typename Task>
  void ForEachRow(ThreadPool& pool, const Task& task) const {
    pool.ForEach(DivideUp(rows, kRowsPerTask), [&](std::size_t part, std::size_t /*lane*/) {
      const std::size_t end = std::min(rows, (part + 1) * kRowsPerTask);
      for (std::size_t row = part * kRowsPerTask; row < end; ++row) task(row);
    });
  }

  std::size_t rows;
  std::size_t columns = 1;
  std::size_t rank;
  std::span<float> state;
};

std::size_t FactorsSize(const Knobs& knobs, std::span<const std::int64_t> shape) {
  const Factors f(knobs, shape);
  return f.rank * (f.rows + f.columns);
}

template <typename X, typename Y>
double ExactDot(const X& x, const Y& y) {
  double sum = 0;
  for (std::size_t i = 0; i < x.size(); ++i) sum += static_cast<double>(x[i]) * y[i];
  return sum;
}

// Twelve uniform draws add up to nearly a normal one, with no function that libraries round apart.
float NormalDraw(Random& random) {
  std::uint64_t sum = 0;
  for (int word = 0; word < 3; ++word) {
    const std::uint64_t bits = random.Next();
    for (int shift = 0; shift < 64; shift += 16) sum += bits >> shift & 0xffff;
  }
  return static_cast<float>(sum) / 0xffff - 6;
}

// The length of Q's columns changes nothing, but at 1 it keeps P from overflowing or vanishing.
void PrepareColumn(std::span<float> column, Random random) {
  if (simd::MaxMagnitude(column) == 0) {
    for (float& x : column) x = NormalDraw(random);
  }
  const double norm = std::sqrt(ExactDot(column, column));
  for (float& x : column) x = norm > 0 ? static_cast<float>(x / norm) : 1;
}

// Gram-Schmidt, projecting twice. What is left of a dependent column is rounding noise, and
// normalizing that would spoil a result of lower rank.
void Orthonormalize(const Factors& f, std::span<const float> mean) {
  constexpr double kNoise = 1e-6;
  for (std::size_t c = 0; c < f.rank; ++c) {
    std::vector<double> column(&mean[c * f.rows], &mean[c * f.rows] + f.rows);
    const double before = std::sqrt(ExactDot(column, column));
    for (std::size_t pass = 0; pass < 2 * c; ++pass) {
      const std::span<const float> earlier = f.p(pass % c);
      const double overlap = ExactDot(column, earlier);
      for (std::size_t i = 0; i < f.rows; ++i) column[i] -= overlap * earlier[i];
    }
    const double after = std::sqrt(ExactDot(column, column));
    for (std::size_t i = 0; i < f.rows; ++i) {
      f.p(c)[i] = after > kNoise * before ? static_cast<float>(column[i] / after) : 0;
    }
  }
}

void SendLeftFactor(const Knobs& knobs, const Encoding& tensor) {
  const Factors f(knobs, tensor.shape, tensor.state);
  for (std::size_t c = 0; c < f.rank; ++c) PrepareColumn(f.q(c), tensor.random.Fork(c));
  std::vector<float> p(f.p().size());
  f.ForEachRow(tensor.pool, [&](std::size_t row) {
    for (std::size_t c = 0; c < f.rank; ++c) {
      p[c * f.rows + row] = simd::Dot(f.q(c), &tensor.values[row * f.columns]);
    }
  });
  SendExactly(tensor, p);
}

void SendRightFactor(const Knobs& knobs, const Encoding& tensor, std::span<const float> mean) {
  const Factors f(knobs, tensor.shape, tensor.state);
  Orthonormalize(f, mean);
  if (tensor.values.empty()) return;
  std::vector<float> q(f.q().size());
  const std::size_t parts = DivideUp(f.columns, kColumnsPerTask);
  tensor.pool.ForEach(parts, [&](std::size_t part, std::size_t /*lane*/) {
    const std::size_t start = part * kColumnsPerTask;
    const std::size_t width = std::min(kColumnsPerTask, f.columns - start);
    for (std::size_t row = 0; row < f.rows; ++row) {
      const auto values = tensor.values.subspan(row * f.columns + start, width);
      for (std::size_t c = 0; c < f.rank; ++c) {
        simd::AddScaled(values, f.p(c)[row], &q[c * f.columns + start]);
      }
    }
  });
  SendExactly(tensor, q);
}

void MultiplyFactors(const Knobs& knobs, const Encoding& tensor, std::span<float> mean) {
  const Factors f(knobs, tensor.shape, tensor.state);
  std::copy_n(mean.begin(), f.q().size(), f.q().begin());
  f.ForEachRow(tensor.pool, [&](std::size_t row) {
    float* const out = &mean[row * f.columns];
    std::fill_n(out, f.columns, 0);
    for (std::size_t c = 0; c < f.rank; ++c) simd::AddScaled(f.q(c), f.p(c)[row], out);
  });
}

}  // namespace

CodecKind PowerSgdCodec() {
  return {.name = "powersgd",
          .knobs = {kRankKnob},
          .encode = SendLeftFactor,
          .memory = "powersgd",
          .pull = "none",
          .pulls = false,
          .shared_draws = true,
          .min_dimensions = 2,
          .state_size = FactorsSize,
          .answer = SendRightFactor,
          .conclude = MultiplyFactors};
}

}  // namespace gradwire
