#include "tests/collectives/world.h"

namespace gradwire::collectives {
namespace {

constexpr std::array kAlgorithms = {"all-to-one", "ring", "big-ring"};
const Rows kWorkedInputs = {{4, 1, 0, 2}, {1, 3, -5, 1}};

void AddTo(Floats& sum, std::span<const float> values) {
  for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += values[i];
}

TEST(AllReduce, GivesTheWorkedExamples) {
  const std::array<Rows, 3> expected = {Rows{{4, 0, -5, 0}, {1, 4, 0, 3}},
                                        Rows{{5, 0, -5, 0}, {0, 4, 0, 3}},
                                        Rows{{4, 3, -5, 2}, {1, 1, 0, 1}}};
  for (std::size_t a = 0; a < kAlgorithms.size(); ++a) {
    for (const char* coding : {"index-pairs", "run-length"}) {
      World world(2);
      Summers ranks(world, 4, {.algorithm = kAlgorithms[a], .density = 0.5, .coding = coding});
      EXPECT_EQ(ranks.Apply(kWorkedInputs), expected[a][0]) << kAlgorithms[a];
      EXPECT_EQ(ranks.Flush(), expected[a][1]) << kAlgorithms[a];
    }
  }
}

// Small whole numbers make every sum exact.
TEST(AllReduce, OutputsAndResidualsAddUpToTheInputsWhateverTheNetworkDoes) {
  for (std::uint64_t seed = 1; seed <= 240; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Rank n = 1 + random.Below(6);
    const std::size_t size = std::array{0, 1, 2, 3, 5, 64, 3001}[random.Below(7)];
    World world(n, seed);
    Summers ranks(world, size,
                  {.algorithm = kAlgorithms[seed % 3],
                   .size_factor = std::array{0.01, 1.0, 3.0}[random.Below(3)],
                   .coding = seed % 2 == 0 ? "run-length" : "index-pairs",
                   .chief_rank = static_cast<std::int64_t>(random.Below(n))});
    Floats inputs(size);
    Floats outputs(size);
    for (int call = 0; call < 4; ++call) {
      const double density = std::array{0.01, 0.3, 1.0}[random.Below(3)];
      for (const auto& core : ranks.cores) ASSERT_OK(core->SetDensity(density));
      Rows rows = RandomRows(n, size, random.Below(1000));
      for (Floats& row : rows) {
        for (float& value : row) value = std::round(value * 100);
        AddTo(inputs, row);
      }
      AddTo(outputs, ranks.Apply(rows));
      if (n == 1) {
        ASSERT_EQ(outputs, inputs);
      }
      Floats held = outputs;
      for (const auto& core : ranks.cores) AddTo(held, core->residual());
      ASSERT_EQ(held, inputs);
    }
    AddTo(outputs, ranks.Flush());
    ASSERT_EQ(outputs, inputs);
    for (const auto& core : ranks.cores) ASSERT_EQ(Distance(core->residual(), Floats(size)), 0);
  }
}

TEST(AllReduce, DenseSumsOfManyPiecesAreExactAndSendWhatTheyShould) {
  constexpr std::size_t kSize = 3 * 65536 + 65537;
  const Rows rows = RandomRows(3, kSize, 1);
  Floats in_rank_order(kSize);
  for (const Floats& row : rows) AddTo(in_rank_order, row);
  for (const auto& [algorithm, vectors_sent] :
       {std::pair{"all-to-one", 1.0}, {"ring", 4.0 / 3}, {"big-ring", 2.0}}) {
    World world(3);
    Summers ranks(world, kSize, {.algorithm = algorithm, .density = 1});
    ExpectNear({ranks.Apply(rows)}, {in_rank_order}, vectors_sent == 4.0 / 3 ? 1e-6 : 0);
    EXPECT_NEAR(ranks.channels[1]->stats.bytes_sent, vectors_sent * kSize * 4, 2000) << algorithm;
  }
}

TEST(AllReduce, ResetDropsTheResidualAndBadInputChangesNothing) {
  World world(2);
  Summers ranks(world, 4, {.algorithm = "big-ring", .density = 0.5});
  ranks.Apply(kWorkedInputs);
  Plan plan;
  Floats four(4);
  Floats five(5);
  AllReduceCore& core = *ranks.cores[0];
  EXPECT_TRUE(Fails(core.Apply(plan, Floats{1, NAN, 1, 1}, four), StatusCode::kNotFinite, "NaN"));
  EXPECT_TRUE(Fails(core.Apply(plan, five, four), StatusCode::kInvalidArgument, "5 elements"));
  EXPECT_TRUE(Fails(core.Apply(plan, std::span(five).first(4), std::span(five).last(4)),
                    StatusCode::kInvalidArgument, "overlaps"));
  EXPECT_TRUE(Fails(core.SetDensity(0), StatusCode::kInvalidArgument, "density is 0"));
  ranks.cores[1]->Reset();
  EXPECT_EQ(ranks.Flush(), (Floats{0, 1, 0, 0}));
}

TEST(LossySend, TakesWhatPassesEachKindOfThreshold) {
  const auto sent = [](const SendRule& rule, const Floats& values) {
    Floats residual(values.size());
    return LossySend(rule, values, residual)->indices;
  };
  using Indices = std::vector<std::uint32_t>;
  const Floats values = {2, 0, -3, 1, 2, 0};
  EXPECT_EQ(sent({.threshold = 0, .size_factor = 2}, values), (Indices{0, 2, 3, 4}));
  EXPECT_EQ(sent({.threshold = 2}, values), (Indices{0, 2, 4}));
  EXPECT_EQ(sent({.threshold = 2, .size_factor = 0.7}, values), (Indices{0, 2}));
  EXPECT_EQ(sent({.density = 1, .size_factor = 0.001}, values), Indices{2});
  EXPECT_EQ(sent({.density = 0.001}, values), Indices{2});

  // The sample has one of every four entries, and the 70th largest is that from 3,720 on.
  Floats rising(4000);
  for (std::size_t i = 0; i < rising.size(); ++i) rising[i] = static_cast<float>(i);
  EXPECT_EQ(sent({.density = 0.07}, rising).front() / 4, 3720 / 4);
  EXPECT_EQ(sent({.density = 0.004}, rising).front() / 2, 2490 * 4000 / 2500 / 2);
}

TEST(LossySend, StaysNearTheDensityWithALoudOrDeadColumnAndWithTies) {
  constexpr std::size_t kSide = 1000;
  const auto sent = [](const Floats& values) {
    Floats residual(values.size());
    return LossySend({.density = 0.01}, values, residual)->indices.size();
  };
  for (const float factor : {0.0F, 1.0F, 100.0F}) {
    Random random(1);
    Floats matrix(kSide * kSide);
    for (float& value : matrix) value = static_cast<float>(random.Below(1 << 24));
    for (std::size_t row = 0; row < kSide; ++row) matrix[row * kSide] *= factor;
    EXPECT_NEAR(sent(matrix), 12'000, 8'000) << factor;
  }
  EXPECT_EQ(sent(Floats(kSide * kSide, 1)), 40'000);
}

TEST(SparseCoding, HasTheStatedBytesAndRefusesOthers) {
  const Sparse sparse{6, {2, 3, 5}, {5, 7, 9}};
  const std::vector<std::uint32_t> v = Bits(sparse.values);
  const std::array<std::vector<std::uint32_t>, 2> words = {
      {{6, 3, 2, v[0], 3, v[1], 5, v[2]}, {6, 3, v[0], v[1], v[2], 4, 0, 2, 2, 1, 1}}};
  for (const SparseCoding coding : {SparseCoding::kIndexPairs, SparseCoding::kRunLength}) {
    const ByteView expected = AsBytes(words[static_cast<int>(coding)]);
    ASSERT_EQ(sparse.Encode(coding), Bytes(expected.begin(), expected.end()));
    EXPECT_EQ(Sparse::Decode(coding, expected, 6)->indices, sparse.indices);
    EXPECT_FALSE(Sparse::Decode(coding, expected, 7).ok());
    for (std::size_t size = 0; size < expected.size(); ++size) {
      EXPECT_FALSE(Sparse::Decode(coding, expected.first(size), 6).ok());
    }
    EXPECT_FALSE(Sparse::Decode(coding, Sparse{6, {6}, {1}}.Encode(coding), 6).ok());
    EXPECT_FALSE(Sparse::Decode(coding, Sparse{6, {1}, {NAN}}.Encode(coding), 6).ok());
  }
}

}  // namespace
}  // namespace gradwire::collectives
