// What every codec in the registry must do. A new one needs a line in ContractOf.

#include <hwy/targets.h>

#include <cfloat>
#include <map>

#include "gradwire/compression/codecs/parts/body.h"
#include "tests/compression/codecs/rig.h"

namespace gradwire::testing {
namespace {

struct Contract {
  double error;  // Relative, in L2, on normal values of deviation 0.02.
  std::size_t header_bytes;
  std::size_t body_bytes;  // In one block. Exact, unless indices are gap-coded.
  bool gap_coded = false;
};

// For `x` as a matrix of `rows` rows, of which `sent` entries were sent.
Contract ContractOf(std::string_view name, const Floats& x, std::size_t rows, std::size_t sent) {
  const std::size_t d = x.size();
  const std::size_t k = std::max<std::size_t>(1, d * 3 / 10);
  std::size_t tagged = DivideUp(d, 4);
  for (const float each : x) {
    const float m = std::abs(each);
    tagged += m < 0x1p-10F ? 0 : m < 0x1p-5F ? 1 : m < 1 ? 2 : 4;
  }
  const std::map<std::string_view, Contract> contracts = {
      {"none", {0, 3, 4 * d}},
      {"fp16", {3e-4, 1, 2 * d}},
      {"float16", {3e-4, 1, 2 * d}},
      {"topk", {0.48, 1, 8 * k, true}},
      {"randomk", {0.85, 11, 4 * k}},
      {"threshold", {0.19, 1, 8 * sent, true}},
      {"dgc", {0.6, 1, 8 * sent, true}},
      {"layerwise", {0.76, 1, 8 * sent, true}},
      {"adaq", {0.56, 1, 4 * sent + 12, true}},
      {"qsgd", {0.04, 7, d + 4 * DivideUp(d, 128)}},
      {"terngrad", {1.03, 1, DivideUp(d, 4) + 4}},
      {"natural", {0.354, 1, d}},
      {"signsgd", {50, 1, DivideUp(d, 8)}},
      {"signum", {50, 1, DivideUp(d, 8)}},
      {"sign", {0.61, 1, DivideUp(d, 8) + 4}},
      {"efsignsgd", {0.61, 1, DivideUp(d, 8) + 4}},
      {"onebit", {0.61, 1, DivideUp(d, 8) + 8}},
      {"powersgd", {0.999, 6, 4 * (rows + d / rows)}},
      {"sketch", {0.07, 3, d + 4 * 64}},
      {"inceptionn", {0.011, 2, tagged}},
      {"u8bit", {0.016, 1, d + 4}},
      {"blockwise8", {0.014, 1, d + 4 * DivideUp(d, 4096)}},
      {"float4", {0.125, 1, DivideUp(d, 2) + 4 * DivideUp(d, 64)}},
      {"normfloat4", {0.095, 1, DivideUp(d, 2) + 4 * DivideUp(d, 64)}},
  };
  return contracts.at(name);
}

class CodecTest : public ::testing::TestWithParam<std::string> {
 protected:
  static const CodecKind& kind() { return **FindCodec(GetParam()); }

  // With knobs under which one worker's aggregate is just its decoded message.
  static MethodSpec Plain(const std::string& memory = "none") {
    return {GetParam(), memory, "", kind().divisor == nullptr ? Knobs() : Knobs{{"lr", 1}}};
  }

  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

TEST_P(CodecTest, RoundTripsWithinItsBound) {
  const Floats x = NormalValues(101 * 199, 1, 0.02F);
  for (const std::size_t block_size : {65536, 4099}) {
    const Floats y = CodecRig(Plain(), {101, 199}, 1, block_size).Step({x});
    EXPECT_LE(RelativeError(x, y), ContractOf(GetParam(), x, 101, 0).error);
    if (kind().reducer != Reducer::kVote) continue;
    for (std::size_t i = 0; i < x.size(); ++i) ASSERT_EQ(y[i], x[i] < 0 ? -1 : 1);
  }
}

TEST_P(CodecTest, HasTheSizeInTheTable) {
  for (const Shape& shape :
       {Shape{1, 1}, {3, 5}, {4, 4}, {1, 17}, {43, 3}, {1, 4099}, {256, 256}}) {
    SCOPED_TRACE(::testing::PrintToString(shape));
    const Floats x = NormalValues(shape[0] * shape[1], shape[1], 0.5F);
    CodecRig rig(Plain(), shape);
    const Floats y = rig.Step({x});
    const std::size_t sent = y.size() - std::count(y.begin(), y.end(), 0);
    const Contract contract = ContractOf(GetParam(), x, shape[0], sent);
    std::size_t bytes = 0;
    for (const Bytes& block : rig.blocks) bytes += block.size();
    if (contract.gap_coded) {
      EXPECT_LE(bytes, contract.header_bytes + contract.body_bytes);
    } else {
      EXPECT_EQ(bytes, contract.header_bytes + contract.body_bytes);
    }
  }
}

TEST_P(CodecTest, TakesEmptyTinyAndZeroTensors) {
  for (const Shape& shape : {Shape{0}, {3, 0}, {0, 3}}) {
    EXPECT_EQ(CodecRig(Plain(), shape).Step({{}}), Floats());
  }
  const bool votes = kind().reducer == Reducer::kVote;
  for (const Shape& shape : {Shape{}, {1}, {1, 1}}) {
    ExpectNear(CodecRig(Plain(), shape).Step({{-0.5F}}), {votes ? -1 : -0.5F}, 0.004F);
  }
  EXPECT_EQ(CodecRig(Plain(), {3, 43}).Step({Floats(129)}), Floats(129, votes ? 1 : 0));
}

TEST_P(CodecTest, GivesFiniteValuesForAnyFiniteOnes) {
  const float huge = kind().answer == nullptr ? FLT_MAX : 1e36F;  // A product would overflow.
  for (const float scale : {huge, 1e25F, 1e-25F, FLT_MIN, FLT_TRUE_MIN}) {
    for (const bool equal : {false, true}) {
      Floats x = equal ? Floats(300, 1) : RandomValues(300, 1);
      for (float& each : x) each *= scale;
      for (const float y : CodecRig(Plain(), {3, 100}).Step({x})) {
        ASSERT_TRUE(std::isfinite(y)) << scale;
      }
    }
  }
}

TEST_P(CodecTest, RefusesNanBeforeAnythingChanges) {
  CodecRig rig(Plain("residual"), {2, 50});
  CodecRig undisturbed(Plain("residual"), {2, 50});
  EXPECT_EQ(rig.Step({NormalValues(100, 1)}), undisturbed.Step({NormalValues(100, 1)}));
  for (const float bad : {NAN, -INFINITY}) {
    Floats x = NormalValues(100, 2);
    x[99] = bad;
    const ScaledGradient gradient{x};
    EXPECT_TRUE(Fails(rig.sender().Compress({&gradient, 1}, Random(0), Random(0)),
                      StatusCode::kNotFinite, R"(gradient of "w")"));
  }
  EXPECT_EQ(rig.Step({NormalValues(100, 3)}), undisturbed.Step({NormalValues(100, 3)}));
  EXPECT_EQ(rig.residual(), undisturbed.residual());
}

TEST_P(CodecTest, RefusesTruncatedAndCorruptBlocks) {
  CodecRig rig(Plain(), {3, 43});
  rig.Step({NormalValues(129, 1)});
  Bytes block = rig.blocks.back();
  Entries entries;
  for (std::size_t size = 0; size < block.size(); ++size) {
    EXPECT_EQ(DecodeBlock(ByteView(block).first(size), 129, entries).code(), StatusCode::kCorrupt);
  }
  EXPECT_EQ(DecodeBlock(block, 9, entries).code(), StatusCode::kCorrupt);

  // A block has no checksum, so some changes give another valid one. None may give more than that.
  for (std::size_t i = 0; i < block.size(); ++i) {
    for (const std::uint8_t flip : {0x01, 0x40, 0x80, 0xff}) {
      Bytes changed = block;
      changed[i] ^= flip;
      if (!DecodeBlock(changed, 129, entries).ok()) continue;
      ASSERT_TRUE(entries.whole() ? entries.values.size() == 129 : entries.positions.back() < 129);
      ASSERT_TRUE(std::ranges::all_of(entries.values, [](float y) { return std::isfinite(y); }));
    }
  }
  block.push_back(0);
  EXPECT_EQ(DecodeBlock(block, 129, entries).code(), StatusCode::kCorrupt);
  // Only in these forms is every code valid, with no scale or count beside it.
  if (kind().reducer == Reducer::kVote || GetParam() == "natural") return;
  block.pop_back();
  std::fill(block.begin() + 1, block.end(), 0xff);
  EXPECT_EQ(DecodeBlock(block, 129, entries).code(), StatusCode::kCorrupt);
}

TEST_P(CodecTest, ConservesUnderAResidual) {
  CodecRig rig(Plain("residual"), {7, 43}, 1, 128);
  Floats given(301);
  Floats sent(301);
  for (int step = 0; step < 10; ++step) {
    const Floats x = NormalValues(301, step);
    const Floats y = rig.Step({x}, 0.5F);
    const bool late = step % 4 == 1 && kind().answer == nullptr;
    Entries scratch;
    if (late) rig.sender().HandBack(0, scratch);
    for (std::size_t i = 0; i < x.size(); ++i) {
      given[i] += 0.5F * x[i];
      if (!late || i >= 128) sent[i] += y[i];
    }
  }
  for (std::size_t i = 0; i < sent.size(); ++i) sent[i] += rig.sender().accumulator(0)[i];
  ExpectNear(sent, given, 2e-5F);
}

TEST_P(CodecTest, WritesTheSameBytesOnEveryInstructionSetAndThreadCount) {
  Floats x = NormalValues(67 * 131, 1);
  for (std::size_t i = 0; i < x.size(); i += 3)
    x[i] = std::ldexp(x[i], 20 - static_cast<int>(i % 170));
  const auto run = [&](std::size_t threads) {
    CodecRig rig({GetParam()}, {67, 1, 1, 131}, 1, 4391, threads);
    rig.Step({x}, 0.3F);
    const Floats y = rig.Step({x});
    return std::pair(rig.blocks, Bits(y));
  };
  const auto expected = run(3);
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    EXPECT_TRUE(run(1) == expected) << hwy::TargetName(target);
  }
}

std::vector<std::string> AllNames() {
  std::vector<std::string> names;
  for (const CodecKind& kind : AllCodecs()) names.emplace_back(kind.name);
  return names;
}

INSTANTIATE_TEST_SUITE_P(All, CodecTest, ::testing::ValuesIn(AllNames()),
                         [](const auto& each) { return each.param; });

}  // namespace
}  // namespace gradwire::testing
