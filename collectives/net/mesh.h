#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "gradwire/collectives/net/rendezvous.h"
#include "gradwire/collectives/net/router.h"
#include "gradwire/transport/dialer.h"

namespace gradwire::collectives {

// Drives a Router over ZeroMQ. A rank dials each peer that it has a link to, and sends on that
// connection; it receives on its listener. A thread keeps the links going while the caller
// computes. Any thread may call it.
class Mesh {
 public:
  static constexpr Millis kPartingPatience{2000};

  static Result<std::shared_ptr<Mesh>> Connect(const PeerOptions& options);

  [[nodiscard]] Place place() const { return place_; }

  // Runs `work` on the router, and sends what that has queued.
  template <typename Work>
  auto With(const Work& work) {
    const std::lock_guard lock(mutex_);
    const Sending sending{*this};
    return work(board_);
  }

  // Calls `work` until it returns true or fails, and in between waits for something to happen.
  Status RunUntil(const std::function<Result<bool>()>& work);

  // Waits for each peer until it has all that has been sent, or has been silent for `patience`.
  Status Drain(Millis patience);

  // Leaves, drains and stops.
  Status Close(Millis patience);

  // False in a forked child, which has neither the thread nor the use of the sockets.
  [[nodiscard]] bool usable() const;

 private:
  struct Sending {
    Mesh& mesh;
    ~Sending() { mesh.SendAll(); }
  };

  Mesh(Arrival arrival, std::unique_ptr<Dialer> dialer, const PeerOptions& options);

  void Serve();
  void OnPacket(const Peer& sender, const Frames& frames);
  Status OnJoin(const Peer& sender, const Packet& join);
  void OnAnswer(Rank peer, const Frames& frames);
  void TendConnections();
  void BeatBackwards();
  void SendAll();
  Result<bool> AllJoined();

  const Place place_;
  const int process_;
  PeerOptions options_;  // Kept whole, since its `publish` may hold a store that others still read.

  std::mutex mutex_;
  std::condition_variable stirred_;
  std::uint64_t stirs_ = 0;
  Router board_;
  Roster roster_;
  bool must_join_;
  std::map<Rank, Peer> joiners_;  // On rank 0, those that wait for the whole roster.
  Millis join_at_{0};
  std::map<Rank, Peer> routes_;  // The connection that each peer has dialed.
  Millis beat_at_{0};
  std::unique_ptr<Dialer> dialer_;
  std::vector<Rank> dialed_;  // By the dialer's numbers.
  std::map<Rank, std::size_t> connections_;

  std::unique_ptr<Listener> listener_;  // The thread's alone.
  std::atomic<bool> stop_ = false;
  std::once_flag stopped_;
  std::thread thread_;
};

}  // namespace gradwire::collectives
