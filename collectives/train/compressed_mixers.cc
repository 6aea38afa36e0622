// CHOCO-SGD (Koloskova et al., 2019), DeepSqueeze (Tang et al., 2019), and DCD and ECD (Tang et
// al., 2018). docs/reference/collectives.md has their recurrences.

#include "gradwire/base/text.h"
#include "gradwire/collectives/train/mixer.h"
#include "gradwire/collectives/train/quantizer.h"
#include "gradwire/compression/simd/codec_kernels.h"
#include "gradwire/compression/simd/kernels.h"

namespace gradwire::collectives {
namespace {

struct CompressedParts {
  Neighbourhood neighbourhood;
  Quantizer quantizer;
  float stepsize = 0;
  bool overlap = false;
};

// A round sends one compressed message to all neighbours. A rank takes in its own like theirs.
class CompressedMixer : public Mixer {
 public:
  explicit CompressedMixer(CompressedParts parts)
      : parts_(std::move(parts)), work_(parts_.neighbourhood.size()) {}

  [[nodiscard]] const Neighbourhood& neighbourhood() const final { return parts_.neighbourhood; }
  [[nodiscard]] std::size_t max_message_bytes() const final {
    return parts_.quantizer.max_message_bytes();
  }
  [[nodiscard]] std::string settings() const final {
    return Cat(parts_.quantizer.settings(), "consensus_stepsize=", Exact(parts_.stepsize), "\n");
  }

  void PlanSettle(Plan& plan) final {
    parts_.neighbourhood.PlanCollect(plan, [this](Neighbourhood::Inbox& inbox) {
      inbox[rank()] = std::exchange(own_, {});
      for (const auto& [from, weight] : parts_.neighbourhood.mixing(0).from) {
        GRADWIRE_TRY(Absorb(from, static_cast<float>(weight), inbox.at(from).view())
                         .Within(Cat("from rank ", from)));
      }
      return Status();
    });
  }

 protected:
  virtual Status Absorb(Rank from, float weight, ByteView message) = 0;

  // Compresses `work_`.
  Status Send(Mailbox& mailbox, std::uint64_t step) {
    if (!AllFinite(work_)) {
      return Error(StatusCode::kNotFinite, "training has diverged. Lower the learning rate or ",
                   "consensus_stepsize, or compress less");
    }
    own_ = parts_.quantizer.Encode(work_, step);
    parts_.neighbourhood.Begin(mailbox, step);
    for (const Rank peer : parts_.neighbourhood.mixing(0).to)
      mailbox.Send(peer, own_, work_.size());
    return {};
  }

  // weights += stepsize * (mean - own). It overwrites `work_`.
  void Approach(Mailbox& mailbox, const Floats& mean, const Floats& own, std::span<float> weights) {
    mailbox.tally.neighbour_distance = Distance(mean, own);
    simd::Blend(1, mean, -1, own.data(), work_.data());
    simd::AddScaled(work_, parts_.stepsize, weights.data());
  }

  [[nodiscard]] Rank rank() const { return parts_.neighbourhood.place().rank; }
  [[nodiscard]] const Quantizer& quantizer() const { return parts_.quantizer; }

  CompressedParts parts_;
  Floats work_;

 private:
  Frame own_;
};

class Choco final : public CompressedMixer {
 public:
  using CompressedMixer::CompressedMixer;

  // Any copy that all ranks share will do. From the weights themselves, the first messages carry
  // progress, where from zeros they would have to carry the whole model.
  void Agree(std::span<const float> weights) override {
    copy_.assign(weights.begin(), weights.end());
    mean_ = copy_;
  }

  void PlanStep(Plan& plan, Mailbox& mailbox, std::uint64_t step,
                std::span<float> weights) override {
    const auto send = [=, this, &mailbox] {
      simd::Blend(1, weights, -1, copy_.data(), work_.data());
      return Send(mailbox, step);
    };
    if (!parts_.overlap) plan.Try(send);
    PlanSettle(plan);
    plan.Do([=, this, &mailbox] { Approach(mailbox, mean_, copy_, weights); });
    if (parts_.overlap) plan.Try(send);
  }

  NamedArrays State() override { return {{"copy", copy_}, {"mean", mean_}}; }

 private:
  Status Absorb(Rank from, float weight, ByteView message) override {
    if (from != rank()) return quantizer().Add(message, {{mean_, weight}});
    return quantizer().Add(message, {{mean_, weight}, {copy_, 1}});
  }

  Floats copy_;  // What the neighbours know of this rank's weights.
  Floats mean_;  // Of the neighbourhood's copies.
};

class DeepSqueeze final : public CompressedMixer {
 public:
  using CompressedMixer::CompressedMixer;

  void Agree(std::span<const float> /*weights*/) override {
    error_ = sent_ = mean_ = Floats(work_.size());
  }

  void PlanStep(Plan& plan, Mailbox& mailbox, std::uint64_t step,
                std::span<float> weights) override {
    plan.Try([=, this, &mailbox] {
      simd::AddScaledToBoth(weights, error_.data(), 1, work_.data(), error_.data());
      Zero(sent_);
      Zero(mean_);
      return Send(mailbox, step);
    });
    PlanSettle(plan);
    plan.Do([=, this, &mailbox] { Approach(mailbox, mean_, sent_, weights); });
  }

  NamedArrays State() override { return {{"error", error_}}; }

 private:
  Status Absorb(Rank from, float weight, ByteView message) override {
    if (from != rank()) return quantizer().Add(message, {{mean_, weight}});
    return quantizer().Add(message, {{mean_, weight}, {sent_, 1}, {error_, -1}});
  }

  Floats error_;
  Floats sent_;
  Floats mean_;
};

// DCD and ECD keep a copy of each neighbour's weights, and of their own.
class CopyingMixer : public CompressedMixer {
 public:
  using CompressedMixer::CompressedMixer;

  NamedArrays State() override {
    NamedArrays arrays;
    for (auto& [peer, copy] : copies_) arrays[Cat("copy.", peer)] = copy;
    return arrays;
  }

 protected:
  void CopyToAll(std::span<const float> weights) {
    for (const Topology::Share& share : shares_) {
      copies_[share.rank].assign(weights.begin(), weights.end());
    }
  }

  // weights = (weights - before) + the weighted mean of the copies
  void Mix(Mailbox& mailbox, const Floats& before, std::span<float> weights) {
    Zero(work_);
    for (const auto& [peer, weight] : shares_) {
      simd::AddScaled(copies_[peer], static_cast<float>(weight), work_.data());
    }
    mailbox.tally.neighbour_distance = Distance(work_, copies_[rank()]);
    simd::AddScaled(before, -1, weights.data());
    simd::AddScaled(work_, 1, weights.data());
  }

  std::map<Rank, Floats> copies_;

 private:
  std::vector<Topology::Share> shares_ = neighbourhood().stripes()[0].MixingOf(rank()).from;
};

class Dcd final : public CopyingMixer {
 public:
  using CopyingMixer::CopyingMixer;

  void Agree(std::span<const float> weights) override { CopyToAll(weights); }

  void PlanStep(Plan& plan, Mailbox& mailbox, std::uint64_t step,
                std::span<float> weights) override {
    plan.Try([=, this, &mailbox] {
      Mix(mailbox, copies_[rank()], weights);
      simd::Blend(1, weights, -1, copies_[rank()].data(), work_.data());
      return Send(mailbox, step);
    });
    PlanSettle(plan);
    plan.Do([=, this] { CopyFloats(copies_[rank()], weights); });
  }

 private:
  Status Absorb(Rank from, float /*weight*/, ByteView message) override {
    return quantizer().Add(message, {{copies_[from], 1}});
  }
};

class Ecd final : public CopyingMixer {
 public:
  using CopyingMixer::CopyingMixer;

  void Agree(std::span<const float> weights) override {
    CopyToAll(weights);
    before_.assign(weights.begin(), weights.end());
  }

  void PlanStep(Plan& plan, Mailbox& mailbox, std::uint64_t step,
                std::span<float> weights) override {
    half_t_ = static_cast<float>(step + 1) / 2;
    plan.Try([=, this, &mailbox] {
      Mix(mailbox, before_, weights);
      // As before + t/2 * (weights - before), which does not cancel two large terms.
      simd::Blend(1, weights, -1, before_.data(), work_.data());
      simd::Blend(half_t_, work_, 1, before_.data(), work_.data());
      CopyFloats(weights, before_);
      return Send(mailbox, step);
    });
    PlanSettle(plan);
  }

  NamedArrays State() override {
    NamedArrays arrays = CopyingMixer::State();
    arrays["before"] = before_;
    return arrays;
  }

 private:
  Status Absorb(Rank from, float /*weight*/, ByteView message) override {
    Floats& copy = copies_[from];
    simd::Blend(1 - 1 / half_t_, copy, 0, copy.data(), copy.data());
    return quantizer().Add(message, {{copy, 1 / half_t_}});
  }

  Floats before_;
  float half_t_ = 0;
};

template <typename Kind>
std::unique_ptr<Mixer> Make(CompressedParts parts) {
  return std::make_unique<Kind>(std::move(parts));
}

}  // namespace

Result<std::unique_ptr<Mixer>> MakeCompressedMixer(const MixerSpec& spec) {
  const DecentralizedOptions& options = spec.options;
  GRADWIRE_LET(neighbourhood, Neighbourhood::Create(spec.place, spec.size, options.averaging,
                                                    /*needs_trees=*/false));
  if (neighbourhood.stripes().size() > 1 || neighbourhood.stripes()[0].varies()) {
    return Error(StatusCode::kInvalidArgument, Lower(options.algorithm), " needs one fixed ",
                 "topology. Several, or exponential, go only with gossip");
  }
  const bool contracts = spec.algorithm <= Algorithm::kDeepSqueeze;
  GRADWIRE_LET(quantizer,
               Quantizer::Create(options, contracts, spec.tensor_sizes, spec.place.rank));
  const Quantizer::Stepsizes stable = quantizer.stepsizes();
  const double stepsize = options.consensus_stepsize.value_or(
      spec.algorithm == Algorithm::kDeepSqueeze ? stable.for_weights : stable.for_changes);
  GRADWIRE_TRY((Knob{"consensus_stepsize", 0, Knob::kAboveLeast}.Check(stepsize)));
  constexpr std::array kMakers = {Make<Choco>, Make<DeepSqueeze>, Make<Dcd>, Make<Ecd>};
  return kMakers.at(static_cast<std::size_t>(spec.algorithm))(
      {neighbourhood, quantizer, static_cast<float>(stepsize), options.averaging.overlap});
}

}  // namespace gradwire::collectives
