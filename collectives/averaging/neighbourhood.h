#pragma once

#include <map>

#include "gradwire/collectives/averaging.h"
#include "gradwire/collectives/plan/dense_sums.h"

namespace gradwire::collectives {

// Arrays by the names that saved states give them.
using NamedArrays = std::map<std::string, std::span<float>>;

// A rank's rounds with its neighbours, on the topologies that a vector is striped over. In a round
// it sends each neighbour one message, which has a part for each stripe that the two share.
class Neighbourhood {
 public:
  // By sender. One whose message was late has no entry.
  using Inbox = std::map<Rank, Frame>;

  static Result<Neighbourhood> Create(Place place, std::size_t size,
                                      const AveragingOptions& options, bool needs_trees);

  [[nodiscard]] Place place() const { return place_; }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] const std::vector<Topology>& stripes() const { return stripes_; }
  [[nodiscard]] bool loses_messages() const { return drop_prob_ > 0 || deadline_ > Millis(0); }
  [[nodiscard]] Branch branch() const { return Branch::Of(stripes_[0], 0, place_.rank); }

  // `settings` are the caller's own. No message of the operation is above `message_bytes`.
  [[nodiscard]] ChannelSpec Spec(const std::string& settings, std::size_t message_bytes) const;
  [[nodiscard]] std::string DescribeTopology() const;

  // State is kept stripe after stripe. These convert to that order and back, and find a stripe.
  void Deal(std::span<const float> values, std::span<float> striped) const;
  void Gather(std::span<const float> striped, std::span<float> values) const;
  [[nodiscard]] std::span<float> Stripe(std::span<float> striped, std::size_t stripe) const {
    return ChunkOf(striped, stripe, stripes_.size());
  }

  // Begins the round of that step. PlanCollect must come before the next.
  void Begin(Mailbox& mailbox, std::uint64_t step);
  [[nodiscard]] std::uint64_t step() const { return step_; }
  [[nodiscard]] const Topology::Mixing& mixing(std::size_t stripe) const {
    return mixings_[stripe];
  }

  // If a round is open by then, waits for its messages and hands them to `use`.
  void PlanCollect(Plan& plan, std::function<Status(Inbox& inbox)> use);

  // The next `bytes` of the sender's message, for this stripe. None if they were lost or dropped.
  Result<std::optional<ByteView>> TakePart(Inbox& inbox, Rank from, std::size_t stripe,
                                           std::size_t bytes) const;

  [[nodiscard]] Mailbox& mailbox() const { return *mailbox_; }

 private:
  Neighbourhood() = default;

  Place place_;
  std::size_t size_ = 0;
  std::vector<Topology> stripes_;
  std::uint16_t tag_ = 0;
  double drop_prob_ = 0;
  Millis deadline_{0};
  std::uint64_t seed_ = 0;

  Mailbox* mailbox_ = nullptr;
  std::uint64_t step_ = 0;
  std::vector<Topology::Mixing> mixings_;
  bool open_ = false;
  std::vector<Rank> awaited_;
};

}  // namespace gradwire::collectives
