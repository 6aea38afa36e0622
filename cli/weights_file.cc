// The export and import commands.

#include <algorithm>
#include <iostream>

#include "gradwire/base/log.h"
#include "gradwire/base/random.h"
#include "gradwire/cli/fleet.h"
#include "gradwire/cli/safetensors.h"
#include "gradwire/ps_worker/transfer.h"
#include "gradwire/schema/settings.h"

namespace gradwire::cli {
namespace {

constexpr int kAttempts = 5;

Result<std::vector<Transfer>> TransfersFor(Fleet& fleet, const NamedWeights& weights,
                                           const Slices& decay_momentum, ThreadPool& pool) {
  GRADWIRE_LET(shares, LayOut(weights.model, static_cast<std::uint32_t>(fleet.shards())));
  const Slices tensors = weights.model.Split(weights.values.span());
  const std::uint64_t id = Random(FreshSeed()).NextId();
  std::vector<Transfer> transfers;
  transfers.reserve(shares.size());
  for (Share& share : shares) {
    transfers.emplace_back(fleet.caller(), transfers.size(),
                           Replica(std::move(share), tensors, decay_momentum, pool), id);
  }
  return transfers;
}

// Shards never talk to each other, so each is pinned at whatever round it has reached. The deltas
// that take the earlier ones to the latest are fetched at once, before the shards forget them.
class Snapshot {
 public:
  Snapshot(Caller& caller, std::vector<Transfer>& transfers, std::vector<std::uint64_t> epochs)
      : caller_(caller), transfers_(transfers), epochs_(std::move(epochs)) {}

  [[nodiscard]] std::uint64_t round() const { return round_; }

  Task<> Take() {
    const auto open = [this](Transfer& t) { return t.Open(epochs_[t.shard()], /*observer=*/true); };
    const bool opened = co_await ForAll(transfers_, open);
    if (!opened) co_return false;
    for (const Transfer& transfer : transfers_) round_ = std::max(round_, transfer.pinned_round());
    const auto fetch = [this](Transfer& transfer) { return Fetch(transfer); };
    co_return co_await ForAll(transfers_, fetch);
  }

 private:
  Task<> Fetch(Transfer& transfer) {
    Message deltas = wire::OutcomeT();
    std::uint64_t reached = transfer.pinned_round();
    for (const Millis since = caller_.now(); reached < round_;) {
      // Shards that are training close a round soon after each other. Idle ones never will.
      if (caller_.now() - since > caller_.options().timeout) co_await caller_.Fail(Uneven());
      deltas = co_await transfer.DeltasSince(transfer.pinned_round());
      if (deltas.As<wire::OutcomeT>() == nullptr) break;
      reached = deltas.As<wire::OutcomeT>()->round;
      if (reached < round_) co_await caller_.Retry(transfer.shard(), caller_.now(), "");
    }
    const bool fetched = co_await transfer.Fetch();
    const auto* const outcome = deltas.As<wire::OutcomeT>();
    if (!fetched || outcome == nullptr) co_return false;
    if (transfer.pinned_round() < round_ && outcome->deltas.empty()) co_return false;
    const Status applied = transfer.replica().Apply(deltas, round_);
    if (!applied.ok()) co_await caller_.Fail(applied);
    co_return true;
  }

  Status Uneven() const {
    std::vector<std::string> rounds;
    for (const Transfer& transfer : transfers_) {
      rounds.push_back(
          Cat(caller_.Name(transfer.shard()), " is at round ", transfer.pinned_round()));
    }
    return Error(
        StatusCode::kMismatch, "the shards have no round in common: ", Join(rounds),
        ". Train one more round, which levels them, or raise --timeout if they are training");
  }

  Caller& caller_;
  std::vector<Transfer>& transfers_;
  std::vector<std::uint64_t> epochs_;
  std::uint64_t round_ = 0;
};

// The job, and its epoch on each shard.
Result<wire::JobSpecT> Survey(Fleet& fleet, std::vector<std::uint64_t>& epochs) {
  wire::JobSpecT spec;
  for (std::size_t shard = 0; shard < fleet.shards(); ++shard) {
    GRADWIRE_LET(response, fleet.Run(Describe(fleet.caller(), shard)));
    const auto* const description = response.As<wire::DescriptionT>();
    if (description == nullptr) return fleet.NoSuchJob(shard);
    if (shard == 0) spec = *description->job;
    if (description->job->generation != spec.generation) {
      return Error(StatusCode::kMismatch, fleet.caller().Name(shard), " and ",
                   fleet.caller().Name(0),
                   " hold different runs of the job. Let its workers finish starting or rewinding");
    }
    if (description->lost) {
      LogWarning(fleet.caller().Name(shard), " has lost the rounds after its last checkpoint");
    }
    epochs.push_back(description->epoch);
  }
  return spec;
}

// False if the job moved on in a way that calls for another attempt.
Result<bool> TryExport(Fleet& fleet, const std::string& path) {
  std::vector<std::uint64_t> epochs;
  GRADWIRE_LET(spec, Survey(fleet, epochs));
  GRADWIRE_LET(model, Model::FromWire(*spec.model));
  const NamedWeights weights{model, FloatBuffer(model.elements())};
  const bool decays = spec.settings && ReplicasDecay(*spec.settings);
  const FloatBuffer decay(decays ? model.elements() : 0);
  ThreadPool pool(1);
  GRADWIRE_LET(transfers,
               TransfersFor(fleet, weights, decays ? model.Split(decay.span()) : Slices(), pool));
  Snapshot snapshot(fleet.caller(), transfers, epochs);
  GRADWIRE_LET(taken, fleet.Run(snapshot.Take()));
  if (!taken) return false;

  const std::string& job = fleet.caller().options().job;
  const std::map<std::string, std::string> metadata = {
      {"format", "pt"}, {"gradwire.job", job}, {"gradwire.round", Cat(snapshot.round())}};
  GRADWIRE_TRY(WriteSafetensors(path, weights, metadata).Within(Quote(path)));
  std::cout << "wrote round " << snapshot.round() << " of job " << Quote(job) << " to "
            << Quote(path) << '\n';
  return true;
}

}  // namespace

Status Export(const FleetArguments& arguments, const std::string& path) {
  GRADWIRE_LET(fleet, Fleet::Connect(arguments));
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    GRADWIRE_LET(exported, TryExport(*fleet, path));
    if (exported) return {};
  }
  return Error(StatusCode::kUnavailable, "the shards restarted or moved on during each of ",
               kAttempts, " attempts. Nothing was written; try again");
}

Status Import(const FleetArguments& arguments, const std::string& path) {
  Result<NamedWeights> weights = ReadSafetensors(path);
  GRADWIRE_TRY(weights.status().Within(Quote(path)));
  GRADWIRE_LET(fleet, Fleet::Connect(arguments));
  ThreadPool pool(1);
  GRADWIRE_LET(transfers, TransfersFor(*fleet, *weights, {}, pool));

  wire::UploadT upload;
  upload.purpose = wire::Purpose::Import;
  upload.founders = Box(wire::Founders());
  upload.job = Box(wire::JobSpecT());
  upload.job->run = upload.job->generation = Random(FreshSeed()).NextId();
  upload.job->model = Box(weights->model.ToWire());
  const auto stage = [&](Transfer& transfer) { return transfer.Stage(upload); };
  const auto commit = [&](Transfer& transfer) { return transfer.Commit(upload.job->generation); };
  GRADWIRE_LET(staged, fleet->Run(ForAll(transfers, stage)));
  if (!staged) return Error(StatusCode::kUnavailable, "a shard restarted meanwhile. Import again");
  GRADWIRE_LET(committed, fleet->Run(ForAll(transfers, commit)));
  if (!committed) {
    return Error(StatusCode::kUnavailable,
                 "a shard restarted meanwhile, so only some have the job. ",
                 "Delete it and import again");
  }
  std::cout << "created job " << Quote(arguments.job) << " with " << weights->model.elements()
            << " weights\n";
  return {};
}

}  // namespace gradwire::cli
