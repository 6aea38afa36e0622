#include "gradwire/cli/fresh_deposit.h"

namespace gradwire::cli {

Result<FoundDeposit> AwaitDeposit(DepositClient& deposits, const wire::JobSpecT& spec,
                                  Millis timeout) {
  const RpcClient& rpc = deposits.client().rpc();
  for (std::uint64_t round = UINT64_MAX;;) {
    GRADWIRE_LET(offer, deposits.Ask({}, /*holding=*/false, round));
    GRADWIRE_LET(listing, deposits.Look());
    if (offer) round = offer->round;
    const bool imported = !spec.settings;
    if (imported || (listing && listing->Reaches(spec.generation, round)))
      return FoundDeposit{listing};
    const bool hopeless = !offer || (offer->donor == wire::Donor::Nobody && !offer->finished);
    if (hopeless || rpc.Waited({}) >= timeout) return FoundDeposit{listing, /*fresh=*/false};
    GRADWIRE_TRY(deposits.client().Pause(rpc.now(), ""));
  }
}

}  // namespace gradwire::cli
