#include "gradwire/ps_worker/torch/rendezvous.h"

#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "gradwire/base/clock.h"
#include "gradwire/transport/offer.h"

namespace gradwire {
namespace {

// Connects at its first use, and again after a failure: a store that rank 0 serves ends with it.
class StoreClient {
 public:
  StoreClient(Venue venue, double timeout) : venue_(std::move(venue)), timeout_(timeout) {}

  template <typename Work>
  Result<std::string> With(bool serving, const Work& work) {
    try {
      if (!store_) {
        c10d::TCPStoreOptions options;
        options.port = venue_.port;
        options.isServer = serving && !venue_.served;
        options.waitWorkers = false;
        options.multiTenant = true;
        options.timeout = FromSeconds(timeout_);
        store_ = c10::make_intrusive<c10d::TCPStore>(venue_.host, options);
      }
      return work(*store_);
    } catch (const std::exception& error) {
      store_.reset();
      const std::string_view what = error.what();
      return Error(StatusCode::kUnavailable, what.substr(0, what.find('\n')));
    }
  }

 private:
  Venue venue_;
  double timeout_;
  c10::intrusive_ptr<c10d::TCPStore> store_;
};

Rendezvous RendezvousAt(std::optional<std::int64_t> world_size, double timeout,
                        std::optional<std::int64_t> once_for) {
  Result<Venue> venue = Venue::Find(world_size);
  // EmbeddedShard and Arrival find the same error, if they need a store at all.
  if (!venue.ok() || !venue->has_store()) return {};
  const auto client = std::make_shared<StoreClient>(*venue, timeout);
  Noticeboard board{world_size};
  // A rank other than 0 has connected, to get, before it sets anything.
  board.set = [client](const std::string& key, const std::string& value) {
    const auto set = [&](c10d::Store& store) {
      store.set(key, value);
      return store.get_to_str(key);  // Setting alone does not wait for the store.
    };
    return client->With(/*serving=*/true, set).status();
  };
  board.get = [client](const std::string& key) {
    const auto get = [&](c10d::Store& store) {
      return store.check({key}) ? store.get_to_str(key) : "";
    };
    return client->With(/*serving=*/false, get);
  };
  return {[board](const std::string& offer) { return board.Post(offer); },
          [=] { return board.Await(timeout, once_for); }};
}

}  // namespace

Rendezvous StoreRendezvous(double timeout) { return RendezvousAt({}, timeout, {}); }

Rendezvous StoreRendezvous(const PeerOptions& options) {
  Result<Launch> launch = Launch::Find({options.rank, options.world_size});
  if (!launch.ok()) return {};  // PeerGroup::Connect says why, unless peers are listed.
  return RendezvousAt(launch->world_size, options.timeout, launch->rank);
}

}  // namespace gradwire
