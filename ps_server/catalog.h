#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "gradwire/base/random.h"
#include "gradwire/ps_server/journal/journal.h"
#include "gradwire/ps_server/rounds/job.h"

namespace gradwire {

// A shard's jobs by name, and how they come and go: uploads, pins, rewinds and deletion.
// Whatever replaces a job starts a new epoch, and is answered only once it is durable.
// A job's deposit is an entry too: one that is uploaded and pulled, but never trained.
class Catalog {
 public:
  struct Entry {
    [[nodiscard]] bool writing() const { return since_writing < kTransferLull; }
    void NoteMoving() {
      since_moving = {};
      job->NoteMoving();
    }

    wire::JobStatusT counters;  // They outlive the job's epochs.
    std::unique_ptr<Job> job;
    bool creating = false;  // Its first checkpoint is not done, so it must not act.
    // Since a client last had something large on its way, and since a slice was last written of a
    // checkpoint that someone waits for.
    Millis since_moving = kTransferLull;
    Millis since_writing = kTransferLull;

    // For monitoring. The times are by the shard's stopwatch.
    bool journaled = false;  // It has records that the next Flush commits.
    double checkpoint_done_at = 0;
    std::optional<double> checkpoint_begun_at;
  };

  // `journal` is null for a shard that lives in memory.
  Catalog(wire::Place place, std::uint64_t max_memory_bytes, Journal* journal, Random random,
          ThreadPool& pool);

  // Loads the journal's jobs.
  Status Recover();

  [[nodiscard]] std::map<std::string, Entry>& entries() { return entries_; }
  [[nodiscard]] Entry* Find(const std::string& name);
  [[nodiscard]] std::uint64_t pins_failed() const { return pins_failed_; }

  [[nodiscard]] const std::vector<wire::Revocation>& revocations() const { return revocations_; }

  // Counts a request's bytes towards its job, or the upload that will make one.
  void CountRequest(const std::string& name, std::uint64_t bytes);

  // Whether something large of the job's, or of its deposit, is being sent or written.
  [[nodiscard]] bool IsMoving(const std::string& name) const;

  // The response about a job that this shard does not have, or has lost.
  [[nodiscard]] Message Absent(const std::string& name) const;

  // The parts of a rank make one upload together, which takes effect when all have committed.
  Message OnUpload(const std::string& name, const wire::UploadT& upload, const wire::Part* part);
  Message OnUploadPage(const std::string& name, const wire::UploadPageT& page,
                       const Frames& payload, const wire::Part* part);
  Message OnCommit(const std::string& name, const wire::CommitT& commit, const wire::Part* part);
  Message OnDelete(const std::string& name);

  // Takes what a ping says of transfers. The response is the job's business.
  void OnPing(const std::string& name, const wire::PingT& ping);

  // A revocation outlasts its job, and may come before it.
  Status Revoke(const std::string& name, const wire::ControlT& removal);

  // These need the job to exist.
  Message OnDescribe(const std::string& name);
  Message OnDump(const std::string& name, const wire::DumpT& dump);
  Message OnPin(const std::string& name, const wire::PinT& pin);
  Message OnRewind(const std::string& name, const wire::RewindT& rewind);

  // Goes on from a lost job's checkpoint, unless a worker is uploading something newer. With
  // `behind`, workers are told, and need their user's word to train on.
  void ResumeFromCheckpoint(const std::string& name, bool behind);

  // Drops abandoned uploads.
  void Tick(Millis elapsed);

 private:
  struct Staged {
    wire::UploadT upload;
    std::unique_ptr<JobState> state;
    Slices slices;
    Millis idle{0};
    std::uint64_t bytes = 0;
    std::uint64_t dense_bytes = 0;
    std::uint64_t arrived_bytes = 0;              // Of the slices that have come.
    std::map<std::uint32_t, std::size_t> filled;  // By part: how many those are.
    std::set<std::uint32_t> committed;            // Parts.
  };

  [[nodiscard]] std::uint64_t FreeBytes() const;
  [[nodiscard]] std::size_t CountJobs() const;
  void DropSilentUploads(Millis longest);
  void Remove(const std::string& name);

  // The response that refuses the upload, if it may not replace what is here now.
  std::optional<Message> Refusal(const std::string& name, const wire::UploadT& upload);
  wire::LedgerT NewLedger(std::uint64_t round, const wire::Founders& founders);
  void Install(const std::string& name, std::unique_ptr<JobState> state,
               const wire::Mark* pin = nullptr);
  Message DoneOnceDurable(const std::string& name);

  wire::Place place_;
  std::uint64_t max_memory_bytes_;
  Journal* journal_;
  Random random_;
  ThreadPool& pool_;
  std::uint64_t boot_nonce_;
  std::uint64_t pins_failed_ = 0;
  std::map<std::string, Entry> entries_;
  std::map<std::string, Staged> staged_;
  std::vector<std::uint64_t> deleted_runs_;  // Their workers must not re-seed them.
  std::vector<wire::Revocation> revocations_;
};

}  // namespace gradwire
