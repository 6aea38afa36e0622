#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "gradwire/base/clock.h"
#include "gradwire/ps_server/journal/recovery.h"

namespace gradwire {

struct JournalOptions {
  // If false, changes are journaled only while a checkpoint is being written, and a crash loses
  // what came after the last one.
  bool every_round = true;
  Millis checkpoint_interval{300'000};
  std::size_t checkpoint_slice_bytes = std::size_t{512} << 10;
};

// Keeps one for each job and rank: that which reaches furthest.
void AddRevocation(const wire::Revocation& added, std::vector<wire::Revocation>& all);

// Makes a shard's jobs durable: a checkpoint of each, and a log of what happened since.
//
// A checkpoint is written a slice at a time between rounds, with no copy of the arrays. So its
// blocks come from different rounds; each says which, and replay brings them level.
// Changes reach the store in Commit, so until the first it only reads.
class Journal {
 public:
  // Fails if the store belongs to another shard, and claims a new one.
  static Result<std::unique_ptr<Journal>> Open(Store& store, wire::Place place,
                                               const JournalOptions& options);

  // The jobs that are durable.
  [[nodiscard]] const std::vector<std::string>& jobs() const { return manifest_.jobs; }
  [[nodiscard]] const std::vector<std::uint64_t>& deleted_runs() const {
    return manifest_.deleted_runs;
  }

  [[nodiscard]] const std::vector<wire::Revocation>& revocations() const {
    return manifest_.revocations;
  }
  void SetRevocations(std::vector<wire::Revocation> revocations);

  // How many unfinished checkpoints Open found and erased.
  [[nodiscard]] std::uint64_t cut_short() const { return cut_short_; }

  // Call it once for each of jobs(), before anything else about that job.
  Result<RecoveredJob> Recover(const std::string& job, std::uint64_t free_bytes, ThreadPool& pool);

  void Append(const std::string& job, const Record& record, const JobState& state);

  // Each starts a checkpoint, in place of any that is under way. `state` must stay alive until it
  // is done. CreateJob makes `state` the job, once it is done; until then nothing may be appended.
  // Pin keeps the checkpoint under `mark`; until it is done no round may close.
  void Checkpoint(const std::string& job, const JobState& state);
  void CreateJob(const std::string& job, const JobState& state, const wire::Mark* pin = nullptr);
  void Pin(const std::string& job, const JobState& state, wire::Mark mark);

  [[nodiscard]] bool IsWriting(const std::string& job) const;
  [[nodiscard]] bool HasChanges(const std::string& job) const;

  // Advances the job's clock, and says whether its next checkpoint should start.
  bool IsDue(const std::string& job, const JobState& state, Millis elapsed);

  // Whether the job's checkpoint has fallen behind the even pace that rounds hardly notice.
  [[nodiscard]] bool IsSliceDue(const std::string& job) const;

  // Writes one slice of the job's checkpoint. True if that completed it.
  bool WriteSlice(const std::string& job);

  [[nodiscard]] std::vector<wire::Kept> Pins(const std::string& job) const;
  [[nodiscard]] bool HasPin(const std::string& job, wire::Mark mark) const;
  Status ReadPin(const std::string& job, wire::Mark mark, JobState& into);

  // One block of a pin that the job has, as the checkpoint holds it.
  Result<Record> ReadPinned(const std::string& job, wire::Mark mark, std::size_t block);

  void Delete(const std::string& job, const std::vector<std::uint64_t>& deleted_runs);

  // Jobs that are created from HideNewJobs on become the store's only with ShowNewJobs, all at
  // once. If that never comes, the next Open erases them.
  void HideNewJobs() { hiding_new_jobs_ = true; }
  void ShowNewJobs();

  // With `replying`, all that a reply may depend on is on the disk afterwards. An error is final.
  Status Commit(bool replying);

 private:
  struct Draft {
    const JobState* state = nullptr;
    wire::HeadT head;
    std::size_t next_block = 0;
    std::uint64_t elements_written = 0;
    std::uint64_t last_write = 0;
  };

  struct Log {
    std::optional<wire::HeadT> head;  // Nothing until the first checkpoint is done.
    std::optional<Draft> draft;
    std::uint64_t next_record = 0;
    bool has_gap = false;
    // Since the latest checkpoint began:
    Millis age{0};
    double replay_seconds = 0;
    double closed_replay_seconds = 0;  // As the last round closed.
  };

  Journal(Store& store, const JournalOptions& options) : records_(store), options_(options) {}

  Status Sweep();
  Draft& StartDraft(Log& log, const JobState& state);
  void FinishDraft(const std::string& job, Log& log);
  void EraseStream(std::uint64_t stream);

  RecordStore records_;
  JournalOptions options_;
  wire::ManifestT manifest_;
  std::map<std::string, Log> logs_;
  std::uint64_t next_stream_ = 1;
  std::uint64_t cut_short_ = 0;
  // The last process may have died before it synced what this one reads and acts on.
  bool needs_sync_ = true;
  bool hiding_new_jobs_ = false;
};

}  // namespace gradwire
