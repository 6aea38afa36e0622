#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "gradwire/ps_server/journal/client_receipts.h"
#include "gradwire/ps_server/journal/portion.h"
#include "gradwire/ps_server/update/screen.h"
#include "gradwire/ps_server/update/weights.h"
#include "gradwire/schema/record.h"

namespace gradwire {

// What a worker gets for its contribution to a merge.
struct MergeResult {
  std::uint64_t incarnation = 0;
  std::uint64_t number = 0;
  Frames frames;
};

// A round that has ended, as the journal has it.
struct LoggedRound {
  std::optional<RoundInput> input;  // Nothing if it was skipped.
  Delta delta;
  std::uint64_t checksum = 0;
};

// What the operator may want to hear of a round.
struct RoundNotes {
  bool disagree = false;  // The workers' hyperparameters differed.
  std::vector<Finding> findings;
};

// Everything about a job that must outlive the shard's process. Each change returns the record
// that, given to Replay, makes the same change again.
class JobState {
 public:
  // Checks an untrusted `spec`, and allocates only if the job fits in `free_bytes`.
  static Result<std::unique_ptr<JobState>> Create(const wire::JobSpecT& spec, wire::Place place,
                                                  std::uint64_t free_bytes, ThreadPool& pool);

  [[nodiscard]] const wire::JobSpecT& spec() const { return spec_; }
  [[nodiscard]] const Model& model() const { return model_; }
  [[nodiscard]] const Weights& weights() const { return weights_; }
  [[nodiscard]] Slices ReplicaSlices() const { return weights_.ReplicaSlices(*rule_); }
  [[nodiscard]] Portion PortionOf(const wire::Part* part) const { return portions_.Of(part); }

  // The blocks whose published weights the shard lacks, and whether it is owed any of those.
  [[nodiscard]] const Stubs& stubs() const { return stubs_; }
  [[nodiscard]] bool incomplete() const;

  // For an upload or a checkpoint, so it is not journaled. Checks that the job may have the stub.
  Status SetStub(std::uint32_t block, std::optional<Stub> stub);

  // An imported job has that of the default settings, until it is claimed.
  [[nodiscard]] const UpdateRule& rule() const { return *rule_; }

  // Without its seats, receipts and conducts.
  [[nodiscard]] const wire::LedgerT& ledger() const { return ledger_; }
  [[nodiscard]] wire::Guard guard() const { return ledger_.guard ? *ledger_.guard : wire::Guard(); }
  void SetGuard(const wire::Guard& guard) { ledger_.guard = std::make_unique<wire::Guard>(guard); }
  [[nodiscard]] std::uint64_t round() const { return ledger_.round; }
  [[nodiscard]] const std::map<std::uint32_t, wire::SeatT>& seats() const { return seats_; }

  // Whether screening lets none of the pushes of the rank's present process count.
  [[nodiscard]] bool IsAside(std::uint32_t rank) const;

  // Null unless the job is federated.
  [[nodiscard]] const wire::FederatedT* federated() const {
    return spec_.settings ? spec_.settings->federated.get() : nullptr;
  }
  [[nodiscard]] const ClientReceipts& clients() const { return clients_; }

  // By the round that they join, and in each by rank.
  [[nodiscard]] const std::map<std::uint64_t, std::vector<HeldPush>>& held() const { return held_; }
  [[nodiscard]] std::uint64_t open_round() const {
    return held_.empty() ? round() : held_.begin()->first;
  }
  [[nodiscard]] std::uint64_t held_bytes() const { return held_bytes_; }

  // The last round's delta, if the shard's weights could not stand in for it: some or all are
  // missing, or they do not show which elements were edited.
  [[nodiscard]] const std::optional<Delta>& relayed() const { return relayed_; }

  // Each rank's latest.
  [[nodiscard]] const std::map<std::uint32_t, MergeResult>& merge_results() const {
    return merge_results_;
  }

  // Whether `push` is a resend.
  [[nodiscard]] bool HasCounted(const wire::PushT& push) const;

  // What the job counts against the shard's memory limit.
  [[nodiscard]] std::uint64_t ReservedBytes() const;

  [[nodiscard]] wire::LedgerT SaveLedger() const;

  // Keeps only the arrays. This is not journaled: a checkpoint must follow, or be the source.
  void Reset(std::uint64_t generation, const wire::LedgerT& ledger);

  // Checks the untrusted `extras`.
  Result<Record> Claim(const wire::SettingsT& settings, const std::vector<float>& extras);
  Record PutSeat(const wire::SeatT& seat);
  Record PutMergeResult(const wire::GatheredT& gathered, const Frames& frames);
  [[nodiscard]] std::vector<Record> SaveMergeResults() const;

  // Replaces the stubs of these blocks with their published weights, or leaves those that have
  // none.
  Result<Record> Fill(const wire::FilledT& filled, const Frames& page);

  // Checks an untrusted push against the model.
  Result<HeldPush> ParsePush(const wire::PushT& push, std::uint64_t into, Frames payload,
                             const Portion& portion = {}) const;
  Record Hold(HeldPush push);

  // Closes the lowest round that holds a push. After an error the job cannot go on.
  Result<Record> CloseRound(Delta& delta, RoundNotes& notes);
  Record Pause(bool paused);

  // For a federated job. Skip opens the later round `next`, and moves the held pushes there.
  Record Skip(std::uint64_t next, Delta& delta);
  Record Finish();

  // Applies a record from the journal. If that ends a round it fills `ended`, and leaves the
  // weights for the caller to bring up to date.
  Status Replay(const Record& record, std::optional<LoggedRound>& ended);
  [[nodiscard]] Weights& weights_to_replay() { return weights_; }

  // Restores a push from a checkpoint, whose ledger has already counted it.
  Status RestoreHeld(const wire::HeldT& held, const Frames& payload);
  Status RestoreRelayed(const wire::RelayedT& relayed, const Frames& payload);

 private:
  JobState(wire::JobSpecT spec, Model model, wire::Place place, Share share, UpdateRule rule,
           ThreadPool& pool);

  void Insert(HeldPush push);
  void Enforce(const wire::ClosedT& closed);
  RoundInput OpenRound(const wire::ClosedT& closed, Delta& delta);
  void FinishRound(const Delta& delta);

  wire::JobSpecT spec_;
  Model model_;
  mutable Portions portions_;
  ThreadPool& pool_;
  Weights weights_;
  Stubs stubs_;
  std::shared_ptr<const UpdateRule> rule_;
  wire::LedgerT ledger_;
  std::map<std::uint32_t, wire::SeatT> seats_;
  ClientReceipts clients_;
  Conducts conducts_;
  std::map<std::uint64_t, std::vector<HeldPush>> held_;
  std::uint64_t held_bytes_ = 0;
  std::optional<Delta> relayed_;
  std::map<std::uint32_t, MergeResult> merge_results_;
};

}  // namespace gradwire
