// Who gets through to a listener, over real sockets on loopback.

#include <netinet/in.h>
#include <sys/socket.h>

#include <thread>
#include <zmq.hpp>

#include "gradwire/transport/dialer.h"
#include "gradwire/transport/listener.h"
#include "tests/support/status_matchers.h"

namespace gradwire::testing {
namespace {

Token NewAdmin() { return *Token::Parse(Token::NewAdminSecret()); }

std::unique_ptr<Listener> Listen(const std::optional<Token>& token) {
  return *Listener::Bind({{"127.0.0.1", 0}, token});
}

// "admin" or "worker" if a message arrives, and otherwise the dialer's complaint.
std::string Knock(Listener& listener, const std::optional<Token>& token) {
  const std::unique_ptr<Dialer> dialer = *Dialer::Create({listener.address()}, token);
  for (int turn = 0; turn < 3000 && !dialer->rejected(0); ++turn) {
    dialer->Send(0, {Frame(Bytes{1})});
    dialer->Receive(Millis(5), [](std::size_t, const Frames&) {});
    listener.Wait(Millis(5));
    Peer peer;
    if (Frames frames; listener.Receive(peer, frames)) return peer.admin ? "admin" : "worker";
  }
  return dialer->trouble(0);
}

TEST(Door, TellsAnAdminFromAWorker) {
  const Token admin = NewAdmin();
  EXPECT_EQ(Knock(*Listen(admin), admin), "admin");
  EXPECT_EQ(Knock(*Listen(admin), *Token::Parse(admin.NewJobToken("a") + "\r\n")), "worker");
}

TEST(Door, NamesTheTokenWhenTheSidesDisagree) {
  using ::testing::HasSubstr;
  EXPECT_THAT(Knock(*Listen(NewAdmin()), NewAdmin()), HasSubstr("another token"));
  EXPECT_THAT(Knock(*Listen(NewAdmin()), {}), HasSubstr("wants a token"));
  EXPECT_THAT(Knock(*Listen({}), NewAdmin()), HasSubstr("has none"));
}

// Accepts connections, says `answer` and closes them. Without an answer it keeps them.
class Impostor {
 public:
  explicit Impostor(std::optional<std::string> answer) {
    sockaddr_in own{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof own;
    auto* const generic = reinterpret_cast<sockaddr*>(&own);
    GRADWIRE_CHECK(bind(socket_, generic, size) == 0 && listen(socket_, 64) == 0 &&
                   getsockname(socket_, generic, &size) == 0);
    address.port = ntohs(own.sin_port);
    if (!answer) return;
    thread_ = std::jthread([this, text = *answer] {
      for (int client = 0; (client = accept(socket_, nullptr, nullptr)) >= 0; ++connections) {
        send(client, text.data(), text.size(), MSG_NOSIGNAL);
        close(client);
      }
    });
  }
  Impostor(const Impostor&) = delete;
  ~Impostor() {
    shutdown(socket_, SHUT_RDWR);
    thread_ = {};
    close(socket_);
  }

  Address address{"127.0.0.1", 0};
  std::atomic<int> connections = 0;

 private:
  int socket_ = socket(AF_INET, SOCK_STREAM, 0);
  std::jthread thread_;
};

// Whether the dialer comes to complain in these words, and never of the token.
bool Complains(Dialer& dialer, std::string_view words, const std::function<bool()>& enough) {
  for (int turn = 0; turn < 6000; ++turn) {
    dialer.Receive(Millis(5), [](std::size_t, const Frames&) {});
    const std::string& trouble = dialer.trouble(0);
    if (dialer.rejected(0) || trouble.find("token") != std::string::npos) return false;
    if (trouble.find(words) != std::string::npos && enough()) return true;
  }
  return false;
}

TEST(Door, DoesNotBlameTheTokenForWhatIsNoShard) {
  for (const auto& [answer, words] : {std::pair{"", "closes them, as a proxy"},
                                      {"HTTP/1.1 503 Unavailable\r\n\r\n", "not gradwire"}}) {
    const Impostor proxy(answer);
    EXPECT_TRUE(Complains(**Dialer::Create({proxy.address}, NewAdmin()), words,
                          [&] { return proxy.connections > 24; }));
  }
  const Impostor mute(std::nullopt);
  EXPECT_TRUE(Complains(**Dialer::Create({mute.address}, {}), "accepts connections and does not",
                        [] { return true; }));
}

TEST(Door, OpensWhileItsOwnerIsBusy) {
  const Token admin = NewAdmin();
  const std::unique_ptr<Listener> listener = Listen(admin);
  const std::unique_ptr<Dialer> dialer = *Dialer::Create({listener->address()}, admin);
  EXPECT_TRUE(Complains(*dialer, "", [&] { return dialer->trouble(0).empty(); }));
}

TEST(Door, RefusesAStrangerWhoKnowsTheServersKey) {
  const Token admin = NewAdmin();
  const std::unique_ptr<Listener> listener = Listen(admin);
  const KeyPair keys = NewAdmin().client_keys();
  zmq::context_t context;
  zmq::socket_t stranger(context, zmq::socket_type::dealer);
  zmq::socket_t events(context, zmq::socket_type::pair);
  stranger.set(zmq::sockopt::linger, 0);
  zmq_setsockopt(stranger.handle(), ZMQ_CURVE_SERVERKEY, admin.server_public_key().data(), 32);
  zmq_setsockopt(stranger.handle(), ZMQ_CURVE_PUBLICKEY, keys.public_key.data(), 32);
  zmq_setsockopt(stranger.handle(), ZMQ_CURVE_SECRETKEY, keys.secret_key.data(), 32);
  zmq_socket_monitor(stranger.handle(), "inproc://refusals", ZMQ_EVENT_HANDSHAKE_FAILED_AUTH);
  events.connect("inproc://refusals");
  stranger.connect("tcp://" + listener->address().ToString());
  stranger.send(zmq::str_buffer("let me in"));

  bool refused = false;
  for (int turn = 0; turn < 3000 && !refused; ++turn) {
    listener->Wait(Millis(5));
    zmq::message_t event;
    refused = events.recv(event, zmq::recv_flags::dontwait).has_value();
  }
  EXPECT_TRUE(refused);
  Peer peer;
  Frames frames;
  EXPECT_FALSE(listener->Receive(peer, frames));
}

TEST(Door, IsNotOpenedToTheNetworkByAccident) {
  EXPECT_TRUE(
      Fails(Listener::Bind({{"0.0.0.0", 0}}).status(), StatusCode::kInvalidArgument, "--insecure"));
}

TEST(Token, ForAJobOpensThatJobAndCannotServe) {
  const Token admin = NewAdmin();
  const Token job = *Token::Parse(admin.NewJobToken("a"));
  EXPECT_TRUE(admin.BearerOf("a", job.grant()));
  EXPECT_FALSE(admin.BearerOf("b", job.grant()));
  EXPECT_FALSE(NewAdmin().BearerOf("a", job.grant()));
  EXPECT_NE(job.client_keys().secret_key, admin.ServerKeys().secret_key);
  EXPECT_TRUE(
      Fails(Listener::Bind({{"127.0.0.1", 0}, job}).status(), StatusCode::kDenied, "admin secret"));
}

TEST(Token, IsRefusedWithoutBeingRepeated) {
  const std::string whole = NewAdmin().NewJobToken("a");
  for (const std::string& text :
       {whole.substr(0, 60), std::string("hunter2"), "two words " + whole}) {
    const Status status = Token::Parse(text).status();
    EXPECT_TRUE(Fails(status, StatusCode::kInvalidArgument, "`gradwire token`"));
    EXPECT_THAT(status.message(), ::testing::Not(::testing::HasSubstr(text)));
  }
}

}  // namespace
}  // namespace gradwire::testing
