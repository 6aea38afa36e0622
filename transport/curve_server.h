#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "gradwire/base/bytes.h"
#include "gradwire/transport/token.h"

// Private to this folder.
namespace gradwire {

// The server's half of CurveZMQ (rfc.zeromq.org/spec/26) on one connection, over libsodium's boxes.
// Each call takes or gives the body of a frame. After one has given nothing, drop the connection.
class CurveServer {
 public:
  // A frame in the clear. `flags` has kMore and kCommand.
  struct Plain {
    std::uint8_t flags = 0;
    ByteView bytes;
  };
  static constexpr std::uint8_t kMore = 1;
  static constexpr std::uint8_t kCommand = 2;

  // What Seal adds.
  static constexpr std::size_t kOverheadBytes = 33;

  explicit CurveServer(const KeyPair& permanent) : permanent_(permanent) {}
  ~CurveServer();

  // Takes HELLO and gives WELCOME.
  std::optional<Bytes> Welcome(ByteView hello);

  // Takes INITIATE, and gives the permanent public key whose secret the client has proved to hold.
  std::optional<Key> Identify(ByteView initiate);

  // Gives READY. Only then may Open and Seal follow.
  Bytes Ready(ByteView metadata);

  // Decrypts a MESSAGE where it lies.
  std::optional<Plain> Open(std::span<std::uint8_t> message);

  // Appends a MESSAGE to `out`.
  void Seal(Plain plain, Bytes& out);

 private:
  // Opens a short nonce and the box after it. The nonce must be above all earlier ones.
  std::optional<ByteView> OpenCounted(std::string_view prefix, std::span<std::uint8_t> bytes);
  void SealCounted(std::string_view prefix, ByteView head, ByteView rest, Bytes& out);

  KeyPair permanent_;
  KeyPair transient_;
  Key client_transient_{};
  Key shared_{};  // Of the two transient keys.
  std::array<std::uint8_t, 96> cookie_{};
  std::uint64_t sent_ = 0;
  std::uint64_t received_ = 0;
};

}  // namespace gradwire
