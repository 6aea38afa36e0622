#include "gradwire/collectives/averaging/neighbourhood.h"

#include <set>

#include "gradwire/base/limits.h"
#include "gradwire/base/random.h"
#include "gradwire/base/text.h"
#include "gradwire/compression/codecs/knobs.h"

namespace gradwire::collectives {
namespace {

constexpr std::size_t kMaxStripes = 64;

Status CheckTree(const Topology& topology) {
  const std::optional<Edge> edge = topology.FindCycle();
  if (!edge && !topology.varies()) return {};
  return Error(StatusCode::kInvalidArgument, "RelaySum needs a tree, but ", topology.name(),
               edge ? Cat(" has a cycle through ranks ", edge->first, " and ", edge->second)
                    : " is directed",
               ". Choose chain, star, binary-tree, double-binary-trees or 3-tree, or set ",
               "network_root_node for a spanning tree");
}

}  // namespace

Result<Neighbourhood> Neighbourhood::Create(Place place, std::size_t size,
                                            const AveragingOptions& options, bool needs_trees) {
  GRADWIRE_TRY((Knob{"message_drop_prob", 0, Knob::kReal}.Check(options.message_drop_prob)));
  GRADWIRE_TRY(
      (Knob{"round_deadline", 0, Knob::kReal, 0, kMaxSeconds}.Check(options.round_deadline)));
  GRADWIRE_LET(tag, TagOf(options.tag));
  Neighbourhood made;
  made.place_ = place;
  made.size_ = size;
  made.tag_ = tag;
  made.drop_prob_ = options.message_drop_prob;
  made.deadline_ = FromSeconds(options.round_deadline);
  made.seed_ = static_cast<std::uint64_t>(options.seed);
  const std::vector<TopologySpec> preset = {{.name = needs_trees ? "double-binary-trees" : "ring"}};
  for (const TopologySpec& spec : options.topology.empty() ? preset : options.topology) {
    GRADWIRE_LET(topologies, Topology::From(spec, place.world_size));
    for (Topology& topology : topologies) {
      if (needs_trees) GRADWIRE_TRY(CheckTree(topology));
      made.stripes_.push_back(std::move(topology));
    }
    if (made.stripes_.size() <= kMaxStripes) continue;
    return Error(StatusCode::kLimit, "there are more than ", kMaxStripes, " topologies");
  }
  return made;
}

std::string Neighbourhood::DescribeTopology() const {
  std::vector<std::string> parts;
  parts.reserve(stripes_.size());
  for (const Topology& topology : stripes_) {
    // A file's path may differ from machine to machine.
    const std::string name = topology.name().substr(0, topology.name().find(" \""));
    parts.push_back(Cat(name, " (", std::hex, topology.Fingerprint(), ")"));
  }
  return Cat("topology=", Join(parts), "\n");
}

ChannelSpec Neighbourhood::Spec(const std::string& settings, std::size_t message_bytes) const {
  std::set<Rank> peers;
  for (const Topology& topology : stripes_) {
    peers.insert(topology.neighbours(place_.rank).begin(), topology.neighbours(place_.rank).end());
  }
  // A neighbour is at most two rounds ahead, unless there is a deadline. Then the oldest go.
  constexpr std::size_t kQueuedMessages = 4;
  return {tag_,
          Cat(settings, DescribeTopology(), "message_drop_prob=", Exact(drop_prob_),
              "\nround_deadline=", ToSeconds(deadline_)),
          {peers.begin(), peers.end()},
          kQueuedMessages * (message_bytes + 1024),
          deadline_};
}

void Neighbourhood::Deal(std::span<const float> values, std::span<float> striped) const {
  const std::size_t count = stripes_.size();
  if (count == 1) return CopyFloats(values, striped);
  for (std::size_t s = 0; s < count; ++s) {
    const std::span<float> stripe = Stripe(striped, s);
    for (std::size_t i = 0; i < stripe.size(); ++i) stripe[i] = values[i * count + s];
  }
}

void Neighbourhood::Gather(std::span<const float> striped, std::span<float> values) const {
  const std::size_t count = stripes_.size();
  if (count == 1) return CopyFloats(striped, values);
  for (std::size_t s = 0; s < count; ++s) {
    const std::span<const float> stripe = ChunkOf(striped, s, count);
    for (std::size_t i = 0; i < stripe.size(); ++i) values[i * count + s] = stripe[i];
  }
}

void Neighbourhood::Begin(Mailbox& mailbox, std::uint64_t step) {
  GRADWIRE_CHECK(!std::exchange(open_, true));
  mailbox_ = &mailbox;
  mailbox.Begin(Call::kStep, step);
  step_ = step;
  mixings_.clear();
  std::set<Rank> senders;
  for (const Topology& topology : stripes_) {
    mixings_.push_back(topology.MixingOf(place_.rank, step));
    for (const Topology::Share& share : mixings_.back().from) senders.insert(share.rank);
  }
  senders.erase(place_.rank);
  awaited_.assign(senders.begin(), senders.end());
}

void Neighbourhood::PlanCollect(Plan& plan, std::function<Status(Inbox& inbox)> use) {
  plan.Await([this, use = std::move(use), inbox = Inbox()]() mutable -> Result<bool> {
    if (!open_) return true;
    std::erase_if(awaited_, [&](Rank peer) {
      Delivery delivery = mailbox_->Take(peer);
      if (delivery.state == Delivery::kArrived) inbox[peer] = std::move(delivery.body);
      return delivery.state != Delivery::kPending;
    });
    if (!awaited_.empty()) return false;
    open_ = false;
    GRADWIRE_TRY(use(inbox));
    return true;
  });
}

Result<std::optional<ByteView>> Neighbourhood::TakePart(Inbox& inbox, Rank from, std::size_t stripe,
                                                        std::size_t bytes) const {
  std::optional<ByteView> part;
  if (const auto message = inbox.find(from); message != inbox.end()) {
    const auto whole = std::make_shared<const Frame>(message->second);
    if (whole->size() < bytes) return CheckBytes(from, *whole, bytes);
    message->second = Frame(whole, whole->view().subspan(bytes));
    const std::uint64_t draw =
        Random(seed_).Fork(place_.rank).Fork(from).Fork(stripe).Fork(step_).Next();
    if (static_cast<double>(draw >> 11) * 0x1p-53 >= drop_prob_) part = whole->view().first(bytes);
  }
  if (!part) ++mailbox_->tally.messages_dropped;
  return part;
}

}  // namespace gradwire::collectives
