#pragma once

#include <functional>
#include <map>
#include <optional>

#include "gradwire/ps_server/journal/job_state.h"

namespace gradwire {

// Makes one push of those of a rank's parts, so that rounds and the journal know nothing of parts.
// No part is answered until then, and each resends if it is forgotten. So none of this is durable.
class PushAssembler {
 public:
  explicit PushAssembler(const JobState& state) : state_(state) {}

  // Returns the rank's whole push if this was the last part that it lacked.
  std::optional<HeldPush> Add(HeldPush push, const Portion& portion);

  [[nodiscard]] bool empty() const { return by_rank_.empty(); }
  [[nodiscard]] bool Has(const wire::Identity& worker, const Portion& portion) const;

  // Forgets the parts of each rank for one of whose pushes `useless` is true.
  void Drop(const std::function<bool(const wire::PushT&)>& useless);

  [[nodiscard]] std::uint64_t held_bytes() const;

 private:
  struct Piece {
    HeldPush push;
    Portion portion;
  };
  using Pieces = std::map<std::uint32_t, Piece>;  // By part.

  [[nodiscard]] HeldPush Join(Pieces pieces, std::uint64_t into) const;

  const JobState& state_;
  std::map<std::uint32_t, Pieces> by_rank_;
};

}  // namespace gradwire
