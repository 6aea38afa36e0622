// tests/fixtures/v1/wire holds both sides of a conversation in protocol version 1. Every later
// release must hold up its end against either.

#include <gtest/gtest.h>

#include <fstream>
#include <iterator>

#include "tests/support/conversation.h"

namespace gradwire::testing {
namespace {

Bytes ReadFixture(const std::string& name) {
  std::ifstream file(TESTS_DIR "/fixtures/v1/wire/" + name, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

TEST(WireFixture, BringsAShardToTheRecordedWeights) {
  MemoryStore store;
  const std::unique_ptr<Shard> shard = *Shard::Open({}, &store, 1);
  for (const Frames& request : SplitMessages(ReadFixture("requests"))) Exchange(*shard, request);
  ASSERT_EQ(shard->Inspect().jobs.at(0)->state, "finished");
  const Slices slices = shard->FindJob("fixture")->ReplicaSlices();
  std::vector<float> weights(slices[1].begin(), slices[1].end());
  weights.insert(weights.end(), slices[0].begin(), slices[0].end());
  EXPECT_EQ(Bytes(AsBytes(weights).begin(), AsBytes(weights).end()), ReadFixture("weights"));
}

TEST(WireFixture, BringsAWorkerToTheRecordedWeights) {
  Conversation conversation(Replay(SplitMessages(ReadFixture("responses"))));
  ASSERT_TRUE(conversation.Run());
  const ByteView weights = AsBytes(conversation.weights);
  EXPECT_EQ(Bytes(weights.begin(), weights.end()), ReadFixture("weights"));
}

// For a new protocol version: run it with --gtest_also_run_disabled_tests in the new folder.
TEST(WireFixture, DISABLED_Record) {
  const Recording recording;
  for (const auto& [name, bytes] : {std::pair{"requests", ByteView(recording.requests)},
                                    {"responses", ByteView(recording.responses)},
                                    {"weights", AsBytes(recording.weights)}}) {
    EXPECT_TRUE(std::ofstream(name, std::ios::binary) << std::string(bytes.begin(), bytes.end()));
  }
}

}  // namespace
}  // namespace gradwire::testing
