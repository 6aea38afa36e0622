#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "gradwire/ps_server/journal/history.h"
#include "gradwire/ps_server/journal/record_store.h"

// Reading a store back. Nothing here writes, and whatever is amiss is an error.
namespace gradwire {

// Nothing if the store is new.
Result<std::optional<wire::ManifestT>> ReadManifest(RecordStore& records);

Result<wire::HeadT> ReadHead(RecordStore& records, std::string_view job);

// The checkpoint that is pinned under `mark`.
std::optional<std::uint64_t> FindPin(const wire::HeadT& head, wire::Mark mark);

// Fills the arrays of `state`, and returns the round at which each block was saved.
Result<std::vector<std::uint64_t>> ReadCheckpoint(RecordStore& records, std::uint64_t checkpoint,
                                                  JobState& state);

// Gives `state` the arrays and the guard of a pin that `head` has.
Status RecoverPin(RecordStore& records, const wire::HeadT& head, wire::Mark mark, JobState& state);

struct RecoveredJob {
  std::unique_ptr<JobState> state;
  History history;
  std::uint64_t next_record = 0;
  bool lost = false;  // The job went on after this state, without a journal.
};

// The head's checkpoint, with its journal replayed.
Result<RecoveredJob> RecoverJob(RecordStore& records, const wire::HeadT& head, wire::Place place,
                                std::uint64_t free_bytes, ThreadPool& pool);

std::vector<wire::Kept> PinsOf(const wire::HeadT& head);

// A Block, with a frame for every plane.
Result<Record> ReadBlock(RecordStore& records, std::uint64_t checkpoint, std::size_t block);

}  // namespace gradwire
