#include "gradwire/collectives/graph/named_graphs.h"

#include <bit>

#include "gradwire/base/text.h"

namespace gradwire::collectives {
namespace {

using Node = std::int64_t;
using Nodes = std::vector<Node>;

// The largest divisor of `n` that is at most its root.
Node ShortSide(Node n) {
  Node side = 1;
  for (Node a = 1; a * a <= n; ++a) side = n % a == 0 ? a : side;
  return side;
}

Nodes Below(Node i, Node /*n*/) {
  Nodes nodes(i);
  for (Node j = 0; j < i; ++j) nodes[j] = j;
  return nodes;
}

Nodes OnTorus(Node i, Node n) {
  const Node width = n / ShortSide(n);
  return {(i + width) % n, i / width * width + (i + 1) % width};
}

Nodes OnHypercube(Node i, Node n) {
  Nodes nodes;
  for (Node bit = 1; bit < n; bit *= 2) nodes.push_back(i ^ bit);
  return nodes;
}

Nodes OnExponential(Node i, Node n) {
  Nodes nodes;
  for (Node hop = 1; hop < n; hop *= 2) nodes.push_back((i + hop) % n);
  return nodes;
}

Nodes OnExpander(Node i, Node n) {
  Nodes nodes = {(i + 1) % n};
  for (Node inverse = 1; inverse < n; ++inverse) {
    if (i * inverse % n == 1) nodes.push_back(inverse);
  }
  return nodes;
}

Nodes OnBinaryTree(Node i, Node /*n*/) { return {i / 2}; }

struct GraphKind {
  enum Sizes { kAny, kPowerOfTwo, kPrime };

  std::string_view name;
  Nodes (*joined)(Node i, Node n);  // Some of the neighbours of i, so that each edge is named.
  Sizes sizes = kAny;
};

constexpr GraphKind kGraphKinds[] = {
    {"chain", [](Node i, Node /*n*/) { return Nodes{std::max<Node>(i - 1, 0)}; }},
    {"ring", [](Node i, Node n) { return Nodes{(i + 1) % n}; }},
    {"star", [](Node /*i*/, Node /*n*/) { return Nodes{0}; }},
    {"fully-connected", Below},
    {"complete", Below},
    {"torus", OnTorus},
    {"hypercube", OnHypercube, GraphKind::kPowerOfTwo},
    {"expander", OnExpander, GraphKind::kPrime},
    {"binary-tree", OnBinaryTree},
    {"double-binary-trees", OnBinaryTree},
    {"3-tree", [](Node i, Node /*n*/) { return Nodes{i < 4 ? 0 : (i - 2) / 2}; }},
    {"exponential", OnExponential, GraphKind::kPowerOfTwo},
};

}  // namespace

Result<NamedGraphs> NamedGraphs::Make(std::string_view name, std::int64_t ranks) {
  std::vector<std::string_view> names;
  for (const GraphKind& kind : kGraphKinds) names.push_back(kind.name);
  GRADWIRE_LET(index, Choose("topology", name, names));
  const GraphKind& kind = kGraphKinds[index];
  const bool prime = kind.sizes == GraphKind::kPrime;
  if (kind.sizes != GraphKind::kAny &&
      (prime ? ShortSide(ranks) != 1 : !std::has_single_bit(static_cast<std::uint64_t>(ranks)))) {
    return Error(StatusCode::kInvalidArgument, "the topology ", kind.name, " needs a number of ",
                 "ranks that is ", prime ? "prime" : "a power of two", ", but there are ", ranks,
                 ". Choose another, such as ring or torus");
  }
  std::vector<Edge> edges;
  for (Node i = 0; i < ranks; ++i) {
    for (const Node j : kind.joined(i, ranks)) edges.emplace_back(i, j);
  }
  NamedGraphs named{
      kind.name == "complete" ? "fully-connected" : kind.name, {edges}, kind.name == "exponential"};
  if (kind.name != "double-binary-trees") return named;
  for (Edge& edge : edges) edge = {ranks - 1 - edge.first, ranks - 1 - edge.second};
  named.graphs.push_back(edges);
  return named;
}

}  // namespace gradwire::collectives
