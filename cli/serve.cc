#include <atomic>
#include <csignal>
#include <cstdlib>

#include "gradwire/base/log.h"
#include "gradwire/base/machine.h"
#include "gradwire/base/version.h"
#include "gradwire/cli/commands.h"
#include "gradwire/monitoring/http_endpoint.h"
#include "gradwire/ps_server/recovery_responder.h"
#include "gradwire/ps_server/server.h"
#include "gradwire/storage/rocks_store.h"

namespace gradwire::cli {
namespace {

// Of the listener, HTTP, recovery, the store and RocksDB. The pool makes do with what is left.
constexpr std::size_t kThreadsNeeded = 14;

std::atomic<bool> stop_requested = false;

// To the store this is a crash, and it has all that was answered.
void EndIfStopping(const std::string& cause) {
  if (!stop_requested) return;
  LogError("stopped without a last checkpoint: ", cause);
  std::_Exit(EXIT_FAILURE);
}

void HandleSignals() {
  for (const int signal : {SIGTERM, SIGINT})
    std::signal(signal, [](int) { stop_requested = true; });
  for (const int signal : {SIGPIPE, SIGXFSZ}) std::signal(signal, SIG_IGN);
}

Status InDataDir(const ServeArguments& arguments, const Status& status) {
  Status placed = status.Within(Cat("--data-dir ", Quote(arguments.data_dir)));
  if (status.code() != StatusCode::kCorrupt) return placed;
  return Error(StatusCode::kCorrupt, placed.message(), ". The store is damaged. Move it away, ",
               "and running workers will re-seed the shard; or restore all shards from one backup");
}

ShardOptions ShardOptionsOf(const ServeArguments& arguments, const std::optional<Token>& token) {
  ShardOptions options;
  options.shard = arguments.shard;
  options.shards = arguments.shards;
  options.threads = arguments.threads;
  options.max_memory_bytes = arguments.max_memory;
  options.journal.every_round = arguments.durability == "journal";
  options.journal.checkpoint_interval = FromSeconds(arguments.checkpoint_interval);
  options.token = token;
  options.stopwatch = Stopwatch();
  return options;
}

}  // namespace

Status Serve(const ServeArguments& arguments, const std::function<void(const Address&)>& ready) {
  HandleSignals();
  GRADWIRE_TRY(ConfigureLog(arguments.log_level, arguments.log_format));
  GRADWIRE_LET(token, Token::Find({}, arguments.token_file));
  const ShardOptions options = ShardOptionsOf(arguments, token);
  GRADWIRE_TRY(options.Check());
  if (arguments.data_dir.starts_with('~')) {
    return Error(StatusCode::kInvalidArgument, "--data-dir is ", Quote(arguments.data_dir),
                 ", but only a shell expands ~. Write the path in full");
  }
  GRADWIRE_LET(listen, Address::Parse(arguments.listen));

  // The ports come first, so that a mistake there leaves the disk alone.
  GRADWIRE_TRY(CheckThreads(kThreadsNeeded));
  GRADWIRE_LET(listener,
               Listener::Bind(ForShard({listen, token, arguments.insecure, arguments.max_memory})));
  std::unique_ptr<HttpEndpoint> http;
  if (!arguments.http.empty()) {
    GRADWIRE_LET(address, Address::Parse(arguments.http));
    GRADWIRE_LET(started, HttpEndpoint::Start(address));
    http = std::move(started);
  }

  std::optional<RecoveryResponder> responder(*listener);
  std::unique_ptr<Store> store;
  if (arguments.data_dir.empty()) {
    LogWarning("there is no --data-dir, so jobs are lost when this process ends");
  } else {
    Result<std::unique_ptr<Store>> opened =
        OpenRocksStore(arguments.data_dir, {.while_short = EndIfStopping});
    GRADWIRE_TRY(InDataDir(arguments, opened.status()));
    store = std::move(*opened);
  }
  Result<std::unique_ptr<Shard>> shard = Shard::Open(options, store.get(), FreshSeed());
  GRADWIRE_TRY(InDataDir(arguments, shard.status()));
  responder.reset();

  Server server(std::move(listener), std::move(*shard));
  if (http) http->SetSource([&server] { return server.Inspect(); });
  LogInfo("gradwire ", kVersion, ": shard ", arguments.shard, " of ", arguments.shards,
          " listening on ", server.address().ToString(),
          token ? " with a token" : " without a token",
          http ? Cat(", HTTP on ", http->address().ToString()) : "");
  if (ready) ready(server.address());
  const Status served = server.Run(stop_requested);
  if (http) http->SetSource({});
  stop_requested = true;  // Also after an error, which a wait for room must not keep from ending.
  if (served.ok()) LogInfo(store ? "stopped, with every job checkpointed" : "stopped");
  return InDataDir(arguments, served);
}

}  // namespace gradwire::cli
