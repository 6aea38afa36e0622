#include <algorithm>
#include <iostream>

#include "gradwire/base/log.h"
#include "gradwire/cli/connect.h"
#include "gradwire/cli/fresh_deposit.h"
#include "gradwire/cli/safetensors.h"
#include "gradwire/ps_worker/session/deposit_client.h"
#include "gradwire/ps_worker/session/transfer.h"
#include "gradwire/schema/settings.h"

namespace gradwire::cli {
namespace {

constexpr int kAttempts = 5;

// Shards never talk to each other, so each is pinned at whatever round it has reached. The deltas
// that take the earlier ones to the latest are fetched at once, before the shards forget them.
class Snapshot {
 public:
  Snapshot(RpcClient& rpc, std::vector<Transfer>& transfers, std::vector<std::uint64_t> epochs)
      : rpc_(rpc), transfers_(transfers), epochs_(std::move(epochs)) {}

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
    for (const Millis since = rpc_.now(); reached < round_;) {
      // Shards that are training close a round soon after each other. Idle ones never will.
      if (rpc_.Waited(since) > rpc_.options().timeout) co_await rpc_.Fail(Uneven());
      deltas = co_await transfer.DeltasSince(transfer.pinned_round());
      if (deltas.As<wire::OutcomeT>() == nullptr) break;
      reached = deltas.As<wire::OutcomeT>()->round;
      if (reached < round_) co_await rpc_.Retry(transfer.shard(), rpc_.now(), "");
    }
    const bool fetched = co_await transfer.Fetch();
    const auto* const outcome = deltas.As<wire::OutcomeT>();
    if (!fetched || outcome == nullptr) co_return false;
    if (transfer.pinned_round() < round_ && outcome->deltas.empty()) co_return false;
    const Status applied = transfer.replica().Apply(deltas, round_);
    if (!applied.ok()) co_await rpc_.Fail(applied);
    co_return true;
  }

  Status Uneven() const {
    std::vector<std::string> rounds;
    rounds.reserve(transfers_.size());
    for (const Transfer& transfer : transfers_) {
      rounds.push_back(Cat(rpc_.Name(transfer.shard()), " is at round ", transfer.pinned_round()));
    }
    return Error(StatusCode::kMismatch, "the shards have no round in common: ", Join(rounds),
                 ". Raise --timeout if they are training. Otherwise one more round levels them, "
                 "which needs allow_stale if one is an old copy");
  }

  RpcClient& rpc_;
  std::vector<Transfer>& transfers_;
  std::vector<std::uint64_t> epochs_;
  std::uint64_t round_ = 0;
};

// The job, its epoch on each shard, and the round of shard 0.
Result<wire::JobSpecT> Survey(BlockingClient& fleet, std::vector<std::uint64_t>& epochs,
                              std::uint64_t& first_round) {
  wire::JobSpecT spec;
  for (std::size_t shard = 0; shard < fleet.shards(); ++shard) {
    GRADWIRE_LET(response, fleet.Run(Describe(fleet.rpc(), shard)));
    const auto* const description = response.As<wire::DescriptionT>();
    if (description == nullptr) return fleet.NoSuchJob(shard);
    if (shard == 0) spec = *description->job;
    if (shard == 0) first_round = description->round;
    if (description->job->generation != spec.generation) {
      return Error(StatusCode::kMismatch, fleet.rpc().Name(shard), " and ", fleet.rpc().Name(0),
                   " hold different runs of the job. Let its workers finish starting or rewinding, "
                   "or restore all shards from one time");
    }
    if (description->lost) {
      LogWarning(fleet.rpc().Name(shard), " has lost the rounds after its last checkpoint");
    }
    epochs.push_back(description->epoch);
  }
  return spec;
}

// The round of the weights that it has put into `file`, or nothing if the job moved on.
Result<std::optional<std::uint64_t>> ReadShards(BlockingClient& fleet, const wire::JobSpecT& spec,
                                                std::vector<std::uint64_t> epochs,
                                                ModelFile& file) {
  const Model& model = file.model;
  const bool decays = spec.settings && ReplicasDecay(*spec.settings);
  const FloatBuffer decay(decays ? model.elements() : 0);
  ThreadPool pool(1);
  GRADWIRE_LET(transfers,
               TransfersOf(fleet.rpc(), FreshSeed(), model, model.Split(file.values.span()),
                           decays ? model.Split(decay.span()) : Slices(), pool));
  Snapshot snapshot(fleet.rpc(), transfers, std::move(epochs));
  GRADWIRE_LET(taken, fleet.Run(snapshot.Take()));
  for (const Transfer& transfer : transfers) {
    for (const auto& [block, stub] : transfer.left_out())
      file.left_out.insert(model.tensors()[transfer.replica().share().blocks[block].tensor].name);
  }
  return taken ? std::optional(snapshot.round()) : std::nullopt;
}

// Puts the extras into `file`, and the weights if the workers hold them. Returns as ReadShards.
Result<std::optional<std::uint64_t>> ReadDeposit(const ClientOptions& options,
                                                 const wire::JobSpecT& spec, bool allow_stale,
                                                 ModelFile& file) {
  GRADWIRE_LET(deposits, DepositClient::Connect(options));
  GRADWIRE_LET(found, AwaitDeposit(deposits, spec, options.timeout));
  const std::optional<DepositClient::Listing>& listing = found.listing;
  if (!listing && !spec.settings) return std::optional<std::uint64_t>(0);
  if (!listing) {
    return Error(StatusCode::kNotFound, "only the job's workers have all of its model, and the ",
                 "shards have no copy from any. Export while one is running");
  }
  std::vector<Parameter> weights;
  if (spec.settings && !ShardsHoldWeights(*spec.settings)) {
    const Slices values = file.model.Split(file.values.span());
    for (const TensorSpec& tensor : file.model.tensors()) {
      weights.push_back({tensor.name, tensor.shape, values[weights.size()]});
    }
  }
  GRADWIRE_LET(extras, deposits.Fetch(*listing, weights));
  if (!extras) return std::optional<std::uint64_t>();
  file.extras = std::move(*extras);
  if (!found.fresh && !(weights.empty() && file.extras.buffers.empty())) {
    const std::string age =
        Cat("no worker has shared its ", weights.empty() ? "buffers" : "weights", " since round ",
            listing->round, ", and the job has moved on");
    if (!allow_stale) {
      return Error(StatusCode::kUnavailable, age, ". If its workers are busy, raise --timeout. To ",
                   "export the old ones, add --allow-stale");
    }
    LogWarning(age);
  }
  return std::optional(listing->round);
}

// False if the job moved on in a way that calls for another attempt.
Result<bool> TryExport(const ClientOptions& options, const std::string& path, bool allow_stale) {
  GRADWIRE_LET(fleet, BlockingClient::Connect(options));
  std::vector<std::uint64_t> epochs;
  std::uint64_t first_round = 0;
  GRADWIRE_LET(spec, Survey(*fleet, epochs, first_round));
  const bool on_shards = !spec.settings || ShardsHoldWeights(*spec.settings);
  const bool deposits = !spec.settings || spec.settings->deposits;
  if (!on_shards && !deposits) {
    return Error(StatusCode::kInvalidArgument, "job ", Quote(options.job), " only averages ",
                 "gradients, as the DDP hook does, so save its model from the trainer");
  }
  GRADWIRE_LET(model, Model::FromWire(*spec.model));
  ModelFile file{model, FloatBuffer(model.elements())};
  using Round = Result<std::optional<std::uint64_t>>;
  GRADWIRE_LET(deposited, deposits ? ReadDeposit(options, spec, allow_stale, file)
                                   : Round(std::optional(first_round)));
  if (!deposited) return false;
  if (!spec.extras.empty()) {
    GRADWIRE_LET(extras, UnpackExtras(spec.extras));
    file.extras = std::move(extras);
  }
  GRADWIRE_LET(round, on_shards ? ReadShards(*fleet, spec, epochs, file) : Round(deposited));
  if (!round) return false;

  std::map<std::string, std::string> metadata = {
      {"format", "pt"}, {"gradwire.job", options.job}, {"gradwire.round", Cat(*round)}};
  if (!file.extras.buffers.empty()) metadata["gradwire.buffers_round"] = Cat(*deposited);
  GRADWIRE_TRY(WriteSafetensors(path, file, metadata).Within(Quote(path)));
  std::cout << "wrote round " << *round << " of job " << Quote(options.job) << " to " << Quote(path)
            << '\n';
  if (file.left_out.empty()) return true;
  LogWarning(
      "it lacks ", file.left_out.size(), " frozen parameters that never left the workers, ",
      "such as ", Quote(*file.left_out.begin()), ". Load it over the model that they began ",
      "with, using strict=False, or first let a worker with share_frozen=True join and close");
  return true;
}

}  // namespace

Status Export(const FleetArguments& arguments, const std::string& path, bool allow_stale) {
  GRADWIRE_LET(options, OptionsOf(arguments));
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    GRADWIRE_LET(exported, TryExport(options, path, allow_stale));
    if (exported) return {};
  }
  return Error(StatusCode::kUnavailable, "the shards restarted or moved on during each of ",
               kAttempts, " attempts. Nothing was written; try again");
}

}  // namespace gradwire::cli
