// Who gets through to a listener, over real sockets on loopback.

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
  EXPECT_TRUE(admin.Grants("a", job.grant()));
  EXPECT_FALSE(admin.Grants("b", job.grant()));
  EXPECT_FALSE(NewAdmin().Grants("a", job.grant()));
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
