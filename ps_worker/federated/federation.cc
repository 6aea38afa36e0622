#include "gradwire/ps_worker/federated/federation.h"

#include <unistd.h>

#include "gradwire/base/log.h"
#include "gradwire/ps_worker/federated/host.h"
#include "gradwire/ps_worker/runtime/embedded.h"
#include "gradwire/ps_worker/runtime/reporter.h"
#include "gradwire/ps_worker/session/deposit_client.h"
#include "gradwire/schema/buffers.h"

namespace gradwire {
namespace {

constexpr Millis kLastReportTimeout{2000};

// The host that comes first to an imported job gives it its buffers, so those must be the file's.
Status TakeImported(BlockingClient& fleet, const ClientOptions& options, Extras& extras) {
  GRADWIRE_LET(response, fleet.Run(Describe(fleet.rpc(), 0)));
  const auto* const description = response.As<wire::DescriptionT>();
  if (description == nullptr || description->job->settings) return {};
  GRADWIRE_LET(deposits, DepositClient::Connect(options));
  while (true) {
    GRADWIRE_LET(listing, deposits.Look());
    if (!listing) return {};
    GRADWIRE_LET(imported, deposits.Fetch(*listing, {}));
    if (imported) {
      GRADWIRE_TRY(CheckSameBuffers(extras, *imported));
      extras.buffers = std::move(imported->buffers);
      return {};
    }
    GRADWIRE_TRY(deposits.client().Pause({}, "the job's deposit keeps changing"));
  }
}

}  // namespace

// Joins a Host to sockets, a clock, a disk and the trainer's buffers.
class Federation::Impl {
 public:
  Status Open(const FederationOptions& options, const std::vector<Parameter>& parameters) {
    GRADWIRE_LET(config, HostConfig::From(options));
    access = options.common.extras;
    share_buffers = config.share_buffers;
    GRADWIRE_LET(extras, Read());
    GRADWIRE_LET(opened, config.state_dir.empty() ? BlobStore::InMemory()
                                                  : BlobStore::InDirectory(config.state_dir));
    blobs = std::move(opened);
    if (config.embedded) {
      GRADWIRE_LET(shard, EmbeddedShard::Arrange(config, {}));
      embedded = std::move(shard);
    }
    const ClientOptions where{config.servers, config.token, config.job, config.timeout,
                              options.common.interrupted};
    GRADWIRE_LET(connected,
                 BlockingClient::Connect(where, config.CallsAs(Random(FreshSeed()).NextId())));
    fleet = std::move(connected);
    if (!extras.buffers.empty() && config.if_exists != wire::IfExists::Replace) {
      GRADWIRE_TRY(TakeImported(*fleet, where, extras));
    }
    GRADWIRE_LET(created, Host::Create(std::move(config), parameters, std::move(extras),
                                       fleet->rpc(), *blobs));
    host = std::move(created);
    return Run(&Host::Join).status();
  }

  [[nodiscard]] bool forked() const { return getpid() != pid; }

  Status CheckIdle() const {
    if (!busy) return {};
    return Error(StatusCode::kInvalidArgument, "the federation is in the middle of a call. In a ",
                 "signal handler, set a flag and act on it after that has returned");
  }

  Status CheckOpen() const {
    if (forked()) {
      return Error(StatusCode::kInvalidArgument, "a federation cannot be used in a forked process");
    }
    GRADWIRE_TRY(CheckIdle());
    return fleet ? failure : Error(StatusCode::kInvalidArgument, "the federation is closed");
  }

  Result<Extras> Read() const { return ReadExtras(access, share_buffers, /*whole=*/false); }

  template <typename Start>
  Result<bool> Run(const Start& start) {
    GRADWIRE_TRY(CheckOpen());
    host->Attach(reporter.Take());
    busy = true;
    Result<bool> result = fleet->Run(std::invoke(start, *host));
    failure = result.status();
    if (failure.ok() && !host->extras().buffers.empty()) {
      failure = access.write(host->extras(), /*whole=*/false);
    }
    busy = false;
    return failure.ok() ? result : failure;
  }

  void Close() {
    if (host && failure.ok()) {
      host->SaveCopy();
      host->Attach(reporter.Take());
      fleet->rpc().Reset(kLastReportTimeout);
      busy = true;
      const Status told = fleet->Run(host->Leave(/*finished=*/false)).status();
      busy = false;
      if (!told.ok()) LogWarning("the last reported values did not arrive: ", told.message());
    }
    if (host) last_stats = host->stats();
    if (host) host->Unlock();
    fleet.reset();
    embedded.reset();
  }

  const pid_t pid = getpid();
  ExtrasAccess access;
  bool share_buffers = true;
  std::unique_ptr<BlobStore> blobs;
  std::unique_ptr<EmbeddedShard> embedded;
  std::unique_ptr<BlockingClient> fleet;  // Null once closed. `host` may then only be looked at.
  std::unique_ptr<Host> host;
  Reporter reporter;
  FederationStats last_stats;
  Status failure;
  bool busy = false;  // The trainer's functions can call back.
};

Federation::Federation(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

Federation::~Federation() {
  std::ignore = Close();
  if (impl_->forked()) std::ignore = impl_.release();
}

Result<std::unique_ptr<Federation>> Federation::Connect(const FederationOptions& options,
                                                        const std::vector<Parameter>& parameters) {
  GRADWIRE_TRY(ConfigureLogFromEnvironment());
  std::unique_ptr<Federation> federation(new Federation(std::make_unique<Impl>()));
  GRADWIRE_TRY(federation->impl_->Open(options, parameters));
  return federation;
}

std::uint64_t Federation::round() const { return impl_->host->round(); }
const std::vector<std::uint32_t>& Federation::drawn() const { return impl_->host->drawn(); }
bool Federation::takes_gradients() const { return impl_->host->config().federated().gradients; }
bool Federation::exact() const { return impl_->host->exact(); }
bool Federation::closed() const { return !impl_->fleet; }

FederationStats Federation::stats() const {
  return closed() ? impl_->last_stats : impl_->host->stats();
}

Result<bool> Federation::Push(std::int64_t client, const Contribution& contribution) {
  GRADWIRE_TRY(impl_->CheckOpen());
  GRADWIRE_LET(extras, impl_->Read());
  GRADWIRE_TRY(impl_->host->Prepare(client, contribution, extras));
  return impl_->Run(&Host::Send);
}

Status Federation::Skip(std::int64_t client) {
  GRADWIRE_TRY(impl_->CheckOpen());
  GRADWIRE_TRY(impl_->host->PreparePass(client));
  return impl_->Run(&Host::Send).status();
}

Result<std::uint32_t> Federation::NextRound() {
  GRADWIRE_TRY(impl_->Run(&Host::NextRound).status());
  return impl_->host->contributors();
}

Status Federation::Sync() { return impl_->Run(&Host::Sync).status(); }

Status Federation::Report(std::string_view name, double value) {
  return impl_->reporter.Add(name, value);
}

Status Federation::Finish() {
  return impl_->Run([](Host& host) { return host.Leave(/*finished=*/true); }).status();
}

Status Federation::Close() {
  if (closed() || impl_->forked()) return {};
  GRADWIRE_TRY(impl_->CheckIdle());
  impl_->Close();
  return {};
}

}  // namespace gradwire
