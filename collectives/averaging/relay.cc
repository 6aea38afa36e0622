#include "gradwire/collectives/averaging/relay.h"

#include "gradwire/base/text.h"
#include "gradwire/compression/codecs/parts/body.h"
#include "gradwire/compression/simd/kernels.h"

namespace gradwire::collectives {

Result<RelayRounds> RelayRounds::Create(Place place, std::size_t size,
                                        const AveragingOptions& options) {
  GRADWIRE_LET(mode, Choose("normalization_mode", options.normalization_mode.value_or("world_size"),
                            {"world-size", "counts"}));
  GRADWIRE_LET(neighbourhood, Neighbourhood::Create(place, size, options, /*needs_trees=*/true));
  RelayRounds rounds(neighbourhood);
  rounds.by_counts_ = mode == 1;
  rounds.parcel_ = rounds.reference_ = rounds.average_ = Floats(size);
  for (std::size_t s = 0; s < neighbourhood.stripes().size(); ++s) {
    for (const Rank peer : neighbourhood.stripes()[s].neighbours(place.rank)) {
      rounds.relayed_.push_back({s, peer, Floats(neighbourhood.Stripe(rounds.parcel_, s).size())});
    }
  }
  return rounds;
}

std::string RelayRounds::settings() const {
  return Cat("normalization_mode=", by_counts_ ? "counts" : "world_size", "\n");
}

float RelayRounds::AddUp(std::size_t stripe, Rank except, std::span<float> sum) {
  CopyFloats(neighbourhood_.Stripe(parcel_, stripe), sum);
  float count = 1;
  for (const Relayed& relayed : relayed_) {
    if (relayed.stripe != stripe || relayed.from == except) continue;
    simd::AddScaled(relayed.sum, 1, sum.data());
    count += relayed.count;
  }
  return count;
}

void RelayRounds::Send(Mailbox& mailbox, std::uint64_t step, std::span<const float> parcel) {
  neighbourhood_.Begin(mailbox, step);
  neighbourhood_.Deal(parcel, parcel_);
  std::map<Rank, Floats> messages;
  std::map<Rank, std::size_t> values;
  for (const Relayed& theirs : relayed_) {
    Floats& message = messages[theirs.from];
    message.resize(message.size() + 1 + theirs.sum.size());
    const std::span<float> part = std::span(message).last(1 + theirs.sum.size());
    const float count = AddUp(theirs.stripe, theirs.from, part.subspan(1));
    part[0] = count;
    values[theirs.from] += theirs.sum.size();
  }
  for (auto& [peer, message] : messages) {
    mailbox.Send(peer, FrameOf(std::move(message)), values[peer]);
  }
}

Status RelayRounds::Receive(Neighbourhood::Inbox& inbox, Relayed& relayed) const {
  GRADWIRE_LET(part, neighbourhood_.TakePart(inbox, relayed.from, relayed.stripe,
                                             (1 + relayed.sum.size()) * sizeof(float)));
  relayed.count = part ? FieldAt<float>(*part, 0) : 0;
  if (!part) {
    Zero(relayed.sum);
    return {};
  }
  if (relayed.count >= 1 && relayed.count < static_cast<float>(neighbourhood_.place().world_size)) {
    return ReadFinite(relayed.from, part->subspan(sizeof(float)), relayed.sum);
  }
  return Error(StatusCode::kCorrupt, "rank ", relayed.from, " relayed a sum of ", relayed.count,
               " parcels");
}

void RelayRounds::PlanCollect(Plan& plan) {
  neighbourhood_.PlanCollect(plan, [this](Neighbourhood::Inbox& inbox) {
    for (Relayed& relayed : relayed_) GRADWIRE_TRY(Receive(inbox, relayed));
    return Status();
  });
}

void RelayRounds::Average(std::span<float> average) {
  const auto [rank, world_size] = neighbourhood_.place();
  const auto ranks = static_cast<float>(world_size);
  for (std::size_t s = 0; s < neighbourhood_.stripes().size(); ++s) {
    const std::span<float> sum = neighbourhood_.Stripe(average_, s);
    const float count = AddUp(s, rank, sum);
    if (!by_counts_ && count != ranks) {
      simd::AddScaled(neighbourhood_.Stripe(reference_, s), ranks - count, sum.data());
    }
    const float divisor = by_counts_ ? count : ranks;
    for (float& value : sum) value /= divisor;
  }
  neighbourhood_.mailbox().tally.neighbour_distance = Distance(parcel_, average_);
  neighbourhood_.Gather(average_, average);
}

void RelayRounds::Forget() {
  for (const auto& [name, array] : State()) Zero(array);
}

NamedArrays RelayRounds::State() {
  NamedArrays arrays = {{"reference", reference_}};
  for (Relayed& relayed : relayed_) {
    arrays[Cat("sum.", relayed.stripe, ".", relayed.from)] = relayed.sum;
    arrays[Cat("count.", relayed.stripe, ".", relayed.from)] = {&relayed.count, 1};
  }
  return arrays;
}

}  // namespace gradwire::collectives
