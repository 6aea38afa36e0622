#include "gradwire/ps_worker/session/rank_session.h"

#include <algorithm>

#include "gradwire/base/log.h"
#include "gradwire/schema/settings.h"

namespace gradwire {
namespace {

// One that the worker relies on and that a shard of the first release would silently ignore.
std::string_view LaterFeatureOf(const WorkerConfig& config) {
  const wire::SettingsT& s = config.settings;
  if (config.part || config.pace || config.weight != 1) return "islands or unequal workers";
  if (s.screening != wire::Screening::Faults) return "screening";
  if (s.plan != wire::Plan::Sparse) return R"(any plan but "sparse")";
  return s.fragments > 1 || s.guard > 1 || s.traffic != 1 ? "fragments, guard or traffic" : "";
}

}  // namespace

std::unique_ptr<RankSession> RankSession::Create(WorkerConfig config, Model model,
                                                 const std::vector<Parameter>& parameters,
                                                 std::uint64_t seed) {
  Random ids(seed);
  RpcOptions options = RpcOptions::For(config.servers, config.job, config.token);
  options.worker = {ids.NextId(), config.rank};
  if (config.part) options.part.emplace(config.part->index, config.part->count);
  options.timeout = config.timeout;
  options.round_timeout = config.round_timeout;
  return std::unique_ptr<RankSession>(new RankSession(
      std::move(config), std::move(model), parameters, std::make_unique<RpcClient>(options), ids));
}

RankSession::RankSession(WorkerConfig config, Model model, const std::vector<Parameter>& parameters,
                         std::unique_ptr<RpcClient> rpc, Random ids)
    : Session(config, std::move(model), parameters, *rpc,
              {config.world_size, static_cast<std::uint32_t>(config.timeout.count())}),
      config_(std::move(config)),
      own_rpc_(std::move(rpc)),
      ids_(ids) {}

bool RankSession::holds_weights() const { return ShardsHoldWeights(config_.settings); }

// The parts of a rank must come to the same one, however many attempts each has made.
std::uint64_t RankSession::NewGeneration(std::uint64_t replaced) {
  return config_.part ? ids_.Fork(replaced).NextId() : ids_.NextId();
}

Status RankSession::RequireRevision(std::string_view feature) const {
  for (const ShardLink& link : links_) {
    if (link.welcome()->revision >= kProtocolRevision) continue;
    return Error(StatusCode::kMismatch, rpc_.Name(link.shard()), " runs an earlier release, which ",
                 "does not know ", feature,
                 ". Upgrade the shards first, and delete the job if this attempt created it");
  }
  return {};
}

Task<> RankSession::Join(JoinOptions options) {
  allow_stale_ = options.allow_stale;
  hello_.any_lookahead = options.any_lookahead;
  // Shard 0 goes first, so that it alone decides between two processes with one rank.
  Search search{.first_alone = true, .may_create = [this] { return config_.rank == 0; }};
  search.run = [this] { return NewGeneration(0); };
  search.create = [this] {
    std::vector<std::uint64_t> replaces;
    replaces.reserve(links_.size());
    for (const ShardLink& link : links_) replaces.push_back(link.generation());
    return Seed(wire::Purpose::Create, NewGeneration(0), std::move(replaces));
  };
  search.obstacle = [this](const std::string& shard, bool trained) {
    return trained
               ? Cat("job ", Quote(config_.job), " is missing or is another run on ", shard,
                     ", and no running worker has re-seeded it. Give that shard its data back, ",
                     R"(or set if_exists to "replace")")
               : Cat("rank 0 has not created job ", Quote(config_.job), " on ", shard,
                     ". Start it with the same servers and job name");
  };
  co_await Find(config_.if_exists, search);
  if (const std::string_view feature = LaterFeatureOf(config_); !feature.empty()) {
    const Status known = RequireRevision(feature);
    if (!known.ok()) co_await rpc_.Fail(known);
  }
  if (hello_.any_lookahead)
    hello_.job->settings->lookahead = config_.settings.lookahead = links_[0].welcome()->lookahead;
  const auto download = [](ShardLink& link) { return link.Download(); };
  co_await ForAll(links_, download);
  const bool overwritten = std::ranges::any_of(
      links_, [](const ShardLink& link) { return link.transfer().dense_bytes_received() > 0; });
  if (config_.rank == 0 && overwritten && links_[0].welcome()->untrained) {
    LogWarning("job ", Quote(config_.job),
               " has the first weights of an earlier attempt, and they ",
               R"(replace this model's. To start from this model's, set if_exists to "replace")");
  }
  FollowShards();
  co_await LookForLaggards();
  Align(round_);
  if (!links_[0].welcome()->untrained && config_.is_first_part()) {
    LogInfo("rank ", config_.rank, " joins job ", Quote(config_.job), " at round ", round_,
            holds_weights() && laggard_.ok() ? ", with the job's weights" : "");
  }
  co_return true;
}

// Shards that train together stay within a round or two of each other. One that is still far
// behind on a second look is an old copy, and no worker is left that could have re-seeded it.
Task<> RankSession::LookForLaggards() {
  laggard_ = {};
  const std::uint64_t slack = config_.settings.max_staleness + 2;
  for (ShardLink& link : links_) {
    if (link.replica().round() + slack < round_) co_await link.Probe();
    const std::uint64_t round = link.replica().round();
    const bool behind = link.welcome()->behind && round == link.welcome()->round;
    if (round + slack >= round_ && !behind) continue;
    const std::string gap =
        Cat(rpc_.Name(link.shard()), " is at round ", round, " of job ", Quote(config_.job),
            behind ? ", of which a worker had seen later ones"
                   : Cat(" and another shard at round ", round_),
            ", so its part of the model is out of date");
    LogWarning(gap);
    if (!allow_stale_) {
      laggard_ = Error(StatusCode::kMismatch, gap, ". Restore all shards from one time, load the ",
                       "workers' saved states before the first step, or set allow_stale to go on");
    }
  }
  FollowShards();
  co_return true;
}

void RankSession::FollowShards() {
  for (const ShardLink& link : links_) round_ = std::max(round_, link.replica().round());
}

bool RankSession::GenerationsAgree() const {
  return std::ranges::all_of(
      links_, [&](const ShardLink& link) { return link.generation() == links_[0].generation(); });
}

// A shard that has answered may then lose its state, and the worker that another shard's round is
// waiting for may be a newcomer that cannot start until someone has re-seeded the first. So during
// a long wait the shards that have answered are still watched. One of them may also be waiting for
// this worker, which has followed another shard past that round.
Task<> RankSession::AwaitRounds(std::function<Task<>(ShardLink&)> start) {
  std::size_t unfinished = links_.size();
  const auto watch = [&](ShardLink& link) { return Watch(link, start(link), unfinished); };
  co_return co_await ForAll(links_, watch);
}

Task<> RankSession::Watch(ShardLink& link, Task<> task, std::size_t& unfinished) {
  co_await task;
  if (--unfinished == 0) rpc_.WakeIdle();
  while (unfinished > 0) {
    co_await rpc_.Idle(link.shard(), ShardLink::kProbeInterval);
    if (unfinished > 0) co_await link.Probe();
    const std::uint64_t reached = std::max(round_, links_[0].replica().round());
    if (unfinished > 0) co_await link.PassUntil(reached);
  }
  co_return true;
}

Task<> RankSession::Exchange(std::function<Task<>(ShardLink&)> push) {
  if (!GenerationsAgree()) {
    co_await rpc_.Fail(Error(StatusCode::kMismatch, "a rewind of job ", Quote(config_.job),
                             " was cut short, so its shards differ. Restart all workers with ",
                             R"(if_exists="resume" and load their saved states again)"));
  }
  has_pushed_ = true;
  in_round_ = true;
  co_await AwaitRounds(std::move(push));
  in_round_ = false;
  for (auto& [epoch, deltas] : applied_) ++deltas;
  const bool stays = in_step() && applied_ == DeltasApplied() && !links_[0].outdated();
  in_step_at_ = stays ? std::optional(round_ + 1) : std::nullopt;
  last_in_step_ = in_step_at_.value_or(last_in_step_);
  ++round_;
  FollowShards();
  co_return true;
}

Task<> RankSession::Gather(wire::ContributeT contribute, Frames& frames) {
  contribute.number = ++contributions_;
  contribute.weight = config_.weight;
  const auto gather = [&](ShardLink& link) {
    return link.shard() == 0 ? link.Gather(contribute, frames) : link.Drain();
  };
  co_await AwaitRounds(gather);
  FollowShards();
  co_return true;
}

Task<> RankSession::Drain() {
  const auto drain = [](ShardLink& link) { return link.Drain(); };
  co_await AwaitRounds(drain);
  FollowShards();
  co_return true;
}

Task<> RankSession::Sync() {
  co_await Drain();
  // A shard with stubs may be unable to confirm the replica, which only deltas have written to.
  const auto download = [](ShardLink& link) {
    return link.has_stubs() && link.transfer().intact() ? link.Probe() : link.Download();
  };
  const bool untouched = co_await ForAll(links_, download);
  FollowShards();
  co_return untouched;
}

Task<> RankSession::AwaitWeights() {
  if (std::ranges::none_of(links_, &ShardLink::has_stubs)) co_return true;
  const auto await = [this](ShardLink& link) { return link.AwaitWeights(config_.uploads_frozen); };
  co_await ForAll(links_, await);
  FollowShards();
  co_return true;
}

Task<> RankSession::Pin(ShardLink& link) {
  const std::string obstacle = co_await link.Pin(round_);
  if (obstacle.empty()) co_return true;
  if (config_.embedded && std::exchange(warned_of_pins_, true)) co_return false;
  LogWarning(rpc_.Name(link.shard()), " cannot pin round ", round_, ": ", obstacle,
             ". A run resumed from there will start without the shard's residual");
  co_return false;
}

Task<> RankSession::Checkpoint() {
  co_await Drain();
  co_await AwaitWeights();
  const auto pin = [this](ShardLink& link) { return Pin(link); };
  const bool pinned = co_await ForAll(links_, pin);
  FollowShards();
  co_return pinned;
}

Task<> RankSession::Leave(bool finished, bool interrupted) {
  if (finished) co_await Drain();
  co_return co_await LeaveShards(finished, interrupted);
}

RankSession::Counts RankSession::DeltasApplied() const {
  Counts counts;
  counts.reserve(links_.size());
  for (const ShardLink& link : links_)
    counts.push_back({link.welcome()->epoch, link.replica().applied()});
  return counts;
}

void RankSession::Align(std::uint64_t round) {
  if (holds_weights()) return;
  for (ShardLink& link : links_) link.transfer().replica().set_round(round);
  in_step_at_ = last_in_step_ = round_ = round;
  applied_ = DeltasApplied();
}

bool RankSession::TakeContinuity() {
  bool unbroken = continuity_.size() == links_.size();
  continuity_.resize(links_.size());
  for (const ShardLink& link : links_) {
    const auto [epoch, round] =
        std::exchange(continuity_[link.shard()], {link.welcome()->epoch, link.replica().round()});
    unbroken = unbroken && epoch == link.welcome()->epoch && link.replica().round() <= round + 1;
  }
  return unbroken;
}

void RankSession::DistrustWeights() {
  for (ShardLink& link : links_) link.transfer().Disown();
}

Task<wire::RulingT> RankSession::Vote(wire::Mark saved) {
  const bool force = config_.if_exists == wire::IfExists::Resume;
  const wire::RulingT ruling = co_await links_[0].Vote(saved, force);
  if (ruling.rewind) laggard_ = {};
  co_return ruling;
}

Task<std::uint64_t> RankSession::Rewind(wire::Mark saved) {
  const std::uint64_t generation = NewGeneration(links_[0].generation());
  const auto rewind = [&](ShardLink& link) { return link.Rewind(saved, generation); };
  // The other ranks watch shard 0, so it goes last.
  auto others = std::span(links_).subspan(1);
  const bool others_exact = co_await ForAll(others, rewind);
  const bool first_exact = co_await rewind(links_[0]);
  if (others_exact && first_exact && round_ == saved.round()) co_return generation;
  LogWarning("job ", Quote(config_.job), " goes from round ", round_, " to the saved round ",
             saved.round(),
             others_exact && first_exact
                 ? ", with the shards' own state of that round"
                 : ", from this rank's saved weights, as the shards have not pinned that round");
  co_return generation;
}

Task<> RankSession::Enter(std::uint64_t generation, std::uint64_t round) {
  const auto enter = [generation](ShardLink& link) { return link.Enter(generation); };
  co_await ForAll(links_, enter);
  round_ = round;
  Align(round_);
  FollowShards();
  co_return true;
}

}  // namespace gradwire
