#include "gradwire/collectives/averaging/gossip.h"

#include "gradwire/base/text.h"
#include "gradwire/compression/simd/kernels.h"

namespace gradwire::collectives {

GossipRounds::GossipRounds(Neighbourhood neighbourhood)
    : neighbourhood_(std::move(neighbourhood)),
      sent_(neighbourhood_.size()),
      mean_(sent_.size()),
      scratch_(sent_.size()) {}

void GossipRounds::Send(Mailbox& mailbox, std::uint64_t step, std::span<const float> values) {
  neighbourhood_.Begin(mailbox, step);
  neighbourhood_.Deal(values, sent_);
  std::map<Rank, std::vector<std::size_t>> shared;
  for (std::size_t s = 0; s < neighbourhood_.stripes().size(); ++s) {
    for (const Rank peer : neighbourhood_.mixing(s).to) shared[peer].push_back(s);
  }
  std::map<std::vector<std::size_t>, Frame> messages;  // Peers with the same stripes share one.
  for (const auto& [peer, stripes] : shared) {
    if (!messages.contains(stripes)) {
      Floats parts;
      for (const std::size_t s : stripes) {
        const std::span<float> stripe = neighbourhood_.Stripe(sent_, s);
        parts.insert(parts.end(), stripe.begin(), stripe.end());
      }
      messages[stripes] = FrameOf(std::move(parts));
    }
    mailbox.Send(peer, messages[stripes], messages[stripes].size() / sizeof(float));
  }
}

Status GossipRounds::Mix(Neighbourhood::Inbox& inbox, std::size_t stripe) {
  const std::span<float> own = neighbourhood_.Stripe(sent_, stripe);
  const std::span<float> mean = neighbourhood_.Stripe(mean_, stripe);
  const std::span<float> theirs = neighbourhood_.Stripe(scratch_, stripe);
  Zero(mean);
  double heard = 0;
  bool missed = false;
  for (const auto& [rank, weight] : neighbourhood_.mixing(stripe).from) {
    const bool self = rank == neighbourhood_.place().rank;
    if (!self) {
      GRADWIRE_LET(part, neighbourhood_.TakePart(inbox, rank, stripe, own.size_bytes()));
      missed = missed || !part;
      if (!part) continue;
      GRADWIRE_TRY(ReadFinite(rank, *part, theirs));
    }
    simd::AddScaled(self ? own : theirs, static_cast<float>(weight), mean.data());
    heard += weight;
  }
  if (missed && heard == 0) {
    CopyFloats(own, mean);
  } else if (missed) {
    for (float& value : mean) value /= static_cast<float>(heard);
  }
  return {};
}

void GossipRounds::PlanCollect(Plan& plan) {
  neighbourhood_.PlanCollect(plan, [this](Neighbourhood::Inbox& inbox) {
    for (std::size_t s = 0; s < neighbourhood_.stripes().size(); ++s) GRADWIRE_TRY(Mix(inbox, s));
    neighbourhood_.mailbox().tally.neighbour_distance = Distance(sent_, mean_);
    return Status();
  });
}

void GossipRounds::Update(std::span<float> values) {
  neighbourhood_.Deal(values, scratch_);
  simd::AddScaled(sent_, -1, scratch_.data());
  simd::AddScaled(mean_, 1, scratch_.data());
  neighbourhood_.Gather(scratch_, values);
}

void GossipRounds::Forget() {
  for (const auto& [name, array] : State()) Zero(array);
}

}  // namespace gradwire::collectives
