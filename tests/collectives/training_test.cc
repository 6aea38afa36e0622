#include "gradwire/collectives/train/quantizer.h"
#include "tests/collectives/variants.h"

namespace gradwire::collectives {
namespace {

Rows Times(const Matrix& matrix, const Rows& rows) {
  Rows product(rows.size(), Floats(rows[0].size()));
  for (std::size_t i = 0; i < rows.size(); ++i) {
    for (std::size_t j = 0; j < rows.size(); ++j) {
      for (std::size_t e = 0; e < rows[j].size(); ++e) {
        product[i][e] += static_cast<float>(matrix[i][j]) * rows[j][e];
      }
    }
  }
  return product;
}

Rows Plus(Rows a, const Rows& b, float scale = 1) {
  for (std::size_t i = 0; i < a.size(); ++i) {
    for (std::size_t e = 0; e < a[i].size(); ++e) a[i][e] += scale * b[i][e];
  }
  return a;
}

Rows MeanOfRows(const Rows& rows) {
  const std::size_t n = rows.size();
  return Times(Matrix(n, std::vector(n, 1 / static_cast<double>(n))), rows);
}

Rows ArraysNamed(const std::vector<DecentralizedState>& states, const std::string& name) {
  Rows rows;
  for (const DecentralizedState& state : states) rows.push_back(state.arrays.at(name));
  return rows;
}

TEST(Training, WithoutCompressionFollowsItsMatrixForm) {
  const std::tuple<const char*, bool, bool> forms[] = {
      // The algorithm, overlap, and whether the local step is mixed too.
      {"dcd", false, false},  {"ecd", false, false},        {"choco", true, false},
      {"choco", false, true}, {"deepsqueeze", false, true}, {"gossip", true, false},
      {"gossip", false, true}};
  for (const auto& [name, overlap, mixes_step] : forms) {
    for (const Rank n : {1, 2, 6}) {
      SCOPED_TRACE(Cat(name, " ", overlap, " ", n));
      DecentralizedOptions options{name, {.topology = {{"3-tree"}}, .overlap = overlap}};
      if (options.algorithm != "gossip") options.comm_op = "none";
      if (options.algorithm == "choco" || options.algorithm == "deepsqueeze") {
        options.consensus_stepsize = 1;
      }
      const Matrix mix = Topology::From({"3-tree"}, n)->at(0).MixingMatrix();
      World world(n);
      Rows expected(n, RandomValues(4, 1));
      Trainers ranks(world, expected[0], options, {1, 0});
      for (int step = 0; step < 6; ++step) {
        const Rows changes = RandomRows(n, 4, step);
        expected =
            mixes_step ? Times(mix, Plus(expected, changes)) : Plus(Times(mix, expected), changes);
        ExpectNear(ranks.Step(changes), expected);
      }
    }
  }
}

TEST(Training, KeepsItsInvariantsWithEachCommOp) {
  const Matrix mix = Topology::From({"ring"}, 5)->at(0).MixingMatrix();
  for (const char* op : {"sign", "compress_top_k", "compress_random_k", "quantize_qsgd"}) {
    for (const std::string name : {"choco", "deepsqueeze", "dcd"}) {
      SCOPED_TRACE(name + " " + op);
      World world(5);
      Trainers ranks(world, RandomValues(40, 1), {.algorithm = name, .comm_op = op}, {30});
      for (int step = 0; step < 4; ++step) {
        const Rows changes = RandomRows(5, 40, step);
        const Rows mean = MeanOfRows(Plus(ranks.weights, changes));
        ranks.Step(changes);
        if (name != "dcd") ExpectNear(MeanOfRows(ranks.weights), mean);
      }
      const std::vector<DecentralizedState> states = ranks.Save();
      if (name == "choco")
        ExpectNear(ArraysNamed(states, "mean"), Times(mix, ArraysNamed(states, "copy")));
      for (Rank rank = 0; name == "dcd" && rank < 5; ++rank) {
        for (const Rank peer : {(rank + 4) % 5, rank, (rank + 1) % 5}) {
          EXPECT_EQ(states[rank].arrays.at(Cat("copy.", peer)), ranks.weights[peer]);
        }
      }
    }
  }
}

// Each rank descends a bowl of its own. The best shared weights are the mean of their centres.
TEST(Training, ConvergesUnderEachCommOpWithTheDefaultStepsize) {
  constexpr std::size_t kSize = 1000;
  constexpr int kSteps = 300;
  const DecentralizedOptions choices[] = {{},
                                          {.density = 0.01},
                                          {.density = 0.1},
                                          {.comm_op = "randomk", .density = 0.01},
                                          {.comm_op = "randomk", .density = 0.1},
                                          {.quantize_level = 1}};
  const Rows centres = RandomRows(4, kSize, 1);
  for (const char* name : {"choco", "deepsqueeze"}) {
    for (DecentralizedOptions options : choices) {
      SCOPED_TRACE(Cat(name, " ", options.comm_op.value_or(""), " ", options.density.value_or(0)));
      options.algorithm = name;
      World world(4, 0);
      Trainers ranks(world, Floats(kSize), options);
      for (int step = 0; step < kSteps; ++step) {
        Rows changes = centres;
        for (Rank rank = 0; rank < 4; ++rank) {
          for (std::size_t i = 0; i < kSize; ++i) {
            changes[rank][i] = 0.01F * (centres[rank][i] - ranks.weights[rank][i]);
          }
        }
        ranks.Step(changes);
      }
      // They are nearer to the best than ranks that never talked would be.
      const Floats best = MeanOfRows(centres)[0];
      EXPECT_LT(Distance(ranks.weights[0], best), Distance(centres[0], best));
    }
  }
}

TEST(Training, GivesTheWorkedExamples) {
  for (const std::string name : {"choco", "deepsqueeze"}) {
    World world(2);
    Trainers ranks(world, {0, 0}, {.algorithm = name, .density = 0.5, .consensus_stepsize = 0.5});
    EXPECT_EQ(ranks.Step({{4, 2}, {0, -6}}), (Rows{{3, 0.5}, {1, -4.5}}));
    EXPECT_EQ(ranks.Step(Rows(2)), (Rows{{2.25, -0.625}, {1.75, -3.375}}));
    if (name == "choco") continue;
    EXPECT_EQ(ArraysNamed(ranks.Save(), "error"), (Rows{{0, 2.5}, {1, 0}}));
  }
  for (const auto& [name, expected] :
       {std::pair{"dcd", Rows{{-3, 0}, {0, 4.5}}}, {"ecd", Rows{{-3, 0.5}, {-1, 4.5}}}}) {
    World world(2);
    Trainers ranks(world, {0, 0}, {.algorithm = name, .density = 0.5});
    ranks.Step({{-2, -1}, {0, 3}});
    EXPECT_EQ(ranks.Step({{-2, -1}, {0, 3}}), expected) << name;
  }
}

TEST(Quantizer, QsgdHasTheStatedOutcomesAndErrors) {
  const Floats x = {3, -4};
  for (const bool biased : {false, true}) {
    const Quantizer qsgd =
        *Quantizer::Create({.quantize_level = 2, .is_biased = biased}, true, {2}, 0);
    const float kappa = biased ? 9.0F / 11 : 1;
    constexpr int kDraws = 4000;
    std::array<double, 2> highs{};
    double squares = 0;
    for (int step = 0; step < kDraws; ++step) {
      Floats y(2);
      ASSERT_OK(qsgd.Add(qsgd.Encode(x, step).view(), {{y}}));
      const std::array high = {y[0] > 2.5 * kappa, y[1] < -4 * kappa};
      ExpectNear({y},
                 {{kappa * (high[0] ? 10.0F : 5.0F) / 3, kappa * (high[1] ? -15.0F : -10.0F) / 3}});
      for (const int i : {0, 1}) highs[i] += high[i] ? 1 : 0;
      squares += std::pow(Distance(x, y), 2);
    }
    EXPECT_NEAR(highs[0] / kDraws, 0.8, 0.03);
    EXPECT_NEAR(highs[1] / kDraws, 0.4, 0.03);
    EXPECT_LE(squares / kDraws, 25 * (biased ? 1 - kappa : 2.0 / 9));
  }
}

TEST(Quantizer, RandomKIsEachRanksOwnAndRescaledOnlyIfUnbiased) {
  const auto draw = [](Rank rank, bool biased) {
    const Quantizer random_k = *Quantizer::Create(
        {.comm_op = "compress_random_k", .density = 0.25, .is_biased = biased}, true, {64}, rank);
    Floats y(64);
    EXPECT_OK(random_k.Add(random_k.Encode(Floats(64, 1), 0).view(), {{y}}));
    EXPECT_EQ(std::count(y.begin(), y.end(), biased ? 1 : 4), 16);
    return y;
  };
  EXPECT_NE(draw(0, true), draw(1, true));
  draw(0, false);
}

// On a chain of 3, the ends hear of each other a step late.
TEST(Training, RelayVariantsFollowTheirRecurrences) {
  const Matrix at_once = {{1. / 3, 1. / 3, 0}, {1. / 3, 1. / 3, 1. / 3}, {0, 1. / 3, 1. / 3}};
  const Matrix late = {{0, 0, 1. / 3}, {0, 0, 0}, {1. / 3, 0, 0}};
  for (const auto& [name, alpha] :
       {std::pair{"relaysum-model", 1.0F}, {"relaysum-grad", 0.0F}, {"relaysum-mix", 0.25F}}) {
    DecentralizedOptions options{name, {{{"chain"}}}};
    if (alpha == 0.25F) options.consensus_strength = alpha;
    World world(3);
    Rows x(3, {1, -2});
    Rows earlier = Plus(Rows(3, Floats(2)), x, alpha);
    Trainers ranks(world, x[0], options);
    for (int step = 0; step < 5; ++step) {
      const Rows changes = RandomRows(3, 2, step);
      const Rows parcels = Plus(changes, x, alpha);
      x = Plus(Plus(Times(at_once, parcels), Times(late, earlier)), x, 1 - alpha);
      earlier = parcels;
      ExpectNear(ranks.Step(changes), x);
    }
  }
}

// Each rank pulls towards a target of its own, and the best common model is their mean.
TEST(Training, ConvergesThroughATenthOfMessagesDropped) {
  for (DecentralizedOptions options : {DecentralizedOptions{"gossip"},
                                       {"relaysum"},
                                       {"relaysum", {.normalization_mode = "counts"}}}) {
    options.averaging.message_drop_prob = 0.1;
    World world(8, 0);
    const Rows targets = RandomRows(8, 4, 5);
    Trainers ranks(world, Floats(4, 10), options);
    for (int step = 0; step < 600; ++step) {
      const float rate = 1 / (3 + static_cast<float>(step) / 8);
      ranks.Step(Plus(Plus(Rows(8, Floats(4)), targets, rate), ranks.weights, -rate));
    }
    ExpectNear(ranks.weights, MeanOfRows(targets), 0.1);
    EXPECT_GT(ranks.team.channels[3]->tally.messages_dropped, 80);
  }
}

TEST(Training, BitsDependNeitherOnTheNetworkNorOnAResume) {
  for (const DecentralizedOptions& options : TrainingVariants()) {
    SCOPED_TRACE(options.algorithm + " " + options.comm_op.value_or(""));
    World calm(4, 0);
    Trainers plain(calm, RandomValues(50, 1), options, {7});
    for (int step = 0; step < 6; ++step) plain.Step(RandomRows(4, 50, step));

    World rough(4, 7);
    std::vector<DecentralizedState> states;
    {
      Trainers first(rough, RandomValues(50, 1), options, {7});
      for (int step = 0; step < 3; ++step) first.Step(RandomRows(4, 50, step));
      states = first.Save();
    }
    Trainers second(rough, RandomValues(50, 2), options, {7});
    second.Step(RandomRows(4, 50, 9));
    second.team.Do(
        [&](Rank r, TrainingCore& core, Plan& plan) { return core.Load(plan, states[r]); });
    for (int step = 3; step < 6; ++step) second.Step(RandomRows(4, 50, step));
    EXPECT_EQ(second.weights, plain.weights);

    // After a sync all agree, and with no local step nothing moves them apart.
    const Rows mean = MeanOfRows(second.weights);
    second.team.Do([](Rank /*rank*/, TrainingCore& core, Plan& plan) { return core.Sync(plan); });
    EXPECT_EQ(second.weights, Rows(4, second.weights[0]));
    ExpectNear(second.weights, mean, 1e-4);
    if (options.algorithm != "deepsqueeze") ExpectNear(second.Step(Rows(4)), mean, 1e-4);
  }
}

TEST(Training, RefusesOptionsAndStatesThatDoNotFit) {
  const auto refused = [](const DecentralizedOptions& options, std::string_view words) {
    return Fails(TrainingCore::Create({0, 4}, {}, options).status(), StatusCode::kInvalidArgument,
                 words);
  };
  EXPECT_TRUE(refused({"choco", {.message_drop_prob = 0.1}}, "message_drop_prob is not an option"));
  EXPECT_TRUE(refused({"dcd", {.overlap = true}}, "overlap"));
  EXPECT_TRUE(refused({"choco", {{{"exponential"}}}}, "one fixed topology"));
  EXPECT_TRUE(refused({.algorithm = "gossip", .density = 0.1}, "density"));
  EXPECT_TRUE(refused({.comm_op = "sign", .density = 0.1}, "density"));
  EXPECT_TRUE(refused({"relaysum", {{{"torus"}}}}, "cycle"));

  World world(2);
  Trainers ranks(world, {1, 2}, {});
  const std::vector<DecentralizedState> old = ranks.Save();
  ranks.Step(Rows(2));
  Plan unused;
  TrainingCore& first = *ranks.team.cores[0];
  EXPECT_TRUE(Fails(first.Load(unused, old[1]), StatusCode::kMismatch, "rank=1"));
  ranks.weights[0][1] = NAN;
  EXPECT_TRUE(Fails(first.Step(unused), StatusCode::kNotFinite, "\"last\""));
  ranks.team.Do([&](Rank r, TrainingCore& core, Plan& plan) {
    return r == 0 ? core.Load(plan, old[0]) : Status();
  });
  for (const Status& status :
       ranks.team.Try([](Rank, TrainingCore&core, Plan&plan) { return core.Step(plan); })) {
    EXPECT_TRUE(Fails(status, StatusCode::kMismatch, "saved at the same step"));
  }
}

}  // namespace
}  // namespace gradwire::collectives
