#pragma once

#include <zmq.hpp>

#include "gradwire/base/bytes.h"
#include "gradwire/base/clock.h"
#include "gradwire/transport/token.h"

// Frames on libzmq's sockets. Private to this folder.
namespace gradwire {

// Sets the bounds and deadlines that every TCP socket gets.
void Configure(zmq::socket_t& socket, bool ipv6);

void SetKey(zmq::socket_t& socket, int option, const Key& key);

// Neither blocks. A message is sent or received whole or not at all.
bool SendFrames(zmq::socket_t& socket, const Frames& frames);

// A message with more than kMaxFramesPerMessage frames is cut short, which Decode reports.
bool ReceiveFrames(zmq::socket_t& socket, Frames& frames);

// Returns early on a signal.
void Poll(std::span<zmq_pollitem_t> items, Millis timeout);

inline zmq_pollitem_t Readable(zmq::socket_t& socket) {
  return {socket.handle(), 0, ZMQ_POLLIN, 0};
}

}  // namespace gradwire
