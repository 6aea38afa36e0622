#include "gradwire/ps_worker/session/shard_link.h"

#include <algorithm>

#include "gradwire/base/log.h"
#include "gradwire/schema/guard.h"
#include "gradwire/schema/settings.h"

namespace gradwire {
namespace {

bool NeedsRecovery(const Message& response) {
  return response.As<wire::StaleT>() != nullptr || response.As<wire::AbsentT>() != nullptr;
}

}  // namespace

ShardLink::ShardLink(RpcClient& rpc, std::size_t shard, Replica replica, const wire::HelloT& hello)
    : rpc_(rpc),
      shard_(shard),
      transfer_(rpc, shard, std::move(replica), hello.worker->incarnation()),
      hello_(hello) {}

void ShardLink::Hear(const wire::Cadence* cadence, const wire::Guard* guard) {
  if (cadence != nullptr && IsPossible(*cadence)) cadence_ = *cadence;
  guard_ = guard != nullptr && IsPossible(*guard) ? *guard : wire::Guard();
}

Task<Message> ShardLink::Hello(std::uint64_t generation, wire::IfExists if_exists) {
  wire::HelloT hello = hello_;
  hello.place = Box(wire::Place(shard_, rpc_.shards()));
  hello.job->generation = generation;
  hello.if_exists = if_exists;
  hello.hash = first_hash_;
  Message response = co_await rpc_.Call(shard_, std::move(hello));
  const auto* const absent = response.As<wire::AbsentT>();
  const auto* const welcome = response.As<wire::WelcomeT>();
  if (absent != nullptr && absent->expected_bytes > 0) {
    rpc_.progress().Set(shard_, "waiting for another worker's upload", absent->arrived_bytes,
                        absent->expected_bytes);
  } else if (welcome != nullptr && welcome->waits && welcome->lack) {
    ShowArrival(rpc_, shard_, *welcome->lack);
  } else {
    rpc_.progress().End(shard_, /*whole=*/absent == nullptr);
  }
  if (welcome != nullptr) {
    if (!welcome_ || welcome_->epoch != welcome->epoch) answered_until_ = counted_until_ = 0;
    welcome_ = *welcome;
    Hear(welcome->cadence.get(), welcome->guard.get());
  } else if (absent == nullptr) {
    co_await rpc_.Unexpected(shard_, response);
  }
  co_return response;
}

Task<> ShardLink::Introduce(wire::IfExists if_exists) {
  welcome_.reset();
  cadence_.reset();
  if (first_hash_ == 0 && MayHaveStubs(*hello_.job->settings)) first_hash_ = replica().Hash();
  co_await Hello(0, if_exists);
  co_return welcome_.has_value();
}

Task<> ShardLink::AwaitWeights(bool whole) {
  for (const Millis since = rpc_.now(); has_stubs();) {
    Message request = wire::FillT{.epoch = welcome_->epoch, .whole = whole, .awaited = true};
    Message response = co_await rpc_.Call(shard_, std::move(request));
    const auto* const lack = response.As<wire::LackT>();
    if (lack == nullptr) {
      co_await Absorb(std::move(response));
      continue;
    }
    if (lack->owed_bytes == 0) break;
    ShowArrival(rpc_, shard_, *lack);
    co_await Probe();  // The shard takes only recent weights.
    const std::string reason = Cat("the model's weights are not reaching ", rpc_.Name(shard_));
    co_await rpc_.Retry(shard_, since, reason);
  }
  rpc_.progress().End(shard_, /*whole=*/true);
  co_return true;
}

wire::UploadT ShardLink::NewUpload(wire::Purpose purpose, std::uint64_t run,
                                   std::uint64_t generation, std::uint64_t replaces) const {
  wire::UploadT upload;
  upload.purpose = purpose;
  upload.job = Box(*hello_.job);
  upload.job->run = run;
  upload.job->generation = generation;
  upload.founders = Box(*hello_.founders);
  upload.replaces = replaces;
  return upload;
}

Task<> ShardLink::TryDownload(bool same_epoch) {
  const bool opened = co_await transfer_.Open(welcome_->epoch, /*observer=*/false);
  if (!opened) co_return false;
  if (transfer_.intact() && same_epoch) co_await transfer_.Approach();
  was_current_ = transfer_.same() || replica().round() != transfer_.pinned_round();
  co_return co_await transfer_.Fetch();
}

Task<> ShardLink::Download() {
  const bool downloaded = co_await TryDownload(/*same_epoch=*/true);
  if (downloaded) co_return was_current_;
  co_return co_await Recover(wire::StaleT());
}

Task<> ShardLink::Reseed(std::uint64_t boot_nonce) {
  LogWarning(rpc_.Name(shard_), " has lost the job's state. Re-seeding it from this worker's ",
             "weights at round ", replica().round());
  wire::UploadT upload = NewUpload(wire::Purpose::Restore, welcome_->run, generation(), 0);
  // Rounds wait a lease for the other ranks. A worker that ran ahead alone would take their steps,
  // and a trainer that counts its own would then never meet the others at a barrier.
  upload.founders =
      Box(wire::Founders(leaving_ ? 0 : hello_.founders->world_size(), hello_.lease_ms));
  upload.round = replica().round();
  upload.boot_nonce = boot_nonce;
  const bool staged = co_await transfer_.Stage(std::move(upload));
  if (!staged) co_return false;
  co_return co_await transfer_.Commit(generation());
}

Task<> ShardLink::Recover(Message cause) {
  for (const Millis since = rpc_.now();;) {
    const auto* const absent = cause.As<wire::AbsentT>();
    if (absent != nullptr && transfer_.intact()) co_await Reseed(absent->boot_nonce);
    cause = co_await Hello(generation(), wire::IfExists::Join);
    if (cause.As<wire::WelcomeT>() != nullptr) {
      const bool downloaded = co_await TryDownload(/*same_epoch=*/false);
      if (downloaded) co_return true;
    }
    const std::string reason = Cat(rpc_.Name(shard_), " keeps losing the job, or has lost it ",
                                   "while no worker holds its weights. Check its --data-dir");
    co_await rpc_.Retry(shard_, since, reason);
  }
}

Task<Message> ShardLink::Ask(Message request) {
  while (true) {
    if (auto* const pin = request.As<wire::PinT>()) pin->epoch = welcome_->epoch;
    Message response = co_await rpc_.Call(shard_, request);
    if (!NeedsRecovery(response)) co_return response;
    co_await Recover(std::move(response));
  }
}

Task<Message> ShardLink::Push(wire::PushT push, Frames update) {
  const std::uint64_t round = push.round;
  push.worker = Box(*hello_.worker);
  push.epoch = welcome_->epoch;
  push.base = replica().round();
  if (shard_ != 0) push.note = push.moments = {};
  Message request(std::move(push), std::move(update));
  request.header.report = std::move(report_);
  sent_until_ = round + 1;
  Message response = co_await rpc_.Call(shard_, std::move(request));
  if (const auto* const outcome = response.As<wire::OutcomeT>()) {
    answered_until_ = round + 1;
    if (!outcome->handed_back) counted_until_ = round + 1;
    leading_rates_ = outcome->rates;
    workforce_ = outcome->workforce ? *outcome->workforce : wire::WorkforceT();
    if (!(workforce_.workers > 0)) workforce_.workers = static_cast<float>(outcome->contributors);
    outdated_ = outcome->outdated;
    if (!std::exchange(aside_, outcome->aside) && aside_) {
      LogError(rpc_.Name(shard_), " has set rank ", hello_.worker->rank(), " aside, since its ",
               "pushes are out of line with the other workers'. It follows the job, but adds ",
               "nothing. Check its hardware, data and learning rate");
    }
  }
  co_return response;
}

// The rank's other parts may have no cause to make one.
wire::PushT ShardLink::NewPass(std::uint64_t round) const {
  wire::PushT pass;
  pass.round = round;
  pass.for_all_parts = rpc_.options().part.has_value();
  return pass;
}

Task<> ShardLink::Absorb(Message response) {
  while (true) {
    if (NeedsRecovery(response)) {
      co_await Recover(std::move(response));
    } else {
      const auto* const outcome = response.As<wire::OutcomeT>();
      if (outcome == nullptr) co_await rpc_.Unexpected(shard_, response);
      Hear(outcome->cadence.get(), outcome->guard.get());
      const Status applied = transfer_.replica().Apply(response);
      if (!applied.ok()) co_await rpc_.Fail(applied.Within(rpc_.Name(shard_)));
      if (replica().round() != outcome->round) co_await Download();
    }
    if (sent_until_ <= std::max(answered_until_, replica().round())) co_return true;
    // The last push went with the shard's state. It may have counted, so it is not sent again. A
    // pass takes its place: rounds are free of deadlock only if a worker pushes to every shard.
    wire::PushT pass = NewPass(sent_until_ - 1);
    response = co_await Push(std::move(pass), Frames());
  }
}

Task<> ShardLink::Exchange(wire::PushT push, Frames update) {
  Message response = co_await Push(std::move(push), std::move(update));
  const auto* const outcome = response.As<wire::OutcomeT>();
  const bool handed_back = outcome != nullptr && outcome->handed_back;
  co_await Absorb(std::move(response));
  co_return handed_back;
}

Task<> ShardLink::Gather(wire::ContributeT contribute, Frames& frames) {
  contribute.worker = Box(*hello_.worker);
  const Message offer(contribute, frames);
  wire::CollectT collect;
  collect.worker = Box(*hello_.worker);
  collect.number = contribute.number;
  Message response = wire::StaleT();
  for (Millis since = rpc_.now(), probed = since;;) {
    if (rpc_.now() - probed >= kProbeInterval) {  // A round may have closed without this worker.
      probed = rpc_.now();
      co_await Probe();
    }
    if (NeedsRecovery(response)) co_await Ask(offer);
    response = co_await rpc_.Call(shard_, collect);
    if (response.As<wire::DoneT>() != nullptr) break;
    const auto* const declined = response.As<wire::DeclinedT>();
    const std::string reason =
        Cat(contribute.gradients ? "the gradients" : "the buffers", " cannot be averaged, as ",
            declined == nullptr ? "the shard keeps losing them" : declined->reason);
    co_await rpc_.Retry(shard_, since, reason, rpc_.options().round_timeout);
  }
  if (!std::ranges::equal(frames, response.payload, {}, &Frame::size, &Frame::size)) {
    co_await rpc_.Unexpected(shard_, response);
  }
  frames = std::move(response.payload);
  co_return true;
}

wire::CatchUpT ShardLink::NewCatchUp(std::uint64_t until) const {
  wire::CatchUpT catch_up;
  catch_up.worker = Box(*hello_.worker);
  catch_up.epoch = welcome_->epoch;
  catch_up.base = replica().round();
  catch_up.until = until;
  return catch_up;
}

Task<> ShardLink::CatchUp(std::uint64_t until) {
  Message request = NewCatchUp(until);
  Message response = co_await rpc_.Call(shard_, std::move(request));
  co_return co_await Absorb(std::move(response));
}

Task<> ShardLink::PassUntil(std::uint64_t round) {
  if (std::max(sent_until_, replica().round()) >= round) co_return true;
  wire::PushT pass = NewPass(round - 1);
  co_await Exchange(std::move(pass), Frames());
  co_return true;
}

Task<> ShardLink::Drain() {
  while (replica().round() < counted_until_) co_await CatchUp(counted_until_);
  co_return true;
}

Task<std::string> ShardLink::Pin(std::uint64_t round) {
  wire::PinT pin;
  pin.worker = Box(*hello_.worker);
  pin.round = round;
  const Message response = co_await Ask(std::move(pin));
  if (const auto* const declined = response.As<wire::DeclinedT>()) co_return declined->reason;
  if (response.As<wire::DoneT>() == nullptr) co_await rpc_.Unexpected(shard_, response);
  co_return std::string();
}

Task<wire::RulingT> ShardLink::Vote(wire::Mark saved, bool force) {
  wire::VoteT vote;
  vote.worker = Box(*hello_.worker);
  vote.generation = generation();
  vote.saved = Box(saved);
  vote.world_size = hello_.founders->world_size();
  vote.force = force;
  const Message response = co_await Ask(std::move(vote));
  if (response.As<wire::RulingT>() == nullptr) co_await rpc_.Unexpected(shard_, response);
  co_return *response.As<wire::RulingT>();
}

Task<> ShardLink::Rewind(wire::Mark saved, std::uint64_t next) {
  wire::RewindT rewind;
  rewind.generation = generation();
  rewind.next = next;
  rewind.saved = Box(saved);
  rewind.founders = Box(*hello_.founders);
  bool uploaded = false;
  for (const Millis since = rpc_.now();;) {
    const Message response = co_await rpc_.Call(shard_, rewind);
    if (response.As<wire::DoneT>() != nullptr) co_return !uploaded;
    wire::UploadT upload = NewUpload(wire::Purpose::Rewind, welcome_->run, next, generation());
    upload.round = saved.round();
    uploaded = true;
    const bool staged = co_await transfer_.Stage(std::move(upload));
    if (staged) co_await transfer_.Commit(next);
    co_await rpc_.Retry(shard_, since, "a shard keeps dropping the saved weights");
  }
}

Task<> ShardLink::Enter(std::uint64_t generation) {
  welcome_->generation = generation;
  sent_until_ = 0;
  workforce_ = {};
  leading_rates_.clear();
  cadence_.reset();
  transfer_.Disown();
  return Recover(wire::StaleT());
}

Task<> ShardLink::Leave(bool finished, bool interrupted) {
  leaving_ = true;
  wire::LeaveT leave;
  leave.worker = Box(*hello_.worker);
  leave.finished = finished && !interrupted;
  leave.interrupted = interrupted;
  Message request(std::move(leave));
  request.header.report = std::move(report_);
  // The last weights are worth re-seeding a shard for, but a worker that gives up is in a hurry.
  if (!finished) {
    if (welcome_) co_await rpc_.Call(shard_, std::move(request));
    co_return false;
  }
  const Message response = co_await Ask(std::move(request));
  co_return response.As<wire::DoneT>() != nullptr&& response.As<wire::DoneT>()->last;
}

}  // namespace gradwire
