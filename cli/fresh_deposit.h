#pragma once

#include "gradwire/ps_worker/session/deposit_client.h"

namespace gradwire::cli {

struct FoundDeposit {
  std::optional<DepositClient::Listing> listing;
  bool fresh = true;
};

// Asks the workers for a fresh deposit, and settles for an older one if none comes in time.
Result<FoundDeposit> AwaitDeposit(DepositClient& deposits, const wire::JobSpecT& spec,
                                  Millis timeout);

}  // namespace gradwire::cli
