#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "gradwire/base/status.h"

namespace gradwire {

using Edge = std::pair<std::int64_t, std::int64_t>;
using Matrix = std::vector<std::vector<double>>;

// A topology for a number of ranks that is not yet known. Set one of the first four.
struct TopologySpec {
  std::string name;
  std::string file;  // An edge list: two ranks on each line.
  std::optional<std::vector<Edge>> edges;
  std::optional<Matrix> gossip_matrix;  // Its entries off the diagonal that are not 0 are edges.

  // If set, the topology is the breadth-first spanning tree of that graph from this rank.
  std::optional<std::int64_t> network_root_node;
};

// A connected graph of ranks, with its mixing matrix: by default, Metropolis weights.
class Topology {
 public:
  struct Share {
    std::uint32_t rank = 0;
    double weight = 0;
  };

  // What a rank does in one round.
  struct Mixing {
    std::vector<std::uint32_t> to;
    std::vector<Share> from;  // Ascending, with the rank itself.
  };

  // A topology for each stripe. There are two for "double-binary-trees", and otherwise one.
  static Result<std::vector<Topology>> From(const TopologySpec& spec, std::int64_t world_size);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] std::uint32_t size() const { return static_cast<std::uint32_t>(lists_.size()); }

  // Ascending: all that the rank ever sends to or hears from.
  [[nodiscard]] const std::vector<std::uint32_t>& neighbours(std::uint32_t rank) const {
    return lists_[rank];
  }

  // True only of "exponential", which is directed and changes from round to round.
  [[nodiscard]] bool varies() const { return varies_; }

  // An edge that closes a cycle. A tree has none.
  [[nodiscard]] std::optional<Edge> FindCycle() const;

  // For each rank, its parent in the breadth-first tree. The root is its own.
  [[nodiscard]] std::vector<std::uint32_t> Parents(std::uint32_t root) const;

  [[nodiscard]] Mixing MixingOf(std::uint32_t rank, std::uint64_t round = 0) const;
  [[nodiscard]] Matrix MixingMatrix(std::uint64_t round = 0) const;

  // 1 less the second largest magnitude among the matrix's eigenvalues. For a topology that varies
  // it is that of a whole cycle of rounds, which is 1.
  [[nodiscard]] double SpectralGap() const;

  // A hash of the edges, and of the matrix if one was given.
  [[nodiscard]] std::uint64_t Fingerprint() const;

 private:
  Topology() = default;
  static Result<Topology> FromEdges(std::string name, const std::vector<Edge>& edges,
                                    std::uint32_t size);
  static Result<Topology> FromMatrix(const Matrix& matrix, std::uint32_t size);
  static Result<std::vector<Topology>> Graphs(const TopologySpec& spec, std::uint32_t size);

  std::string name_;
  std::vector<std::vector<std::uint32_t>> lists_;
  Matrix matrix_;  // Empty, unless it was given.
  bool varies_ = false;
};

}  // namespace gradwire
