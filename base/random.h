#pragma once

#include <array>
#include <cstdint>
#include <random>

#include "gradwire/base/hash.h"

namespace gradwire {

// A counter-based generator: draw n is a hash of n, so it is the same on every platform.
class Random {
 public:
  explicit Random(std::uint64_t seed) : seed_(seed) {}

  // An independent generator for each `key`, whatever has been drawn from this one.
  [[nodiscard]] Random Fork(std::uint64_t key) const { return Random(At(key, 1)); }

  std::uint64_t Next() { return At(counter_++, 0); }
  std::uint64_t Below(std::uint64_t bound) { return Next() % bound; }

  // Never 0, which the protocol reads as "none".
  std::uint64_t NextId() { return Next() | 1; }

 private:
  [[nodiscard]] std::uint64_t At(std::uint64_t position, std::uint64_t domain) const {
    return Hash(AsBytes(std::array{position, domain}), seed_);
  }

  std::uint64_t seed_;
  std::uint64_t counter_ = 0;
};

// A seed that differs in every process.
inline std::uint64_t FreshSeed() {
  std::random_device device;
  return std::uint64_t{device()} << 32 | device();
}

}  // namespace gradwire
