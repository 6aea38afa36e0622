// What a listener holds for its peers, and that ZeroMQ's own sockets understand it.

#include <zmq.hpp>

#include "gradwire/base/limits.h"
#include "gradwire/base/random.h"
#include "gradwire/transport/listener.h"
#include "gradwire/transport/zmtp_session.h"
#include "tests/support/status_matchers.h"

namespace gradwire::testing {
namespace {

// A session without encryption that has been through the handshake.
class OpenSession : public ::testing::Test {
 protected:
  void SetUp() override {
    std::string opening = std::string("\xff\0\0\0\0\0\0\0\0\x7f\3\0NULL", 16);
    opening.resize(64);
    ASSERT_TRUE(session_.Take(AsBytes(opening + "\4\6\5READY"), arrivals_));
    ASSERT_TRUE(session_.is_established());
  }

  bool Take(std::size_t size, bool more) {
    Bytes bytes = {static_cast<std::uint8_t>(more ? 3 : 2)};
    for (int shift = 56; shift >= 0; shift -= 8) bytes.push_back(size >> shift);
    bytes.resize(bytes.size() + size);
    return session_.Take(bytes, arrivals_);
  }

  SessionRules rules_{.max_message_bytes = 100'000};
  ZmtpSession session_{rules_};
  std::vector<ZmtpSession::Arrival> arrivals_;
};

TEST_F(OpenSession, DropsThePayloadOfAMessageThatIsTooLarge) {
  for (const std::size_t size : {0, 1, 10'000}) {
    for (int frame = 0; frame < 2000; ++frame) {
      ASSERT_TRUE(Take(size, /*more=*/true));
      ASSERT_LE(session_.arriving_bytes(), rules_.max_message_bytes);
    }
    ASSERT_TRUE(Take(size, /*more=*/false));
    EXPECT_TRUE(arrivals_.back().oversized);
    EXPECT_EQ(arrivals_.back().frames.size(), 1);
  }
  ASSERT_TRUE(Take(5, /*more=*/true) && Take(90'000, /*more=*/false));
  EXPECT_EQ(TotalBytes(arrivals_.at(3).frames), 90'005);
}

TEST_F(OpenSession, KeepsOnlyTheFramesThatTheFirstAnnounces) {
  rules_.frames_after = [](const Frame& first) { return first.size(); };
  ASSERT_TRUE(Take(2, /*more=*/true));
  for (int frame = 0; frame < 1000; ++frame) ASSERT_TRUE(Take(1000, frame < 999));
  EXPECT_EQ(arrivals_.at(0).frames.size(), 4);
  EXPECT_EQ(TotalBytes(arrivals_[0].frames), 2002);
}

TEST_F(OpenSession, EndsAMessageWithoutEnd) {
  std::size_t frames = 0;
  while (frames <= kMaxFramesPerMessage && Take(0, /*more=*/true)) ++frames;
  EXPECT_EQ(frames, kMaxFramesPerMessage);
}

// A real listener, and ZeroMQ's own DEALERs.
class Dealers : public ::testing::TestWithParam<bool> {
 protected:
  zmq::socket_t Dial(const Address& address) {
    zmq::socket_t socket(context_, zmq::socket_type::dealer);
    socket.set(zmq::sockopt::linger, 0);
    socket.set(zmq::sockopt::rcvtimeo, 60'000);
    if (token_) {
      const KeyPair& keys = token_->client_keys();
      zmq_setsockopt(socket.handle(), ZMQ_CURVE_SERVERKEY, token_->server_public_key().data(), 32);
      zmq_setsockopt(socket.handle(), ZMQ_CURVE_PUBLICKEY, keys.public_key.data(), 32);
      zmq_setsockopt(socket.handle(), ZMQ_CURVE_SECRETKEY, keys.secret_key.data(), 32);
    }
    socket.connect("tcp://" + address.ToString());
    return socket;
  }

  Frames Await(Peer& from) {
    Frames frames;
    for (int turn = 0; turn < 600 && !listener_->Receive(from, frames); ++turn) {
      listener_->Wait(Millis(100));
    }
    return frames;
  }

  std::optional<Token> token_ =
      GetParam() ? std::optional(*Token::Parse(Token::NewAdminSecret())) : std::nullopt;
  std::unique_ptr<Listener> listener_ =
      *Listener::Bind({.address = {"127.0.0.1", 0}, .token = token_, .memory_bytes = 1});
  zmq::context_t context_;
};

TEST_P(Dealers, AreSeenToHangUpAfterTheirLastMessage) {
  listener_ =
      *Listener::Bind({.address = {"127.0.0.1", 0}, .token = token_, .tells_hang_ups = true});
  zmq::socket_t dealer = Dial(listener_->address());
  dealer.send(zmq::message_t(), zmq::send_flags::none);
  Peer first;
  EXPECT_EQ(Await(first).size(), 1);
  EXPECT_FALSE(first.hung_up);
  dealer.close();
  Peer second;
  EXPECT_TRUE(Await(second).empty());
  EXPECT_TRUE(second.hung_up);
  EXPECT_EQ(second.route, first.route);
}

TEST_P(Dealers, GetFramesOfEverySizeBack) {
  zmq::socket_t dealer = Dial(listener_->address());
  std::vector<std::string> sent;
  Random random(0);
  for (const int size : {0, 1, 222, 223, 255, 256, 16384, 32768, 32769, 0, 1 << 20, 70'000, 0}) {
    for (char& byte : sent.emplace_back(size, '\0')) byte = static_cast<char>(random.Below(256));
  }
  for (const std::string& frame : sent) {
    dealer.send(zmq::buffer(frame),
                &frame == &sent.back() ? zmq::send_flags::none : zmq::send_flags::sndmore);
  }
  Peer from;
  const Frames frames = Await(from);
  ASSERT_EQ(frames.size(), sent.size());
  listener_->Send(from, frames);
  listener_.reset();
  for (const std::string& frame : sent) {
    zmq::message_t echo;
    ASSERT_TRUE(dealer.recv(echo));
    EXPECT_TRUE(echo.to_string_view() == frame) << frame.size();
    EXPECT_EQ(echo.more(), &frame != &sent.back());
  }
}

TEST_P(Dealers, TakeTurnsWithMoreThanFitsAtOnce) {
  constexpr int kFrames = 20;
  const std::string megabyte(1 << 20, 'x');
  std::vector<zmq::socket_t> dealers;
  while (dealers.size() * kFrames * megabyte.size() < 2 * SharedMessageBytes(1)) {
    zmq::socket_t& dealer = dealers.emplace_back(Dial(listener_->address()));
    for (int frame = 1; frame <= kFrames; ++frame) {
      dealer.send(zmq::buffer(megabyte),
                  frame == kFrames ? zmq::send_flags::none : zmq::send_flags::sndmore);
    }
  }
  Peer from;
  for (std::size_t message = 0; message < dealers.size(); ++message) {
    EXPECT_EQ(TotalBytes(Await(from)), kFrames * megabyte.size());
  }
}

INSTANTIATE_TEST_SUITE_P(Encrypted, Dealers, ::testing::Bool());

// A session with encryption, and a ZeroMQ client whose bytes pass through the test.
class Tapped : public ::testing::Test {
 protected:
  // Runs the conversation until `messages` have arrived, or the session gives up, and returns how
  // many did. `meddle` may change the client's bytes, of which `before` came earlier.
  std::size_t Converse(std::size_t messages,
                       const std::function<void(std::string& bytes, std::size_t before)>& meddle) {
    zmq::socket_t tap(context_, zmq::socket_type::stream);
    zmq::socket_t client(context_, zmq::socket_type::dealer);
    for (zmq::socket_t* const socket : {&tap, &client}) socket->set(zmq::sockopt::linger, 0);
    tap.set(zmq::sockopt::rcvtimeo, 60'000);
    tap.bind("tcp://127.0.0.1:*");
    zmq_setsockopt(client.handle(), ZMQ_CURVE_SERVERKEY, token_.server_public_key().data(), 32);
    zmq_setsockopt(client.handle(), ZMQ_CURVE_PUBLICKEY, keys_.public_key.data(), 32);
    zmq_setsockopt(client.handle(), ZMQ_CURVE_SECRETKEY, keys_.secret_key.data(), 32);
    client.connect(tap.get(zmq::sockopt::last_endpoint));
    client.send(zmq::str_buffer("a message"));

    ZmtpSession session(rules_);
    std::vector<ZmtpSession::Arrival> arrivals;
    zmq::message_t route;
    zmq::message_t data;
    for (heard_ = 0; arrivals.size() < messages && tap.recv(route) && tap.recv(data);) {
      std::string bytes = data.to_string();
      meddle(bytes, std::exchange(heard_, heard_ + bytes.size()));
      if (!session.Take(AsBytes(bytes), arrivals)) break;
      for (ByteView out; !(out = session.Output()).empty(); session.Sent(out.size())) {
        tap.send(zmq::const_buffer(route.data(), route.size()), zmq::send_flags::sndmore);
        tap.send(zmq::const_buffer(out.data(), out.size()));
      }
    }
    return arrivals.size();
  }

  // The greeting, then HELLO with its frame's head.
  static constexpr std::size_t kInitiateAt = 64 + 2 + 200;
  static constexpr std::size_t kMessageBytes = 2 + 33 + 9;

  Token token_ = *Token::Parse(Token::NewAdminSecret());
  KeyPair keys_ = token_.client_keys();
  SessionRules rules_{{{token_.ServerKeys(), keys_.public_key, {}}}, 1000};
  zmq::context_t context_;
  std::size_t heard_ = 0;
};

TEST_F(Tapped, NoticesAChangedKeyCookieNonceOrBox) {
  ASSERT_EQ(Converse(1, [](std::string&, std::size_t) {}), 1);
  const std::size_t total = heard_;
  for (std::size_t at = 64 + 2 + 80; at < total; at += 7) {
    // The frames' heads are not signed, and a longer size only makes the session wait.
    if (at - kInitiateAt < 9 || at - (total - kMessageBytes) < 2) continue;
    const auto flip = [at](std::string& bytes, std::size_t before) {
      if (at - before < bytes.size()) bytes[at - before] ^= 1;
    };
    EXPECT_EQ(Converse(1, flip), 0) << at;
  }
}

TEST_F(Tapped, RefusesAMessageThatComesAgain) {
  const auto repeat = [](std::string& bytes, std::size_t) {
    if (bytes.find("\7MESSAGE") != std::string::npos) bytes += bytes;
  };
  EXPECT_EQ(Converse(2, repeat), 1);
}

TEST_F(Tapped, RefusesAClientWithOnlyTheAdminsPublicKey) {
  keys_.secret_key = token_.WorkerKeys().secret_key;
  EXPECT_EQ(Converse(1, [](std::string&, std::size_t) {}), 0);
  EXPECT_GT(heard_, kInitiateAt);
}

}  // namespace
}  // namespace gradwire::testing
