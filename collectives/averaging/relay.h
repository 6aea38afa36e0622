#pragma once

#include "gradwire/collectives/averaging/neighbourhood.h"

namespace gradwire::collectives {

// RelaySum's rounds, on every stripe.
class RelayRounds {
 public:
  static Result<RelayRounds> Create(Place place, std::size_t size, const AveragingOptions& options);

  [[nodiscard]] const Neighbourhood& neighbourhood() const { return neighbourhood_; }
  [[nodiscard]] std::string settings() const;

  void SetReference(std::span<const float> values) { neighbourhood_.Deal(values, reference_); }

  // The last round must have been collected.
  void Send(Mailbox& mailbox, std::uint64_t step, std::span<const float> parcel);
  void PlanCollect(Plan& plan);

  // Of the last parcel and the messages that were collected last.
  void Average(std::span<float> average);

  void Forget();
  NamedArrays State();

 private:
  // The latest message of one neighbour on one stripe.
  struct Relayed {
    std::size_t stripe = 0;
    Rank from = 0;
    Floats sum;
    float count = 0;  // A float holds it exactly, and is what saved states are made of.
  };

  explicit RelayRounds(Neighbourhood neighbourhood) : neighbourhood_(std::move(neighbourhood)) {}

  // Adds up the stripe's parcel and messages, less that of `except`. Returns their count.
  float AddUp(std::size_t stripe, Rank except, std::span<float> sum);
  Status Receive(Neighbourhood::Inbox& inbox, Relayed& relayed) const;

  Neighbourhood neighbourhood_;
  bool by_counts_ = false;
  std::vector<Relayed> relayed_;  // By stripe, and then by rank.
  Floats parcel_;
  Floats reference_;
  Floats average_;
};

}  // namespace gradwire::collectives
