#include "gradwire/ps_worker/worker_core.h"

#include <algorithm>

#include "gradwire/base/log.h"
#include "gradwire/ps_worker/config/codec_options.h"
#include "gradwire/ps_worker/config/parameters.h"
#include "gradwire/ps_worker/device/device_arrays.h"
#include "gradwire/schema/settings.h"

namespace gradwire {
namespace {

RpcOptions RpcOptionsOf(const WorkerConfig& config, std::uint64_t incarnation) {
  RpcOptions options = RpcOptions::For(config.servers, config.job, config.token);
  options.worker = {incarnation, config.rank};
  options.timeout = config.timeout;
  options.round_timeout = config.round_timeout;
  return options;
}

std::uint32_t WireMillis(Millis duration) { return static_cast<std::uint32_t>(duration.count()); }

Slices ByTensor(const std::vector<Parameter>& parameters, const Model& model) {
  Slices slices(parameters.size());
  for (const Parameter& each : parameters) slices[model.Find(each.name)] = each.values;
  return slices;
}

}  // namespace

Result<std::unique_ptr<WorkerCore>> WorkerCore::Create(WorkerConfig config,
                                                       const std::vector<Parameter>& parameters,
                                                       std::uint64_t seed) {
  const bool needs_values = ShardsHoldWeights(config.settings) || config.settings.deposits;
  GRADWIRE_LET(model, ModelOf(parameters, needs_values));
  GRADWIRE_TRY(BindLayers(parameters, model, config.settings));
  GRADWIRE_LET(shares, LayOut(model, static_cast<std::uint32_t>(config.servers.size())));
  std::unique_ptr<DeviceModel> device;
  if (config.device) {
    if (const std::string obstacle = PushEncoder::DeviceObstacle(config.settings);
        !obstacle.empty()) {
      return Error(StatusCode::kInvalidArgument, obstacle,
                   " has no GPU kernel. Give the worker arrays on the host");
    }
    const bool has_values = needs_values || ModelOf(parameters, /*needs_values=*/true).ok();
    GRADWIRE_LET(opened, DeviceModel::Open(*config.device, config.settings, model, shares,
                                           has_values ? ByTensor(parameters, model) : Slices()));
    device = std::move(opened);
  }
  std::unique_ptr<WorkerCore> core(new WorkerCore(
      std::move(config), std::move(model), std::move(shares), parameters, std::move(device), seed));
  if (core->device_) GRADWIRE_TRY(core->device_->Publish());
  return core;
}

WorkerCore::WorkerCore(WorkerConfig config, Model model, std::vector<Share> shares,
                       const std::vector<Parameter>& parameters,
                       std::unique_ptr<DeviceModel> device, std::uint64_t seed)
    : config_(std::move(config)),
      model_(std::move(model)),
      device_(std::move(device)),
      ids_(seed),
      pool_(config_.threads),
      rpc_(RpcOptionsOf(config_, ids_.NextId())),
      parameters_(ByTensor(parameters, model_)),
      replica_buffer_(IsDgc(config_.settings) || device_ ? 0 : model_.elements()),
      decay_buffer_(ReplicasDecay(config_.settings) ? model_.elements() : 0),
      encoder_(config_.settings, model_, shares, config_.seed, pool_, device_.get()) {
  hello_.worker = Box(rpc_.options().worker);
  hello_.job = Box(wire::JobSpecT());
  hello_.job->model = Box(model_.ToWire());
  hello_.job->settings = Box(config_.settings);
  hello_.founders = Box(wire::Founders(config_.world_size, WireMillis(config_.timeout)));
  hello_.lease_ms = WireMillis(config_.lease);

  for (const Parameter& each : parameters) tensor_of_parameter_.push_back(model_.Find(each.name));
  if (device_) {
    parameters_ = device_->parameters() ? device_->parameters()->host() : Slices(parameters.size());
    replica_ = device_->replica().host();
  } else {
    replica_ = IsDgc(config_.settings) ? parameters_ : model_.Split(replica_buffer_.span());
  }
  if (config_.settings.recipe == wire::Recipe::Delta) {
    local_.emplace(config_.settings, model_,
                   device_ ? LocalArraysOnDevice(*device_, encoder_.memory_on_device())
                           : LocalArraysOnHost(model_, AllBlocks(shares), parameters_, replica_,
                                               encoder_.memory(), config_.threads));
  }
  if (ReplicasDecay(config_.settings)) decay_momentum_ = model_.Split(decay_buffer_.span());
  if (ShardsHoldWeights(config_.settings)) {
    Edits::Arrays arrays{parameters_, replica_, {}, std::vector<Slices>(local_ ? 2 : 1)};
    for (std::size_t t = 0; t < parameters_.size(); ++t) {
      arrays.unsent[0].push_back(encoder_.memory().accumulator(t));
      if (!local_) continue;
      arrays.anchor.push_back(local_->anchor(t));
      arrays.unsent[1].push_back(local_->pending(t));
    }
    edits_.emplace(shares, std::move(arrays), device_.get(), config_.threads);
  }
  links_.reserve(shares.size());
  for (Share& share : shares) {
    links_.emplace_back(rpc_, links_.size(),
                        ShardsHoldWeights(config_.settings)
                            ? Replica(std::move(share), replica_, decay_momentum_, pool_)
                            : Replica::OfGradients(std::move(share), replica_, pool_),
                        hello_);
    if (device_) links_.back().transfer().replica().LogTo(device_->changes());
    if (edits_) links_.back().transfer().replica().LogTo(edits_->log());
  }
}

std::vector<Parameter> WorkerCore::HostParameters() const {
  std::vector<Parameter> parameters;
  parameters.reserve(parameters_.size());
  for (const std::size_t t : tensor_of_parameter_) {
    parameters.push_back({model_.tensors()[t].name, model_.tensors()[t].shape, parameters_[t]});
  }
  return parameters;
}

// Nothing is committed until every shard has accepted its part.
Task<> WorkerCore::Seed(wire::Purpose purpose, std::vector<std::uint64_t> replaces) {
  const std::uint64_t run = ids_.NextId();
  const auto stage = [&](ShardLink& link) {
    wire::UploadT upload = link.NewUpload(purpose, run, run);
    upload.replaces = replaces[link.shard()];
    return link.transfer().Stage(std::move(upload));
  };
  const auto commit = [&](ShardLink& link) { return link.transfer().Commit(run); };
  const bool staged = co_await ForAll(links_, stage);
  if (!staged) co_return false;
  co_return co_await ForAll(links_, commit);
}

Task<> WorkerCore::Replace() {
  for (const Millis since = rpc_.now();;) {
    std::vector<std::uint64_t> replaces;
    for (ShardLink& link : links_) {
      const Message response = co_await Describe(rpc_, link.shard());
      const auto* const description = response.As<wire::DescriptionT>();
      replaces.push_back(description == nullptr ? 0 : description->job->generation);
    }
    const bool seeded = co_await Seed(wire::Purpose::Replace, std::move(replaces));
    if (seeded) co_return true;
    co_await rpc_.Retry(0, since, "another process keeps replacing the job");
  }
}

Task<> WorkerCore::Join(JoinOptions options) {
  allow_stale_ = options.allow_stale;
  hello_.any_lookahead = options.any_lookahead;
  wire::IfExists if_exists = config_.if_exists;
  if (config_.rank == 0 && if_exists == wire::IfExists::Replace) {
    co_await Replace();
    if_exists = wire::IfExists::Join;
  }
  const auto greet = [&](ShardLink& link) { return link.Introduce(if_exists); };
  for (const Millis since = rpc_.now();;) {
    // Shard 0 goes first, so that it alone decides between two processes with one rank.
    co_await links_[0].Introduce(if_exists);
    auto others = std::span(links_).subspan(1);
    co_await ForAll(others, greet);

    const auto odd = std::find_if(links_.begin(), links_.end(), [&](const ShardLink& link) {
      return !link.welcome() || link.welcome()->run != links_[0].welcome()->run;
    });
    if (odd == links_.end()) break;
    const bool trained = std::any_of(links_.begin(), links_.end(), [](const ShardLink& link) {
      return link.welcome() && !link.welcome()->untrained;
    });
    if (config_.rank == 0 && !trained) {
      if (if_exists == wire::IfExists::Resume) {
        LogWarning("the shards have no job ", Quote(config_.job), " to resume, so it is created");
      }
      std::vector<std::uint64_t> replaces;
      replaces.reserve(links_.size());
      for (const ShardLink& link : links_) replaces.push_back(link.generation());
      co_await Seed(wire::Purpose::Create, std::move(replaces));
    }
    const std::string reason =
        trained ? Cat("job ", Quote(config_.job), " is missing or is another run on ",
                      rpc_.Name(odd->shard()), ", and no running worker has re-seeded it. Give ",
                      R"(that shard its data back, or set if_exists to "replace")")
                : Cat("rank 0 has not created job ", Quote(config_.job), " on ",
                      rpc_.Name(odd->shard()), ". Start it with the same servers and job name");
    co_await rpc_.Retry(0, since, reason);
  }
  if (hello_.any_lookahead)
    hello_.job->settings->lookahead = config_.settings.lookahead = links_[0].welcome()->lookahead;
  const auto download = [](ShardLink& link) { return link.Download(); };
  co_await ForAll(links_, download);
  const bool overwritten = std::any_of(links_.begin(), links_.end(), [](const ShardLink& link) {
    return link.transfer().dense_bytes_received() > 0;
  });
  if (config_.rank == 0 && overwritten && links_[0].welcome()->untrained) {
    LogWarning("job ", Quote(config_.job),
               " has the first weights of an earlier attempt, and they ",
               R"(replace this model's. To start from this model's, set if_exists to "replace")");
  }
  FollowShards();
  co_await LookForLaggards();
  if (local_) local_->Restart();
  Align(round_);
  if (!links_[0].welcome()->untrained) {
    LogInfo("rank ", config_.rank, " joins job ", Quote(config_.job), " at round ", round_,
            ShardsHoldWeights(config_.settings) && laggard_.ok() ? ", with the job's weights" : "");
  }
  co_return true;
}

// Shards that train together stay within a round or two of each other. One that is still far
// behind on a second look is an old copy, and no worker is left that could have re-seeded it.
Task<> WorkerCore::LookForLaggards() {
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

void WorkerCore::FollowShards() {
  for (const ShardLink& link : links_) round_ = std::max(round_, link.replica().round());
}

bool WorkerCore::GenerationsAgree() const {
  return std::all_of(links_.begin(), links_.end(), [&](const ShardLink& link) {
    return link.generation() == links_[0].generation();
  });
}

void WorkerCore::Attach(wire::ReportT report) {
  report.resends = rpc_.resends();
  report.residual_norm = encoder_.memory().RecentNorm();
  for (ShardLink& link : links_) link.Attach(report);
}

// A shard that has answered may then lose its state, and the worker that another shard's round is
// waiting for may be a newcomer that cannot start until someone has re-seeded the first. So during
// a long wait the shards that have answered are still watched.
Task<> WorkerCore::AwaitRounds(std::function<Task<>(ShardLink&)> start) {
  std::size_t unfinished = links_.size();
  const auto watch = [&](ShardLink& link) { return Watch(link, start(link), unfinished); };
  co_return co_await ForAll(links_, watch);
}

Task<> WorkerCore::Watch(ShardLink& link, Task<> task, std::size_t& unfinished) {
  constexpr Millis kProbeInterval{2000};
  co_await task;
  if (--unfinished == 0) rpc_.WakeIdle();
  while (unfinished > 0) {
    co_await rpc_.Idle(link.shard(), kProbeInterval);
    if (unfinished > 0) co_await link.Probe();
  }
  co_return true;
}

Task<> WorkerCore::Push(ShardLink& link) {
  const Share& share = link.replica().share();
  Frames update = prepared_.hyper ? encoder_.UpdateFor(share) : Frames();
  if (!prepared_edits_.empty() && !prepared_edits_[link.shard()].frames().empty()) {
    const Frames& edits = prepared_edits_[link.shard()].frames();
    update.insert(update.end(), edits.begin(), edits.end());
  }
  const bool handed_back = co_await link.Exchange(prepared_, std::move(update));
  if (handed_back && prepared_.hyper) {
    encoder_.HandBack(share);
    ++stats_.pushes_handed_back;
  }
  co_return true;
}

Task<> WorkerCore::Exchange() {
  if (!GenerationsAgree()) {
    co_await rpc_.Fail(Error(StatusCode::kMismatch, "a rewind of job ", Quote(config_.job),
                             " was cut short, so its shards differ. Restart all workers with ",
                             R"(if_exists="resume" and load their saved states again)"));
  }
  has_pushed_ = true;
  prepared_.round = round_;
  if (!ShardsHoldWeights(config_.settings)) ClearMeans();
  const auto push = [this](ShardLink& link) { return Push(link); };
  co_await AwaitRounds(push);
  if (prepared_.hyper) {
    const std::uint64_t bytes = prepared_.steps * prepared_elements_ * sizeof(float);
    stats_.dense_bytes_pushed += bytes;
    stats_.dense_bytes_pulled += bytes;
  }
  prepared_ = {};
  prepared_edits_.clear();
  for (auto& [epoch, deltas] : progress_) ++deltas;
  in_step_at_ = in_step() && progress_ == Progress() ? std::optional(round_ + 1) : std::nullopt;
  ++round_;
  FollowShards();
  co_return true;
}

Task<> WorkerCore::Gather(wire::ContributeT contribute, Frames& frames) {
  contribute.number = ++gatherings_;
  const auto gather = [&](ShardLink& link) {
    return link.shard() == 0 ? link.Gather(contribute, frames) : link.Drain();
  };
  co_await AwaitRounds(gather);
  FollowShards();
  co_return true;
}

Task<> WorkerCore::Drain() {
  const auto drain = [](ShardLink& link) { return link.Drain(); };
  co_await AwaitRounds(drain);
  FollowShards();
  co_return true;
}

Task<> WorkerCore::Sync() {
  co_await Drain();
  const auto download = [](ShardLink& link) { return link.Download(); };
  const bool untouched = co_await ForAll(links_, download);
  FollowShards();
  co_return untouched;
}

Task<> WorkerCore::Pin(ShardLink& link) {
  const std::string obstacle = co_await link.Pin(round_);
  if (obstacle.empty()) co_return true;
  if (config_.embedded && std::exchange(warned_of_pins_, true)) co_return false;
  LogWarning(rpc_.Name(link.shard()), " cannot pin round ", round_, ": ", obstacle,
             ". A run resumed from there will start without the shard's residual");
  co_return false;
}

Task<> WorkerCore::Checkpoint() {
  co_await Drain();
  const auto pin = [this](ShardLink& link) { return Pin(link); };
  const bool pinned = co_await ForAll(links_, pin);
  FollowShards();
  co_return pinned;
}

Task<> WorkerCore::Leave(bool finished, bool interrupted) {
  if (finished) co_await Drain();
  // Shard 0 alone decides who is last.
  Task<> first = links_[0].Leave(finished, interrupted);
  const auto leave = [=](ShardLink& link) { return link.Leave(finished, interrupted); };
  auto others = std::span(links_).subspan(1);
  co_await ForAll(others, leave);
  co_return co_await first;
}

WorkerStats WorkerCore::stats() const {
  WorkerStats stats = stats_;
  stats.round = round_;
  stats.resends = rpc_.resends();
  stats.residual_norm = encoder_.memory().RecentNorm();
  stats.bytes_pushed = rpc_.bytes_sent();
  stats.bytes_pulled = rpc_.bytes_received();
  for (const ShardLink& link : links_) {
    stats.dense_bytes_pushed += link.transfer().dense_bytes_sent();
    stats.dense_bytes_pulled += link.transfer().dense_bytes_received();
  }
  return stats;
}

}  // namespace gradwire
