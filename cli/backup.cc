#include "gradwire/ps_server/journal/backup.h"

#include <filesystem>
#include <iostream>

#include "gradwire/base/log.h"
#include "gradwire/base/random.h"
#include "gradwire/cli/fleet_job.h"
#include "gradwire/cli/stores.h"
#include "gradwire/ps_server/journal/job_name.h"
#include "gradwire/ps_worker/session/transfer.h"

namespace gradwire::cli {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> ShardFolders(const fs::path& backup, std::size_t shards) {
  std::vector<std::string> folders(shards);
  for (std::size_t shard = 0; shard < shards; ++shard) folders[shard] = backup / Cat(shard);
  return folders;
}

wire::Place PlaceIn(const BlockingClient& fleet, std::size_t shard) {
  return {static_cast<std::uint32_t>(shard), static_cast<std::uint32_t>(fleet.shards())};
}

// Copies a shard's pin, or with none its deposit. False if the shard no longer has that.
Result<bool> Download(BlockingClient& fleet, std::size_t shard, const wire::DescriptionT& described,
                      const wire::Kept* pin, Journal& journal) {
  ThreadPool pool(1);
  GRADWIRE_LET(state, JobState::Create(*described.job, PlaceIn(fleet, shard), UINT64_MAX, pool));
  wire::LedgerT ledger;
  ledger.epoch = Random(FreshSeed()).NextId();
  ledger.round = described.round;
  ledger.trained = true;
  wire::DumpT dump;
  dump.epoch = described.epoch;
  if (pin != nullptr) {
    dump.pin = Box(pin->mark());
    ledger.round = pin->mark().round();
    ledger.guard = Box(pin->guard());
    ledger.decaying = pin->decaying();
  }
  state->Reset(described.job->generation, ledger);
  const std::vector<Block>& blocks = state->weights().share().blocks;
  while (dump.first < blocks.size()) {
    GRADWIRE_LET(page, fleet.Call(shard, dump));
    if (page.As<wire::PageT>() == nullptr) return false;
    GRADWIRE_LET(next, TakeDumpPage(page.payload, dump.first, *state));
    dump.first = static_cast<std::uint32_t>(next);
  }
  const std::string& job = fleet.rpc().options().job;
  GRADWIRE_TRY(WriteJob(journal, pin ? job : DepositOf(job), *state, dump.pin.get()));
  return true;
}

Status DownloadDeposit(const FleetArguments& arguments, const wire::JobSpecT& spec,
                       std::span<const std::unique_ptr<Journal>> journals) {
  constexpr int kAttempts = 5;
  GRADWIRE_LET(options, OptionsOf(arguments));
  GRADWIRE_LET(deposits, DepositClient::Connect(options));
  GRADWIRE_LET(found, AwaitDeposit(deposits, spec, options.timeout));
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    GRADWIRE_LET(listing, deposits.Look());
    std::size_t shard = 0;
    for (; listing && shard < journals.size(); ++shard) {
      BlockingClient& client = deposits.client();
      GRADWIRE_LET(response, client.Run(Describe(client.rpc(), shard)));
      const auto* const described = response.As<wire::DescriptionT>();
      if (described == nullptr || described->epoch != listing->epochs[shard]) break;
      GRADWIRE_LET(copied, Download(client, shard, *described, nullptr, *journals[shard]));
      if (!copied) break;
    }
    if (shard < journals.size()) continue;
    if (!found.fresh) LogWarning("the backup has the buffers of round ", listing->round);
    return {};
  }
  return Error(StatusCode::kUnavailable, "the shards have no steady copy of the model's buffers. ",
               "Try again while a worker is training");
}

Status WriteBackup(const FleetArguments& arguments, FleetJob& job, wire::Mark mark,
                   const fs::path& folder) {
  GRADWIRE_LET(stores, OpenStores(ShardFolders(folder, job.shards().size()), /*read_only=*/false));
  std::vector<std::unique_ptr<Journal>> journals;
  for (std::size_t shard = 0; shard < stores.size(); ++shard) {
    GRADWIRE_LET(journal, Journal::Open(*stores[shard].store, PlaceIn(job.fleet(), shard), {}));
    journal->SetRevocations(job.shards()[shard].revocations);
    journals.push_back(std::move(journal));
  }
  if (job.spec().settings->deposits) GRADWIRE_TRY(DownloadDeposit(arguments, job.spec(), journals));
  for (std::size_t shard = 0; shard < stores.size(); ++shard) {
    const wire::DescriptionT& described = job.shards()[shard];
    GRADWIRE_LET(
        copied, Download(job.fleet(), shard, described, KeptAt(described, mark), *journals[shard]));
    if (copied) continue;
    return Error(StatusCode::kUnavailable, "newer checkpoints replaced that of round ",
                 mark.round(), " before it was copied. Pause the job, and try again");
  }
  return {};
}

struct StoredJob {
  std::unique_ptr<JobState> state;
  wire::HeadT head;
};

Result<StoredJob> ReadStored(const NamedStore& from, const std::string& job, wire::Place place,
                             ThreadPool& pool) {
  RecordStore records(*from.store);
  Result<wire::HeadT> head = ReadHead(records, job);
  GRADWIRE_TRY(head.status().Within(from.name));
  Result<RecoveredJob> recovered = RecoverJob(records, *head, place, UINT64_MAX, pool);
  GRADWIRE_TRY(recovered.status().Within(from.name));
  return StoredJob{std::move(recovered->state), std::move(*head)};
}

// Sends a shard its part, and commits it.
Status Send(BlockingClient& fleet, std::size_t shard, const JobState& state, wire::UploadT upload,
            ThreadPool& pool) {
  const auto call = [&](Message request) -> Status {
    GRADWIRE_LET(response, fleet.Call(shard, std::move(request)));
    if (response.As<wire::DoneT>() != nullptr) return {};
    return Error(StatusCode::kUnavailable, fleet.rpc().Name(shard), " restarted meanwhile");
  };
  const Slices slices = upload.kept ? state.weights().AllSlices() : state.ReplicaSlices();
  const std::uint64_t id = upload.uploader = upload.job->generation;
  upload.place = Box(PlaceIn(fleet, shard));
  upload.founders = Box(wire::Founders());
  upload.round = state.round();
  GRADWIRE_TRY(call(std::move(upload)));
  for (std::size_t first = 0; first < slices.size();) {
    Message page(wire::UploadPageT{.uploader = id, .first = static_cast<std::uint32_t>(first)},
                 ReadPage(slices, kPageBytes, first, state.stubs()));
    first += page.payload.size();
    GRADWIRE_TRY(call(std::move(page)));
  }
  return call(wire::CommitT{
      .uploader = id, .generation = id, .hash = HashSlices(slices, pool, state.stubs())});
}

// What all of a backup's directories have, in shard order.
Result<wire::ManifestT> ReadManifests(const std::vector<NamedStore>& stores) {
  wire::ManifestT first;
  for (std::size_t shard = 0; shard < stores.size(); ++shard) {
    RecordStore records(*stores[shard].store);
    Result<std::optional<wire::ManifestT>> read = ReadManifest(records);
    GRADWIRE_TRY(read.status().Within(stores[shard].name));
    const wire::ManifestT manifest = read->value_or(wire::ManifestT());
    if (shard == 0) first = manifest;
    if (std::ranges::count(manifest.jobs, false, IsDeposit) != 1 ||
        manifest.place->shard() != shard ||
        !std::ranges::is_permutation(manifest.jobs, first.jobs)) {
      return Error(StatusCode::kMismatch, stores[shard].name, " is not shard ", shard,
                   " of a backup");
    }
    if (manifest.place->shards() == stores.size()) continue;
    return Error(StatusCode::kMismatch, "the backup has ", manifest.place->shards(),
                 " shards, but --servers names ", stores.size(),
                 ". `gradwire reshard` can copy it to that many");
  }
  return first;
}

// The job gets a new run, so that it may take the place of one that was deleted. Its pin keeps its
// mark, by which the workers' saved states know it.
Status SendAll(const FleetArguments& arguments, BlockingClient& fleet,
               const std::vector<NamedStore>& stores, const wire::ManifestT& manifest,
               std::uint64_t& round) {
  const std::string job(JobOf(manifest.jobs[0]));
  Random ids(FreshSeed());
  const std::uint64_t run = ids.NextId();
  const std::uint64_t deposit = ids.NextId();
  GRADWIRE_LET(options, OptionsOf(arguments));
  GRADWIRE_LET(deposits, BlockingClient::Connect(options, /*deposit=*/true));
  ThreadPool pool(1);
  // Workers look for the job on shard 0.
  for (std::size_t shard = stores.size(); shard-- > 0;) {
    for (const wire::Revocation& each : manifest.revocations) {
      const wire::ControlT removal{
          .order = wire::Order::Remove, .rank = each.rank(), .until = each.until()};
      GRADWIRE_TRY(fleet.Call(shard, removal).status());
    }
    GRADWIRE_LET(stored, ReadStored(stores[shard], job, PlaceIn(fleet, shard), pool));
    const std::vector<wire::Kept> pins = PinsOf(stored.head);
    round = stored.state->round();
    if (pins.empty() || pins.back().mark().round() != round)
      return Error(StatusCode::kMismatch, stores[shard].name, " has trained since its backup");
    wire::UploadT upload;
    upload.purpose = wire::Purpose::Import;
    upload.job = Box(stored.state->spec());
    upload.job->run = upload.job->generation = run;
    upload.kept = Box(pins.back());
    GRADWIRE_TRY(Send(fleet, shard, *stored.state, upload, pool));
    if (manifest.jobs.size() == 1) continue;
    GRADWIRE_LET(part, ReadStored(stores[shard], DepositOf(job), PlaceIn(fleet, shard), pool));
    upload.purpose = wire::Purpose::Replace;
    upload.job = Box(part.state->spec());
    upload.job->run = run;
    upload.job->generation = deposit;
    upload.kept.reset();
    GRADWIRE_TRY(Send(*deposits, shard, *part.state, upload, pool));
  }
  return {};
}

}  // namespace

Status BackUp(const FleetArguments& arguments, const std::string& path,
              std::optional<std::uint64_t> round) {
  std::error_code error;
  const fs::path folder = (fs::absolute(path, error).lexically_normal() / "").parent_path();
  if (fs::exists(folder, error))
    return Error(StatusCode::kInvalidArgument, Quote(path), " exists. Name a new directory");
  GRADWIRE_LET(job, FleetJob::Find(arguments));
  GRADWIRE_LET(mark, round ? job.FindPin(*round) : job.Pin());
  const fs::path draft = Cat(folder.string(), ".partial-", std::hex, FreshSeed());
  Status written = WriteBackup(arguments, job, mark, draft);
  if (written.ok()) fs::rename(draft, folder, error);
  if (written.ok() && error)
    written = Error(StatusCode::kUnavailable, Quote(path), ": ", error.message());
  fs::remove_all(draft, error);
  GRADWIRE_TRY(written);
  std::cout << "wrote round " << mark.round() << " of " << job.label() << " to " << Quote(path)
            << '\n';
  return {};
}

Status Restore(const FleetArguments& arguments, const std::string& path) {
  GRADWIRE_LET(fleet, ConnectForControl(arguments));
  std::vector<std::string> folders = ShardFolders(path, fleet->shards());
  std::error_code error;
  if (!fs::exists(folders.back(), error) && fs::exists(folders[0], error)) {
    return Error(StatusCode::kMismatch, "the backup has fewer than the ", folders.size(),
                 " shards that --servers names. `gradwire reshard` can copy it to that many");
  }
  GRADWIRE_LET(stores, OpenStores(folders, /*read_only=*/true));
  GRADWIRE_LET(manifest, ReadManifests(stores));
  for (std::size_t shard = 0; shard < fleet->shards(); ++shard) {
    GRADWIRE_LET(response, fleet->Run(Describe(fleet->rpc(), shard)));
    if (response.As<wire::DescriptionT>() == nullptr) continue;
    return Error(StatusCode::kMismatch, "job ", Quote(arguments.job), " exists on ",
                 fleet->rpc().Name(shard), ". Choose another name, or delete it first");
  }
  std::uint64_t round = 0;
  if (const Status sent = SendAll(arguments, *fleet, stores, manifest, round); !sent.ok()) {
    return Error(sent.code(), sent.message(),
                 ". Delete the job if `gradwire status` shows it, and restore again");
  }
  std::cout << "restored job " << Quote(arguments.job) << " at round " << round << '\n';
  return {};
}

}  // namespace gradwire::cli
