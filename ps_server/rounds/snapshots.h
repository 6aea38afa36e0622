#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "gradwire/base/clock.h"
#include "gradwire/ps_server/journal/job_state.h"
#include "gradwire/schema/message.h"

namespace gradwire {

// A client with something large on its way says so twice a second. After this long without a word
// it no longer counts as making progress. After the second its upload or download gives way to any
// other that needs the room, and after kLongestOutage it is dropped.
inline constexpr Millis kTransferLull{3000};
inline constexpr Millis kTransferTimeout{30'000};

// Serves full pulls, each from one round while training goes on. A pinned round is read in place,
// and is copied only if the next one closes first.
class Snapshots {
 public:
  Snapshots(const JobState& state, ThreadPool& pool) : state_(state), pool_(pool) {}

  // Adds the float32 size of what it sends to `dense_bytes`.
  Message Serve(const wire::PullT& pull, const Portion& portion, std::uint64_t& dense_bytes);

  // Whether weights with this hash are the published ones.
  bool Matches(std::uint64_t hash, const Portion& portion);

  // The reader, if it is one, is still at work.
  void Renew(std::uint64_t reader);

  // Call it before the published weights change.
  void Detach();

  void Tick(Millis elapsed);

 private:
  struct Snapshot {
    Slices slices;
    Stubs stubs;
    std::optional<FloatBuffer> copy;
    std::map<std::uint64_t, Millis> idle_readers;
  };

  Message Open(const wire::PullT& pull, const Portion& portion);
  std::uint64_t CurrentHash(const Portion& portion);
  [[nodiscard]] Message Busy() const;
  void Release(std::uint64_t reader);
  void DropSilent(Millis longest);

  const JobState& state_;
  ThreadPool& pool_;
  std::map<std::uint64_t, Snapshot> by_round_;
  // By the index and count of each part that has asked.
  std::map<std::pair<std::uint32_t, std::uint32_t>, std::uint64_t> current_hashes_;
};

}  // namespace gradwire
