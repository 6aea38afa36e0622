#pragma once

#include <cstdint>
#include <vector>

#include "gradwire/schema/job_generated.h"

// Which clients a federated round is for. Shards and hosts each work it out, so it is part of the
// protocol.
namespace gradwire {

// max(1, floor(frac * num_users)), for a `frac` in (0, 1].
std::uint32_t DrawnPerRound(const wire::FederatedT& federated);

// That many distinct ids, ascending. Every such set is equally likely.
std::vector<std::uint32_t> Draw(const wire::FederatedT& federated, std::uint64_t round);

}  // namespace gradwire
