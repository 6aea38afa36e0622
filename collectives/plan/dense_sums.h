#pragma once

#include <span>

#include "gradwire/collectives/plan/floats.h"
#include "gradwire/collectives/topology.h"

// Exact sums, as stages of a plan, within a round that the caller has begun. Vectors travel in
// pieces of one packet, so a piece moves on while the next is still arriving. `out` may be `in`,
// and ends with the same bits on all ranks.
namespace gradwire::collectives {

// A rank's place in a tree.
struct Branch {
  static Branch Of(const Topology& topology, Rank root, Rank rank);

  std::vector<Rank> members;  // Ascending: the rank and its children.
  Rank rank = 0;
  Rank parent = 0;  // The root's is the root.
};

// The sum goes up to the root, and the total comes down. With no values it is a barrier.
void PlanTreeSum(Plan& plan, Mailbox& mailbox, const Branch& branch, std::span<const float> in,
                 std::span<float> out);

// From the root to all.
void PlanBroadcast(Plan& plan, Mailbox& mailbox, const Branch& branch, std::span<float> values);

void PlanRingSum(Plan& plan, Mailbox& mailbox, Place place, std::span<const float> in,
                 std::span<float> out);

void PlanBigRingSum(Plan& plan, Mailbox& mailbox, Place place, std::span<const float> in,
                    std::span<float> out);

// The rank `back` places before this one on the ring. A ring's chunks are numbered likewise.
inline Rank Before(Place place, std::size_t back) {
  return static_cast<Rank>((place.rank + 2 * std::size_t{place.world_size} - back) %
                           place.world_size);
}
inline Rank After(Place place) { return (place.rank + 1) % place.world_size; }

// One of `count` parts, of which the first are longer by one where they cannot be equal.
template <typename Float>
std::span<Float> ChunkOf(std::span<Float> values, std::size_t chunk, std::size_t count) {
  const std::size_t least = values.size() / count;
  const std::size_t longer = values.size() % count;
  return values.subspan(chunk * least + std::min(chunk, longer), least + (chunk < longer ? 1 : 0));
}

// Waits for `count` messages from the peer, and hands each to `use` with its number.
void PlanReceive(Plan& plan, Mailbox& mailbox, Rank from, std::size_t count,
                 std::function<Status(std::size_t number, const Frame& body)> use);

}  // namespace gradwire::collectives
