// Gossip SGD, and RelaySGD (Vogels et al., 2021) with its two variants.

#include "gradwire/base/text.h"
#include "gradwire/collectives/averaging/gossip.h"
#include "gradwire/collectives/averaging/relay.h"
#include "gradwire/collectives/train/mixer.h"
#include "gradwire/compression/codecs/knobs.h"
#include "gradwire/compression/simd/codec_kernels.h"
#include "gradwire/compression/simd/kernels.h"

namespace gradwire::collectives {
namespace {

class GossipMixer final : public Mixer {
 public:
  GossipMixer(Neighbourhood neighbourhood, bool overlap)
      : rounds_(std::move(neighbourhood)), overlap_(overlap) {}

  [[nodiscard]] const Neighbourhood& neighbourhood() const override {
    return rounds_.neighbourhood();
  }
  [[nodiscard]] std::string settings() const override { return {}; }

  void Agree(std::span<const float> /*weights*/) override { rounds_.Forget(); }

  void PlanStep(Plan& plan, Mailbox& mailbox, std::uint64_t step,
                std::span<float> weights) override {
    const auto send = [=, this, &mailbox] { rounds_.Send(mailbox, step, weights); };
    if (!overlap_) plan.Do(send);
    PlanSettle(plan);
    plan.Do([=, this] { rounds_.Update(weights); });
    if (overlap_) plan.Do(send);
  }

  void PlanSettle(Plan& plan) override { rounds_.PlanCollect(plan); }
  NamedArrays State() override { return overlap_ ? rounds_.State() : NamedArrays(); }

 private:
  GossipRounds rounds_;
  bool overlap_;
};

// It relays strength * before + (weights - before), and keeps the rest of `before` to itself. A
// strength of 1 makes that relaysum-model, and one of 0 relaysum-grad.
class RelayMixer final : public Mixer {
 public:
  RelayMixer(RelayRounds rounds, float strength, bool follows, bool overlap)
      : rounds_(std::move(rounds)), strength_(strength), follows_(follows), overlap_(overlap) {}

  [[nodiscard]] const Neighbourhood& neighbourhood() const override {
    return rounds_.neighbourhood();
  }
  [[nodiscard]] std::string settings() const override {
    return Cat(rounds_.settings(), "consensus_strength=", Exact(strength_),
               "\nrelaysum_model_update_ref_state=", follows_, "\n");
  }

  void Agree(std::span<const float> weights) override {
    rounds_.Forget();
    Refer(weights);
    Keep(weights);
  }

  void PlanStep(Plan& plan, Mailbox& mailbox, std::uint64_t step,
                std::span<float> weights) override {
    PlanSettle(plan);
    plan.Do([=, this, &mailbox] {
      simd::AddScaled(kept_, -1, weights.data());
      rounds_.Send(mailbox, step, weights);
    });
    if (!overlap_) PlanSettle(plan);
    plan.Do([=, this] {
      rounds_.Average(weights);
      simd::AddScaled(kept_, 1, weights.data());
      if (follows_) Refer(weights);
      Keep(weights);
    });
  }

  void PlanSettle(Plan& plan) override { rounds_.PlanCollect(plan); }

  NamedArrays State() override {
    NamedArrays arrays = rounds_.State();
    if (strength_ != 1) arrays["kept"] = kept_;
    return arrays;
  }

 private:
  // It uses `kept_` for scratch, so Keep must follow.
  void Refer(std::span<const float> weights) {
    if (strength_ == 1) return rounds_.SetReference(weights);
    Scale(strength_, weights);
    rounds_.SetReference(kept_);
  }

  void Keep(std::span<const float> weights) {
    if (strength_ != 1) Scale(1 - strength_, weights);
  }

  void Scale(float factor, std::span<const float> weights) {
    kept_.resize(weights.size());
    simd::Blend(factor, weights, 0, weights.data(), kept_.data());
  }

  RelayRounds rounds_;
  float strength_;
  bool follows_;  // The reference follows the weights.
  bool overlap_;
  Floats kept_;  // Empty at a strength of 1.
};

}  // namespace

Result<std::unique_ptr<Mixer>> MakeAveragingMixer(const MixerSpec& spec) {
  const DecentralizedOptions& options = spec.options;
  const bool overlap = options.averaging.overlap;
  if (spec.algorithm == Algorithm::kGossip) {
    GRADWIRE_LET(neighbourhood, Neighbourhood::Create(spec.place, spec.size, options.averaging,
                                                      /*needs_trees=*/false));
    return std::unique_ptr<Mixer>(std::make_unique<GossipMixer>(neighbourhood, overlap));
  }
  constexpr Knob kStrength{"consensus_strength", 0.5, Knob::kReal};
  double strength = spec.algorithm == Algorithm::kRelayModel ? 1 : 0;
  if (spec.algorithm == Algorithm::kRelayMix) {
    strength = options.consensus_strength.value_or(kStrength.preset);
  }
  GRADWIRE_TRY(kStrength.Check(strength));
  GRADWIRE_LET(rounds, RelayRounds::Create(spec.place, spec.size, options.averaging));
  // With a fixed reference, each loss would pull the model towards the first weights.
  const bool follows =
      options.relaysum_model_update_ref_state.value_or(rounds.neighbourhood().loses_messages());
  return std::unique_ptr<Mixer>(std::make_unique<RelayMixer>(
      std::move(rounds), static_cast<float>(strength), follows, overlap));
}

}  // namespace gradwire::collectives
