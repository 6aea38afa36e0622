#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>

#include "gradwire/ps_worker/session/replica_logs.h"
#include "gradwire/schema/delta.h"
#include "gradwire/schema/layout.h"
#include "gradwire/schema/message.h"
#include "gradwire/schema/pages.h"

namespace gradwire {

// A client's copy of one shard's published weights, in memory that belongs to someone else.
class Replica {
 public:
  // `weights` has a span for each of the model's tensors. So has `decay_momentum`, if replicas
  // apply weight decay, and otherwise it is empty.
  Replica(Share share, const Slices& weights, const Slices& decay_momentum, ThreadPool& pool);

  // One that holds no weights, and so has no slices to copy. Deltas are added to `inbox`.
  static Replica OfGradients(Share share, const Slices& inbox, ThreadPool& pool);

  [[nodiscard]] const Share& share() const { return share_; }
  [[nodiscard]] const Slices& slices() const { return slices_; }
  [[nodiscard]] std::uint64_t Hash(const Stubs& stubs = {}) const {
    return HashSlices(slices_, pool_, stubs);
  }

  // The round whose weights it holds.
  [[nodiscard]] std::uint64_t round() const { return round_; }
  void set_round(std::uint64_t round);

  // The blocks of these tensors count as frozen, each until the shard sends something for it.
  void Freeze(const std::vector<bool>& tensors);
  void Thaw(std::size_t block) { frozen_[block] = 0; }

  // What can stand for the frozen blocks, and with `all` for every block, from `first` on.
  [[nodiscard]] Stubs MakeStubs(std::size_t first, bool all) const;

  // Says whose published weights it holds. While that is not 0, only Apply may write to them.
  void SetEpoch(std::uint64_t epoch);

  // The one call that any thread may make: it copies `fill.blocks`, and fills in the epoch and the
  // round. Nothing while it has no epoch.
  [[nodiscard]] std::optional<Frames> Read(wire::FillT& fill) const;

  // Applies those deltas of an Outcome that lead no further than round `until`. If any of them is
  // invalid, applies none.
  Status Apply(const Message& outcome, std::uint64_t until = UINT64_MAX);

  // From now on it notes in `log` what it writes. Whoever writes to its slices calls NoteAll.
  void LogTo(ChangeLog& log) { log_ = &log; }
  void LogTo(EditLog& log) { edit_log_ = &log; }
  void NoteAll();

  // How many deltas it has applied, and the groups that came with the last.
  [[nodiscard]] std::uint64_t applied() const { return applied_; }
  [[nodiscard]] const std::optional<wire::HyperT>& hyper() const { return hyper_; }

 private:
  void ApplyToBlock(const Delta& delta, std::size_t b, Entries& entries);

  Share share_;
  std::size_t tensors_;
  Slices slices_;
  Slices targets_;  // Of deltas.
  ThreadPool& pool_;
  ChangeLog* log_ = nullptr;
  EditLog* edit_log_ = nullptr;
  std::vector<std::uint8_t> frozen_;                                    // By block.
  std::unique_ptr<std::mutex> mutex_ = std::make_unique<std::mutex>();  // For Read.
  std::uint64_t epoch_ = 0;
  std::uint64_t round_ = 0;
  std::uint64_t applied_ = 0;
  std::optional<wire::HyperT> hyper_;
};

}  // namespace gradwire
