// A call ends the same way whether or not its request reached the shard at the first try.

#include "gradwire/ps_worker/rpc/rpc_client.h"

#include <future>

#include "gradwire/base/limits.h"
#include "gradwire/ps_server/recovery_responder.h"
#include "gradwire/ps_server/server.h"
#include "gradwire/ps_worker/rpc/blocking_client.h"
#include "tests/support/conversation.h"
#include "tests/support/status_matchers.h"

namespace gradwire::testing {
namespace {

wire::DescribeT Describe() {
  wire::DescribeT describe;
  describe.place = Box(wire::Place(0, 1));
  return describe;
}

// Loses the first GetParam() messages to the shard.
class RpcAfterLosses : public ::testing::TestWithParam<int> {
 protected:
  Status Call(const std::string& job, const std::optional<Token>& token, Message request) {
    RpcClient rpc(RpcOptions::For({{"shard", 1}}, job, token));
    int losses = GetParam();
    const Counterpart network = [&](const auto& sent, std::vector<Frames>& answers) {
      for (const RpcClient::Outgoing& message : sent) {
        if (losses-- > 0) continue;
        shard->OnMessage({.route = "caller", .admin = token->is_admin()}, message.frames);
        const std::vector<Outgoing> replies = *shard->Flush();
        for (const Outgoing& reply : replies) answers.push_back(reply.frames);
      }
      return rpc.now() < Millis(2000);
    };
    if (Drive(rpc, network, Ask(rpc, std::move(request)))) return {};
    return rpc.failure().ok() ? Error(StatusCode::kUnavailable, "it hangs") : rpc.failure();
  }

  static Task<> Ask(RpcClient& rpc, Message request) {
    co_await rpc.Call(0, std::move(request));
    co_return true;
  }

  const Token admin = *Token::Parse(Token::NewAdminSecret());
  const Token for_j = *Token::Parse(admin.NewJobToken("j"));
  const std::unique_ptr<Shard> shard = *Shard::Open({.token = admin}, nullptr, 1);
};

TEST_P(RpcAfterLosses, GetsItsAnswerWithOrWithoutAJob) {
  EXPECT_OK(Call("", admin, wire::InspectT()));
  EXPECT_OK(Call("j", for_j, wire::InspectT()));
  EXPECT_OK(Call("j", for_j, Describe()));
  EXPECT_EQ(shard->Inspect().refused_messages, 0);
}

TEST_P(RpcAfterLosses, HearsWhyItIsRefused) {
  EXPECT_TRUE(Fails(Call("", for_j, wire::InspectT()), StatusCode::kDenied, "open all jobs"));
  EXPECT_TRUE(Fails(Call("k", for_j, Describe()), StatusCode::kDenied, "open job \"k\""));
  for (const std::string& name : {std::string(), std::string(kMaxJobNameBytes + 1, 'j')}) {
    EXPECT_THAT(Call(name, admin, Describe()).message(), ::testing::HasSubstr("the job's name"));
  }
}

INSTANTIATE_TEST_SUITE_P(RpcClient, RpcAfterLosses, ::testing::Values(0, 1, 3));

// This thread plays the recovery.
class RpcAtThePorter : public ::testing::Test {
 protected:
  static constexpr Millis kTimeout{4000};

  std::future<Status> Call(const Token& with, Message request) {
    const ClientOptions options{{listener->address()}, with, "j", kTimeout};
    return std::async(std::launch::async, [options, request = std::move(request)] {
      return (*BlockingClient::Connect(options))->Call(0, request).status();
    });
  }

  const Token token = *Token::Parse(Token::NewAdminSecret());
  std::unique_ptr<Listener> listener = *Listener::Bind({{"127.0.0.1", 0}, token});
  std::optional<RecoveryResponder> responder{*listener};
};

TEST_F(RpcAtThePorter, OutwaitsItsTimeoutWhileTheRecoveryGoesOn) {
  std::future<Status> patient = Call(token, Describe());
  const auto working_until = [](std::future<Status> call) {
    while (call.wait_for(Millis(50)) != std::future_status::ready) continue;
    return call.get();
  };
  EXPECT_TRUE(Fails(working_until(Call(token, wire::InspectT())), StatusCode::kUnavailable,
                    "for its store to be recovered"));
  EXPECT_TRUE(Fails(working_until(Call(*Token::Parse(Token::NewAdminSecret()), Describe())),
                    StatusCode::kDenied, "another token"));
  responder.reset();
  Server server(std::move(listener), *Shard::Open({.token = token}, nullptr, 1));
  std::atomic<bool> stop = false;
  const std::jthread serving([&] { EXPECT_OK(server.Run(stop)); });
  EXPECT_OK(patient.get());
  stop = true;
}

TEST_F(RpcAtThePorter, GivesUpOnARecoveryThatHangs) {
  EXPECT_TRUE(Fails(Call(token, Describe()).get(), StatusCode::kUnavailable, "to be recovered"));
}

}  // namespace
}  // namespace gradwire::testing
