#include "gradwire/ps_server/journal/recovery.h"

#include <algorithm>

#include "gradwire/base/limits.h"
#include "gradwire/base/text.h"

namespace gradwire {
namespace {

template <typename Content>
Result<Record> Require(RecordStore& records, const std::string& key, std::string_view what) {
  GRADWIRE_LET(record, records.Get(key));
  if (!record || record->As<Content>() == nullptr) {
    return Error(StatusCode::kCorrupt, what, " is missing");
  }
  return std::move(*record);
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

std::optional<std::uint64_t> FindPin(const wire::HeadT& head, wire::Mark mark) {
  for (std::size_t i = 0; i < head.pin_marks.size(); ++i) {
    const wire::Mark& pin = head.pin_marks[i];
    if (pin.generation() == mark.generation() && pin.round() == mark.round()) {
      return head.pin_checkpoints[i];
    }
  }
  return {};
}

Result<std::vector<std::uint64_t>> ReadCheckpoint(RecordStore& records, std::uint64_t checkpoint,
                                                  const JobState& state) {
  std::vector<std::uint64_t> block_rounds(state.weights().share().blocks.size());
  for (std::size_t b = 0; b < block_rounds.size(); ++b) {
    GRADWIRE_LET(record, Require<wire::BlockT>(records, StreamKey(checkpoint, b),
                                               "a block of the checkpoint"));
    if (record.payload.size() == Weights::kPlanes - 1) record.payload.emplace_back();
    if (record.payload.size() != Weights::kPlanes) {
      return Error(StatusCode::kCorrupt, "a block of the checkpoint is incomplete");
    }
    GRADWIRE_TRY(WritePage(record.payload, state.weights().planes(b)));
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
  for (std::size_t i = 0; i < head.held; ++i) {
    GRADWIRE_LET(held,
                 Require<wire::HeldT>(records, StreamKey(head.checkpoint, block_rounds.size() + i),
                                      "a push of the checkpoint"));
    GRADWIRE_TRY(state.RestoreHeld(held));
  }

  if (head.relayed) {
    GRADWIRE_LET(mean, Require<wire::RelayedT>(
                           records, StreamKey(head.checkpoint, block_rounds.size() + head.held),
                           "the checkpoint's last mean"));
    GRADWIRE_TRY(state.RestoreRelayed(*mean.As<wire::RelayedT>(), mean.payload));
    job.history.Add(*state.relayed(), state);
  }

  const std::size_t first_result = block_rounds.size() + head.held + (head.relayed ? 1 : 0);
  for (std::size_t i = 0; i < head.gathered; ++i) {
    GRADWIRE_LET(result,
                 Require<wire::GatheredT>(records, StreamKey(head.checkpoint, first_result + i),
                                          "a merge of the checkpoint"));
    state.PutMergeResult(*result.As<wire::GatheredT>(), result.payload);
  }

  Replayer replayer = state.NewReplayer(block_rounds);
  for (;; ++job.next_record) {
    GRADWIRE_LET(record, records.Get(StreamKey(head.log, job.next_record)));
    if (!record) break;
    job.lost = job.lost || record->As<wire::GapT>() != nullptr;
    if (job.lost) continue;
    std::vector<Delta> deltas;
    GRADWIRE_TRY(state.Replay(*record, replayer, deltas));
    for (Delta& delta : deltas) job.history.Add(std::move(delta), state);
  }
  GRADWIRE_TRY(replayer.Flush());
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
