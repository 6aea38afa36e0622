#include "gradwire/transport/socket_io.h"

#include <atomic>

#include "gradwire/base/limits.h"
#include "gradwire/transport/socket_settings.h"

namespace gradwire {
namespace {

constexpr std::size_t kLargestCopiedFrame = 8192;

zmq::message_t ToMessage(const Frame& frame) {
  if (frame.size() == 0) return {};
  if (frame.size() <= kLargestCopiedFrame) return {frame.view().data(), frame.size()};
  // ZeroMQ's I/O thread lets go of this reference once the bytes are out. Its queue already orders
  // that after this call; the counter says so where ThreadSanitizer can see it.
  static std::atomic<std::uint64_t> handed_over = 0;
  const auto release = [](void* /*data*/, void* held) {
    handed_over.load(std::memory_order_acquire);
    delete static_cast<Frame*>(held);
  };
  auto* const held = new Frame(frame);
  handed_over.fetch_add(1, std::memory_order_release);
  return {const_cast<std::uint8_t*>(frame.view().data()), frame.size(), release, held};
}

// cppzmq throws when a signal arrives, even in a call that does not block.
template <typename Call>
int Uninterrupted(const Call& call) {
  int result = call();
  while (result < 0 && zmq_errno() == EINTR) result = call();
  return result;
}

}  // namespace

void Configure(zmq::socket_t& socket, bool ipv6) {
  socket.set(zmq::sockopt::ipv6, ipv6);
  socket.set(zmq::sockopt::linger, 0);
  socket.set(zmq::sockopt::maxmsgsize, static_cast<std::int64_t>(kMaxFrameBytes));
  socket.set(zmq::sockopt::sndhwm, kQueuedMessages);
  socket.set(zmq::sockopt::rcvhwm, kQueuedMessages);
  // TCP finds vanished peers. ZeroMQ's own heartbeats can abort the process on a full queue.
  socket.set(zmq::sockopt::tcp_maxrt, kUnacknowledgedMs);
  socket.set(zmq::sockopt::tcp_keepalive, 1);
  socket.set(zmq::sockopt::tcp_keepalive_idle, kKeepaliveIdleSeconds);
  socket.set(zmq::sockopt::tcp_keepalive_intvl, kKeepaliveIntervalSeconds);
}

void SetKey(zmq::socket_t& socket, int option, const Key& key) {
  if (zmq_setsockopt(socket.handle(), option, key.data(), key.size()) != 0) throw zmq::error_t();
}

bool SendFrames(zmq::socket_t& socket, const Frames& frames) {
  bool sent = true;
  for (std::size_t i = 0; i < frames.size(); ++i) {
    zmq::message_t message = ToMessage(frames[i]);
    const int flags = ZMQ_DONTWAIT | (i + 1 < frames.size() ? ZMQ_SNDMORE : 0);
    if (Uninterrupted([&] { return zmq_msg_send(message.handle(), socket.handle(), flags); }) < 0) {
      if (i == 0) return false;
      sent = false;  // The socket now swallows frames up to the last, so finish the message.
    }
  }
  return sent;
}

bool ReceiveFrames(zmq::socket_t& socket, Frames& frames) {
  frames.clear();
  for (bool more = true; more;) {
    auto message = std::make_shared<zmq::message_t>();
    const auto receive = [&] {
      return zmq_msg_recv(message->handle(), socket.handle(), ZMQ_DONTWAIT);
    };
    if (Uninterrupted(receive) < 0) return false;
    more = message->more();
    const ByteView view(message->data<std::uint8_t>(), message->size());
    if (frames.size() < kMaxFramesPerMessage) frames.emplace_back(std::move(message), view);
  }
  return true;
}

void Poll(std::span<zmq_pollitem_t> items, Millis timeout) {
  const int ready = zmq_poll(items.data(), static_cast<int>(items.size()), timeout.count());
  GRADWIRE_CHECK(ready >= 0 || zmq_errno() == EINTR);
}

}  // namespace gradwire
