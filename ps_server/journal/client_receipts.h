#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "gradwire/base/bytes.h"
#include "gradwire/ps_server/update/aggregator.h"
#include "gradwire/schema/extras.h"

namespace gradwire {

// What a federated job keeps of its clients, as a part of its JobState: each one's last counted
// push, and the mean of their buffers.
class ClientReceipts {
 public:
  // What it may come to hold, against the shard's memory limit.
  static std::uint64_t ReservedBytes(const wire::JobSpecT& spec);

  // These take untrusted JobSpec.extras.
  Status SetExtras(std::span<const float> packed);
  Status CheckSameExtras(std::span<const float> packed) const;

  [[nodiscard]] const Extras& extras() const { return extras_; }
  [[nodiscard]] const Frame& buffers() const { return buffers_; }  // Their values, end to end.

  // Checks what only a client's push has.
  Status Check(const wire::PushT& push, const wire::FederatedT& federated) const;

  // A pass leaves no receipt.
  void Count(const wire::PushT& push);
  [[nodiscard]] bool HasCounted(const wire::PushT& push) const;

  // One past the round of the client's last counted push, or 0.
  [[nodiscard]] std::uint64_t PushedUntil(std::uint32_t client) const;

  void SaveReceipts(wire::LedgerT& ledger) const;
  void LoadReceipts(const std::vector<wire::Receipt>& receipts);

  // Makes the buffers the mean of those in checked pushes. False if none has any.
  bool Average(std::span<const HeldPush> pushes, const wire::FederatedT& federated);

 private:
  std::map<std::uint32_t, wire::Receipt> receipts_;
  Extras extras_;
  Frame buffers_;
};

}  // namespace gradwire
