#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "gradwire/ps_worker/federated/blob_store.h"
#include "gradwire/schema/pages.h"
#include "gradwire/schema/shelf_generated.h"

namespace gradwire {

// A push as it goes to each shard.
struct Dispatch {
  wire::PushT push;
  std::vector<std::uint64_t> epochs;
  std::vector<Frames> updates;
};

// A resting client, apart from its arrays.
struct Client {
  std::uint32_t id = 0;
  std::uint64_t pushed_until = 0;
  std::optional<Dispatch> dispatch;  // It has left the memory, and may not have arrived.
};

// What a host keeps of one run: each client's memory, and a copy of the weights.
//
// A client is saved together with its push before that is sent, and settled once every shard has
// answered. So whenever the host dies, what has left the memory can be sent again.
class ClientStore {
 public:
  explicit ClientStore(BlobStore& blobs) : blobs_(blobs) {}

  Status Open(std::uint64_t run);
  Result<std::shared_ptr<void>> Lock(std::uint32_t client) { return blobs_.Lock(client); }

  Result<bool> IsUnsettled(std::uint32_t client);

  // Overwrites `memory`, with zeros for a client that was never saved.
  Result<Client> Load(std::uint32_t client, const Slices& memory);
  Status Save(const Client& client, const Slices& memory);

  // Forgets the dispatch of the last Save.
  Status Settle(std::uint32_t client);

  // A copy is filed under one of its host's clients. Loading overwrites `weights`, even if it
  // fails, and gives a copy of no shards if there is none.
  Result<wire::CopyT> LoadCopy(std::uint32_t client, const Slices& weights);
  Status SaveCopy(std::uint32_t client, const wire::CopyT& copy, const Slices& weights);

 private:
  template <typename Item>
  Status Write(const std::string& name, Item item, const Slices& arrays, const Frames& more);
  // Leaves the frames that follow the arrays in `more`.
  template <typename Item>
  Result<Item> Read(const std::string& name, const Slices& arrays, Frames& more);
  Result<Client> ReadClient(const std::string& name, std::uint32_t id, const Slices& memory);

  BlobStore& blobs_;
  std::uint64_t run_ = 0;
};

}  // namespace gradwire
