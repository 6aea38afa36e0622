#include "gradwire/schema/layout.h"

#include <algorithm>

#include "gradwire/base/limits.h"
#include "gradwire/base/random.h"
#include "gradwire/base/text.h"
#include "gradwire/compression/format/element.h"
#include "gradwire/schema/job_generated.h"
#include "tests/support/status_matchers.h"

namespace gradwire::testing {
namespace {

Model ModelOfSizes(const std::vector<std::int64_t>& sizes) {
  std::vector<TensorSpec> tensors;
  tensors.reserve(sizes.size());
  for (const std::int64_t size : sizes) tensors.push_back({Cat("t", tensors.size()), {size}});
  return *Model::Create(tensors);
}

void ExpectEvenAndComplete(const Model& model, std::uint32_t shards) {
  std::vector<Block> blocks;
  std::vector<std::uint64_t> loads;
  const std::vector<Share> shares = *LayOut(model, shards);
  for (const Share& share : shares) {
    blocks.insert(blocks.end(), share.blocks.begin(), share.blocks.end());
    loads.push_back(share.elements);
  }
  const auto [least, most] = std::minmax_element(loads.begin(), loads.end());
  EXPECT_LE(*most - *least, std::max<std::uint64_t>(*most / 50, 1)) << shards << " shards";

  std::sort(blocks.begin(), blocks.end(), [](Block a, Block b) { return a.index < b.index; });
  std::vector<std::uint64_t> covered(model.tensors().size());
  for (const Block& block : blocks) {
    ASSERT_EQ(block.start, covered[block.tensor]);
    ASSERT_TRUE(block.size > 0 && block.size <= kMaxBlockElements);
    covered[block.tensor] += block.size;
  }
  for (std::size_t t = 0; t < covered.size(); ++t)
    EXPECT_EQ(covered[t], model.tensors()[t].elements());
}

TEST(Layout, IsEvenWhenOneTensorIsNineTenthsOfTheModel) {
  for (const std::int64_t unit : {1, 100, 10'000, 10'000'000}) {
    for (const std::uint32_t shards : {1, 2, 3, 7, 64}) {
      ExpectEvenAndComplete(ModelOfSizes({90 * unit, 5 * unit, 3 * unit, unit, unit, 0}), shards);
    }
  }
}

TEST(Layout, IsEvenForRandomModels) {
  for (std::uint64_t seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    std::vector<std::int64_t> sizes(1 + random.Below(60));
    for (auto& size : sizes)
      size = static_cast<std::int64_t>(1 + random.Below(1 << random.Below(22)));
    ExpectEvenAndComplete(ModelOfSizes(sizes), 1 + random.Below(16));
  }
}

// Stored jobs depend on it.
TEST(Layout, NeverChanges) {
  std::string text;
  const std::vector<Share> shares = *LayOut(ModelOfSizes({200'001, 10, 3000, 700}), 3);
  for (const Share& share : shares) {
    for (const Block& b : share.blocks) text += Cat(b.tensor, ":", b.start, "+", b.size, " ");
    text += "| ";
  }
  EXPECT_EQ(text,
            "0:0+33334 0:100002+33333 1:0+10 2:2000+1000 | 0:33334+33334 0:133335+33333 2:0+1000 "
            "3:0+700 | 0:66668+33334 0:166668+33333 2:1000+1000 | ");
}

TEST(Model, IgnoresOrderAndNamesTheFirstDifference) {
  const Model model = *Model::Create({{"b", {2, 3}}, {"a", {}}});
  EXPECT_OK(model.CheckSame(
      "x", *Model::FromWire(Model::Create({{"a", {}}, {"b", {2, 3}}})->ToWire()), "y"));
  const auto differs = [&](std::vector<TensorSpec> other, std::string_view words) {
    return Fails(model.CheckSame("x", *Model::Create(std::move(other)), "y"), StatusCode::kMismatch,
                 words);
  };
  EXPECT_TRUE(differs({{"a", {}}, {"b", {3, 2}}}, "\"b\" has shape [2, 3] in x but [3, 2] in y"));
  EXPECT_TRUE(differs({{"b", {2, 3}}}, "\"a\" is in x but not in y"));
  EXPECT_TRUE(differs({{"a", {}}, {"b", {2, 3}}, {"c\"", {1}}}, R"("c\"" is in y but not in x)"));
}

TEST(Model, RefusesWhatIsPastALimitOrMakesNoSense) {
  const auto refused = [](std::vector<TensorSpec> tensors, StatusCode code,
                          std::string_view words) {
    return Fails(Model::Create(std::move(tensors)).status(), code, words);
  };
  constexpr StatusCode kInvalid = StatusCode::kInvalidArgument;
  EXPECT_TRUE(refused({}, kInvalid, "no parameters"));
  EXPECT_TRUE(refused({{"a", {1}}, {"a", {1}}}, kInvalid, "two tensors"));
  EXPECT_TRUE(refused({{"a", {-1}}}, kInvalid, "impossible shape"));
  EXPECT_TRUE(refused({{"a\nb", {1}}}, kInvalid, R"("a\nb")"));
  EXPECT_TRUE(refused({{"\xff", {1}}}, kInvalid, "UTF-8"));
  EXPECT_TRUE(refused({{"a", {1L << 32, 1L << 32}}}, StatusCode::kLimit, "elements"));
  EXPECT_TRUE(
      refused(std::vector<TensorSpec>(kMaxTensors + 1), StatusCode::kLimit, "100001 tensors"));
}

}  // namespace
}  // namespace gradwire::testing
