#include "gradwire/collectives/train/training_core.h"

#include <algorithm>

#include "gradwire/base/limits.h"
#include "gradwire/base/text.h"
#include "gradwire/schema/model.h"

namespace gradwire::collectives {
namespace {

using Arrays = std::vector<ModelArrays::Array>;

std::size_t ValuesIn(const Arrays& arrays) {
  std::size_t count = 0;
  for (const ModelArrays::Array& array : arrays) count += array.values.size();
  return count;
}

void Pack(const Arrays& arrays, std::span<float> packed) {
  for (const ModelArrays::Array& array : arrays) {
    CopyFloats(array.values, packed.first(array.values.size()));
    packed = packed.subspan(array.values.size());
  }
}

void Unpack(std::span<const float> packed, const Arrays& arrays) {
  for (const ModelArrays::Array& array : arrays) {
    CopyFloats(packed.first(array.values.size()), array.values);
    packed = packed.subspan(array.values.size());
  }
}

// A line of settings for each array.
Result<std::string> Describe(std::string_view role, const Arrays& arrays) {
  if (arrays.size() > kMaxTensors) {
    return Error(StatusCode::kLimit, "the model has more than ", kMaxTensors, " tensors");
  }
  std::string lines;
  for (const auto& [name, shape, values] : arrays) {
    const TensorSpec tensor{name, shape};
    GRADWIRE_TRY(CheckTensor(tensor));
    if (tensor.elements() != values.size()) {
      return Error(StatusCode::kInvalidArgument, Quote(name), " has shape ", ShapeText(shape),
                   " but ", values.size(), " values");
    }
    lines += Cat(role, "=", Quote(name), " ", ShapeText(shape), "\n");
  }
  return lines;
}

Status CheckOptionsFit(Algorithm algorithm, std::string_view name,
                       const DecentralizedOptions& options) {
  const AveragingOptions& averaging = options.averaging;
  const bool compresses = algorithm <= Algorithm::kEcd;
  const bool relays = algorithm >= Algorithm::kRelayModel;
  const std::pair<std::string_view, bool> misplaced[] = {
      {"comm_op", options.comm_op && !compresses},
      {"density", options.density && !compresses},
      {"quantize_level", options.quantize_level && !compresses},
      {"is_biased", options.is_biased && !compresses},
      {"consensus_stepsize", options.consensus_stepsize && algorithm > Algorithm::kDeepSqueeze},
      {"consensus_strength", options.consensus_strength && algorithm != Algorithm::kRelayMix},
      {"relaysum_model_update_ref_state", options.relaysum_model_update_ref_state && !relays},
      {"normalization_mode", averaging.normalization_mode && !relays},
      {"overlap", averaging.overlap && compresses && algorithm != Algorithm::kChoco},
      {"message_drop_prob", averaging.message_drop_prob != 0 && compresses},
      {"round_deadline", averaging.round_deadline != 0 && compresses}};
  for (const auto& [option, wrong] : misplaced) {
    if (!wrong) continue;
    return Error(StatusCode::kInvalidArgument, option, " is not an option of the algorithm ", name,
                 ". Leave it out, or choose an algorithm that has it");
  }
  return {};
}

}  // namespace

TrainingCore::TrainingCore(ChannelSpec spec, std::unique_ptr<Mixer> mixer, ModelArrays model,
                           std::string state_settings)
    : Core(std::move(spec), mixer->neighbourhood().branch()),
      mixer_(std::move(mixer)),
      model_(std::move(model)),
      state_settings_(std::move(state_settings)),
      weights_(ValuesIn(model_.trained)),
      buffers_(ValuesIn(model_.buffers)) {}

Result<std::unique_ptr<TrainingCore>> TrainingCore::Create(Place place, ModelArrays model,
                                                           const DecentralizedOptions& options) {
  const std::vector<std::string_view> names = {"choco",         "deepsqueeze", "dcd",
                                               "ecd",           "gossip",      "relaysum-model",
                                               "relaysum-grad", "relaysum-mix"};
  const bool plain_relay = Lower(Trim(options.algorithm)) == "relaysum";
  GRADWIRE_LET(index,
               Choose("algorithm", plain_relay ? "relaysum-model" : options.algorithm, names));
  MixerSpec spec{static_cast<Algorithm>(index), place, {}, ValuesIn(model.trained), options};
  GRADWIRE_TRY(CheckOptionsFit(spec.algorithm, names[index], options));
  GRADWIRE_LET(trained, Describe("parameter", model.trained));
  GRADWIRE_LET(buffers, Describe("buffer", model.buffers));
  GRADWIRE_LET(frozen, Describe("frozen", model.frozen));
  for (const ModelArrays::Array& array : model.trained) {
    spec.tensor_sizes.push_back(array.values.size());
  }
  GRADWIRE_LET(mixer, spec.algorithm <= Algorithm::kEcd ? MakeCompressedMixer(spec)
                                                        : MakeAveragingMixer(spec));

  const Neighbourhood& neighbourhood = mixer->neighbourhood();
  const std::string common = Cat("algorithm=", names[index],
                                 "\noverlap=", options.averaging.overlap, "\n", trained, buffers);
  const std::size_t start_bytes =
      sizeof(float) * (spec.size + ValuesIn(model.buffers) + ValuesIn(model.frozen)) +
      128 * model.frozen.size();
  ChannelSpec channel =
      neighbourhood.Spec(Cat("operation=training\n", common, frozen, mixer->settings()),
                         std::max(mixer->max_message_bytes(), start_bytes));
  std::string state_settings = Cat("rank=", place.rank, "\nworld_size=", place.world_size, "\n",
                                   common, neighbourhood.DescribeTopology());
  return std::unique_ptr<TrainingCore>(new TrainingCore(
      std::move(channel), std::move(mixer), std::move(model), std::move(state_settings)));
}

void TrainingCore::Start(Plan& plan, Mailbox& mailbox) {
  Core::Start(plan, mailbox);
  Pack(model_.trained, weights_);
  Pack(model_.buffers, buffers_);
  PlanBroadcast(plan, mailbox, branch(), weights_);
  PlanBroadcast(plan, mailbox, branch(), buffers_);
  for (const ModelArrays::Array& array : model_.frozen) {
    PlanBroadcast(plan, mailbox, branch(), array.values);
  }
  plan.Try([this] {
    Unpack(weights_, model_.trained);
    Unpack(buffers_, model_.buffers);
    mixer_->Agree(weights_);
    return CheckWeights();
  });
}

Status TrainingCore::CheckWeights() const {
  for (const ModelArrays::Array& array : model_.trained) {
    if (AllFinite(array.values)) continue;
    return Error(StatusCode::kNotFinite, Quote(array.name), " holds NaN or infinity, so nothing ",
                 "was sent. Lower the learning rate, or go back to a saved state");
  }
  return {};
}

Status TrainingCore::Step(Plan& plan) {
  GRADWIRE_TRY(CheckWeights());
  Pack(model_.trained, weights_);
  mixer_->PlanStep(plan, mailbox(), mailbox().tally.steps++, weights_);
  plan.Do([this] { Unpack(weights_, model_.trained); });
  return {};
}

// As rank 0's plus the mean difference, which leaves a constant buffer its bits, infinities too.
void TrainingCore::PlanMeanOfBuffers(Plan& plan) {
  const auto first = std::make_shared<Floats>(buffers_);
  PlanBroadcast(plan, mailbox(), branch(), *first);
  plan.Do([this, first] {
    for (std::size_t i = 0; i < buffers_.size(); ++i) {
      buffers_[i] = buffers_[i] == (*first)[i] ? 0 : buffers_[i] - (*first)[i];
    }
  });
  PlanTreeSum(plan, mailbox(), branch(), buffers_, buffers_);
  plan.Do([this, first] {
    const auto ranks = static_cast<float>(mixer_->neighbourhood().place().world_size);
    for (std::size_t i = 0; i < buffers_.size(); ++i)
      buffers_[i] = (*first)[i] + buffers_[i] / ranks;
    Unpack(buffers_, model_.buffers);
  });
}

Status TrainingCore::Sync(Plan& plan) {
  GRADWIRE_TRY(CheckWeights());
  Pack(model_.trained, weights_);
  Pack(model_.buffers, buffers_);
  mixer_->PlanSettle(plan);
  plan.Do([this] { mailbox().Begin(Call::kSync, mailbox().tally.steps); });
  PlanTreeSum(plan, mailbox(), branch(), weights_, weights_);
  if (!buffers_.empty()) PlanMeanOfBuffers(plan);
  plan.Do([this] {
    const auto ranks = static_cast<float>(mixer_->neighbourhood().place().world_size);
    for (float& weight : weights_) weight /= ranks;
    mixer_->Agree(weights_);
    Unpack(weights_, model_.trained);
  });
  return {};
}

NamedArrays TrainingCore::State() {
  NamedArrays arrays = mixer_->State();
  arrays["weights"] = weights_;
  arrays["buffers"] = buffers_;
  return arrays;
}

Status TrainingCore::Save(Plan& plan, DecentralizedState& state) {
  mixer_->PlanSettle(plan);
  plan.Do([this, &state] {
    Pack(model_.trained, weights_);
    Pack(model_.buffers, buffers_);
    state = {state_settings_, mailbox().tally.steps, {}};
    for (const auto& [name, array] : State()) state.arrays[name].assign(array.begin(), array.end());
  });
  return {};
}

Status TrainingCore::Load(Plan& plan, const DecentralizedState& state) {
  GRADWIRE_TRY(CheckSameLines("the saved state", state.settings, "this optimizer", state_settings_,
                              "Give each rank its own state, and the options that it had"));
  for (const auto& [name, array] : State()) {
    const auto saved = state.arrays.find(name);
    if (saved == state.arrays.end() || saved->second.size() != array.size() ||
        (name != "buffers" && !AllFinite(saved->second))) {
      return Error(StatusCode::kCorrupt, "the saved state has no array ", Quote(name), " of ",
                   array.size(), " finite values. Load one that was saved whole");
    }
  }
  mixer_->PlanSettle(plan);
  plan.Do([this, &state] {
    for (const auto& [name, array] : State()) CopyFloats(state.arrays.at(name), array);
    Unpack(weights_, model_.trained);
    Unpack(buffers_, model_.buffers);
    mailbox().tally.steps = state.steps;
  });
  return {};
}

}  // namespace gradwire::collectives
