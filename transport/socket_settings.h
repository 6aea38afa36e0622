#pragma once

// What both ends of a connection go by. Private to this folder.
namespace gradwire {

inline constexpr int kQueuedMessages = 32;
// This also ends a connection whose window stays shut, as that of a proxy before a slow link does.
// So it is long, and a dialer finds a vanished machine sooner with a TcpWatch.
inline constexpr int kUnacknowledgedMs = 300'000;
inline constexpr int kKeepaliveIdleSeconds = 30;
inline constexpr int kKeepaliveIntervalSeconds = 5;

}  // namespace gradwire
