#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <vector>

#include "gradwire/base/clock.h"
#include "gradwire/transport/peer.h"
#include "gradwire/transport/zmtp_session.h"

// Private to this folder.
namespace gradwire {

// The messages between a listener's thread and its owner. Connections go by their numbers.
class Mailroom {
 public:
  struct Letter {
    std::uint64_t connection = 0;
    Frames frames;
  };

  // For the listener's thread.
  void Deliver(std::uint64_t connection, const Peer& from,
               std::vector<ZmtpSession::Arrival> arrivals) {
    {
      const std::lock_guard lock(mutex_);
      Inbox& inbox = inboxes_[connection];
      inbox.from = from;
      for (ZmtpSession::Arrival& arrival : arrivals) {
        unread_bytes_ += arrival.held_bytes;
        inbox.arrivals.push_back(std::move(arrival));
      }
    }
    delivered_.notify_one();
  }

  std::size_t Unread(std::uint64_t connection) {
    const std::lock_guard lock(mutex_);
    const auto found = inboxes_.find(connection);
    return found == inboxes_.end() ? 0 : found->second.arrivals.size();
  }

  [[nodiscard]] std::uint64_t unread_bytes() const { return unread_bytes_; }

  std::vector<Letter> Collect() {
    const std::lock_guard lock(mutex_);
    return std::exchange(outbox_, {});
  }

  // For the owner. Connections take turns, so a flood on one does not keep the others waiting.
  void Wait(Millis timeout) {
    std::unique_lock lock(mutex_);
    if (timeout > Millis(0)) delivered_.wait_for(lock, timeout, [&] { return !inboxes_.empty(); });
  }

  bool Read(Peer& from, Frames& frames) {
    const std::lock_guard lock(mutex_);
    if (inboxes_.empty()) return false;
    auto next = inboxes_.upper_bound(last_read_);
    if (next == inboxes_.end()) next = inboxes_.begin();
    last_read_ = next->first;
    std::deque<ZmtpSession::Arrival>& arrivals = next->second.arrivals;
    from = next->second.from;
    from.oversized = arrivals.front().oversized;
    frames = std::move(arrivals.front().frames);
    from.hung_up = frames.empty();
    unread_bytes_ -= arrivals.front().held_bytes;
    arrivals.pop_front();
    if (arrivals.empty()) inboxes_.erase(next);
    return true;
  }

  // True if it is the first since the last Collect.
  bool Post(Letter letter) {
    const std::lock_guard lock(mutex_);
    outbox_.push_back(std::move(letter));
    return outbox_.size() == 1;
  }

 private:
  struct Inbox {
    Peer from;
    std::deque<ZmtpSession::Arrival> arrivals;
  };

  std::mutex mutex_;
  std::condition_variable delivered_;
  std::map<std::uint64_t, Inbox> inboxes_;  // None is empty.
  std::uint64_t last_read_ = 0;
  std::atomic<std::uint64_t> unread_bytes_ = 0;
  std::vector<Letter> outbox_;
};

}  // namespace gradwire
