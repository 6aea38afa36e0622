#include "gradwire/schema/message.h"

#include "gradwire/schema/envelope.h"
#include "tests/support/status_matchers.h"

namespace gradwire::testing {
namespace {

TEST(Message, CarriesPayloadsOfAnyShapeFromAnyAlignment) {
  for (const std::vector<std::size_t>& sizes :
       std::vector<std::vector<std::size_t>>{{}, {0}, {5}, {100'000}, {3, 0, 7}}) {
    Frames payload;
    for (const std::size_t size : sizes) payload.emplace_back(Bytes(size, size));
    wire::PageT page;
    page.hash = UINT64_MAX;
    Frames frames = Encode({page, payload});
    auto shifted = std::make_shared<Bytes>(1 + frames[0].size());
    std::copy(frames[0].view().begin(), frames[0].view().end(), shifted->begin() + 1);
    frames[0] = Frame(shifted, ByteView(*shifted).subspan(1));

    Message decoded;
    ASSERT_OK(Decode(frames, decoded));
    EXPECT_EQ(decoded.As<wire::PageT>()->hash, UINT64_MAX);
    ASSERT_EQ(decoded.payload.size(), payload.size());
    for (std::size_t i = 0; i < payload.size(); ++i) {
      EXPECT_EQ(Bytes(decoded.payload[i].view().begin(), decoded.payload[i].view().end()),
                Bytes(sizes[i], sizes[i]));
    }
  }
}

TEST(Message, RefusesWhatIsIncompleteOrNewer) {
  const auto decode = [](const Frames& frames) {
    Message message;
    return Decode(frames, message);
  };
  Frames frames = Encode({wire::PageT(), {Frame(Bytes(3)), Frame(Bytes(4))}});
  frames.pop_back();
  EXPECT_TRUE(Fails(decode(frames), StatusCode::kCorrupt, "announces 2 payload frames but has 1"));
  EXPECT_TRUE(Fails(decode({}), StatusCode::kCorrupt, "truncated"));

  wire::HeaderT header;
  header.version = kProtocolVersion;
  EXPECT_TRUE(Fails(decode(Seal(header, {})), StatusCode::kMismatch, "does not know"));
  header.version = kProtocolVersion + 1;
  EXPECT_TRUE(Fails(decode(Seal(header, {})), StatusCode::kMismatch, "format version 2"));
}

TEST(Message, RefusesOneThatWouldUnpackIntoFarMoreThanItsSize) {
  flatbuffers::FlatBufferBuilder builder;
  const auto job = wire::CreateJobStatusDirect(builder, std::string(100'000, 'x').c_str());
  const std::vector jobs(100'000, job);
  const wire::Place place(0, 1);
  const auto status = wire::CreateShardStatusDirect(builder, "", &place, "", 0, &jobs);
  builder.Finish(wire::CreateHeader(builder, kProtocolVersion, 0, 0, 0, 0, wire::Body::ShardStatus,
                                    status.Union()));
  Message message;
  const Frame frame = Frame::CopyOf({builder.GetBufferPointer(), builder.GetSize()});
  EXPECT_EQ(Decode({frame}, message).code(), StatusCode::kCorrupt);
}

}  // namespace
}  // namespace gradwire::testing
