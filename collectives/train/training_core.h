#pragma once

#include "gradwire/collectives/plan/core.h"
#include "gradwire/collectives/train/mixer.h"

namespace gradwire::collectives {

// A model around a Mixer. decentralized.h has the contract of each call. A step works on a packed
// copy of the weights, so one that fails leaves the model as the optimizer left it.
class TrainingCore final : public Core {
 public:
  static Result<std::unique_ptr<TrainingCore>> Create(Place place, ModelArrays model,
                                                      const DecentralizedOptions& options);

  void Start(Plan& plan, Mailbox& mailbox) override;
  Status Step(Plan& plan);
  Status Sync(Plan& plan);
  Status Save(Plan& plan, DecentralizedState& state);
  Status Load(Plan& plan, const DecentralizedState& state);

 private:
  TrainingCore(ChannelSpec spec, std::unique_ptr<Mixer> mixer, ModelArrays model,
               std::string state_settings);

  [[nodiscard]] Status CheckWeights() const;
  void PlanMeanOfBuffers(Plan& plan);
  NamedArrays State();

  std::unique_ptr<Mixer> mixer_;
  ModelArrays model_;
  std::string state_settings_;
  Floats weights_;
  Floats buffers_;
};

}  // namespace gradwire::collectives
