#include "gradwire/collectives/averaging/averaging_cores.h"

#include "gradwire/base/text.h"

namespace gradwire::collectives {
namespace {

ChannelSpec VectorSpec(const Neighbourhood& neighbourhood, std::string_view operation,
                       const std::string& settings) {
  return neighbourhood.Spec(
      Cat("operation=", operation, "\nsize=", neighbourhood.size(), "\n", settings),
      neighbourhood.size() * sizeof(float));
}

}  // namespace

GossipCore::GossipCore(const Neighbourhood& neighbourhood)
    : Core(VectorSpec(neighbourhood, "gossip", ""), neighbourhood.branch()),
      rounds_(neighbourhood) {}

Result<std::unique_ptr<GossipCore>> GossipCore::Create(Place place, std::int64_t size,
                                                       const AveragingOptions& options) {
  GRADWIRE_TRY(CheckSize(size));
  if (options.normalization_mode || options.overlap) {
    return Error(StatusCode::kInvalidArgument, "normalization_mode and overlap are RelaySum's. ",
                 "To overlap gossip, compute between its send and its update");
  }
  GRADWIRE_LET(neighbourhood, Neighbourhood::Create(place, size, options, /*needs_trees=*/false));
  return std::unique_ptr<GossipCore>(new GossipCore(neighbourhood));
}

Status GossipCore::Send(Plan& plan, std::span<const float> values) {
  GRADWIRE_TRY(CheckInput("the input", values, rounds_.neighbourhood().size()));
  rounds_.PlanCollect(plan);
  plan.Do([this, values] { rounds_.Send(mailbox(), mailbox().tally.steps++, values); });
  sent_ = true;
  return {};
}

Status GossipCore::Update(Plan& plan, std::span<float> values) {
  GRADWIRE_TRY(CheckLength("the input", values.size(), rounds_.neighbourhood().size()));
  if (!std::exchange(sent_, false)) {
    return Error(StatusCode::kInvalidArgument, "each gossip update needs a send before it");
  }
  rounds_.PlanCollect(plan);
  plan.Do([this, values] { rounds_.Update(values); });
  return {};
}

RelayCore::RelayCore(RelayRounds rounds, bool overlap)
    : Core(VectorSpec(rounds.neighbourhood(), "relaysum",
                      Cat(rounds.settings(), "overlap=", overlap, "\n")),
           rounds.neighbourhood().branch()),
      rounds_(std::move(rounds)),
      overlap_(overlap) {}

Result<std::unique_ptr<RelayCore>> RelayCore::Create(Place place, std::int64_t size,
                                                     const AveragingOptions& options) {
  GRADWIRE_TRY(CheckSize(size));
  GRADWIRE_LET(rounds, RelayRounds::Create(place, size, options));
  return std::unique_ptr<RelayCore>(new RelayCore(std::move(rounds), options.overlap));
}

Status RelayCore::SetInitialState(std::span<const float> values) {
  GRADWIRE_TRY(CheckInput("the initial state", values, rounds_.neighbourhood().size()));
  rounds_.SetReference(values);
  return {};
}

Status RelayCore::Send(Plan& plan, std::span<const float> parcel) {
  GRADWIRE_TRY(CheckInput("the parcel", parcel, rounds_.neighbourhood().size()));
  rounds_.PlanCollect(plan);
  plan.Do([this, parcel] { rounds_.Send(mailbox(), mailbox().tally.steps++, parcel); });
  return {};
}

Status RelayCore::ReceiveAverage(Plan& plan, std::span<float> average) {
  GRADWIRE_TRY(CheckLength("the output", average.size(), rounds_.neighbourhood().size()));
  if (mailbox().tally.steps == 0) {
    return Error(StatusCode::kInvalidArgument, "there is no average before the first send");
  }
  if (!overlap_) rounds_.PlanCollect(plan);
  plan.Do([this, average] { rounds_.Average(average); });
  return {};
}

}  // namespace gradwire::collectives
