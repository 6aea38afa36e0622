// How a Host finds its job and follows the published weights.

#include <algorithm>

#include "gradwire/base/log.h"
#include "gradwire/base/random.h"
#include "gradwire/ps_worker/federated/host.h"
#include "gradwire/schema/buffers.h"

namespace gradwire {

// Any host may create the job. An open upload on shard 0 keeps the others out.
Task<> Host::CreateJob(std::uint64_t run) {
  const wire::UploadT upload = links_[0].NewUpload(wire::Purpose::Create, run, run, 0);
  const bool first = co_await links_[0].transfer().Announce(upload);
  if (!first) co_return false;
  std::vector<std::uint64_t> replaces = co_await Generations(1);
  co_return co_await Seed(wire::Purpose::Create, run, std::move(replaces));
}

Task<> Host::Join() {
  const std::uint64_t run = Random(hello_.worker->incarnation()).NextId();
  Search search{.may_create = [this] { return !links_[0].welcome(); }};
  search.run = [run] { return run; };
  search.create = [this, run] { return CreateJob(run); };
  search.obstacle = [this](const std::string& shard, bool /*trained*/) {
    return Cat("job ", Quote(config_.job), " is missing or is another run on ", shard,
               ", and no running host has re-seeded it. Give that shard its data back, or set ",
               R"(if_exists to "replace")");
  };
  co_await Find(config_.if_exists, search);
  for (const ShardLink& link : links_) {
    if (link.welcome()->behind) co_await Require(Outdated(link, link.welcome()->round));
  }
  co_await Require(store_.Open(links_[0].welcome()->run));
  const std::vector<bool> copied = LoadCopy();
  const auto download = [&](ShardLink& link) {
    return copied[link.shard()] ? Succeeded() : DownloadFirst(link);
  };
  co_await ForAll(links_, download);
  co_await FollowAll(0);
  joined_ = true;
  SaveCopy();
  co_return co_await EnterRound();
}

wire::CopyT Host::DescribeCopy() const {
  wire::CopyT copy;
  for (const ShardLink& link : links_) {
    copy.epochs.push_back(link.welcome()->epoch);
    copy.rounds.push_back(link.replica().round());
    copy.exact.push_back(link.transfer().intact());
  }
  return copy;
}

void Host::SaveCopy() {
  if (!joined_ || config_.state_dir.empty() || config_.clients.empty()) return;
  wire::CopyT copy = DescribeCopy();
  if (copy.epochs == saved_copy_.epochs && copy.rounds == saved_copy_.rounds &&
      copy.exact == saved_copy_.exact) {
    return;
  }
  if (const Status saved = store_.SaveCopy(config_.clients[0], copy, replica_); !saved.ok()) {
    return LogWarning("the weights are not saved for this host's return: ", saved.message());
  }
  saved_copy_ = std::move(copy);
}

// Tells for each shard whether deltas can follow from what was loaded.
std::vector<bool> Host::LoadCopy() {
  std::vector<bool> usable(links_.size());
  if (config_.state_dir.empty() || config_.clients.empty()) return usable;
  Result<wire::CopyT> copy = store_.LoadCopy(config_.clients[0], replica_);
  if (!copy.ok()) LogWarning("the weights are downloaded anew: ", copy.status().message());
  if (!copy.ok() || copy->epochs.size() != links_.size()) return usable;
  saved_copy_ = *copy;
  for (ShardLink& link : links_) {
    const std::size_t s = link.shard();
    usable[s] = saved_copy_.epochs[s] == link.welcome()->epoch &&
                (saved_copy_.exact[s] || !config_.first_download.empty());
    if (usable[s]) link.transfer().Assume(saved_copy_.rounds[s], saved_copy_.exact[s]);
  }
  return usable;
}

Task<> Host::DownloadFirst(ShardLink& link) {
  for (const Millis since = rpc_.now(); !config_.first_download.empty();) {
    const bool opened = co_await link.transfer().Open(link.welcome()->epoch, /*observer=*/false);
    if (!opened) break;
    const bool fetched = co_await link.transfer().Fetch(config_.first_download);
    if (fetched) co_return true;
    co_await rpc_.Retry(link.shard(), since, "a shard keeps dropping the download");
  }
  co_return co_await link.Download();
}

Task<> Host::TakeBuffers(const Message& outcome) {
  if (outcome.payload.empty() ||
      outcome.payload.back().size() != ValuesOf(extras_.buffers).size()) {
    co_await rpc_.Unexpected(0, outcome);
  }
  SetValues(outcome.payload.back().view(), extras_.buffers);
  hello_.job->extras = PackExtras(extras_);  // In case shard 0 must be re-seeded.
  stats_.dense_bytes_pulled += outcome.payload.back().size();
  co_return true;
}

Status Host::Outdated(const ShardLink& link, std::uint64_t at) const {
  if (config_.allow_stale) return {};
  return Error(StatusCode::kMismatch, rpc_.Name(link.shard()), " is at round ", at, " of job ",
               Quote(config_.job), ", which has gone further, so its part of the model is out of ",
               "date. Restore all shards from one time, start a host whose state_dir has the ",
               "job's last weights, or set allow_stale to go on");
}

// No host enters a round before every shard has, so one shard is at most a round behind another.
// The replica must be fresh. Asking the shard for `round` would make it skip the rounds it lacks.
Task<> Host::RequireNear(ShardLink& link, std::uint64_t round) {
  const std::uint64_t at = link.replica().round();
  if (at + 1 < round) co_await Require(Outdated(link, at));
  co_return true;
}

Task<> Host::Follow(ShardLink& link, std::uint64_t until) {
  constexpr int kMostDownloads = 3;
  const Millis since = rpc_.now();
  for (int downloads = 0; downloads < kMostDownloads;) {
    wire::CatchUpT catch_up = link.NewCatchUp(until);
    catch_up.buffers = link.shard() == 0 && !ValuesOf(extras_.buffers).empty();
    Message request(catch_up);
    request.header.report = link.TakeReport();
    Message response = co_await rpc_.Call(link.shard(), std::move(request));

    const auto* const outcome = response.As<wire::OutcomeT>();
    if (outcome == nullptr) {
      co_await link.Absorb(std::move(response));
      co_await RequireNear(link, until);
      co_await rpc_.Retry(link.shard(), since, "a shard keeps losing the job",
                          rpc_.options().round_timeout);
      continue;
    }
    if (catch_up.buffers) co_await TakeBuffers(response);
    if (link.shard() == 0) contributors_ = outcome->contributors;
    const std::uint64_t round = outcome->round;
    if (!outcome->deltas.empty()) {
      stats_.dense_bytes_pulled += link.replica().share().elements * sizeof(float);
    }
    if (!joined_ && outcome->deltas.empty() && round != catch_up.base) {
      co_await DownloadFirst(link);
    } else {
      co_await link.Absorb(std::move(response));
    }
    // A download may have brought weights of a later round than the buffers.
    if (!catch_up.buffers || link.replica().round() == round) break;
    ++downloads;
  }
  co_return true;
}

// A shard that is behind another is about to end the same round. If they are uneven again after
// that, the others are too quick for this host, and its pushes will come back.
Task<> Host::FollowAll(std::uint64_t until) {
  const auto round_of = [](const ShardLink& link) { return link.replica().round(); };
  const auto follow = [&](ShardLink& link) { return Follow(link, until); };
  co_await ForAll(links_, follow);
  reporting_ = false;
  for (const ShardLink& link : links_) until = std::max(until, round_of(link));
  for (ShardLink& link : links_) {
    if (round_of(link) + 1 >= until) continue;
    co_await Follow(link, 0);
    co_await RequireNear(link, until);
  }
  round_ = round_of(*std::ranges::min_element(links_, {}, round_of));
  // What the laggard lacks may be a push that this host's last process did not complete.
  if (!joined_ && round_ < until) co_await EnterRound();
  const auto level = [&](ShardLink& link) {
    return round_of(link) < until ? Follow(link, until) : Succeeded();
  };
  co_await ForAll(links_, level);
  round_ = round_of(*std::ranges::min_element(links_, {}, round_of));
  co_return true;
}

Task<> Host::NextRound() {
  co_await FollowAll(round_ + 1);
  if (std::exchange(pushed_in_round_, false)) SaveCopy();
  co_return co_await EnterRound();
}

Task<> Host::Sync() {
  const auto download = [&](ShardLink& link) {
    return link.transfer().intact() ? Succeeded() : link.Download();
  };
  co_await ForAll(links_, download);
  SaveCopy();
  ResetParameters();
  co_return true;
}

bool Host::exact() const {
  return std::ranges::all_of(links_,
                             [](const ShardLink& link) { return link.transfer().intact(); });
}

}  // namespace gradwire
