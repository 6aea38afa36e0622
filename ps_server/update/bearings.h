#pragma once

#include <span>
#include <vector>

#include "gradwire/compression/format/update.h"
#include "gradwire/schema/layout.h"

namespace gradwire {

// How an update lies beside the others of its round.
struct Bearing {
  double cosine = 0;  // With the others' sum, in which each has the length 1.
  double largest = 0;
};

struct Sighting {
  const Update* update = nullptr;
  double norm = 0;      // Above 0 and finite.
  bool trusted = true;  // If not, it is left out of every sum.
};

// The thread count changes no bit.
std::vector<Bearing> BearingsOf(std::span<const Sighting> updates, const Share& share,
                                ThreadPool& pool);

}  // namespace gradwire
