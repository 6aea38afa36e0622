#pragma once

#include "gradwire/transport/address.h"

namespace gradwire {

// While it lives, a child that this process forks does not keep the TCP sockets that have one end
// at `address`. A DataLoader's worker would otherwise hold a port, or keep a connection open, after
// its parent has closed it or died. Any thread may make and destroy one.
class ForkShield {
 public:
  enum class End {
    kOwn,     // A listening socket, and those that it accepts.
    kRemote,  // Those that are connected, or connecting, to it.
  };

  // `address` is numeric.
  ForkShield(End end, Address address);
  ForkShield(const ForkShield&) = delete;
  ForkShield& operator=(const ForkShield&) = delete;
  ~ForkShield();

  [[nodiscard]] bool Covers(End end, const Address& address) const;

 private:
  End end_;
  Address address_;
};

}  // namespace gradwire
