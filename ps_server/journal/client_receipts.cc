#include "gradwire/ps_server/journal/client_receipts.h"

#include "gradwire/base/limits.h"
#include "gradwire/base/text.h"
#include "gradwire/schema/buffers.h"

namespace gradwire {
namespace {

std::uint32_t TicketOf(const wire::PushT& push) { return push.worker->incarnation() >> 32; }

Result<Extras> UnpackFederated(std::span<const float> packed) {
  if (packed.empty()) return Extras();
  if (packed.size_bytes() <= kMaxFederatedBufferBytes) return UnpackExtras(packed);
  return Error(StatusCode::kLimit, "the model's buffers take more than ", kMaxFederatedBufferBytes,
               " bytes");
}

}  // namespace

std::uint64_t ClientReceipts::ReservedBytes(const wire::JobSpecT& spec) {
  constexpr std::uint64_t kBytesPerClient = 80;  // In the map, and in a checkpoint's head.
  constexpr std::uint64_t kCopiesOfExtras = 4;
  const bool federated = spec.settings && spec.settings->federated;
  return (federated ? spec.settings->federated->num_users * kBytesPerClient : 0) +
         kCopiesOfExtras * AsBytes(spec.extras).size();
}

Status ClientReceipts::SetExtras(std::span<const float> packed) {
  GRADWIRE_LET(extras, UnpackFederated(packed));
  extras_ = std::move(extras);
  buffers_ = Frame(ValuesOf(extras_.buffers));
  return {};
}

Status ClientReceipts::CheckSameExtras(std::span<const float> packed) const {
  GRADWIRE_LET(extras, UnpackFederated(packed));
  return CheckSameBuffers(extras, extras_);
}

Status ClientReceipts::Check(const wire::PushT& push, const wire::FederatedT& federated) const {
  if (push.worker->rank() >= federated.num_users) {
    return Error(StatusCode::kInvalidArgument, "there is no client ", push.worker->rank(), " of ",
                 federated.num_users);
  }
  if (push.samples == 0) return Error(StatusCode::kInvalidArgument, "it stands for no samples");
  if (push.buffers.empty() || push.buffers.size() == buffers_.size()) return {};
  return Error(StatusCode::kCorrupt, "it has ", push.buffers.size(), " bytes of buffers, not ",
               buffers_.size());
}

void ClientReceipts::Count(const wire::PushT& push) {
  const std::uint32_t client = push.worker->rank();
  if (push.hyper) receipts_[client] = {push.round, client, TicketOf(push)};
}

bool ClientReceipts::HasCounted(const wire::PushT& push) const {
  const auto found = receipts_.find(push.worker->rank());
  return found != receipts_.end() && found->second.round() == push.round &&
         found->second.ticket() == TicketOf(push);
}

std::uint64_t ClientReceipts::PushedUntil(std::uint32_t client) const {
  const auto found = receipts_.find(client);
  return found == receipts_.end() ? 0 : found->second.round() + 1;
}

void ClientReceipts::SaveReceipts(wire::LedgerT& ledger) const {
  for (const auto& [client, receipt] : receipts_) ledger.receipts.push_back(receipt);
}

void ClientReceipts::LoadReceipts(const std::vector<wire::Receipt>& receipts) {
  receipts_.clear();
  for (const wire::Receipt& receipt : receipts) receipts_[receipt.client()] = receipt;
}

bool ClientReceipts::Average(std::span<const HeldPush> pushes, const wire::FederatedT& federated) {
  std::vector<ByteView> unread;
  std::vector<double> weights;
  for (const HeldPush& each : pushes) {
    const wire::PushT* const push = each.held.push.get();
    if (!push->hyper || push->buffers.empty()) continue;
    unread.emplace_back(push->buffers);
    weights.push_back(federated.weighted ? push->samples : 1);
  }
  if (unread.empty()) return false;
  std::vector<ByteView> parts(unread.size());
  for (Buffer& buffer : extras_.buffers) {
    for (std::size_t p = 0; p < parts.size(); ++p) {
      parts[p] = unread[p].first(buffer.bytes.size());
      unread[p] = unread[p].subspan(buffer.bytes.size());
    }
    buffer.bytes = Merged(MergeOf(buffer), parts, weights);
  }
  buffers_ = Frame(ValuesOf(extras_.buffers));
  return true;
}

}  // namespace gradwire
