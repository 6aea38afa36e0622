#include "gradwire/ps_worker/federated/client_store.h"

#include "gradwire/schema/envelope.h"
#include "gradwire/schema/message.h"

namespace gradwire {
namespace {

constexpr std::uint16_t kShelfVersion = 1;

std::string SettledName(std::uint32_t client) { return Cat(client, ".client"); }
std::string UnsettledName(std::uint32_t client) { return Cat(client, ".pushing"); }
std::string CopyName(std::uint32_t client) { return Cat(client, ".weights"); }

Status Misfit() { return Error(StatusCode::kCorrupt, "it belongs to another job or client"); }

}  // namespace

Status ClientStore::Open(std::uint64_t run) {
  run_ = run;
  return blobs_.Open(run);
}

template <typename Item>
Status ClientStore::Write(const std::string& name, Item item, const Slices& arrays,
                          const Frames& more) {
  Frames payload;
  while (payload.size() < arrays.size()) {
    const Frames page = ReadPage(std::span(arrays).subspan(payload.size()));
    payload.insert(payload.end(), page.begin(), page.end());
  }
  payload.insert(payload.end(), more.begin(), more.end());
  wire::ShelvedT root;
  root.version = kShelfVersion;
  root.frames = static_cast<std::uint32_t>(payload.size());
  root.run = run_;
  root.item.Set(std::move(item));
  return blobs_.Put(name, Seal(root, payload));
}

template <typename Item>
Result<Item> ClientStore::Read(const std::string& name, const Slices& arrays, Frames& more) {
  GRADWIRE_LET(frames, blobs_.Get(name));
  wire::ShelvedT root;
  GRADWIRE_TRY(OpenRoot("file", kShelfVersion, frames.empty() ? Frame() : frames[0], root));
  if (root.run != run_ || root.item.type != wire::ItemUnionTraits<Item>::enum_value ||
      root.item.value == nullptr || root.frames != frames.size() - 1 ||
      root.frames < arrays.size()) {
    return Misfit();
  }
  const auto rest = frames.begin() + 1 + std::ssize(arrays);
  if (!arrays.empty()) GRADWIRE_TRY(WritePage({frames.begin() + 1, rest}, arrays));
  more.assign(rest, frames.end());
  return std::move(*static_cast<Item*>(root.item.value));
}

Result<bool> ClientStore::IsUnsettled(std::uint32_t client) {
  return blobs_.Has(UnsettledName(client));
}

Result<Client> ClientStore::ReadClient(const std::string& name, std::uint32_t id,
                                       const Slices& memory) {
  Frames more;
  GRADWIRE_LET(resting, Read<wire::RestingT>(name, memory, more));
  if (resting.client != id || resting.epochs.size() != resting.update_frames.size())
    return Misfit();
  Client client{id, resting.pushed_until};
  if (!resting.push || name == SettledName(id)) return client;
  client.dispatch = {std::move(*resting.push), resting.epochs};
  std::span<const Frame> rest = more;
  for (const std::uint32_t count : resting.update_frames) {
    if (count > rest.size()) return Misfit();
    client.dispatch->updates.emplace_back(rest.begin(), rest.begin() + count);
    rest = rest.subspan(count);
  }
  return client;
}

Result<Client> ClientStore::Load(std::uint32_t client, const Slices& memory) {
  for (const std::string& name : {UnsettledName(client), SettledName(client)}) {
    GRADWIRE_LET(found, blobs_.Has(name));
    if (!found) continue;
    Result<Client> read = ReadClient(name, client, memory);
    if (read.status().code() == StatusCode::kUnavailable || read.ok()) return read;
    return Error(read.status().code(), blobs_.Where(name),
                 " cannot be used: ", read.status().message(),
                 ". Delete it to go on without that client's residual");
  }
  for (const std::span<float> array : memory) ClearFloats(array);
  return Client{client};
}

Status ClientStore::Save(const Client& client, const Slices& memory) {
  wire::RestingT resting;
  resting.client = client.id;
  resting.pushed_until = client.pushed_until;
  Frames updates;
  if (client.dispatch) {
    resting.push = Box(client.dispatch->push);
    resting.epochs = client.dispatch->epochs;
    for (const Frames& update : client.dispatch->updates) {
      resting.update_frames.push_back(static_cast<std::uint32_t>(update.size()));
      updates.insert(updates.end(), update.begin(), update.end());
    }
  }
  return Write(UnsettledName(client.id), std::move(resting), memory, updates);
}

Status ClientStore::Settle(std::uint32_t client) {
  return blobs_.Rename(UnsettledName(client), SettledName(client));
}

Result<wire::CopyT> ClientStore::LoadCopy(std::uint32_t client, const Slices& weights) {
  GRADWIRE_LET(found, blobs_.Has(CopyName(client)));
  if (!found) return wire::CopyT();
  Frames more;
  Result<wire::CopyT> copy = Read<wire::CopyT>(CopyName(client), weights, more);
  if (copy.ok() &&
      (copy->rounds.size() != copy->epochs.size() || copy->exact.size() != copy->epochs.size())) {
    copy = Misfit();
  }
  GRADWIRE_TRY(copy.status().Within(blobs_.Where(CopyName(client))));
  return copy;
}

Status ClientStore::SaveCopy(std::uint32_t client, const wire::CopyT& copy, const Slices& weights) {
  GRADWIRE_LET(lock, Lock(client));
  std::ignore = lock;
  return Write(CopyName(client), copy, weights, {});
}

}  // namespace gradwire
