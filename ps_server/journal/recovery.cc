#include "gradwire/ps_server/journal/recovery.h"

#include <algorithm>
#include <atomic>

#include "gradwire/base/limits.h"
#include "gradwire/base/text.h"

namespace gradwire {
namespace {

constexpr std::size_t kMostRoundsAtOnce = 32;

template <typename Content>
Result<Record> Require(RecordStore& records, const std::string& key, std::string_view what) {
  GRADWIRE_LET(record, records.Get(key));
  if (!record || record->As<Content>() == nullptr) {
    return Error(StatusCode::kCorrupt, what, " is missing");
  }
  return std::move(*record);
}

// Takes each block through all of the rounds that it lacks while it is in the cache, since a round
// with weight decay touches every element. `block_rounds` tells the round that each was saved at.
Status ReplayRounds(const std::vector<LoggedRound>& rounds,
                    std::span<const std::uint64_t> block_rounds, Weights& weights,
                    ThreadPool& pool) {
  std::vector<std::atomic<std::uint64_t>> checksums(rounds.size());
  pool.ForEach(block_rounds.size(), [&](std::size_t block, std::size_t lane) {
    for (std::size_t r = 0; r < rounds.size(); ++r) {
      if (block_rounds[block] > rounds[r].delta.base) continue;
      checksums[r] += weights.Replay(*rounds[r].input, rounds[r].delta, block, lane);
    }
  });
  for (std::size_t r = 0; r < rounds.size(); ++r) {
    const auto needed = [&](std::uint64_t reached) { return reached <= rounds[r].delta.base; };
    if (checksums[r] == rounds[r].checksum || !std::ranges::all_of(block_rounds, needed)) continue;
    return Error(StatusCode::kCorrupt, "the journal gives other weights in round ",
                 rounds[r].delta.next - 1, " than were published");
  }
  return {};
}

}  // namespace

Result<std::optional<wire::ManifestT>> ReadManifest(RecordStore& records) {
  GRADWIRE_LET(used, records.HasAny("", "\xff"));
  if (!used) return std::optional<wire::ManifestT>();
  GRADWIRE_LET(record, Require<wire::ManifestT>(records, ManifestKey(), "the manifest"));
  wire::ManifestT& manifest = *record.As<wire::ManifestT>();
  if (manifest.place->shard() >= manifest.place->shards() ||
      manifest.place->shards() > kMaxShards) {
    return Error(StatusCode::kCorrupt, "the manifest names an impossible shard");
  }
  return std::optional(std::move(manifest));
}

Result<wire::HeadT> ReadHead(RecordStore& records, std::string_view job) {
  GRADWIRE_LET(record, Require<wire::HeadT>(records, HeadKey(job), "the job's head record"));
  wire::HeadT& head = *record.As<wire::HeadT>();
  if (head.pin_marks.size() != head.pin_checkpoints.size()) {
    return Error(StatusCode::kCorrupt, "the job's pinned checkpoints do not add up");
  }
  return std::move(head);
}

Status RecoverPin(RecordStore& records, const wire::HeadT& head, wire::Mark mark, JobState& state) {
  const std::uint64_t checkpoint = FindPin(head, mark).value();
  const std::size_t i =
      std::ranges::find(head.pin_checkpoints, checkpoint) - head.pin_checkpoints.begin();
  state.SetGuard(PinsOf(head)[i].guard());
  return ReadCheckpoint(records, checkpoint, state).status();
}

std::optional<std::uint64_t> FindPin(const wire::HeadT& head, wire::Mark mark) {
  for (std::size_t i = 0; i < head.pin_marks.size(); ++i) {
    const wire::Mark& pin = head.pin_marks[i];
    if (pin.generation() == mark.generation() && pin.round() == mark.round()) {
      return head.pin_checkpoints[i];
    }
  }
  return {};
}

std::vector<wire::Kept> PinsOf(const wire::HeadT& head) {
  std::vector<wire::Kept> pins;
  for (const wire::Mark& mark : head.pin_marks) {
    const std::size_t i = pins.size();
    pins.emplace_back(mark, i < head.pin_guards.size() ? head.pin_guards[i] : wire::Guard(),
                      head.ledger->decaying);
  }
  return pins;
}

Result<Record> ReadBlock(RecordStore& records, std::uint64_t checkpoint, std::size_t block) {
  GRADWIRE_LET(record, Require<wire::BlockT>(records, StreamKey(checkpoint, block),
                                             "a block of the checkpoint"));
  if (record.payload.size() == Weights::kPlanes - 1) record.payload.emplace_back();
  if (record.payload.size() == Weights::kPlanes) return std::move(record);
  return Error(StatusCode::kCorrupt, "a block of the checkpoint is incomplete");
}

Result<std::vector<std::uint64_t>> ReadCheckpoint(RecordStore& records, std::uint64_t checkpoint,
                                                  JobState& state) {
  std::vector<std::uint64_t> block_rounds(state.weights().share().blocks.size());
  for (std::size_t b = 0; b < block_rounds.size(); ++b) {
    GRADWIRE_LET(record, ReadBlock(records, checkpoint, b));
    GRADWIRE_TRY(WritePage(record.payload, state.weights().planes(b)));
    GRADWIRE_TRY(state.SetStub(b, Stub::From(record.As<wire::BlockT>()->stub)));
    block_rounds[b] = record.As<wire::BlockT>()->round;
  }
  return block_rounds;
}

Result<RecoveredJob> RecoverJob(RecordStore& records, const wire::HeadT& head, wire::Place place,
                                std::uint64_t free_bytes, ThreadPool& pool) {
  GRADWIRE_LET(created, JobState::Create(*head.job, place, free_bytes, pool));
  RecoveredJob job{std::move(created), {}, head.first_record};
  JobState& state = *job.state;
  state.Reset(head.job->generation, *head.ledger);
  GRADWIRE_LET(block_rounds, ReadCheckpoint(records, head.checkpoint, state));
  std::uint64_t index = block_rounds.size();
  const auto next_key = [&] { return StreamKey(head.checkpoint, index++); };
  for (std::size_t i = 0; i < head.held; ++i) {
    GRADWIRE_LET(held, Require<wire::HeldT>(records, next_key(), "a push of the checkpoint"));
    GRADWIRE_TRY(state.RestoreHeld(*held.As<wire::HeldT>(), held.payload));
  }
  if (head.relayed) {
    GRADWIRE_LET(mean, Require<wire::RelayedT>(records, next_key(), "the checkpoint's last mean"));
    GRADWIRE_TRY(state.RestoreRelayed(*mean.As<wire::RelayedT>(), mean.payload));
    job.history.Add(*state.relayed(), state);
  }
  for (std::size_t i = 0; i < head.gathered; ++i) {
    GRADWIRE_LET(merge, Require<wire::GatheredT>(records, next_key(), "a merge of the checkpoint"));
    state.PutMergeResult(*merge.As<wire::GatheredT>(), merge.payload);
  }

  Weights& weights = state.weights_to_replay();
  std::vector<LoggedRound> batch;
  std::size_t batch_bytes = 0;
  for (;; ++job.next_record) {
    GRADWIRE_LET(record, records.Get(StreamKey(head.log, job.next_record)));
    if (!record) break;
    job.lost = job.lost || record->As<wire::GapT>() != nullptr;
    if (job.lost) continue;
    if (record->As<wire::FilledT>() != nullptr) {  // Its weights have had the earlier rounds.
      GRADWIRE_TRY(ReplayRounds(std::exchange(batch, {}), block_rounds, weights, pool));
      batch_bytes = 0;
    }
    std::optional<LoggedRound> ended;
    GRADWIRE_TRY(state.Replay(*record, ended));
    if (ended) job.history.Add(ended->delta, state);
    if (!ended || !ended->input) continue;
    batch_bytes += TotalBytes(ended->delta.update.frames());
    for (const Update& push : ended->input->pushes.updates())
      batch_bytes += TotalBytes(push.frames());
    batch.push_back(std::move(*ended));
    if (batch.size() < kMostRoundsAtOnce && batch_bytes <= weights.share().elements / 4) continue;
    GRADWIRE_TRY(ReplayRounds(std::exchange(batch, {}), block_rounds, weights, pool));
    batch_bytes = 0;
  }
  GRADWIRE_TRY(ReplayRounds(batch, block_rounds, weights, pool));
  // A crash can leave parts of the next record, but nothing after it.
  GRADWIRE_LET(goes_on, records.HasAny(StreamKey(head.log, job.next_record + 1),
                                       StreamKey(head.log + 1, 0)));
  if (goes_on) return Error(StatusCode::kCorrupt, "record ", job.next_record, " is missing");
  if (std::any_of(block_rounds.begin(), block_rounds.end(),
                  [&](std::uint64_t round) { return round > state.round(); })) {
    return Error(StatusCode::kCorrupt, "the journal ends before its checkpoint does");
  }
  return job;
}

}  // namespace gradwire
