#include "gradwire/collectives/peer_group.h"

#include <algorithm>
#include <cmath>

#include "gradwire/collectives/net/operation.h"
#include "gradwire/collectives/plan/settings.h"

namespace gradwire {

using collectives::Router;

Result<PeerGroup> PeerGroup::Connect(const PeerOptions& options) {
  GRADWIRE_LET(mesh, collectives::Mesh::Connect(options));
  return PeerGroup(mesh);
}

std::uint32_t PeerGroup::rank() const { return mesh_->place().rank; }
std::uint32_t PeerGroup::world_size() const { return mesh_->place().world_size; }

bool PeerGroup::healthy() const {
  return mesh_->usable() && mesh_->With([](Router& board) {
    const collectives::PeerDirectory& contacts = board.contacts();
    const auto lost = [&](const auto& each) { return !contacts.Check(each.first).ok(); };
    return !board.left() && std::none_of(contacts.known.begin(), contacts.known.end(), lost);
  });
}

std::string PeerGroup::Metrics() const {
  std::map<std::uint16_t, PeerStats> by_tag;
  std::string reported;
  if (!mesh_->usable()) return {};
  mesh_->With([&](Router& board) {
    for (const auto& [tag, channel] : board.channels()) {
      if (channel->closed()) continue;
      by_tag[tag] = channel->stats;
      for (const auto& [name, value] : channel->reported) {
        reported +=
            Cat("gradwire_peer_reported{rank=\"", rank(), "\",tag=\"", tag, "\",name=", Quote(name),
                "} ", std::isnan(value) ? "NaN" : Cat(value), "\n");
      }
    }
  });
  std::string text;
  const auto add = [&](std::string_view suffix, auto field, std::string_view help) {
    const std::string name = Cat("gradwire_peer_", suffix);
    text += Cat("# HELP ", name, " ", help, "\n# TYPE ", name,
                name.ends_with("_total") ? " counter\n" : " gauge\n");
    for (const auto& [tag, stats] : by_tag) {
      text += Cat(name, "{rank=\"", rank(), "\",tag=\"", tag, "\"} ",
                  collectives::Exact(static_cast<double>(stats.*field)), "\n");
    }
  };
  add("steps_total", &PeerStats::steps, "Steps or sums.");
  add("sent_bytes_total", &PeerStats::bytes_sent, "Bytes sent, headers included.");
  add("received_bytes_total", &PeerStats::bytes_received, "Bytes received, headers included.");
  add("dense_sent_bytes_total", &PeerStats::dense_bytes_sent, "Bytes that float32 would take.");
  add("dropped_messages_total", &PeerStats::messages_dropped, "Messages late or discarded.");
  add("neighbour_distance", &PeerStats::neighbour_distance, "L2 distance to the neighbourhood.");
  add("wait_seconds_total", &PeerStats::wait_seconds, "Time spent waiting for peers.");
  return text + "# HELP gradwire_peer_reported The latest value given to report().\n" +
         "# TYPE gradwire_peer_reported gauge\n" + reported;
}

Status PeerGroup::Close() const { return mesh_->usable() ? mesh_->Close(Millis::max()) : Status(); }

PeerOperation::PeerOperation(std::unique_ptr<collectives::Operation> operation)
    : operation_(std::move(operation)) {}

PeerOperation::~PeerOperation() = default;

PeerStats PeerOperation::stats() const { return operation_->stats(); }
bool PeerOperation::closed() const { return operation_->closed(); }
Status PeerOperation::Close() { return operation_->Close(); }

Status PeerOperation::Report(std::string_view name, double value) {
  return operation_->Report(std::string(name), value);
}

}  // namespace gradwire
