#pragma once

#include <memory>

#include "gradwire/collectives/averaging/neighbourhood.h"
#include "gradwire/collectives/decentralized.h"

namespace gradwire::collectives {

enum class Algorithm {
  kChoco,
  kDeepSqueeze,
  kDcd,
  kEcd,
  kGossip,
  kRelayModel,
  kRelayGrad,
  kRelayMix
};

// What a decentralized algorithm does around the optimizer's step, on the packed weights.
class Mixer {
 public:
  virtual ~Mixer() = default;

  [[nodiscard]] virtual const Neighbourhood& neighbourhood() const = 0;
  [[nodiscard]] virtual std::string settings() const = 0;
  [[nodiscard]] virtual std::size_t max_message_bytes() const {
    return neighbourhood().size() * sizeof(float);
  }

  // All ranks now have these weights, and no round is open.
  virtual void Agree(std::span<const float> weights) = 0;

  // `weights` are those after the optimizer's step. It makes them those for the next gradient.
  virtual void PlanStep(Plan& plan, Mailbox& mailbox, std::uint64_t step,
                        std::span<float> weights) = 0;

  // Takes in the messages of a round that overlap has left open. That changes no later result.
  virtual void PlanSettle(Plan& plan) = 0;

  // Once settled, all that the next step depends on, besides the weights and its number.
  virtual NamedArrays State() = 0;
};

struct MixerSpec {
  Algorithm algorithm = Algorithm::kChoco;
  Place place;
  std::vector<std::size_t> tensor_sizes;
  std::size_t size = 0;
  DecentralizedOptions options;
};

Result<std::unique_ptr<Mixer>> MakeCompressedMixer(const MixerSpec& spec);  // The first four.
Result<std::unique_ptr<Mixer>> MakeAveragingMixer(const MixerSpec& spec);

}  // namespace gradwire::collectives
