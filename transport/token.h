#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "gradwire/base/bytes.h"
#include "gradwire/base/status.h"

namespace gradwire {

using Key = std::array<std::uint8_t, 32>;

struct KeyPair {
  Key public_key{};
  Key secret_key{};
};

// What a grant shows of its sender.
struct Bearer {
  std::string job;                    // The name that the token was made for.
  std::optional<std::uint32_t> rank;  // For a worker's token.
  std::uint64_t issued = 0;           // Of such a token, as from Token::Now.
};

// The secret that opens a fleet of shards. docs/reference/security.md describes the keys behind it.
//
// From an admin secret every key can be derived. A job token holds only the server's public key,
// the workers' key pair, and a grant for one job's name. A worker's token is the same, but its
// grant is for one rank. No error repeats a token's text.
class Token {
 public:
  // Ignores white space around the text.
  static Result<Token> Parse(std::string_view text);

  // From `text` or from the file `path`, whichever is not empty. If both are empty, from
  // GRADWIRE_TOKEN or GRADWIRE_TOKEN_FILE likewise. Nothing if those are empty too.
  static Result<std::optional<Token>> Find(std::string text, std::string path);

  static std::string NewAdminSecret();

  // In microseconds of Unix time.
  static std::uint64_t Now();

  [[nodiscard]] bool is_admin() const { return master_.has_value(); }
  [[nodiscard]] const Key& server_public_key() const { return server_public_key_; }
  [[nodiscard]] const KeyPair& client_keys() const { return client_keys_; }

  // What a request must carry. Empty for an admin.
  [[nodiscard]] const Bytes& grant() const { return grant_; }

  // The rest needs an admin secret.
  [[nodiscard]] KeyPair ServerKeys() const { return Derive("server"); }
  [[nodiscard]] KeyPair WorkerKeys() const { return Derive("worker"); }
  [[nodiscard]] std::string NewJobToken(std::string_view job) const;
  [[nodiscard]] std::string NewWorkerToken(std::string_view job, std::uint32_t rank) const;
  // Nothing if the grant does not open the job.
  // A token also opens the jobs of a trainer's further optimizers, such as "name#2".
  [[nodiscard]] std::optional<Bearer> BearerOf(std::string_view job, ByteView grant) const;

 private:
  Token() = default;
  [[nodiscard]] KeyPair Derive(std::string_view purpose) const;
  [[nodiscard]] Bytes GrantFor(const Bearer& bearer) const;
  [[nodiscard]] std::string TokenFor(const Bearer& bearer) const;

  std::optional<Key> master_;
  Key server_public_key_{};
  KeyPair client_keys_;
  Bytes grant_;
};

}  // namespace gradwire
