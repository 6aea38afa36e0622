#include "gradwire/ps_server/shard.h"

#include "gradwire/base/limits.h"
#include "gradwire/base/log.h"
#include "gradwire/base/version.h"
#include "gradwire/ps_server/request_checks.h"
#include "gradwire/ps_server/rights.h"
#include "gradwire/transport/wire_bytes.h"

namespace gradwire {
namespace {

constexpr Millis kGrace{2000};

bool IsObserversDownload(const Message& request) {
  if (const auto* pull = request.As<wire::PullT>()) return pull->observer;
  const auto* const catch_up = request.As<wire::CatchUpT>();
  return catch_up != nullptr && catch_up->worker->incarnation() == 0;
}

// Anything else from a worker is its cue to re-seed the job.
bool IsForLostJobToo(const Message& request) {
  if (const auto* leave = request.As<wire::LeaveT>()) return !leave->finished;
  return IsObserversDownload(request) || request.As<wire::PingT>() != nullptr;
}

void AddDeposit(const Catalog::Entry& deposit, wire::JobStatusT& job) {
  job.bytes_pushed += deposit.counters.bytes_pushed;
  job.bytes_pulled += deposit.counters.bytes_pulled;
  job.dense_bytes_pushed += deposit.counters.dense_bytes_pushed;
  job.dense_bytes_pulled += deposit.counters.dense_bytes_pulled;
  job.reserved_bytes += deposit.job->state().ReservedBytes();
}

// All that can be done with a deposit.
bool IsTransfer(const Message& request) {
  using wire::Body;
  constexpr std::array kKinds = {Body::Upload,   Body::UploadPage, Body::Commit,
                                 Body::Describe, Body::Pull,       Body::Dump};
  return std::count(kKinds.begin(), kKinds.end(), request.header.body.type) > 0;
}

// What changes no job, and whose answer no worker builds on.
bool OnlyLooks(const Message& request) {
  if (const auto* want = request.As<wire::WantT>()) return want->worker->incarnation() == 0;
  return IsObserversDownload(request) || request.As<wire::InspectT>() != nullptr ||
         request.As<wire::DescribeT>() != nullptr || request.As<wire::EchoT>() != nullptr ||
         request.As<wire::DumpT>() != nullptr;
}

// All that is worth doing on a connection that is about to be closed.
bool IsStatusOrHeartbeat(const Message& request) {
  const auto* const ping = request.As<wire::PingT>();
  return request.As<wire::InspectT>() != nullptr || (ping != nullptr && ping->awaited == 0);
}

}  // namespace

Status ShardOptions::Check() const {
  if (shard < shards) return {};
  return Error(StatusCode::kInvalidArgument, "there is no shard ", shard, " of ", shards,
               ": --shard counts from 0 and must be below --shards");
}

Result<std::unique_ptr<Shard>> Shard::Open(const ShardOptions& options, Store* store,
                                           std::uint64_t seed) {
  GRADWIRE_TRY(options.Check());
  std::unique_ptr<Shard> shard(new Shard(options));
  if (store != nullptr) {
    GRADWIRE_LET(journal, Journal::Open(*store, shard->place(), options.journal));
    shard->journal_ = std::move(journal);
    shard->store_ = store;
  }
  shard->catalog_ = std::make_unique<Catalog>(shard->place(), options.max_memory_bytes,
                                              shard->journal_.get(), Random(seed), shard->pool_);
  GRADWIRE_TRY(shard->catalog_->Recover());
  if (store != nullptr) GRADWIRE_TRY(shard->journal_->Commit(/*replying=*/true));
  return shard;
}

void Shard::OnMessage(const Peer& from, const Frames& frames) {
  if (from.hung_up) {
    for (auto& [name, entry] : catalog_->entries()) entry.job->roster().NoteHangUp(from.route);
    return;
  }
  Message request;
  Status valid = Decode(frames, request);
  if (from.oversized) {
    valid = Error(StatusCode::kLimit, "a message has more than the ",
                  MaxMessageBytes(options_.max_memory_bytes),
                  " bytes that --max-memory allows for one. Add shards or memory");
  }
  if (valid.ok()) valid = Admit(from, request);
  const Origin origin{from, request.header.id};
  if (!valid.ok()) {
    // Ever more rarely, so that a stream of junk cannot fill the log.
    if (std::has_single_bit(++refused_messages_)) {
      LogWarning("refused a message (", refused_messages_, " so far): ", valid.message());
    }
    if (valid.code() == StatusCode::kCorrupt) {
      valid = Error(valid.code(), valid.message(), ". Nothing changed. Check what else talks to ",
                    "this port, and any proxy in between");
    }
  }
  const bool looks = valid.ok() && OnlyLooks(request);
  const std::size_t first_reply = outbox_.size();
  if (!valid.ok()) {
    Respond({}, {origin, FailureMessage(valid)});
  } else if (from.turned_away && !IsStatusOrHeartbeat(request)) {
    Respond({}, {origin, WaitMessage("room under its limit on open files (ulimit -Hn)")});
  } else if (!looks && IsHolding()) {
    WhileHolding(origin, request);
  } else {
    std::string& name = request.header.job;
    if (request.header.deposit && IsTransfer(request)) name = DepositOf(name);
    const std::string counted_for =
        request.As<wire::InspectT>() || request.As<wire::EchoT>() ? "" : name;
    if (auto response = Route(origin, request))
      Respond(counted_for, {origin, std::move(*response)});
    catalog_->CountRequest(counted_for, WireBytes(frames, options_.token.has_value()));
    if (!looks) return;
  }
  for (Unsent& unsent : std::span(outbox_).subspan(first_reply)) {
    unsent.during_hold = unsent.outgoing.to.route == from.route;
  }
}

// Only Flush ends a hold, so that it also releases the replies.
bool Shard::IsHolding() {
  if (shortage_.empty()) static_cast<void>(CheckRoom());  // Flush meets any error again.
  return !shortage_.empty();
}

Status Shard::CheckRoom() {
  if (store_ == nullptr) return {};
  GRADWIRE_LET(shortage, store_->Shortage());
  if (shortage_.empty() && !shortage.empty()) {
    LogError(shortage, ". Every job is held, and goes on by itself when there is room. Make some, ",
             "or remove a job with `gradwire delete`");
  } else if (!shortage_.empty() && shortage.empty()) {
    LogInfo("there is room again, and the jobs go on");
  }
  if (shortage_.empty() != shortage.empty()) grace_ = shortage.empty() ? kGrace : Millis(0);
  shortage_ = std::move(shortage);
  return {};
}

void Shard::WhileHolding(const Origin& origin, const Message& request) {
  if (request.As<wire::DeleteT>() != nullptr) {
    Message response = catalog_->OnDelete(request.header.job);
    if (response.As<wire::DoneT>() == nullptr) return Respond({}, {origin, std::move(response)});
    response.header.id = origin.id;
    withheld_.push_back({origin.peer, Encode(std::move(response))});
    outbox_needs_disk_ = true;
    deleters_.insert(origin.peer.route);
  }
  const auto* const ping = request.As<wire::PingT>();
  if (ping == nullptr) return;
  if (deleters_.contains(origin.peer.route)) {
    return Respond({}, {origin, WaitMessage(Cat("room to record the deletion: ", shortage_))});
  }
  Respond({}, {origin, wire::PongT{.holding = ping->awaited != 0, .shortage = shortage_}});
}

Status Shard::Admit(const Peer& from, Message& request) const {
  const std::string& name = request.header.job;
  std::optional<Bearer> bearer;
  if (from.admin) {
    bearer.emplace();
  } else if (options_.token) {
    bearer = options_.token->BearerOf(name, request.header.grant);
  }
  if (!bearer) {
    return Error(StatusCode::kDenied, "the token does not open ",
                 name.empty() ? "all jobs. Name the one that it was made for"
                              : Cat("job ", Quote(name.substr(0, kMaxJobNameBytes)),
                                    ". Make one with `gradwire token --job`"));
  }
  GRADWIRE_TRY(CheckRequest(request, place()));
  const Catalog::Entry* const entry = catalog_->Find(name);
  if (auto* const upload = request.As<wire::UploadT>(); upload && upload->job->deposit) {
    upload->job->plain = upload->job->plain || bearer->rank.has_value() ||
                         (entry != nullptr && entry->job->state().spec().plain);
  }
  return CheckRights(*bearer, request, entry, catalog_->revocations());
}

std::optional<Message> Shard::Route(const Origin& origin, Message& request) {
  const std::string& name = request.header.job;
  if (request.As<wire::InspectT>() != nullptr) {
    wire::ShardStatusT status = Inspect();
    std::erase_if(status.jobs, [&](const auto& job) { return !name.empty() && job->name != name; });
    return status;
  }
  if (const auto* echo = request.As<wire::EchoT>())
    return Message(wire::DoneT(), {Frame(Bytes(echo->bytes))});
  const wire::Part* const part = request.header.part.get();
  if (const auto* upload = request.As<wire::UploadT>())
    return catalog_->OnUpload(name, *upload, part);
  if (const auto* page = request.As<wire::UploadPageT>()) {
    return catalog_->OnUploadPage(name, *page, request.payload, part);
  }
  if (const auto* commit = request.As<wire::CommitT>())
    return catalog_->OnCommit(name, *commit, part);
  if (request.As<wire::DeleteT>() != nullptr) return catalog_->OnDelete(name);
  if (const auto* ping = request.As<wire::PingT>()) catalog_->OnPing(name, *ping);
  if (const auto* control = request.As<wire::ControlT>();
      control != nullptr && control->order == wire::Order::Remove) {
    const Status revoked = catalog_->Revoke(name, *control);
    if (!revoked.ok()) return FailureMessage(revoked);
  }

  Catalog::Entry* const entry = catalog_->Find(name);
  // A job that does not fit on the disk has to be found before it can be deleted.
  const bool stuck = !shortage_.empty() && request.As<wire::DescribeT>() != nullptr;
  if (entry != nullptr && (!entry->creating || stuck)) return RouteToJob(origin, request, *entry);
  if (request.As<wire::PingT>() != nullptr) return wire::PongT();
  return entry == nullptr ? catalog_->Absent(name) : WaitMessage("the weights to be written");
}

std::optional<Message> Shard::RouteToJob(const Origin& origin, Message& request,
                                         Catalog::Entry& entry) {
  const std::string& name = request.header.job;
  Job& job = *entry.job;
  if (request.As<wire::DescribeT>() != nullptr) return catalog_->OnDescribe(name);
  if (const auto* dump = request.As<wire::DumpT>()) return catalog_->OnDump(name, *dump);
  if (const auto* rewind = request.As<wire::RewindT>()) return catalog_->OnRewind(name, *rewind);
  if (const auto* hello = request.As<wire::HelloT>();
      hello != nullptr && hello->job->generation == 0) {
    if (std::optional<Message> response = DelayHello(name, *hello, job)) return response;
  }
  if (job.lost() && !IsForLostJobToo(request)) return catalog_->Absent(name);
  if (const auto* pin = request.As<wire::PinT>()) return catalog_->OnPin(name, *pin);
  const auto* const push = request.As<wire::PushT>();
  const bool adds =
      push == nullptr ? request.As<wire::ContributeT>() != nullptr : !job.state().HasCounted(*push);
  if (adds && job.held_bytes() + TotalBytes(request.payload) > options_.max_memory_bytes) {
    return FailureMessage(
        Error(StatusCode::kLimit, "the pushes of the job's open rounds would take ",
              "more than --max-memory. Add shards or memory, or lower the density"));
  }
  if (request.As<wire::FillT>() != nullptr && !request.payload.empty()) entry.NoteMoving();
  Effects effects;
  const double since = options_.stopwatch();
  job.OnRequest(origin, request, effects);
  Apply(name, entry, effects, since);
  return {};
}

// A new process may have to wait until the job here is the one that it is meant to join.
std::optional<Message> Shard::DelayHello(const std::string& name, const wire::HelloT& hello,
                                         Job& job) {
  if (hello.if_exists == wire::IfExists::Replace) {
    // Only a job that rank 0 has just made holds an empty seat for this rank.
    const auto seat = job.state().seats().find(hello.worker->rank());
    if (job.lost() || seat == job.state().seats().end() ||
        (seat->second.incarnation != hello.worker->incarnation() &&
         (seat->second.incarnation != 0 || !seat->second.member))) {
      return WaitMessage("rank 0 to replace the job");
    }
  }
  if (!job.lost()) return {};
  if (hello.if_exists == wire::IfExists::Resume || job.IsOrphaned(hello)) {
    // An operator who keeps only checkpoints has agreed to go on from them.
    catalog_->ResumeFromCheckpoint(name, /*behind=*/options_.journal.every_round);
  }
  return WaitMessage("a running worker to re-seed it");
}

void Shard::OnTick(Millis elapsed) {
  if (IsHolding()) return;
  grace_ = std::max(grace_ - elapsed, Millis(0));
  catalog_->Tick(elapsed);
  for (auto& [name, entry] : catalog_->entries()) {
    if (entry.creating) continue;
    Effects effects;
    const double since = options_.stopwatch();
    entry.job->OnTick(elapsed, effects);
    Apply(name, entry, effects, since);
    // A checkpoint of a lost job would hide that it is lost.
    if (journal_ && !entry.job->lost() && journal_->IsDue(name, entry.job->state(), elapsed)) {
      journal_->Checkpoint(name, entry.job->state());
    }
  }
}

void Shard::Apply(const std::string& name, Catalog::Entry& entry, Effects& effects, double since) {
  // What leaves no record, such as a ping or a download, is no part of a round.
  if (!effects.journal.empty()) {
    entry.counters.compute_seconds += options_.stopwatch() - since;
    entry.journaled = true;
  }
  for (const Record& record : effects.journal) {
    if (journal_) journal_->Append(name, record, entry.job->state());
  }
  for (Reply& reply : effects.replies) Respond(name, std::move(reply));
}

void Shard::Respond(const std::string& name, Reply reply) {
  reply.message.header.id = reply.to.id;
  // After a hold too, or it would count against those who are now told to wait a moment more.
  if (catalog_->IsMoving(name) || grace_ > Millis(0)) reply.message.header.moving = true;
  // These promise nothing, so they need not wait for the disk.
  outbox_needs_disk_ |=
      reply.message.As<wire::PongT>() == nullptr && reply.message.As<wire::WaitT>() == nullptr;
  Frames frames = Encode(std::move(reply.message));
  if (Catalog::Entry* const entry = catalog_->Find(name)) {
    entry->counters.bytes_pulled += WireBytes(frames, options_.token.has_value());
  }
  outbox_.push_back({{std::move(reply.to.peer), std::move(frames)}});
}

Result<std::vector<Outgoing>> Shard::Flush() {
  if (journal_) {
    const double since = options_.stopwatch();
    GRADWIRE_TRY(journal_->Commit(outbox_needs_disk_));
    const double seconds = options_.stopwatch() - since;
    for (auto& [name, entry] : catalog_->entries()) {
      if (std::exchange(entry.journaled, false)) entry.counters.journal_seconds += seconds;
    }
  }
  outbox_needs_disk_ = false;
  GRADWIRE_TRY(CheckRoom());
  std::vector<Outgoing> released;
  if (shortage_.empty()) {
    released.swap(withheld_);
    deleters_.clear();
  }
  for (Unsent& unsent : std::exchange(outbox_, {})) {
    (shortage_.empty() || unsent.during_hold ? released : withheld_)
        .push_back(std::move(unsent.outgoing));
  }
  return released;
}

bool Shard::WriteCheckpoints() {
  bool wrote = false;
  for (auto& [name, entry] : catalog_->entries()) {
    if (!journal_ || !journal_->IsWriting(name) || IsHolding()) continue;
    const bool awaited =
        closing_ || entry.creating || entry.job->pinning() || entry.job->state().ledger().finished;
    if (!awaited && !journal_->IsSliceDue(name)) continue;
    wrote = true;
    if (entry.creating || entry.job->pinning()) entry.since_writing = {};
    if (!entry.checkpoint_begun_at) {
      LogDebug(JobLabel(name), ": checkpointing from round ", entry.job->state().round());
    }
    const double begun_at = entry.checkpoint_begun_at.value_or(options_.stopwatch());
    entry.checkpoint_begun_at = begun_at;
    if (!journal_->WriteSlice(name)) continue;
    entry.checkpoint_begun_at.reset();
    entry.checkpoint_done_at = options_.stopwatch();
    entry.counters.checkpoint_duration = entry.checkpoint_done_at - begun_at;
    ++entry.counters.checkpoints;
    LogDebug(JobLabel(name), ": checkpointed at round ", entry.job->state().round());
    entry.creating = false;
    entry.job->SetPinning(false);
  }
  return wrote;
}

Status Shard::Close() {
  if (!journal_) return {};
  closing_ = true;
  for (auto& [name, entry] : catalog_->entries()) {
    const bool must_finish = entry.creating || entry.job->pinning();
    if (!must_finish && !entry.job->lost() && journal_->HasChanges(name)) {
      journal_->Checkpoint(name, entry.job->state());
    }
  }
  while (WriteCheckpoints()) GRADWIRE_TRY(journal_->Commit(/*replying=*/false));
  GRADWIRE_TRY(journal_->Commit(/*replying=*/true));
  const bool was_held = !shortage_.empty();
  GRADWIRE_TRY(CheckRoom());
  if (shortage_.empty()) return was_held ? Close() : Status();
  return Error(StatusCode::kUnavailable, "stopped without a last checkpoint: ", shortage_);
}

wire::ShardStatusT Shard::Inspect() {
  wire::ShardStatusT status;
  status.version = kVersion;
  status.place = Box(place());
  status.durability = options_.journal.every_round ? "journal" : "checkpoints";
  if (!journal_) status.durability = "memory";
  status.refused_messages = refused_messages_;
  status.max_memory_bytes = options_.max_memory_bytes;
  status.checkpoint_interval = ToSeconds(options_.journal.checkpoint_interval);
  status.checkpoints_cut_short = journal_ ? journal_->cut_short() : 0;
  status.pins_failed = catalog_->pins_failed();
  status.shortage = shortage_;
  status.connections = census_.connections;
  status.connection_limit = census_.limit;
  status.connections_turned_away = census_.turned_away;
  for (const auto& [name, entry] : catalog_->entries()) {
    if (IsDeposit(name)) continue;
    wire::JobStatusT& job = *status.jobs.emplace_back(Box(entry.counters));
    job.name = name;
    entry.job->Report(job);
    if (!shortage_.empty() && job.state != "finished" && job.state != "lost" &&
        job.state != "diverged") {
      job.state = "held";
    }
    if (const Catalog::Entry* const deposit = catalog_->Find(DepositOf(name)))
      AddDeposit(*deposit, job);
    if (!journal_) continue;
    job.checkpoint_age = options_.stopwatch() - entry.checkpoint_done_at;
    for (const wire::Kept& pin : journal_->Pins(name))
      job.pinned_rounds.push_back(pin.mark().round());
  }
  return status;
}

bool Shard::HasWorkers() {
  for (auto& [name, entry] : catalog_->entries()) {
    const Roster& roster = entry.job->roster();
    if (roster.AnyLive() || roster.AnyLeaving() || !roster.Members().empty()) return true;
  }
  return false;
}

const JobState* Shard::FindJob(const std::string& name) {
  const Catalog::Entry* const entry = catalog_->Find(name);
  return entry == nullptr ? nullptr : &entry->job->state();
}

}  // namespace gradwire
