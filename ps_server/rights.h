#pragma once

#include <span>

#include "gradwire/ps_server/catalog.h"
#include "gradwire/transport/token.h"

namespace gradwire {

// Whether a token that opens the request's job also allows the request. `entry` is that job, or
// null. docs/reference/security.md tells what a worker's token may do.
Status CheckRights(const Bearer& bearer, const Message& request, const Catalog::Entry* entry,
                   std::span<const wire::Revocation> revocations);

}  // namespace gradwire
