#include <filesystem>
#include <iostream>

#include "gradwire/base/random.h"
#include "gradwire/cli/connect.h"
#include "gradwire/cli/stores.h"
#include "gradwire/ps_server/journal/job_name.h"
#include "gradwire/ps_worker/session/transfer.h"

namespace gradwire::cli {
namespace {

namespace fs = std::filesystem;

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
  upload.place = Box(wire::Place(shard, fleet.shards()));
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
    GRADWIRE_LET(stored, ReadStored(stores[shard], job, wire::Place(shard, fleet.shards()), pool));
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
    GRADWIRE_LET(
        part, ReadStored(stores[shard], DepositOf(job), wire::Place(shard, fleet.shards()), pool));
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

Status Restore(const FleetArguments& arguments, const std::string& path) {
  GRADWIRE_LET(fleet, ConnectForControl(arguments));
  std::vector<std::string> folders = ShardFolders(path, fleet->shards());
  std::error_code error;
  if (!fs::exists(folders[0], error))
    return Error(StatusCode::kNotFound, "there is no backup in ", Quote(path));
  if (!fs::exists(folders.back(), error)) {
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
