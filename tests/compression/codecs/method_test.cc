// Memories, reducers, and the choice of a method by name.

#include "tests/compression/codecs/rig.h"

namespace gradwire::testing {
namespace {

TEST(Memory, ResidualAppliesItsFactorsFromTheFirstStep) {
  CodecRig rig({"topk", "residual", "", {{"density", 0.5}, {"beta", 0.5}, {"gamma", 2}}}, {2});
  EXPECT_EQ(rig.Step({{4, 3}}), (Floats{8, 0}));
  EXPECT_EQ(rig.Step({{4, 3}}), (Floats{0, 9}));
  EXPECT_EQ(rig.residual(), (Floats{8, 0}));
  EXPECT_EQ(rig.sender().RecentNorm(), 6);
}

TEST(Memory, EfSignSgdKeepsStepsAndAggregatesGradients) {
  CodecRig rig({"efsignsgd", "", "", {{"lr", 0.5}}}, {4}, 2);
  EXPECT_EQ(rig.Step({{3, -1, 1, -5}, {1, 1, -1, -1}}), (Floats{1.75, -0.75, 0.75, -1.75}));
  EXPECT_EQ(rig.residual(), (Floats{0.25, 0.75, -0.75, -1.25}));
}

TEST(Memory, DgcMasksMomentum) {
  CodecRig rig({"topk", "dgc", "", {{"density", 0.5}, {"momentum", 0.5}}}, {2});
  for (const Floats& sent : {Floats{4, 0}, {0, 7.5}, {10, 0}}) EXPECT_EQ(rig.Step({{4, 3}}), sent);
}

TEST(Memory, DgcClipsToTheWorkersMeanNorm) {
  CodecRig rig({"topk", "dgc", "", {{"density", 1}, {"gradient_clipping", 1}}}, {2}, 2);
  EXPECT_EQ(rig.sender().method().exchanges(), 2);
  // The squared norms are 49 and 1, so the limit is 5.
  EXPECT_EQ(rig.Step({{-14, 0}, {0, 2}}, 0.5F), (Floats{-2.5, 0.5}));
}

TEST(Memory, LayerwiseDampsWhatItDefers) {
  CodecRig rig({"layerwise", "", "", {{"percentage", 50}, {"momentum", 0.5}}}, {1, 1, 1, 2});
  EXPECT_EQ(rig.Step({{4, 3}}), (Floats{4, 0}));
  EXPECT_EQ(rig.Step({{4, 3}}), (Floats{0, 4.5}));
  EXPECT_EQ(rig.residual(), (Floats{2, 0}));
}

TEST(Reducer, LayerwiseCountsNonzerosInTheLayersThatItCompresses) {
  const auto step = [](const Shape& shape, std::vector<std::uint32_t> whole) {
    CodecRig rig({"", "layerwise", "", {{"percentage", 67}}, std::move(whole)}, shape, 2);
    return rig.Step({{4, 0, 0}, {2, 1, -6}});
  };
  EXPECT_EQ(step({1, 1, 1, 3}, {}), (Floats{3, 0, -6}));
  EXPECT_EQ(step({1, 1, 1, 3}, {0}), (Floats{3, 0.5, -3}));
  EXPECT_EQ(step({1, 3}, {}), (Floats{3, 0.5, -3}));
}

TEST(Reducer, ATiedVoteIsPositive) {
  const Floats up = {9, 9, -1};
  const Floats down = {-1, -1, -1};
  EXPECT_EQ(CodecRig({"signsgd"}, {3}, 6).Step({up, up, {9, -1, 9}, down, down, down}),
            (Floats{1, -1, -1}));
}

TEST(Reducer, TakesWeights) {
  const auto reduce = [](Reducer reducer) {
    Reduction reduction;
    reduction.Start({reducer, 2}, 2);
    reduction.Add({{}, {1, 4}}, 1);
    reduction.Add({{0}, {-1}}, 3);
    const std::span<const float> result = reduction.Finish();
    return Floats(result.begin(), result.end());
  };
  EXPECT_EQ(reduce(Reducer::kMean), (Floats{-1, 2}));
  EXPECT_EQ(reduce(Reducer::kVote), (Floats{-2, 2}));
  EXPECT_EQ(reduce(Reducer::kNonzeroMean), (Floats{-1, 8}));
}

TEST(Signum, StartsItsMomentumAtTheFirstGradient) {
  CodecRig rig({"signum", "", "", {{"momentum", 0.75}}}, {2});
  EXPECT_EQ(rig.Step({{1, 1}}), (Floats{1, 1}));
  EXPECT_EQ(rig.Step({{-2, -4}}), (Floats{1, -1}));
  EXPECT_THAT(Bits(rig.sender().codec_state(0)), Bits(Floats{0.25, -0.25, 1}));
}

TEST(Method, FillsInDefaultsInAnyLetterCase) {
  const MethodSpec full = Method::Choose({" TopK", "", "", {{"density", 0.01}}})->spec();
  EXPECT_EQ(full.codec + " " + full.memory + " " + full.pull_codec, "topk residual topk");
  EXPECT_EQ(full.knobs, (Knobs{{"beta", 1},
                               {"density", 0.01},
                               {"gamma", 1},
                               {"pull_density", 0.02},
                               {"value_bits", 32}}));
  for (const CodecKind& kind : AllCodecs()) {
    const MethodSpec spec = Method::Choose({std::string(kind.name)})->spec();
    EXPECT_EQ(Method::Choose(spec)->spec().knobs, spec.knobs);
  }
  EXPECT_EQ(Method::Choose({"qsgd"})->pull().knobs().at("is_biased"), 1);
  EXPECT_EQ(Method::Choose({"", "", "NormFloat4"})->codec(), nullptr);
}

TEST(Method, SaysWhatIsWrong) {
  const std::vector<std::pair<MethodSpec, std::string>> cases = {
      {{"qsdg"}, R"(codec is "qsdg", but must be one of none, fp16, float16, topk)"},
      {{"qsgd", "error"}, R"(memory is "error", but must be one of none, residual, efsignsgd)"},
      {{"qsgd", "", "signum"}, R"(pull_codec is "signum", but must be one of none, fp16)"},
      {{"powersgd", "", "topk"}, "must be none with the codec powersgd"},
      {{"", "residual"}, "no codec is named"},
      {{"qsgd", "dgc"}, "Use one of topk, randomk"},
      {{"qsgd", "", "", {{"density", 0.1}}}, R"("density" is not a knob of the codec qsgd)"},
      {{"topk", "", "none", {{"pull_density", 0.1}}}, "the knobs are beta, density, gamma"},
      {{"topk", "", "", {}, {1}}, "full_update_layers is only for"},
      {{"topk", "", "", {{"density", 0}}}, "density is 0, but must be above 0 and at most 1"},
      {{"topk", "", "", {{"pull_density", 2}}}, "pull_density is 2"},
      {{"topk", "", "", {{"beta", NAN}}}, "beta is nan"},
      {{"topk", "", "", {{"value_bits", 3}}}, "must be 2, 4, 8, 16 or 32"},
      {{"qsgd", "", "", {{"quantum_num", 1.5}}}, "must be a whole number from 1"},
      {{"qsgd", "", "", {{"quantum_num", 3}, {"quantize_level", 2}}}, "Give only one"},
      {{"qsgd", "", "", {{"quantize_level", 30}}}, "at most 23, or 32"},
      {{"dgc", "", "", {{"gradient_clipping", 0.5}}}, "must be true or false"},
      {{"inceptionn", "", "", {{"error_bound", 0.001}}}, "must be 2^-b"},
  };
  for (const auto& [spec, words] : cases) {
    EXPECT_TRUE(Fails(Method::Choose(spec).status(), StatusCode::kInvalidArgument, words));
  }
  EXPECT_TRUE(Fails(MakeCodec("sign", {{"lr", 1}}).status(), StatusCode::kInvalidArgument,
                    "not a knob of the codec sign"));
}

}  // namespace
}  // namespace gradwire::testing
