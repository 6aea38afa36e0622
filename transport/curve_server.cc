#include "gradwire/transport/curve_server.h"

#include <endian.h>
#include <sodium.h>

#include <algorithm>
#include <cstring>

namespace gradwire {
namespace {

using Nonce = std::array<std::uint8_t, crypto_box_NONCEBYTES>;

// Each name follows its length, in octal.
constexpr std::string_view kHelloAndVersion{"\5HELLO\1\0", 8};
constexpr std::string_view kWelcomeName = "\7WELCOME";
constexpr std::string_view kInitiateName = "\10INITIATE";
constexpr std::string_view kReadyName = "\5READY";
constexpr std::string_view kMessageName = "\7MESSAGE";

constexpr std::size_t kHelloBytes = 200;
constexpr std::size_t kHelloKeyAt = 80;
constexpr std::size_t kShortNonceBytes = 8;
constexpr std::size_t kLongNonceBytes = 16;
constexpr std::size_t kVouchBytes = crypto_box_MACBYTES + 2 * sizeof(Key);

bool BeginsWith(ByteView bytes, std::string_view name) {
  return bytes.size() >= name.size() && std::memcmp(bytes.data(), name.data(), name.size()) == 0;
}

void AppendBytes(Bytes& out, ByteView bytes) { out.insert(out.end(), bytes.begin(), bytes.end()); }

// The prefix, filled up from the start of `rest`.
Nonce NonceOf(std::string_view prefix, ByteView rest) {
  Nonce nonce{};
  std::ranges::copy(prefix, nonce.begin());
  std::ranges::copy(rest.first(nonce.size() - prefix.size()), nonce.begin() + prefix.size());
  return nonce;
}

}  // namespace

CurveServer::~CurveServer() {
  for (Key* const key : {&permanent_.secret_key, &transient_.secret_key, &shared_}) {
    sodium_memzero(key->data(), key->size());
  }
}

std::optional<ByteView> CurveServer::OpenCounted(std::string_view prefix,
                                                 std::span<std::uint8_t> bytes) {
  if (bytes.size() < kShortNonceBytes + crypto_box_MACBYTES) return {};
  std::uint64_t count = 0;
  std::memcpy(&count, bytes.data(), sizeof count);
  count = be64toh(count);
  const std::span box = bytes.subspan(kShortNonceBytes + crypto_box_MACBYTES);
  if (count <= received_ ||
      crypto_box_open_detached_afternm(box.data(), box.data(), &bytes[kShortNonceBytes], box.size(),
                                       NonceOf(prefix, bytes).data(), shared_.data()) != 0) {
    return {};
  }
  received_ = count;
  return box;
}

void CurveServer::SealCounted(std::string_view prefix, ByteView head, ByteView rest, Bytes& out) {
  const std::array count = {htobe64(++sent_)};
  AppendBytes(out, AsBytes(count));
  const std::size_t mac_at = out.size();
  out.resize(mac_at + crypto_box_MACBYTES);
  AppendBytes(out, head);
  AppendBytes(out, rest);
  std::uint8_t* const box = &out[mac_at] + crypto_box_MACBYTES;
  GRADWIRE_CHECK(crypto_box_detached_afternm(box, &out[mac_at], box, head.size() + rest.size(),
                                             NonceOf(prefix, AsBytes(count)).data(),
                                             shared_.data()) == 0);
}

std::optional<Bytes> CurveServer::Welcome(ByteView hello) {
  if (hello.size() != kHelloBytes || !BeginsWith(hello, kHelloAndVersion)) return {};
  std::ranges::copy(hello.subspan(kHelloKeyAt, sizeof(Key)), client_transient_.begin());
  const ByteView signature = hello.subspan(kHelloKeyAt + sizeof(Key));
  Bytes boxed(signature.begin(), signature.end());
  // Until the end of this call, the key is that of the client's transient and our permanent one.
  if (crypto_box_beforenm(shared_.data(), client_transient_.data(), permanent_.secret_key.data()) !=
          0 ||
      !OpenCounted("CurveZMQHELLO---", boxed)) {
    return {};
  }

  // The client only echoes the cookie, and the state that it could hold stays here.
  crypto_box_keypair(transient_.public_key.data(), transient_.secret_key.data());
  randombytes_buf(cookie_.data(), cookie_.size());
  Bytes plain(transient_.public_key.begin(), transient_.public_key.end());
  AppendBytes(plain, cookie_);

  Bytes welcome(kWelcomeName.begin(), kWelcomeName.end());
  welcome.resize(kWelcomeName.size() + kLongNonceBytes + crypto_box_MACBYTES + plain.size());
  const std::span body = std::span(welcome).subspan(kWelcomeName.size());
  randombytes_buf(body.data(), kLongNonceBytes);
  if (crypto_box_easy_afternm(&body[kLongNonceBytes], plain.data(), plain.size(),
                              NonceOf("WELCOME-", body).data(), shared_.data()) != 0 ||
      crypto_box_beforenm(shared_.data(), client_transient_.data(), transient_.secret_key.data()) !=
          0) {
    return {};
  }
  return welcome;
}

std::optional<Key> CurveServer::Identify(ByteView initiate) {
  const std::size_t box_at = kInitiateName.size() + cookie_.size();
  if (initiate.size() < box_at || !BeginsWith(initiate, kInitiateName) ||
      sodium_memcmp(&initiate[kInitiateName.size()], cookie_.data(), cookie_.size()) != 0) {
    return {};
  }
  const ByteView rest = initiate.subspan(box_at);
  Bytes boxed(rest.begin(), rest.end());
  const std::optional<ByteView> plain = OpenCounted("CurveZMQINITIATE", boxed);
  if (!plain || plain->size() < sizeof(Key) + kLongNonceBytes + kVouchBytes) return {};

  // With its permanent key, the client vouches for its transient one and for whom it meant to call.
  Key client{};
  std::ranges::copy(plain->first(sizeof(Key)), client.begin());
  const ByteView vouch = plain->subspan(sizeof(Key));
  std::array<Key, 2> vouched{};
  if (crypto_box_open_easy(reinterpret_cast<std::uint8_t*>(vouched.data()), &vouch[kLongNonceBytes],
                           kVouchBytes, NonceOf("VOUCH---", vouch).data(), client.data(),
                           transient_.secret_key.data()) != 0 ||
      vouched != std::array{client_transient_, permanent_.public_key}) {
    return {};
  }
  sodium_memzero(transient_.secret_key.data(), transient_.secret_key.size());
  return client;
}

Bytes CurveServer::Ready(ByteView metadata) {
  Bytes ready(kReadyName.begin(), kReadyName.end());
  SealCounted("CurveZMQREADY---", {}, metadata, ready);
  return ready;
}

std::optional<CurveServer::Plain> CurveServer::Open(std::span<std::uint8_t> message) {
  if (!BeginsWith(message, kMessageName)) return {};
  const std::optional<ByteView> plain =
      OpenCounted("CurveZMQMESSAGEC", message.subspan(kMessageName.size()));
  if (!plain || plain->empty()) return {};
  return Plain{plain->front(), plain->subspan(1)};
}

void CurveServer::Seal(Plain plain, Bytes& out) {
  AppendBytes(out, AsBytes(kMessageName));
  SealCounted("CurveZMQMESSAGES", {&plain.flags, 1}, plain.bytes, out);
}

}  // namespace gradwire
