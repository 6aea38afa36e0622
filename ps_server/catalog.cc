#include "gradwire/ps_server/catalog.h"

#include <algorithm>

#include "gradwire/base/limits.h"
#include "gradwire/base/log.h"
#include "gradwire/ps_server/journal/backup.h"

namespace gradwire {
namespace {

constexpr std::size_t kDeletedRunsKept = 4096;

Message Superseded(std::string_view name) {
  return FailureMessage(Error(StatusCode::kFenced, JobLabel(name),
                              " was deleted, replaced or rewound by others. Stop this worker"));
}

}  // namespace

Catalog::Catalog(wire::Place place, std::uint64_t max_memory_bytes, Journal* journal, Random random,
                 ThreadPool& pool)
    : place_(place),
      max_memory_bytes_(max_memory_bytes),
      journal_(journal),
      random_(random),
      pool_(pool),
      boot_nonce_(random_.NextId()) {}

Status Catalog::Recover() {
  if (journal_ == nullptr) return {};
  deleted_runs_ = journal_->deleted_runs();
  revocations_ = journal_->revocations();
  for (const std::string& name : journal_->jobs()) {
    Result<RecoveredJob> recovered = journal_->Recover(name, FreeBytes(), pool_);
    GRADWIRE_TRY(recovered.status().Within(JobLabel(name)));
    Entry& entry = entries_[name];
    entry.job = std::make_unique<Job>(name, std::move(recovered->state),
                                      std::move(recovered->history), entry.counters, pool_);
    if (recovered->lost) {
      entry.job->MarkLost();
      LogWarning(JobLabel(name), ": the rounds after ", entry.job->state().round(),
                 " were not journaled. Waiting for a worker to re-seed it");
    } else {
      LogInfo(JobLabel(name), ": restored at round ", entry.job->state().round());
    }
  }
  return {};
}

Catalog::Entry* Catalog::Find(const std::string& name) {
  const auto found = entries_.find(name);
  return found == entries_.end() ? nullptr : &found->second;
}

std::uint64_t Catalog::FreeBytes() const {
  std::uint64_t used = 0;
  for (const auto& [name, entry] : entries_) used += entry.job->state().ReservedBytes();
  for (const auto& [name, staged] : staged_) used += staged.state->ReservedBytes();
  return max_memory_bytes_ - std::min(used, max_memory_bytes_);
}

std::size_t Catalog::CountJobs() const {
  std::size_t jobs = 0;
  for (const auto& [name, entry] : entries_) jobs += IsDeposit(name) ? 0 : 1;
  for (const auto& [name, staged] : staged_)
    jobs += IsDeposit(name) || entries_.contains(name) ? 0 : 1;
  return jobs;
}

void Catalog::CountRequest(const std::string& name, std::uint64_t bytes) {
  if (Entry* const entry = Find(name)) {
    entry->counters.bytes_pushed += bytes;
  } else if (const auto staged = staged_.find(name); staged != staged_.end()) {
    staged->second.bytes += bytes;
  }
}

bool Catalog::IsMoving(const std::string& name) const {
  const auto moves = [this](const std::string& each) {
    const auto staged = staged_.find(each);
    const auto entry = entries_.find(each);
    return (staged != staged_.end() && staged->second.idle < kTransferLull) ||
           (entry != entries_.end() &&
            (entry->second.since_moving < kTransferLull || entry->second.writing()));
  };
  const std::string job(JobOf(name));
  return moves(job) || moves(DepositOf(job));
}

void Catalog::OnPing(const std::string& name, const wire::PingT& ping) {
  if (Entry* const entry = Find(name); entry != nullptr && ping.moving) entry->NoteMoving();
  if (ping.transfer == 0) return;
  for (const std::string& each : {name, DepositOf(name)}) {
    if (Entry* const entry = Find(each)) entry->job->snapshots().Renew(ping.transfer);
    const auto staged = staged_.find(each);
    if (staged != staged_.end() && staged->second.upload.uploader == ping.transfer) {
      staged->second.idle = {};
    }
  }
}

Message Catalog::Absent(const std::string& name) const {
  wire::AbsentT absent{.boot_nonce = boot_nonce_};
  const auto staged = staged_.find(name);
  if (staged != staged_.end() && staged->second.idle < kTransferLull) {
    absent.arrived_bytes = staged->second.arrived_bytes;
    absent.expected_bytes = SliceBytes(staged->second.slices);
  }
  return absent;
}

std::optional<Message> Catalog::Refusal(const std::string& name, const wire::UploadT& upload) {
  const Entry* const entry = Find(name);
  const JobState* const old = entry == nullptr ? nullptr : &entry->job->state();
  // A deleted job stays gone, whatever its workers or their delayed messages say.
  if (std::count(deleted_runs_.begin(), deleted_runs_.end(), upload.job->run) > 0) {
    return Superseded(name);
  }
  if (IsDeposit(name)) {
    const Entry* const owner = Find(std::string(JobOf(name)));
    if (owner == nullptr) return wire::StaleT();
    if (owner->job->state().spec().generation != upload.job->run) return Superseded(JobOf(name));
  }
  if (old != nullptr && upload.purpose != wire::Purpose::Restore &&
      old->spec().generation == upload.job->generation) {
    return wire::StaleT();
  }
  switch (upload.purpose) {
    case wire::Purpose::Create:
    case wire::Purpose::Replace:
      if (old == nullptr) return {};
      if (old->spec().generation != upload.replaces) return wire::StaleT();
      if (upload.purpose == wire::Purpose::Create && old->ledger().trained) return wire::StaleT();
      return {};
    case wire::Purpose::Restore:
      if (old != nullptr && old->spec().generation != upload.job->generation) {
        return Superseded(name);
      }
      if (upload.boot_nonce != boot_nonce_ || (old != nullptr && !entry->job->lost())) {
        return wire::StaleT();
      }
      return {};
    case wire::Purpose::Rewind:
      if (old != nullptr && old->spec().generation != upload.replaces) return Superseded(name);
      return {};
    case wire::Purpose::Import:
      break;
  }
  if (old == nullptr) return {};
  return FailureMessage(Error(StatusCode::kMismatch, JobLabel(name),
                              " exists. Choose another name, or delete it first"));
}

Message Catalog::OnUpload(const std::string& name, const wire::UploadT& upload,
                          const wire::Part* part) {
  if (std::optional<Message> refusal = Refusal(name, upload)) return std::move(*refusal);
  DropSilentUploads(kTransferTimeout);
  // Parts must not make one model of the weights of several rounds.
  std::erase_if(staged_, [&](const auto& entry) {
    const wire::UploadT& other = entry.second.upload;
    return part != nullptr && entry.first == name && other.uploader == upload.uploader &&
           (other.round != upload.round || other.job->generation != upload.job->generation);
  });
  if (const auto other = staged_.find(name); other != staged_.end()) {
    if (other->second.upload.uploader == upload.uploader) return wire::DoneT();
    // Replicas that race to re-seed, and hosts that race to create, must let the first finish.
    // Anyone else takes the place of an upload that has stalled. Between two that are going on the
    // higher id wins, on every shard, or each would cut the other short for ever.
    const bool federated = upload.job->settings && upload.job->settings->federated;
    const bool queues = upload.purpose == wire::Purpose::Restore ||
                        (federated && upload.purpose == wire::Purpose::Create);
    const bool outranked =
        other->second.idle < kTransferLull && other->second.upload.uploader > upload.uploader;
    if (queues || outranked) return WaitMessage("another upload to end");
    staged_.erase(other);
  }
  if (!IsDeposit(name) && !entries_.contains(name) && CountJobs() >= kMaxJobs) {
    return FailureMessage(Error(StatusCode::kLimit, "the shard already has ", kMaxJobs,
                                " jobs. Remove one with `gradwire delete`"));
  }
  // The job that it replaces is about to go, and the new one touches little before then.
  const Entry* const old = Find(name);
  const std::uint64_t free = FreeBytes() + (old == nullptr ? 0 : old->job->state().ReservedBytes());
  Result<std::unique_ptr<JobState>> state = JobState::Create(*upload.job, place_, free, pool_);
  if (!state.ok()) return FailureMessage(state.status());
  Slices slices = upload.kept ? (*state)->weights().AllSlices() : (*state)->ReplicaSlices();
  staged_[name] = {upload, std::move(*state), std::move(slices)};
  return wire::DoneT();
}

Message Catalog::OnUploadPage(const std::string& name, const wire::UploadPageT& page,
                              const Frames& payload, const wire::Part* part) {
  const auto found = staged_.find(name);
  if (found == staged_.end() || found->second.upload.uploader != page.uploader) {
    return wire::StaleT();
  }
  const Portion portion = found->second.state->PortionOf(part);
  const Slices own = portion.Of(found->second.slices);
  const std::span slices(own);
  found->second.idle = {};
  found->second.dense_bytes += TotalBytes(payload);
  const Status written =
      WritePage(payload, slices.subspan(std::min<std::size_t>(page.first, slices.size())),
                /*may_have_stubs=*/true);
  if (!written.ok()) return FailureMessage(written);
  for (std::size_t i = 0; i < payload.size(); ++i) {
    const std::optional<Stub> stub = Stub::From(payload[i].view());
    if (stub && ((!stub->frozen && found->second.upload.round > 0) ||
                 page.first + i >= found->second.state->weights().share().blocks.size()))
      return FailureMessage(Error(StatusCode::kCorrupt, "only a new job can do without weights"));
    const Status set = found->second.state->SetStub(portion.InShare(page.first + i), stub);
    if (!set.ok()) return FailureMessage(set);
  }
  std::size_t& filled = found->second.filled[portion.part().index()];
  for (; page.first <= filled && filled < page.first + payload.size(); ++filled)
    found->second.arrived_bytes += slices[filled].size_bytes();
  return wire::DoneT();
}

Message Catalog::OnCommit(const std::string& name, const wire::CommitT& commit,
                          const wire::Part* part) {
  const auto found = staged_.find(name);
  if (found == staged_.end() || found->second.upload.uploader != commit.uploader) {
    const Entry* const entry = Find(name);
    const bool done = entry != nullptr && !entry->job->lost() &&
                      entry->job->state().spec().generation == commit.generation;
    return done ? DoneOnceDurable(name) : wire::StaleT();
  }
  auto node = staged_.extract(found);
  Staged& staged = node.mapped();
  const wire::UploadT& upload = staged.upload;
  if (std::optional<Message> refusal = Refusal(name, upload)) return std::move(*refusal);
  const Portion portion = staged.state->PortionOf(part);
  const Slices slices = portion.Of(staged.slices);
  if (staged.committed.insert(portion.part().index()).second &&
      HashSlices(slices, pool_, portion.Of(staged.state->stubs())) != commit.hash) {
    // A late copy of an Upload may have begun it anew after a restart.
    if (staged.filled[portion.part().index()] < slices.size()) return wire::StaleT();
    return FailureMessage(Error(StatusCode::kCorrupt, "the uploaded weights have a wrong hash, so ",
                                "they changed on the way or while being sent. Nothing was stored"));
  }
  if (staged.committed.size() < portion.part().count()) {
    staged_.insert(std::move(node));
    return WaitMessage("the other ranks of this island to upload their weights");
  }

  wire::LedgerT ledger = NewLedger(upload.round, *upload.founders);
  ledger.trained =
      upload.purpose != wire::Purpose::Create && upload.purpose != wire::Purpose::Replace;
  if (upload.purpose == wire::Purpose::Rewind) ledger.parent_generation = upload.replaces;
  if (upload.kept) {
    ledger.guard = Box(upload.kept->guard());
    ledger.decaying = upload.kept->decaying();
  }
  staged.state->Reset(upload.job->generation, ledger);
  const bool same_run =
      upload.purpose == wire::Purpose::Restore || upload.purpose == wire::Purpose::Rewind;
  if (!IsDeposit(name) && !same_run) Remove(DepositOf(name));
  Install(name, std::move(staged.state), upload.kept ? &upload.kept->mark() : nullptr);

  wire::JobStatusT& counters = entries_[name].counters;
  counters.bytes_pushed += staged.bytes;
  counters.dense_bytes_pushed += staged.dense_bytes;
  if (upload.purpose == wire::Purpose::Restore) {
    ++counters.reseeds;
    LogWarning(JobLabel(name),
               ": this shard had lost its state, and was re-seeded from a worker at ", "round ",
               upload.round, ". Its residual starts from zero");
  } else if (upload.purpose == wire::Purpose::Rewind) {
    LogWarning(JobLabel(name), ": rewound to round ", upload.round,
               " from a worker's saved weights. Its residual starts from zero");
  } else if (IsDeposit(name)) {
    LogDebug(JobLabel(name), ": renewed at round ", upload.round);
  } else {
    LogInfo(JobLabel(name), ": created, with ",
            entries_[name].job->state().weights().share().elements, " weights on this shard");
  }
  return DoneOnceDurable(name);
}

void Catalog::Remove(const std::string& name) {
  staged_.erase(name);
  if (!entries_.contains(name)) return;
  if (journal_ != nullptr) journal_->Delete(name, deleted_runs_);
  entries_.erase(name);
}

Message Catalog::OnDelete(const std::string& name) {
  staged_.erase(name);
  const Entry* const entry = Find(name);
  if (entry == nullptr) return Absent(name);
  if (deleted_runs_.size() >= kDeletedRunsKept) deleted_runs_.erase(deleted_runs_.begin());
  deleted_runs_.push_back(entry->job->state().spec().run);
  Remove(DepositOf(name));
  Remove(name);
  LogInfo(JobLabel(name), ": deleted");
  return wire::DoneT();
}

Status Catalog::Revoke(const std::string& name, const wire::ControlT& removal) {
  if (revocations_.size() >= kMaxRevocations) {
    return Error(StatusCode::kLimit, "the shard has revoked the tokens of ", kMaxRevocations,
                 " ranks, which is its limit. Change the admin secret instead");
  }
  AddRevocation({RevocationKey(name), removal.until, removal.rank}, revocations_);
  if (journal_ != nullptr) journal_->SetRevocations(revocations_);
  return {};
}

Message Catalog::OnDescribe(const std::string& name) {
  const Job& job = *entries_.at(name).job;
  wire::DescriptionT description;
  description.job = Box(job.state().spec());
  description.epoch = job.state().ledger().epoch;
  description.lost = job.lost();
  description.round = job.state().round();
  if (journal_ != nullptr) description.pins = journal_->Pins(name);
  std::ranges::copy_if(revocations_, std::back_inserter(description.revocations),
                       [key = RevocationKey(name)](const auto& each) { return each.job() == key; });
  return description;
}

Message Catalog::OnDump(const std::string& name, const wire::DumpT& dump) {
  const JobState& state = entries_.at(name).job->state();
  const bool kept = dump.pin ? journal_ != nullptr && journal_->HasPin(name, *dump.pin)
                             : IsDeposit(name) && dump.epoch == state.ledger().epoch;
  if (!kept) return wire::StaleT();
  Result<Frames> page = DumpPage(state, dump.first, dump.pin.get(), journal_, name);
  return page.ok() ? Message(wire::PageT(), std::move(*page)) : FailureMessage(page.status());
}

Message Catalog::OnPin(const std::string& name, const wire::PinT& pin) {
  Job& job = *entries_.at(name).job;
  const JobState& state = job.state();
  if (pin.epoch != state.ledger().epoch) return wire::StaleT();
  if (pin.worker->incarnation() != 0 && job.roster().Renew(*pin.worker) == nullptr)
    return FailureMessage(Roster::Fenced(*pin.worker));
  if (!job.failure().ok()) return FailureMessage(job.failure());
  const auto decline = [this](std::string reason) {
    ++pins_failed_;
    return wire::DeclinedT{.reason = std::move(reason)};
  };
  if (journal_ == nullptr) return decline("it keeps jobs in memory only");
  const wire::Mark mark(state.spec().generation, pin.round);
  if (journal_->HasPin(name, mark)) return wire::DoneT();
  if (state.round() > pin.round) return decline(Cat("it is at round ", state.round()));
  if (state.incomplete()) return decline("it has yet to get some of the first weights");
  if (!job.pinning()) {
    job.SetPinning(true);
    journal_->Pin(name, state, mark);
  }
  return WaitMessage("its checkpoint to be written", entries_.at(name).writing());
}

Message Catalog::OnRewind(const std::string& name, const wire::RewindT& rewind) {
  Job& job = *entries_.at(name).job;
  const JobState& old = job.state();
  if (old.spec().generation == rewind.next) return DoneOnceDurable(name);
  if (old.spec().generation != rewind.generation) return Superseded(name);
  const wire::Mark& saved = *rewind.saved;
  wire::LedgerT ledger = NewLedger(saved.round(), *rewind.founders);
  ledger.parent_generation = rewind.generation;
  ledger.decaying = old.ledger().decaying;
  const std::uint64_t from_round = old.round();

  std::unique_ptr<JobState> state;
  if (journal_ != nullptr && journal_->HasPin(name, saved)) {
    auto fresh = JobState::Create(old.spec(), place_, FreeBytes() + old.ReservedBytes(), pool_);
    const Status read = fresh.ok() ? journal_->ReadPin(name, saved, **fresh) : fresh.status();
    if (!read.ok()) return FailureMessage(read.Within("the pinned checkpoint cannot be read"));
    state = std::move(*fresh);
  } else if (saved.generation() == rewind.generation && saved.round() == old.round() &&
             job.failure().ok() && !old.incomplete()) {
    state = job.Release();
  } else {
    return wire::DeclinedT{.reason = Cat("it has no checkpoint pinned at round ", saved.round())};
  }
  ledger.guard = Box(state->guard());
  state->Reset(rewind.next, ledger);
  // It becomes the newest pin, since it is the one that the workers' saved states need.
  Install(name, std::move(state), &saved);
  LogInfo(JobLabel(name), ": rewound from round ", from_round, " to round ", saved.round());
  return DoneOnceDurable(name);
}

void Catalog::ResumeFromCheckpoint(const std::string& name, bool behind) {
  DropSilentUploads(kTransferTimeout);
  if (staged_.contains(name)) return;
  Entry& entry = entries_.at(name);
  std::unique_ptr<JobState> state = entry.job->Release();
  wire::LedgerT ledger = state->ledger();
  ledger.epoch = random_.NextId();
  ledger.behind = behind;
  state->Reset(state->spec().generation, ledger);
  Install(name, std::move(state));
  ++entry.counters.reseeds;
  LogWarning(JobLabel(name), ": no worker has newer weights, so it goes on from its checkpoint at ",
             "round ", ledger.round);
}

// The first ranks are members before any process has come for them.
wire::LedgerT Catalog::NewLedger(std::uint64_t round, const wire::Founders& founders) {
  wire::LedgerT ledger;
  ledger.epoch = random_.NextId();
  ledger.round = round;
  ledger.trained = true;
  for (std::uint32_t rank = 0; rank < founders.world_size(); ++rank) {
    wire::SeatT& seat = *ledger.seats.emplace_back(Box(wire::SeatT()));
    seat.rank = rank;
    seat.member = true;
    seat.patience_ms = founders.patience_ms();
  }
  return ledger;
}

void Catalog::Install(const std::string& name, std::unique_ptr<JobState> state,
                      const wire::Mark* pin) {
  Entry& entry = entries_[name];
  entry.job = std::make_unique<Job>(name, std::move(state), History(), entry.counters, pool_);
  entry.creating = journal_ != nullptr;
  if (entry.creating) entry.since_writing = {};
  if (journal_ != nullptr) journal_->CreateJob(name, entry.job->state(), pin);
}

Message Catalog::DoneOnceDurable(const std::string& name) {
  const Entry& entry = entries_.at(name);
  return entry.creating ? WaitMessage("the weights to be written", entry.writing()) : wire::DoneT();
}

void Catalog::Tick(Millis elapsed) {
  for (auto& [name, entry] : entries_) {
    entry.since_moving += elapsed;
    entry.since_writing += elapsed;
  }
  for (auto& [name, staged] : staged_) staged.idle += elapsed;
  DropSilentUploads(kLongestOutage);
}

void Catalog::DropSilentUploads(Millis longest) {
  std::erase_if(staged_, [&](const auto& entry) { return entry.second.idle > longest; });
}

}  // namespace gradwire
