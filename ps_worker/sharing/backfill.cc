#include "gradwire/ps_worker/sharing/backfill.h"

#include <algorithm>

#include "gradwire/base/log.h"

namespace gradwire {
namespace {

constexpr Millis kGlance{5};
constexpr Millis kPollWhileOwed{250};
constexpr Millis kPollOtherwise{2000};
constexpr Millis kLongestWait = std::chrono::hours(24 * 365);

// A trainer that is this late with its next round is busy with something else.
constexpr Millis kOverdue{1000};

constexpr Millis kShortestPage{250};
constexpr std::size_t kGrowth = 4;

}  // namespace

void Backfill::Pace::Watch(Millis now, bool in_round) {
  if (in_round && gap_start_) last_gap_ = now - *std::exchange(gap_start_, std::nullopt);
  if (in_round || gap_start_) return;
  gap_start_ = now;
  gap_used_ = false;
}

// Every gap takes one block at least, so that the upload ends even on a link that rounds fill.
std::size_t Backfill::Pace::Allowance(Millis now, Millis round_trip, bool urgent) const {
  const auto lasting = [this](Millis time) {
    const double bytes = bytes_per_ms_ * static_cast<double>(time.count());
    return static_cast<std::size_t>(std::clamp(bytes, 1.0, static_cast<double>(most_)));
  };
  if (urgent) return lasting(std::max(kRoundTripsPerPage * round_trip, kShortestPage));
  if (!gap_start_) return 0;
  const Millis left = *gap_start_ + last_gap_ - now;
  if (left < -kOverdue) return lasting(kShortestPage);
  return gap_used_ && left < kShortestPage ? 0 : lasting(left);
}

void Backfill::Pace::NoteSent(std::size_t bytes, Millis flowed, bool too_old) {
  gap_used_ = true;
  if (bytes < kSmallestPageBytes / 2) return;
  bytes_per_ms_ =
      static_cast<double>(bytes) / static_cast<double>(std::max(flowed, Millis(1)).count());
  most_ = std::min(too_old ? bytes / 2 : std::max(most_, kGrowth * bytes), kLargestPageBytes);
}

Status Backfill::Start() {
  const bool needed = session_.config().keeps_frozen ||
                      std::ranges::any_of(session_.links(), &ShardLink::has_stubs);
  if (!needed) return {};
  ClientOptions options = runtime_.client_options();
  options.timeout = kLongestWait;  // The worker's own calls notice a shard that is gone.
  options.part = runtime_.session().rpc().options().part;
  GRADWIRE_LET(client, BlockingClient::Connect(options));
  client_ = std::move(client);
  const auto begin = [this] {
    task_.emplace(ForAll(session_.links(), [this](const ShardLink& link) { return Feed(link); }));
  };
  client_->driver().Start(client_->rpc(), begin, [this] { return stopping_ || task_->done(); });
  return {};
}

void Backfill::Stop() {
  if (!client_) return;
  stopping_ = true;
  failure_ = client_->driver().Finish({}).Within("the model cannot be uploaded");
  task_.reset();
  client_.reset();
}

Status Backfill::Check() {
  if (client_ && client_->driver().CanFinishAtOnce()) Stop();
  return failure_;
}

Task<> Backfill::Feed(const ShardLink& link) {
  RpcClient& rpc = client_->rpc();
  const std::size_t shard = link.shard();
  const std::vector<std::uint32_t>& sizes = link.replica().share().block_sizes;
  Pace pace;
  bool owed = false;
  wire::LackT lack;
  std::deque<std::uint32_t> asked;
  std::pair<std::uint64_t, std::uint64_t>
      sent_from;  // The replica's epoch and round, as is the next.
  std::pair<std::uint64_t, std::uint64_t> too_old;
  for (Millis next_poll{0};;) {
    pace.Watch(rpc.now(), session_.in_round());
    const std::size_t allowance =
        asked.empty() ? 0 : pace.Allowance(rpc.now(), rpc.round_trip(shard), lack.urgent);
    if (allowance == 0 && rpc.now() < next_poll) {
      co_await rpc.Idle(shard, asked.empty() ? next_poll - rpc.now() : kGlance);
      continue;
    }
    wire::FillT fill{.whole = session_.config().uploads_frozen};
    std::size_t bytes = 0;
    for (; !asked.empty() && bytes < allowance && fill.blocks.size() < kPageSlices;
         asked.pop_front()) {
      fill.blocks.push_back(asked.front());
      bytes += sizes[asked.front()] * sizeof(float);
    }
    std::size_t wish = std::clamp(2 * allowance, kPageBytes / 2, kLargestPageBytes);
    for (const std::uint32_t b : asked) wish -= std::min(wish, sizes[b] * sizeof(float));
    fill.wish_bytes = static_cast<std::uint32_t>(wish);

    const Millis since = rpc.now();
    Message response = wire::StaleT();
    if (std::optional<Frames> page = link.replica().Read(fill)) {
      // To send those again would pass for progress, and no deadline would end the wait for them.
      if (std::pair(fill.epoch, fill.round) == too_old) {
        fill.blocks.clear();
        page->clear();
        asked.clear();
        fill.wish_bytes = 0;
      }
      sent_from = {fill.epoch, fill.round};
      dense_bytes_sent_ += bytes = TotalBytes(*page);
      Message request(std::move(fill), std::move(*page));
      response = co_await rpc.Call(shard, std::move(request));
      bytes_sent_ = rpc.bytes_sent();
      bytes_received_ = rpc.bytes_received();
    }
    const auto* const answer = response.As<wire::LackT>();
    if (answer != nullptr && owed != (answer->owed_bytes > 0)) {
      owed = !owed;
      if (session_.config().rank == 0 && session_.config().is_first_part())
        LogInfo(rpc.Name(shard),
                owed ? " is still getting the model's weights. Until it has them, the "
                       "job is lost if all workers stop"
                     : " now has the model's weights");
    }
    if (answer != nullptr && !answer->stubs && !session_.config().keeps_frozen) co_return true;
    lack = answer != nullptr ? *answer : wire::LackT{.owed_bytes = 1};
    if (lack.too_old) too_old = sent_from;
    if (answer != nullptr && allowance > 0)
      pace.NoteSent(bytes, rpc.now() - since - rpc.round_trip(shard), lack.too_old);
    if (answer == nullptr || lack.owed_bytes == 0) asked.clear();
    for (const std::uint32_t b : lack.blocks) {
      if (b >= sizes.size()) co_await rpc.Unexpected(shard, response);
      if (std::ranges::find(asked, b) == asked.end()) asked.push_back(b);
    }
    next_poll = rpc.now() + (lack.owed_bytes > 0 ? kPollWhileOwed : kPollOtherwise);
  }
}

WorkerStats Backfill::traffic() const {
  return {.bytes_pushed = bytes_sent_,
          .bytes_pulled = bytes_received_,
          .dense_bytes_pushed = dense_bytes_sent_};
}

}  // namespace gradwire
