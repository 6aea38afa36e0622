#include "gradwire/transport/token.h"

#include <sodium.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <fstream>

#include "gradwire/base/environment.h"
#include "gradwire/base/text.h"

namespace gradwire {
namespace {

constexpr std::string_view kAdminPrefix = "gwa1_";
constexpr std::string_view kJobPrefix = "gwj1_";
constexpr std::string_view kWorkerPrefix = "gww1_";
constexpr std::size_t kMinSecretBytes = 16;
constexpr std::size_t kMaxTokenBytes = 4096;
constexpr std::size_t kMacBytes = 16;
constexpr std::size_t kSeatBytes = sizeof(Bearer::issued) + sizeof(std::uint32_t);
constexpr int kBase64 = sodium_base64_VARIANT_URLSAFE_NO_PADDING;

Key Mac(ByteView key, std::string_view text) {
  Key mac{};
  crypto_generichash(mac.data(), mac.size(), AsBytes(text).data(), text.size(), key.data(),
                     key.size());
  return mac;
}

KeyPair PairFor(const Key& secret_key) {
  KeyPair pair{{}, secret_key};
  crypto_scalarmult_base(pair.public_key.data(), secret_key.data());
  return pair;
}

std::string ToText(std::string_view prefix, ByteView bytes) {
  std::string text(sodium_base64_encoded_len(bytes.size(), kBase64), '\0');
  return Cat(prefix,
             sodium_bin2base64(text.data(), text.size(), bytes.data(), bytes.size(), kBase64));
}

Result<std::string> ReadTokenFile(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(kMaxTokenBytes + 1, '\0');
  file.read(text.data(), static_cast<std::streamsize>(text.size()));
  if (!file.is_open() || file.bad()) {
    return Error(StatusCode::kUnavailable, "the token file ", Quote(path),
                 " cannot be read: ", std::strerror(errno));
  }
  text.resize(file.gcount());
  return text;
}

}  // namespace

Result<Token> Token::Parse(std::string_view text) {
  GRADWIRE_CHECK(sodium_init() >= 0);
  const bool too_long = text.size() > kMaxTokenBytes;
  text = Trim(text);
  const auto is_plain = [](char c) { return c > ' ' && c <= '~'; };
  if (too_long || text.size() < kMinSecretBytes ||
      !std::all_of(text.begin(), text.end(), is_plain)) {
    return Error(StatusCode::kInvalidArgument, "the token must be one word of ", kMinSecretBytes,
                 " to ", kMaxTokenBytes, " ASCII characters, with no byte order mark. ",
                 "Make one with `gradwire token`");
  }
  Token token;
  const bool for_worker = text.starts_with(kWorkerPrefix);
  if (!for_worker && !text.starts_with(kJobPrefix)) {
    token.master_ = Mac({}, Cat("gradwire admin secret\n", text));
    token.server_public_key_ = token.ServerKeys().public_key;
    token.client_keys_ = token.Derive("admin");
    return token;
  }
  text.remove_prefix(kJobPrefix.size());
  Bytes bytes(2 * sizeof(Key) + kMacBytes + (for_worker ? kSeatBytes : 0));
  std::size_t size = 0;
  if (sodium_base642bin(bytes.data(), bytes.size(), text.data(), text.size(), nullptr, &size,
                        nullptr, kBase64) != 0 ||
      size != bytes.size()) {
    return Error(StatusCode::kInvalidArgument,
                 "the job token is cut short or damaged. Copy all that `gradwire token` printed");
  }
  Key secret_key{};
  std::memcpy(token.server_public_key_.data(), bytes.data(), sizeof(Key));
  std::memcpy(secret_key.data(), &bytes[sizeof(Key)], sizeof(Key));
  token.client_keys_ = PairFor(secret_key);
  token.grant_.assign(bytes.begin() + 2 * sizeof(Key), bytes.end());
  return token;
}

Result<std::optional<Token>> Token::Find(std::string text, std::string path) {
  if (text.empty() && path.empty()) {
    text = Environment("GRADWIRE_TOKEN");
    path = Environment("GRADWIRE_TOKEN_FILE");
  }
  if (text.empty() && path.empty()) return std::optional<Token>();
  if (!text.empty() && !path.empty()) {
    return Error(StatusCode::kInvalidArgument, "both a token and a token file are given. Keep one");
  }
  if (!path.empty()) {
    GRADWIRE_LET(contents, ReadTokenFile(path));
    text = contents;
  }
  GRADWIRE_LET(token, Parse(text));
  return std::optional(std::move(token));
}

std::string Token::NewAdminSecret() {
  GRADWIRE_CHECK(sodium_init() >= 0);
  Key secret{};
  randombytes_buf(secret.data(), secret.size());
  return ToText(kAdminPrefix, secret);
}

std::uint64_t Token::Now() {
  return std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
}

std::string Token::NewJobToken(std::string_view job) const {
  return TokenFor({std::string(job), {}});
}

std::string Token::NewWorkerToken(std::string_view job, std::uint32_t rank) const {
  return TokenFor({std::string(job), rank, Now()});
}

std::string Token::TokenFor(const Bearer& bearer) const {
  const Key secret_key = WorkerKeys().secret_key;
  const Bytes grant = GrantFor(bearer);
  Bytes bytes;
  for (const ByteView part :
       {ByteView(server_public_key_), ByteView(secret_key), ByteView(grant)}) {
    bytes.insert(bytes.end(), part.begin(), part.end());
  }
  return ToText(bearer.rank ? kWorkerPrefix : kJobPrefix, bytes);
}

std::optional<Bearer> Token::BearerOf(std::string_view job, ByteView grant) const {
  Bearer bearer;
  if (grant.size() == kMacBytes + kSeatBytes) {
    std::memcpy(&bearer.issued, &grant[kMacBytes], sizeof(bearer.issued));
    std::memcpy(&bearer.rank.emplace(), &grant[kMacBytes + sizeof(bearer.issued)],
                sizeof(*bearer.rank));
  }
  const auto is_for = [&](std::string_view name) {
    bearer.job = name;
    const Bytes expected = GrantFor(bearer);
    return grant.size() == expected.size() &&
           sodium_memcmp(grant.data(), expected.data(), expected.size()) == 0;
  };
  const std::size_t mark = job.find_last_not_of("0123456789");
  const bool numbered = mark != std::string_view::npos && mark + 1 < job.size() && job[mark] == '#';
  if (is_for(job) || (numbered && is_for(job.substr(0, mark)))) return bearer;
  return {};
}

KeyPair Token::Derive(std::string_view purpose) const {
  GRADWIRE_CHECK(master_.has_value());
  return PairFor(Mac(*master_, Cat("key\n", purpose)));
}

Bytes Token::GrantFor(const Bearer& bearer) const {
  GRADWIRE_CHECK(master_.has_value());
  const std::string holder = bearer.rank ? Cat("rank ", *bearer.rank, " ", bearer.issued) : "job";
  const Key mac = Mac(*master_, Cat(holder, "\n", bearer.job));
  Bytes grant(mac.begin(), mac.begin() + kMacBytes);
  if (!bearer.rank) return grant;
  grant.resize(kMacBytes + kSeatBytes);
  std::memcpy(&grant[kMacBytes], &bearer.issued, sizeof(bearer.issued));
  std::memcpy(&grant[kMacBytes + sizeof(bearer.issued)], &*bearer.rank, sizeof(*bearer.rank));
  return grant;
}

}  // namespace gradwire
