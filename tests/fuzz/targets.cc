// A target for everything that decodes bytes from a peer, a disk or a user.
// With GRADWIRE_FUZZ_SEEDS set to a folder, the target's first inputs are written there.

#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <fstream>

#include "gradwire/base/environment.h"
#include "gradwire/base/log.h"
#include "gradwire/cli/safetensors.h"
#include "gradwire/compression/codecs/registry.h"
#include "gradwire/schema/status_report.h"
#include "gradwire/transport/zmtp_session.h"
#include "tests/fuzz/peers.h"
#include "tests/support/host_conversation.h"

namespace gradwire::testing {
namespace {

const ShardOptions kSmallShard{.max_memory_bytes = 1 << 22};

const Recording& Recorded() {
  static const Recording recording;
  return recording;
}

void FuzzUpdate(ByteView input) {
  const std::vector<std::uint32_t> sizes = {1, 40, 65536, 7};
  ThreadPool pool(1);
  Result<Update> update = Update::Parse({Frame::CopyOf(input)}, sizes, pool);
  for (std::size_t b = 0; update.ok() && b < sizes.size(); ++b) {
    Entries entries;
    update->Read(b, sizes[b], entries);
    std::vector<float> block(sizes[b]);
    entries.AddTo(block, 1);
  }
}

Bytes UpdateSeed() {
  std::array<Bytes, 4> encoded;
  Entries whole{{}, {1}};
  Entries sparse{{3, 9, 30}, {1, -2, 3}};
  EncodeBlock(whole, 1, 32, encoded[0]);
  EncodeBlock(sparse, 40, 4, encoded[1]);
  EncodeBlock(sparse, 65536, 32, encoded[2]);
  const Update update = Update::Pack(4, [&](std::size_t b) { return ByteView(encoded[b]); });
  return {update.frames()[0].view().begin(), update.frames()[0].view().end()};
}

// The input is a block's size, less one, in two bytes, and then the block.
void FuzzBlock(ByteView input) {
  if (input.size() < 2) return;
  const std::size_t size = (input[0] | input[1] << 8) + 1;
  Entries entries;
  if (!DecodeBlock(input.subspan(2), size, entries).ok()) return;
  const std::vector<std::uint16_t>& positions = entries.positions;
  GRADWIRE_CHECK(entries.whole() ? entries.values.size() == size : positions.back() < size);
  GRADWIRE_CHECK(std::adjacent_find(positions.begin(), positions.end(), std::greater_equal<>()) ==
                 positions.end());
  for (const float value : entries.values) GRADWIRE_CHECK(std::isfinite(value));
}

// One from each codec, and from the knobs that lead a decoder another way.
std::vector<Bytes> BlockSeeds() {
  std::vector<Codec> codecs = {*MakeCodec("qsgd", {{"quantum_num", 3}, {"bucket_size", 10}}),
                               *MakeCodec("qsgd", {{"quantum_num", 1000}}),
                               *MakeCodec("sketch", {{"quantiles", 256}}),
                               *MakeCodec("topk", {{"value_bits", 4}})};
  for (const CodecKind& kind : AllCodecs()) codecs.push_back(*Codec::Create(kind, {}));
  const std::array<std::int64_t, 2> shape = {3, 25};
  std::vector<float> values = RandomValues(75, 1);
  for (float& value : values) value *= 2 * value * value;
  ThreadPool pool(1);
  std::vector<Bytes> seeds;
  for (const Codec& codec : codecs) {
    std::vector<float> state(codec.StateSize(shape));
    Bytes& seed = seeds.emplace_back();
    codec.Encode({values, FullBlocks(75), {&seed, 1}, Random(1), pool, shape, state});
    seed.insert(seed.begin(), {74, 0});
    Entries entries;
    GRADWIRE_CHECK(DecodeBlock(ByteView(seed).subspan(2), 75, entries).ok());
  }
  return seeds;
}

// Whatever a shard has accepted, it must be able to recover.
void FuzzRequests(ByteView input) {
  MemoryStore store;
  const std::unique_ptr<Shard> shard = *Shard::Open(kSmallShard, &store, 1);
  for (const Frames& request : SplitMessages(input)) Exchange(*shard, request);
  const Status recovered = Shard::Open({}, &store, 2).status();
  if (!recovered.ok()) Panic(__FILE__, __LINE__, recovered.message());
}

// The recorded conversation, with the requests that it lacks put in before the worker leaves.
Bytes RequestsSeed() {
  const std::vector<Frames> recorded = SplitMessages(Recorded().requests);
  Bytes seed;
  Message hello;
  for (const Frames& frames : std::span(recorded).first(recorded.size() - 1)) {
    AppendMessage(frames, seed);
    if (Message each; Decode(frames, each).ok() && each.As<wire::HelloT>() != nullptr) hello = each;
  }
  const wire::HelloT& greeting = *hello.As<wire::HelloT>();
  const auto from_worker = [&](auto body) {
    body.worker = Box(*greeting.worker);
    return body;
  };
  wire::ContributeT contribute = from_worker(wire::ContributeT());
  contribute.merges = {wire::Merge::MeanOfDoubles};
  wire::UploadT upload;
  upload.purpose = wire::Purpose::Replace;
  upload.place = Box(*greeting.place);
  upload.founders = Box(wire::Founders());
  upload.job = Box(*greeting.job);
  upload.job->settings.reset();
  upload.job->run = upload.job->generation;
  upload.job->deposit = true;
  for (Message request :
       {Message(contribute, {Frame(Bytes(16))}), Message(from_worker(wire::CollectT())),
        Message(from_worker(wire::WantT())), Message(upload),
        Message(wire::FillT{.blocks = {0}, .wish_bytes = 1}, {Frame(Bytes(16))}),
        Message(from_worker(wire::LeaveT()))}) {
    request.header.job = hello.header.job;
    request.header.deposit = true;
    request.header.report = Box(wire::ReportT());
    request.header.report->scalars.push_back(NewScalar("loss", 1));
    AppendMessage(Encode(std::move(request)), seed);
  }
  return seed;
}

// Between them they have a vote, a step of two rounds, and pulls that draw and select.
std::vector<Bytes> RequestsSeeds() {
  std::vector<Bytes> seeds = {RequestsSeed(), Recording(PlayHosts).requests};
  for (const char* const codec : {"signum", "powersgd", "qsgd", "dgc"}) {
    seeds.push_back(Recording(codec).requests);
  }
  return seeds;
}

void FuzzResponses(ByteView input) { Conversation(Replay(SplitMessages(input))).Run(); }

void FuzzHost(ByteView input) { PlayHosts(Replay(SplitMessages(input))); }

// The input replaces the recorded store's values, and gets right checksums.
void FuzzStore(ByteView input) {
  MemoryStore store;
  auto original = Recorded().store.contents.begin();
  for (const Frames& value : SplitMessages(input)) {
    if (original == Recorded().store.contents.end()) break;
    const std::string& key = (original++)->first;
    const std::array checksum = {Hash(value[0].view(), Hash(AsBytes(key)))};
    GRADWIRE_CHECK(
        store.Write({{key, {}, {value[0], Frame::CopyOf(AsBytes(checksum))}}}, true).ok());
  }
  Result<std::unique_ptr<Shard>> shard = Shard::Open(kSmallShard, &store, 1);
  if (shard.ok()) Exchange(**shard, {});
}

Bytes StoreSeed() {
  Bytes seed;
  for (const auto& [key, value] : Recorded().store.contents) {
    AppendMessage({Frame::CopyOf(ByteView(value).first(value.size() - 8))}, seed);
  }
  return seed;
}

void FuzzSafetensors(ByteView input) {
  const int file = memfd_create("input", 0);
  GRADWIRE_CHECK(write(file, input.data(), input.size()) == std::ssize(input));
  std::ignore = cli::ReadSafetensors(Cat("/proc/self/fd/", file));
  close(file);
}

Bytes SafetensorsSeed() {
  const std::string header = R"({"__metadata__":{"gradwire.buffers":"[\"a\"]"},)"
                             R"("a":{"dtype":"F32","shape":[1],"data_offsets":[0,4]},)"
                             R"("b":{"dtype":"F16","shape":[1,2],"data_offsets":[4,8]}})";
  Bytes seed(8 + header.size() + 8);
  seed[0] = header.size();
  std::copy(header.begin(), header.end(), seed.begin() + 8);
  return seed;
}

void FuzzExtras(ByteView input) {
  std::vector<float> packed(input.size() / sizeof(float));
  std::copy_n(input.begin(), packed.size() * sizeof(float),
              reinterpret_cast<std::uint8_t*>(packed.data()));
  Result<Extras> extras = UnpackExtras(packed);
  if (extras.ok()) GRADWIRE_CHECK(UnpackExtras(PackExtras(*extras)).ok());
}

Bytes ExtrasSeed() {
  const std::vector<float> packed = PackExtras(
      {{{"a", "F32", {1, 2}, Bytes(8)}, {"b", "BOOL", {}, {1}}}, {{"c", "a"}}, {1, 2, 3}});
  return {AsBytes(packed).begin(), AsBytes(packed).end()};
}

void FuzzText(ByteView input) {
  const std::string text(input.begin(), input.end());
  std::ignore = ParseServers(text);
  std::ignore = Token::Parse(text);
  std::ignore = CheckName("a name", text, 128);
}

Bytes TextSeed() {
  const std::string_view text = "gwj1_tcp://a:1, [::1]:7600\r\n";
  return {text.begin(), text.end()};
}

// The input is all that a peer sends on a connection, to a listener without a token and to one
// with.
void FuzzSession(ByteView input) {
  static const Token token = *Token::Parse("a-secret-for-the-fuzzer");
  static const SessionRules::Keys keys{token.ServerKeys()};
  for (const SessionRules& rules : {SessionRules{{}, 1000}, SessionRules{keys, 1000}}) {
    ZmtpSession session(rules);
    std::vector<ZmtpSession::Arrival> arrivals;
    const std::size_t half = input.size() / 2;
    if (session.Take(input.first(half), arrivals)) session.Take(input.subspan(half), arrivals);
    GRADWIRE_CHECK(!rules.keys || arrivals.empty());
    for (const ZmtpSession::Arrival& arrival : arrivals) session.Queue(arrival.frames);
    while (!session.Output().empty()) session.Sent(session.Output().size());
    GRADWIRE_CHECK(session.queued_bytes() == 0);
  }
}

std::vector<Bytes> SessionSeeds() {
  const auto seed = [](const char* mechanism, const std::string& frames) {
    std::string text = std::string("\xff--------\x7f\3\1") + mechanism;
    text.resize(64);
    text += frames;
    return Bytes(text.begin(), text.end());
  };
  return {seed("NULL", std::string("\4\6\5READY\1\2ab\2\0\0\0\0\0\0\0\1c", 22)),
          seed("CURVE", std::string("\4\xc8\5HELLO\1\0", 10) + std::string(192, 'x'))};
}

struct Target {
  void (*run)(ByteView);
  std::vector<Bytes> (*seeds)();
};

template <Bytes (*kSeed)()>
std::vector<Bytes> Just() {
  return {kSeed()};
}

const Target& Chosen() {
  static const std::map<std::string, Target> targets = {
      {"update", {FuzzUpdate, Just<UpdateSeed>}},
      {"block", {FuzzBlock, BlockSeeds}},
      {"requests", {FuzzRequests, RequestsSeeds}},
      {"responses", {FuzzResponses, [] { return std::vector<Bytes>{Recorded().responses}; }}},
      {"host", {FuzzHost, [] { return std::vector<Bytes>{Recording(PlayHosts).responses}; }}},
      {"store", {FuzzStore, Just<StoreSeed>}},
      {"safetensors", {FuzzSafetensors, Just<SafetensorsSeed>}},
      {"extras", {FuzzExtras, Just<ExtrasSeed>}},
      {"peers", {FuzzPeers, Just<PeersSeed>}},
      {"text", {FuzzText, Just<TextSeed>}},
      {"session", {FuzzSession, SessionSeeds}},
  };
  static const Target& chosen = targets.at(Environment("GRADWIRE_FUZZ_TARGET"));
  return chosen;
}

}  // namespace
}  // namespace gradwire::testing

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  gradwire::SetLogLevel(gradwire::LogLevel::kOff);
  if (const std::string folder = gradwire::Environment("GRADWIRE_FUZZ_SEEDS"); !folder.empty()) {
    int number = 0;
    for (const gradwire::Bytes& seed : gradwire::testing::Chosen().seeds()) {
      std::ofstream(gradwire::Cat(folder, "/seed", number++), std::ios::binary)
          << std::string(seed.begin(), seed.end());
    }
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  gradwire::testing::Chosen().run({data, size});
  return 0;
}
