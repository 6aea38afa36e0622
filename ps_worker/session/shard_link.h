#pragma once

#include <cstdint>
#include <optional>

#include "gradwire/ps_worker/session/transfer.h"

namespace gradwire {

// A worker's dealings with one shard. It keeps the replica of that shard's blocks equal to the
// shard's, through restarts of the shard and the loss of its disk.
class ShardLink {
 public:
  static constexpr Millis kProbeInterval{2000};  // During a long wait.

  // `hello` describes the worker, and must outlive the link.
  ShardLink(RpcClient& rpc, std::size_t shard, Replica replica, const wire::HelloT& hello);

  [[nodiscard]] std::size_t shard() const { return shard_; }
  [[nodiscard]] const Replica& replica() const { return transfer_.replica(); }
  [[nodiscard]] Transfer& transfer() { return transfer_; }
  [[nodiscard]] const Transfer& transfer() const { return transfer_; }

  // The shard's last welcome. Nothing if it did not have the job.
  [[nodiscard]] const std::optional<wire::WelcomeT>& welcome() const { return welcome_; }
  [[nodiscard]] std::uint64_t generation() const { return welcome_ ? welcome_->generation : 0; }

  // What the last answer to a push said of the last round: Outcome's `rates`, `workforce` and
  // `outdated`. Equal workers are counted in the second too, if the job has need of that.
  [[nodiscard]] const std::vector<float>& leading_rates() const { return leading_rates_; }
  [[nodiscard]] const wire::WorkforceT& workforce() const { return workforce_; }
  [[nodiscard]] bool outdated() const { return outdated_; }

  // The latest that the shard has told of in this generation, or null.
  [[nodiscard]] const wire::Cadence* cadence() const { return cadence_ ? &*cadence_ : nullptr; }

  // As the shard last told it.
  [[nodiscard]] const wire::Guard& guard() const { return guard_; }

  // It goes with the next push or leave.
  void Attach(const wire::ReportT& report) { report_ = Box(report); }
  std::unique_ptr<wire::ReportT> TakeReport() { return std::move(report_); }

  // Asks for this rank's seat as a new process.
  Task<> Introduce(wire::IfExists if_exists);

  // Whether the shard had stubs when it last welcomed this worker.
  [[nodiscard]] bool has_stubs() const { return welcome_ && welcome_->lack; }

  // Waits until workers have sent what the shard is owed, and with `whole` the frozen weights too.
  Task<> AwaitWeights(bool whole);

  // Makes the replica the shard's current weights. True if it already was, or only lagged.
  Task<> Download();

  // Fills in who pushes, and applies what comes back. True if the shard hands the push back.
  Task<> Exchange(wire::PushT push, Frames update);

  // Replaces `frames` with the merge of all the workers' contributions.
  Task<> Gather(wire::ContributeT contribute, Frames& frames);

  // Waits for the rounds that hold this worker's pushes, and applies them.
  Task<> Drain();

  // Applies whatever deltas the shard has, and so notices if it has lost its state.
  Task<> Probe() { return CatchUp(0); }

  // Passes the rounds before `round` that this worker has skipped, if the shard is still in one.
  Task<> PassUntil(std::uint64_t round);

  // The reason why the shard could not pin `round`, or an empty string.
  Task<std::string> Pin(std::uint64_t round);

  Task<wire::RulingT> Vote(wire::Mark saved, bool force);

  // Starts generation `next` at `saved`, whose weights the replica must hold. True if the shard
  // had its own state for that round.
  Task<> Rewind(wire::Mark saved, std::uint64_t next);

  // Moves to a generation that a Rewind has started.
  Task<> Enter(std::uint64_t generation);

  // True if the job then has no members. With `interrupted` it stays unfinished all the same.
  Task<> Leave(bool finished, bool interrupted = false);

  // What creates this worker's job on the shard, and what asks for the deltas that the replica
  // lacks.
  [[nodiscard]] wire::UploadT NewUpload(wire::Purpose purpose, std::uint64_t run,
                                        std::uint64_t generation, std::uint64_t replaces) const;
  [[nodiscard]] wire::CatchUpT NewCatchUp(std::uint64_t until) const;

  // Calls until the shard gives a real answer, recovering in between.
  Task<Message> Ask(Message request);

  // Applies an Outcome, pulling what its deltas do not reach, or recovers from Stale or Absent.
  Task<> Absorb(Message response);

 private:
  void Hear(const wire::Cadence* cadence, const wire::Guard* guard);
  Task<Message> Hello(std::uint64_t generation, wire::IfExists if_exists);
  Task<> Recover(Message cause);
  Task<> Reseed(std::uint64_t boot_nonce);
  Task<> TryDownload(bool same_epoch);
  Task<Message> Push(wire::PushT push, Frames update);
  Task<> CatchUp(std::uint64_t until);
  [[nodiscard]] wire::PushT NewPass(std::uint64_t round) const;

  RpcClient& rpc_;
  std::size_t shard_;
  Transfer transfer_;
  const wire::HelloT& hello_;
  std::optional<wire::WelcomeT> welcome_;
  std::unique_ptr<wire::ReportT> report_;
  // One past the last round that this worker has pushed for; that this epoch has answered a push
  // for; and that it has counted one for.
  std::uint64_t sent_until_ = 0;
  std::uint64_t answered_until_ = 0;
  std::uint64_t counted_until_ = 0;
  std::vector<float> leading_rates_;
  wire::WorkforceT workforce_;
  bool aside_ = false;
  std::optional<wire::Cadence> cadence_;
  wire::Guard guard_;
  std::uint64_t first_hash_ = 0;  // Of the weights that it came with, if they may replace stubs.
  bool outdated_ = false;
  bool was_current_ = false;
  bool leaving_ = false;
};

}  // namespace gradwire
