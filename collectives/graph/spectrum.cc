// Lanczos's iteration, which costs a pass over the edges for each rank where a dense solver would
// cost the cube of the ranks. Rounding makes it repeat eigenvalues, but leaves the extremes right.

#include "gradwire/collectives/graph/spectrum.h"

#include <cmath>
#include <numeric>

#include "gradwire/base/random.h"

namespace gradwire::collectives {
namespace {

using Doubles = std::vector<double>;

struct Tridiagonal {
  Doubles diagonal;
  Doubles beside;  // Entry i joins rows i - 1 and i.

  // By the signs of the pivots, which is Sylvester's law of inertia.
  [[nodiscard]] std::size_t EigenvaluesBelow(double bound) const {
    std::size_t count = 0;
    double pivot = 1;
    for (std::size_t i = 0; i < diagonal.size(); ++i) {
      pivot = diagonal[i] - bound - beside[i] * beside[i] / (pivot == 0 ? 1e-300 : pivot);
      count += pivot < 0 ? 1 : 0;
    }
    return count;
  }
};

// Takes out the mean, scales to length 1, and returns the length before that.
double Normalize(Doubles& v) {
  const double mean = std::accumulate(v.begin(), v.end(), 0.0) / static_cast<double>(v.size());
  for (double& x : v) x -= mean;
  const double length = std::sqrt(std::inner_product(v.begin(), v.end(), v.begin(), 0.0));
  for (double& x : v) x /= length;
  return length;
}

}  // namespace

double SecondLargestMagnitude(const std::vector<std::vector<Topology::Share>>& rows) {
  const std::size_t n = rows.size();
  if (n == 1) return 0;
  Random random(n);
  Doubles current(n);
  Doubles previous(n);
  for (double& x : current) x = static_cast<double>(random.Below(1 << 30));
  Normalize(current);

  Tridiagonal reduced;
  for (double beta = 0; reduced.diagonal.size() < 2 * n;) {
    Doubles next(n);
    for (std::size_t i = 0; i < n; ++i) {
      for (const Topology::Share& share : rows[i]) next[i] += share.weight * current[share.rank];
      next[i] -= beta * previous[i];
    }
    const double alpha = std::inner_product(next.begin(), next.end(), current.begin(), 0.0);
    for (std::size_t i = 0; i < n; ++i) next[i] -= alpha * current[i];
    reduced.diagonal.push_back(alpha);
    reduced.beside.push_back(beta);
    beta = Normalize(next);
    if (beta < 1e-10) break;
    previous = std::move(current);
    current = std::move(next);
  }

  double low = 0;
  double high = 1;
  while (high - low > 1e-15) {
    const double middle = (low + high) / 2;
    const bool all_inside = reduced.EigenvaluesBelow(-middle) == 0 &&
                            reduced.EigenvaluesBelow(middle) == reduced.diagonal.size();
    (all_inside ? high : low) = middle;
  }
  return low;
}

}  // namespace gradwire::collectives
