#include "gradwire/collectives/topology.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "gradwire/base/hash.h"
#include "gradwire/base/limits.h"
#include "gradwire/base/text.h"
#include "gradwire/collectives/graph/edge_list.h"
#include "gradwire/collectives/graph/named_graphs.h"
#include "gradwire/collectives/graph/spectrum.h"
#include "gradwire/compression/codecs/knobs.h"

namespace gradwire {
namespace {

constexpr std::uint32_t kUnreached = UINT32_MAX;

Status CheckMixingMatrix(const Matrix& matrix, std::size_t size) {
  constexpr double kTolerance = 1e-6;
  const auto fits = [&](const std::vector<double>& row) { return row.size() == size; };
  if (matrix.size() != size || !std::all_of(matrix.begin(), matrix.end(), fits)) {
    return Error(StatusCode::kInvalidArgument, "gossip_matrix must have ", size, " rows and ", size,
                 " columns, one for each rank");
  }
  for (std::size_t i = 0; i < size; ++i) {
    double sum = 0;
    for (std::size_t j = 0; j < size; ++j) {
      sum += matrix[i][j];
      if (matrix[i][j] >= 0 && std::abs(matrix[i][j] - matrix[j][i]) <= kTolerance) continue;
      return Error(StatusCode::kInvalidArgument, "gossip_matrix has ", matrix[i][j], " at [", i,
                   "][", j, "] and ", matrix[j][i], " at [", j, "][", i,
                   "], but must be symmetric and not negative");
    }
    if (std::abs(sum - 1) <= kTolerance) continue;
    return Error(StatusCode::kInvalidArgument, "row ", i, " of gossip_matrix adds up to ", sum,
                 ", but must add up to 1");
  }
  return {};
}

}  // namespace

Result<Topology> Topology::FromEdges(std::string name, const std::vector<Edge>& edges,
                                     std::uint32_t size) {
  Topology topology;
  topology.name_ = std::move(name);
  topology.lists_.resize(size);
  for (const auto& [a, b] : edges) {
    if (std::min(a, b) < 0 || std::max(a, b) >= size) {
      return Error(StatusCode::kInvalidArgument, topology.name_, " has the edge ", a, " - ", b,
                   ", but the ranks are 0 to ", size - 1, ". Count from 0, and check world_size");
    }
    if (a == b) continue;
    topology.lists_[a].push_back(static_cast<std::uint32_t>(b));
    topology.lists_[b].push_back(static_cast<std::uint32_t>(a));
  }
  for (std::vector<std::uint32_t>& list : topology.lists_) {
    std::sort(list.begin(), list.end());
    list.erase(std::unique(list.begin(), list.end()), list.end());
  }
  const std::vector<std::uint32_t> parents = topology.Parents(0);
  const auto apart = std::find(parents.begin(), parents.end(), kUnreached);
  if (apart == parents.end()) return topology;
  return Error(StatusCode::kInvalidArgument, topology.name_, " is disconnected: no path leads ",
               "from rank 0 to rank ", apart - parents.begin(), ". Add edges that join all ", size,
               " ranks");
}

Result<Topology> Topology::FromMatrix(const Matrix& matrix, std::uint32_t size) {
  GRADWIRE_TRY(CheckMixingMatrix(matrix, size));
  std::vector<Edge> edges;
  for (std::uint32_t i = 0; i < size; ++i) {
    for (std::uint32_t j = 0; j < size; ++j) {
      if (matrix[i][j] > 0) edges.emplace_back(i, j);
    }
  }
  GRADWIRE_LET(topology, FromEdges("gossip_matrix", edges, size));
  topology.matrix_ = matrix;
  return std::move(topology);
}

Result<std::vector<Topology>> Topology::Graphs(const TopologySpec& spec, std::uint32_t size) {
  if (spec.gossip_matrix) {
    GRADWIRE_LET(topology, FromMatrix(*spec.gossip_matrix, size));
    return std::vector{topology};
  }
  if (spec.name.empty()) {
    GRADWIRE_LET(edges, spec.edges ? *spec.edges : collectives::ReadEdgeList(spec.file));
    const std::string name = Cat("the edge list", spec.edges ? "" : " " + Quote(spec.file));
    GRADWIRE_LET(topology, FromEdges(name, edges, size));
    return std::vector{topology};
  }
  GRADWIRE_LET(named, collectives::NamedGraphs::Make(spec.name, size));
  std::vector<Topology> topologies;
  for (const std::vector<Edge>& edges : named.graphs) {
    GRADWIRE_LET(topology, FromEdges(std::string(named.name), edges, size));
    topology.varies_ = named.varies;
    topologies.push_back(std::move(topology));
  }
  return topologies;
}

Result<std::vector<Topology>> Topology::From(const TopologySpec& spec, std::int64_t world_size) {
  const auto ranks = static_cast<double>(world_size);
  GRADWIRE_TRY((Knob{"world_size", 1, Knob::kWhole, 1, kMaxWorkers}.Check(ranks)));
  const std::array given = {!spec.name.empty(), !spec.file.empty(), spec.edges.has_value(),
                            spec.gossip_matrix.has_value()};
  if (std::count(given.begin(), given.end(), true) != 1) {
    return Error(StatusCode::kInvalidArgument,
                 "a topology needs just one of a name, a file, edges and a gossip_matrix");
  }
  const auto size = static_cast<std::uint32_t>(world_size);
  GRADWIRE_LET(topologies, Graphs(spec, size));
  if (!spec.network_root_node) return std::move(topologies);
  const std::int64_t root = *spec.network_root_node;
  GRADWIRE_TRY(
      (Knob{"network_root_node", 0, Knob::kWhole, 0, ranks - 1}.Check(static_cast<double>(root))));
  for (Topology& topology : topologies) {
    std::vector<Edge> edges;
    for (const std::uint32_t parent : topology.Parents(root))
      edges.emplace_back(edges.size(), parent);
    topology = *FromEdges(Cat("the spanning tree of ", topology.name_), edges, size);
  }
  return std::move(topologies);
}

std::vector<std::uint32_t> Topology::Parents(std::uint32_t root) const {
  std::vector<std::uint32_t> parents(size(), kUnreached);
  parents[root] = root;
  std::vector<std::uint32_t> reached = {root};
  for (std::size_t next = 0; next < reached.size(); ++next) {
    for (const std::uint32_t neighbour : lists_[reached[next]]) {
      if (parents[neighbour] != kUnreached) continue;
      parents[neighbour] = reached[next];
      reached.push_back(neighbour);
    }
  }
  return parents;
}

std::optional<Edge> Topology::FindCycle() const {
  const std::vector<std::uint32_t> parents = Parents(0);
  for (std::uint32_t a = 0; a < size(); ++a) {
    for (const std::uint32_t b : lists_[a]) {
      if (parents[a] != b && parents[b] != a) return Edge(a, b);
    }
  }
  return {};
}

Topology::Mixing Topology::MixingOf(std::uint32_t rank, std::uint64_t round) const {
  Mixing mixing{lists_[rank]};
  double rest = 1;
  if (varies_ && size() > 1) {
    const std::uint32_t hop = 1U << round % std::countr_zero(size());
    mixing = {{(rank + hop) % size()}, {{(rank + size() - hop) % size(), 0.5}}};
    rest = 0.5;
  } else {
    for (const std::uint32_t other : lists_[rank]) {
      const auto degree = static_cast<double>(std::max(lists_[rank].size(), lists_[other].size()));
      mixing.from.push_back({other, matrix_.empty() ? 1 / (1 + degree) : matrix_[rank][other]});
      rest -= mixing.from.back().weight;
    }
  }
  const auto later = [rank](const Share& share) { return share.rank > rank; };
  mixing.from.insert(std::find_if(mixing.from.begin(), mixing.from.end(), later),
                     {rank, std::max(rest, 0.0)});
  return mixing;
}

Matrix Topology::MixingMatrix(std::uint64_t round) const {
  Matrix matrix(size(), std::vector<double>(size()));
  for (std::uint32_t rank = 0; rank < size(); ++rank) {
    for (const Share& share : MixingOf(rank, round).from) matrix[rank][share.rank] = share.weight;
  }
  return matrix;
}

double Topology::SpectralGap() const {
  if (varies_) return 1;
  std::vector<std::vector<Share>> rows(size());
  for (std::uint32_t rank = 0; rank < size(); ++rank) rows[rank] = MixingOf(rank).from;
  return std::max(0.0, 1 - collectives::SecondLargestMagnitude(rows));
}

std::uint64_t Topology::Fingerprint() const {
  std::uint64_t hash = varies_ ? 1 : 0;
  for (const std::vector<std::uint32_t>& list : lists_) hash = Hash(AsBytes(list), hash);
  for (const std::vector<double>& row : matrix_) hash = Hash(AsBytes(row), hash);
  return hash;
}

}  // namespace gradwire
