#include "gradwire/ps_server/journal/journal.h"

#include <algorithm>
#include <set>

#include "gradwire/base/log.h"

namespace gradwire {
namespace {

// The newest pin may be one whose workers died before they had saved their own states.
constexpr std::size_t kPinsKept = 2;

// Rough estimates of the costs of recovery. They start a checkpoint before replay would take
// longer than kReplaySeconds, unless the checkpoint itself would cost more than it saves.
constexpr double kReplaySeconds = 0.5;
constexpr double kSecondsPerRecord = 20e-6;
constexpr double kSecondsPerJournalByte = 10e-9;
constexpr double kSecondsPerDecayedElement = 0.2e-9;
constexpr double kSecondsPerCheckpointElement = 30e-9;

// A checkpoint goes faster than this only to end before the next is due.
constexpr double kPacedElementsPerSecond = 6e6;

double MostReplaySeconds(const JobState& state) {
  const auto elements = static_cast<double>(state.weights().share().elements);
  return std::max(kReplaySeconds, kSecondsPerCheckpointElement * elements);
}

std::set<std::uint64_t> StreamsOf(const wire::HeadT& head) {
  std::set<std::uint64_t> streams(head.pin_checkpoints.begin(), head.pin_checkpoints.end());
  streams.insert({head.checkpoint, head.log});
  return streams;
}

void AddPin(wire::HeadT& head, wire::Mark mark) {
  const std::optional<std::uint64_t> same = FindPin(head, mark);
  std::vector<std::uint64_t>& checkpoints = head.pin_checkpoints;
  head.pin_guards.resize(checkpoints.size());
  if (same || checkpoints.size() >= kPinsKept) {
    const auto old =
        same ? std::find(checkpoints.begin(), checkpoints.end(), *same) : checkpoints.begin();
    head.pin_marks.erase(head.pin_marks.begin() + (old - checkpoints.begin()));
    head.pin_guards.erase(head.pin_guards.begin() + (old - checkpoints.begin()));
    checkpoints.erase(old);
  }
  head.pin_marks.push_back(mark);
  head.pin_checkpoints.push_back(head.checkpoint);
  head.pin_guards.push_back(head.ledger->guard ? *head.ledger->guard : wire::Guard());
}

}  // namespace

void AddRevocation(const wire::Revocation& added, std::vector<wire::Revocation>& all) {
  const auto same = std::ranges::find_if(all, [&](const wire::Revocation& each) {
    return each.job() == added.job() && each.rank() == added.rank();
  });
  if (same == all.end()) return all.push_back(added);
  if (same->until() < added.until()) *same = added;
}

Result<std::unique_ptr<Journal>> Journal::Open(Store& store, wire::Place place,
                                               const JournalOptions& options) {
  std::unique_ptr<Journal> journal(new Journal(store, options));
  GRADWIRE_LET(manifest, ReadManifest(journal->records_));
  if (manifest) {
    const wire::Place& stored = *manifest->place;
    if (stored.shard() != place.shard() || stored.shards() != place.shards()) {
      return Error(StatusCode::kMismatch, "the data is that of shard ", stored.shard(), " of ",
                   stored.shards(), ", not of shard ", place.shard(), " of ", place.shards(),
                   ". Correct --shard and --shards, or move its jobs with `gradwire reshard`");
    }
    journal->manifest_ = std::move(*manifest);
  } else {
    journal->manifest_.place = Box(place);
    journal->records_.Put(ManifestKey(), journal->manifest_);
  }
  GRADWIRE_TRY(journal->Sweep());
  return journal;
}

// Reads the heads, and erases the streams that none of them names: checkpoints cut short.
Status Journal::Sweep() {
  std::set<std::uint64_t> in_use;
  for (const std::string& job : manifest_.jobs) {
    GRADWIRE_LET(head, ReadHead(records_, job));
    in_use.merge(StreamsOf(head));
    logs_[job].head = std::move(head);
  }
  in_use.insert(UINT64_MAX);
  for (const std::uint64_t stream : in_use) {
    GRADWIRE_LET(found, records_.HasAny(StreamKey(next_stream_, 0), StreamKey(stream, 0)));
    if (found) {
      LogInfo("discarding a checkpoint that was cut short");
      ++cut_short_;
      records_.Erase(StreamKey(next_stream_, 0), StreamKey(stream, 0));
    }
    if (stream != UINT64_MAX) next_stream_ = stream + 1;
  }
  return {};
}

Result<RecoveredJob> Journal::Recover(const std::string& job, std::uint64_t free_bytes,
                                      ThreadPool& pool) {
  Log& log = logs_.at(job);
  GRADWIRE_LET(recovered, RecoverJob(records_, *log.head, *manifest_.place, free_bytes, pool));
  log.next_record = recovered.next_record;
  log.has_gap = recovered.lost;
  // Otherwise a shard that is killed often would replay more each time.
  if (log.next_record > log.head->first_record) log.age = options_.checkpoint_interval;
  return std::move(recovered);
}

void Journal::Append(const std::string& job, const Record& record, const JobState& state) {
  Log& log = logs_.at(job);
  const bool journaled = options_.every_round || log.draft;
  if (!journaled && log.has_gap) return;
  log.has_gap = !journaled;
  records_.Put(StreamKey(log.head->log, log.next_record++), journaled ? record : wire::GapT());
  needs_sync_ = true;
  if (!options_.every_round) return;

  // Weights take no longer to read from the log than from a checkpoint.
  const std::size_t bytes = record.As<wire::FilledT>() ? 0 : TotalBytes(record.payload);
  log.replay_seconds += kSecondsPerRecord + kSecondsPerJournalByte * static_cast<double>(bytes);
  if (record.As<wire::ClosedT>() == nullptr) return;
  if (state.ledger().decaying) {
    log.replay_seconds +=
        kSecondsPerDecayedElement * static_cast<double>(state.weights().share().elements);
  }
  log.closed_replay_seconds = log.replay_seconds;
}

bool Journal::IsWriting(const std::string& job) const { return logs_.at(job).draft.has_value(); }

bool Journal::HasChanges(const std::string& job) const {
  const Log& log = logs_.at(job);
  return !log.head || log.next_record > log.head->first_record;
}

bool Journal::IsDue(const std::string& job, const JobState& state, Millis elapsed) {
  Log& log = logs_.at(job);
  log.age += elapsed;
  // Without a journal, the last weights exist nowhere else once the workers have gone.
  const bool at_risk = !options_.every_round && state.ledger().finished;
  return !log.draft && HasChanges(job) &&
         (at_risk || log.age >= options_.checkpoint_interval ||
          log.replay_seconds > MostReplaySeconds(state));
}

// The log's growth counts only as a round closes, since the workers are then busy for a while.
bool Journal::IsSliceDue(const std::string& job) const {
  const Log& log = logs_.at(job);
  const JobState& state = *log.draft->state;
  const auto elements = static_cast<double>(state.weights().share().elements);
  const auto written = static_cast<double>(log.draft->elements_written);
  return written == elements || written <= kPacedElementsPerSecond * ToSeconds(log.age) ||
         written <= elements * log.closed_replay_seconds / MostReplaySeconds(state);
}

void Journal::EraseStream(std::uint64_t stream) {
  records_.Erase(StreamKey(stream, 0), StreamKey(stream + 1, 0));
}

Journal::Draft& Journal::StartDraft(Log& log, const JobState& state) {
  if (log.draft) EraseStream(log.draft->head.checkpoint);
  Draft& draft = log.draft.emplace(Draft{&state, log.head.value_or(wire::HeadT()), 0});
  wire::HeadT& head = draft.head;
  if (log.head && log.head->job->run != state.spec().run) {
    head.pin_marks.clear();
    head.pin_checkpoints.clear();
    head.pin_guards.clear();
  }
  head.job = Box(state.spec());
  head.ledger = Box(state.SaveLedger());
  head.checkpoint = next_stream_++;
  head.first_record = log.next_record;
  std::uint64_t index = state.weights().share().blocks.size();
  const auto put = [&](const Record& each) {
    records_.Put(StreamKey(head.checkpoint, index++), each);
  };
  head.held = 0;
  for (const auto& [round, pushes] : state.held()) {
    for (const HeldPush& push : pushes) put({push.held, push.update.frames()});
    head.held += pushes.size();
  }
  head.relayed = state.relayed().has_value();
  if (const std::optional<Delta>& delta = state.relayed()) {
    wire::RelayedT relayed;
    relayed.base = delta->base;
    relayed.next = delta->next;
    if (delta->hyper) relayed.hyper = Box(*delta->hyper);
    put({std::move(relayed), delta->update.frames()});
  }
  const std::vector<Record> merges = state.SaveMergeResults();
  std::ranges::for_each(merges, put);
  head.gathered = merges.size();
  log.has_gap = false;
  log.age = {};
  log.replay_seconds = log.closed_replay_seconds = 0;
  return draft;
}

void Journal::Checkpoint(const std::string& job, const JobState& state) {
  StartDraft(logs_.at(job), state);
}

void Journal::CreateJob(const std::string& job, const JobState& state, const wire::Mark* pin) {
  Log& log = logs_[job];
  log.next_record = 0;
  wire::HeadT& head = StartDraft(log, state).head;
  head.log = next_stream_++;
  if (pin != nullptr) AddPin(head, *pin);
}

void Journal::Pin(const std::string& job, const JobState& state, wire::Mark mark) {
  AddPin(StartDraft(logs_.at(job), state).head, mark);
}

bool Journal::WriteSlice(const std::string& job) {
  Log& log = logs_.at(job);
  Draft& draft = *log.draft;
  const Weights& weights = draft.state->weights();
  const std::vector<std::uint32_t>& sizes = weights.share().block_sizes;
  for (std::size_t bytes = 0;
       draft.next_block < sizes.size() && bytes < options_.checkpoint_slice_bytes;
       ++draft.next_block) {
    wire::BlockT block{.round = draft.state->round()};
    const auto stub = draft.state->stubs().find(draft.next_block);
    if (stub != draft.state->stubs().end()) block.stub = stub->second.ToBytes();
    Frames page = ReadPage(weights.planes(draft.next_block));
    if (page.back().size() == 0) page.pop_back();
    bytes += sizes[draft.next_block] * sizeof(float) * page.size();
    draft.elements_written += sizes[draft.next_block];
    draft.last_write = records_.PutBulk(StreamKey(draft.head.checkpoint, draft.next_block),
                                        {block, std::move(page)});
  }
  if (draft.next_block < sizes.size() || !records_.IsSettled(draft.last_write)) return false;
  FinishDraft(job, log);
  return true;
}

// One atomic write makes the new checkpoint the job's and erases what it makes needless.
void Journal::FinishDraft(const std::string& job, Log& log) {
  wire::HeadT head = std::move(log.draft->head);
  log.draft.reset();
  records_.Put(HeadKey(job), head);
  if (log.head) {
    const std::set<std::uint64_t> kept = StreamsOf(head);
    for (const std::uint64_t stream : StreamsOf(*log.head)) {
      if (!kept.contains(stream)) EraseStream(stream);
    }
    if (head.log == log.head->log) {
      records_.Erase(StreamKey(head.log, log.head->first_record),
                     StreamKey(head.log, head.first_record));
    }
  } else {
    manifest_.jobs.push_back(job);
    if (!hiding_new_jobs_) records_.Put(ManifestKey(), manifest_);
  }
  log.head = std::move(head);
  needs_sync_ = true;
}

std::vector<wire::Kept> Journal::Pins(const std::string& job) const {
  const Log& log = logs_.at(job);
  return log.head ? PinsOf(*log.head) : std::vector<wire::Kept>();
}

Result<Record> Journal::ReadPinned(const std::string& job, wire::Mark mark, std::size_t block) {
  GRADWIRE_TRY(records_.Commit(/*sync=*/false));
  return ReadBlock(records_, FindPin(*logs_.at(job).head, mark).value(), block);
}

void Journal::SetRevocations(std::vector<wire::Revocation> revocations) {
  manifest_.revocations = std::move(revocations);
  if (!hiding_new_jobs_) records_.Put(ManifestKey(), manifest_);
  needs_sync_ = true;
}

bool Journal::HasPin(const std::string& job, wire::Mark mark) const {
  const Log& log = logs_.at(job);
  return log.head && FindPin(*log.head, mark);
}

Status Journal::ReadPin(const std::string& job, wire::Mark mark, JobState& into) {
  GRADWIRE_TRY(records_.Commit(/*sync=*/false));
  return RecoverPin(records_, *logs_.at(job).head, mark, into);
}

void Journal::Delete(const std::string& job, const std::vector<std::uint64_t>& deleted_runs) {
  Log& log = logs_.at(job);
  if (log.draft) EraseStream(log.draft->head.checkpoint);
  if (log.head) {
    for (const std::uint64_t stream : StreamsOf(*log.head)) EraseStream(stream);
  }
  logs_.erase(job);
  records_.Erase(HeadKey(job), HeadKey(job) + '\0');
  std::erase(manifest_.jobs, job);
  manifest_.deleted_runs = deleted_runs;
  records_.Put(ManifestKey(), manifest_);
  needs_sync_ = true;
}

void Journal::ShowNewJobs() {
  hiding_new_jobs_ = false;
  records_.Put(ManifestKey(), manifest_);
  needs_sync_ = true;
}

Status Journal::Commit(bool replying) {
  const bool sync = replying && needs_sync_;
  needs_sync_ = needs_sync_ && !sync;
  return records_.Commit(sync);
}

}  // namespace gradwire
