#include <numbers>
#include <numeric>

#include "gradwire/collectives/graph/edge_list.h"
#include "tests/collectives/world.h"

namespace gradwire::collectives {
namespace {

using Lists = std::vector<std::vector<Rank>>;

Topology Named(const std::string& name, Rank size) { return Topology::From({name}, size)->at(0); }

Lists ListsOf(const Topology& topology) {
  Lists lists;
  for (Rank rank = 0; rank < topology.size(); ++rank) lists.push_back(topology.neighbours(rank));
  return lists;
}

TEST(Topology, HasTheEdgesOfItsName) {
  EXPECT_EQ(ListsOf(Named("chain", 3)), (Lists{{1}, {0, 2}, {1}}));
  EXPECT_EQ(ListsOf(Named(" Ring ", 4)), (Lists{{1, 3}, {0, 2}, {1, 3}, {0, 2}}));
  EXPECT_EQ(ListsOf(Named("ring", 2)), (Lists{{1}, {0}}));
  EXPECT_EQ(ListsOf(Named("ring", 1)), Lists(1));
  EXPECT_EQ(ListsOf(Named("star", 3)), (Lists{{1, 2}, {0}, {0}}));
  EXPECT_EQ(ListsOf(Named("Fully_Connected", 3)), (Lists{{1, 2}, {0, 2}, {0, 1}}));
  EXPECT_EQ(ListsOf(Named("binary-tree", 5)), (Lists{{1}, {0, 2, 3}, {1, 4}, {1}, {2}}));
  EXPECT_EQ(ListsOf(Named("3-tree", 7)), (Lists{{1, 2, 3}, {0, 4, 5}, {0, 6}, {0}, {1}, {1}, {2}}));
  EXPECT_EQ(Named("torus", 12).neighbours(0), (std::vector<Rank>{1, 3, 4, 8}));
  EXPECT_EQ(Named("hypercube", 8).neighbours(5), (std::vector<Rank>{1, 4, 7}));
  EXPECT_EQ(Named("expander", 7).neighbours(2), (std::vector<Rank>{1, 3, 4}));
  EXPECT_EQ(ListsOf(Topology::From({.name = "ring", .network_root_node = 2}, 4)->at(0)),
            (Lists{{1}, {0, 2}, {1, 3}, {2}}));
  EXPECT_DOUBLE_EQ(Named("ring", 5).MixingMatrix()[0][4], 1.0 / 3);
  EXPECT_DOUBLE_EQ(Named("complete", 5).MixingMatrix()[2][2], 1.0 / 5);
  EXPECT_DOUBLE_EQ(Named("torus", 9).MixingMatrix()[0][1], 1.0 / 5);
}

TEST(Topology, MatricesAreSymmetricAndTheirRowsAddUpToOne) {
  int checked = 0;
  for (const char* name : {"chain", "ring", "star", "complete", "torus", "hypercube", "expander",
                           "binary-tree", "double-binary-trees", "3-tree"}) {
    for (Rank size = 1; size <= 17; ++size) {
      Result<std::vector<Topology>> stripes = Topology::From({name}, size);
      for (const Topology& topology : stripes.ok() ? *stripes : std::vector<Topology>()) {
        const Matrix matrix = topology.MixingMatrix();
        for (Rank i = 0; i < size; ++i) {
          ASSERT_NEAR(std::accumulate(matrix[i].begin(), matrix[i].end(), 0.0), 1, 1e-12);
          for (Rank j = 0; j < size; ++j)
            ASSERT_TRUE(matrix[i][j] == matrix[j][i] && matrix[i][j] >= 0);
        }
        EXPECT_GT(topology.SpectralGap(), 0) << name << size;
        ++checked;
      }
    }
  }
  EXPECT_EQ(checked, 9 * 17 + 5 + 8);
}

TEST(Topology, SpectralGapsMatchTheirFormulas) {
  EXPECT_NEAR(Named("ring", 8).SpectralGap(), 0.195262, 1e-6);
  for (const Rank n : {3, 4, 5, 16, 33, 500}) {
    const double angle = std::numbers::pi / n;
    EXPECT_NEAR(Named("ring", n).SpectralGap(), 2 * (1 - std::cos(2 * angle)) / 3, 1e-10) << n;
    EXPECT_NEAR(Named("chain", n).SpectralGap(), 2 * (1 - std::cos(angle)) / 3, 1e-10) << n;
    EXPECT_NEAR(Named("star", n).SpectralGap(), 1.0 / n, 1e-10) << n;
    EXPECT_NEAR(Named("complete", n).SpectralGap(), 1, 1e-10) << n;
  }
  const Matrix swings = {{0.1, 0.9}, {0.9, 0.1}};
  EXPECT_NEAR(Topology::From({.gossip_matrix = swings}, 2)->at(0).SpectralGap(), 0.2, 1e-10);
}

TEST(Topology, DegreesInTheTwoBinaryTreesAddUpToAtMostFour) {
  for (Rank size = 1; size <= 40; ++size) {
    const std::vector<Topology> trees = *Topology::From({"double-binary-trees"}, size);
    ASSERT_EQ(trees.size(), 2);
    for (Rank rank = 0; rank < size; ++rank) {
      EXPECT_LE(trees[0].neighbours(rank).size() + trees[1].neighbours(rank).size(), 4) << size;
    }
    EXPECT_FALSE(trees[0].FindCycle() || trees[1].FindCycle());
  }
}

TEST(Topology, RefusesByName) {
  const auto refused = [](const TopologySpec& spec, Rank size, std::string_view words) {
    return Fails(Topology::From(spec, size).status(), StatusCode::kInvalidArgument, words);
  };
  using Edges = std::vector<Edge>;
  EXPECT_TRUE(refused({.edges = Edges{{0, 1}, {2, 3}}}, 4,
                      "disconnected: no path leads from rank 0 to rank 2"));
  EXPECT_TRUE(refused({.edges = Edges{{1, 2}}}, 2, "Count from 0"));
  EXPECT_TRUE(refused({"hypercube"}, 6, "power of two"));
  EXPECT_TRUE(refused({"exponential"}, 3, "power of two"));
  EXPECT_TRUE(refused({"expander"}, 9, "prime"));
  EXPECT_TRUE(refused({"rign"}, 4, "must be one of chain, ring"));
  EXPECT_TRUE(refused({.file = "/no/such/file"}, 4, "cannot be read"));
  EXPECT_TRUE(refused({.name = "ring", .network_root_node = 4}, 4, "network_root_node is 4"));
  EXPECT_TRUE(refused({.gossip_matrix = Matrix{{0.5, 0.5}, {0.4, 0.6}}}, 2, "symmetric"));
  EXPECT_TRUE(refused({.gossip_matrix = Matrix{{0.4, 0.5}, {0.5, 0.5}}}, 2, "row 0"));
  EXPECT_TRUE(refused({.gossip_matrix = Matrix{{1, 0}, {0, 1}}}, 2, "disconnected"));
}

TEST(EdgeList, ReadsWhatPeopleAndProgramsWrite) {
  for (const char* text :
       {"0 1\n1 12", "\ufeff0,1\r\n\r\n1,12\r\n", "# a chain\n0\t1 # first\r1;12\r",
        "Links of 2024\nsource,target\n\"0\",\"1\"\n1 , 12,\n,\n", "node1,node2\n0-1\n1 -- 12;\n",
        "0 1 {}\n1 12 {}\n", "(0, 1),\n[1, 12]\n", "0.0e+00 1.0e+00\n1.0 1.2e+01\n"}) {
    EXPECT_EQ(*ParseEdgeList(text), (std::vector<Edge>{{0, 1}, {1, 12}})) << text;
  }
  for (const char* text : {"0 1\n1 2 0.5", "0 1\r\n2", "0 1\n1 x", "0 1\nfrom to", "\n0 1.5",
                           "#\n0 1 2", "from,to\nNaN,1", "\nrank 0 - rank 1\n1 2", "\nO-1\n1 2",
                           "0 1\n#DIV/0!,1", "\n#N/A,#N/A\n0 1", "n0 n1\nn1 n2\nn2 n3"}) {
    EXPECT_TRUE(Fails(ParseEdgeList(text).status(), StatusCode::kInvalidArgument, "line 2"))
        << text;
  }
}

}  // namespace
}  // namespace gradwire::collectives
