#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "gradwire/base/clock.h"

namespace gradwire {

// Shows how far a long transfer with the shards has come: as a bar on a terminal, and otherwise as
// a line in the log now and then. One that ends within two seconds shows nothing.
class Progress {
 public:
  Progress() = default;
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { Clear(); }

  // One shard's part, in bytes. `activity` must be a literal.
  void Set(std::size_t shard, std::string_view activity, std::uint64_t done, std::uint64_t total);

  // The transfer is over once every part has ended.
  void End(std::size_t shard, bool whole);
  void Clear();

  void Tick(Millis elapsed);

  // Such as "uploading the weights: 25% of 102.2 MB, about 31 s left". Empty if there is none.
  [[nodiscard]] std::string Text() const;

 private:
  struct Part {
    std::uint64_t first = 0;  // What was done when it was first seen.
    std::uint64_t done = 0;
    std::uint64_t total = 0;
    bool ended = false;
  };

  [[nodiscard]] Part Sum() const;

  std::map<std::size_t, Part> parts_;
  std::string_view activity_;
  Millis age_{0};
  Millis advanced_at_{0};
  Millis shown_at_{0};
};

}  // namespace gradwire
