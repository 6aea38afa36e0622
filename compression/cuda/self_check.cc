#include "gradwire/compression/cuda/self_check.h"

#include <cstring>
#include <mutex>
#include <numeric>
#include <set>

#include "gradwire/base/clock.h"
#include "gradwire/base/log.h"
#include "gradwire/compression/cuda/bucket_coder.h"
#include "gradwire/compression/cuda/local_passes.h"
#include "gradwire/compression/cuda/patcher.h"
#include "gradwire/compression/cuda/top_k.h"

namespace gradwire::cuda {
namespace {

std::vector<TensorPlan> PlansOf(const Trial& trial) {
  std::vector<TensorPlan> plans;
  plans.reserve(trial.sizes.size());
  for (const std::uint32_t size : trial.sizes) {
    plans.push_back(TensorPlan::Even(plans.size() % 4 == 3 ? 1 : 2, size));
  }
  return plans;
}

// Plays a trial on one device, and keeps all that comes of it.
class Player {
 public:
  struct Finding {
    std::string what;
    Bytes bytes;
  };

  Player(Device& device, const Trial& trial)
      : trial_(trial), tiling_(device, PlansOf(trial)), inputs_(tiling_) {}

  Result<std::vector<Finding>> Play() {
    GRADWIRE_TRY(tiling_.device().Wait());
    const DgcOptions shared{.value_bits = 4, .per_tensor = false, .dense_layers = false};
    const DgcOptions decaying{.value_bits = 2, .with_momentum = false, .decay = 0.75F};
    GRADWIRE_TRY(Steps("top-k", TopK(tiling_, shared), 0.002));
    GRADWIRE_TRY(Steps("clipped top-k", TopK(tiling_, {.gradient_clipping = 3}), 0.9));
    GRADWIRE_TRY(Steps("top-k without momentum", TopK(tiling_, decaying), 0.05));
    const BucketCoding qsgd{
        .header = {1}, .bucket = 100, .width = 5, .levels = 15, .shrinks = true};
    GRADWIRE_TRY(Steps("QSGD", BucketCoder(tiling_, qsgd, std::nullopt), 1));
    std::vector<std::uint32_t> table(kCodeTableCells);
    for (std::size_t i = 0; i < table.size(); ++i) table[i] = Dice().At(i) & 0xffff0f0f;
    std::vector<float> book(16);
    for (std::size_t i = 0; i < book.size(); ++i) book[i] = Draw(Texture::kSmooth, Dice().At(i));
    const BucketCoding nibbles{.bucket = 64, .width = 4, .table = table, .book = book};
    GRADWIRE_TRY(Steps("a block quantizer", BucketCoder(tiling_, nibbles, Feedback{0.5, 2}), 1));
    GRADWIRE_TRY(LocalSteps());
    return std::move(findings_);
  }

 private:
  std::vector<Source> NextSources(Texture texture, bool narrow) {
    std::vector<Source> sources;
    for (std::size_t t = 0; t < trial_.sizes.size(); ++t) {
      const Dice dice{++draws_ * 0x9e3779b97f4a7c15 + trial_.seed};
      const auto precision = narrow ? static_cast<Precision>(t % 3) : Precision::kFloat32;
      const std::span<float> values = inputs_.host()[t];
      for (std::size_t i = 0; i < values.size(); ++i) {
        const float x = Draw(texture, dice.At(i));
        const std::uint16_t bits =
            precision == Precision::kFloat16 ? ToHalf(x) : std::bit_cast<std::uint32_t>(x) >> 16;
        values[i] = x;
        if (precision == Precision::kFloat32) continue;
        std::memcpy(reinterpret_cast<char*>(values.data()) + i * sizeof bits, &bits, sizeof bits);
      }
      const MomentumStep step{t % 2 == 0 ? 1 : -0.5F, 0.5F, 0.25F, /*nesterov=*/t % 5 == 4};
      const bool absent = draws_ % 11 == 0 || values.empty();
      sources.push_back({absent ? nullptr : inputs_.on_device()[t].data(), precision, step});
    }
    inputs_.Upload();
    return sources;
  }

  void Keep(std::string what, ByteView bytes) {
    findings_.push_back({std::move(what), {bytes.begin(), bytes.end()}});
  }

  Status Keep(std::string_view what, const Twin* twin) {
    if (twin == nullptr) return {};
    twin->Download();
    GRADWIRE_TRY(tiling_.device().Wait());
    for (std::size_t t = 0; t < twin->host().size(); ++t) {
      Keep(Cat(what, " of tensor ", t), AsBytes(twin->host()[t]));
    }
    return {};
  }

  Status Steps(std::string_view name, Encoder&& encoder, double density) {
    std::vector<std::uint64_t> dice(tiling_.blocks().size());
    for (const Texture texture : trial_.textures) {
      std::iota(dice.begin(), dice.end(), draws_ << 32);
      GRADWIRE_LET(trouble, encoder.Encode({NextSources(texture, /*narrow=*/true), density, dice}));
      Keep(Cat(name, ": the verdict"), Bytes{trouble.bad_gradient.has_value(), trouble.overflow});
      for (std::size_t b = 0; b < dice.size(); ++b) {
        Keep(Cat(name, ": the bytes of block ", b), encoder.encoded(b));
      }
    }
    std::vector<Source> sources(trial_.sizes.size());
    sources[0] = {inputs_.on_device()[0].data()};
    inputs_.host()[0].back() = NAN;
    inputs_.Upload();
    GRADWIRE_LET(trouble, encoder.Encode({sources, density, dice}));
    Keep(Cat(name, ": the verdict on NaN"), Bytes{trouble.bad_gradient == 0});
    GRADWIRE_TRY(Keep(Cat(name, ": the accumulator"), encoder.accumulator()));
    return Keep(Cat(name, ": the momentum"), encoder.momentum());
  }

  Status LocalSteps() {
    std::vector<std::size_t> all(trial_.sizes.size());
    std::iota(all.begin(), all.end(), 0);
    const std::span<const std::size_t> most = std::span(all).subspan(1);
    const Twin replica(tiling_);
    LocalPasses local(tiling_, inputs_, /*leads=*/true);
    Fingerprinter fingerprinter(tiling_);
    ThreadPool pool(1);
    Patcher patcher(tiling_, pool);
    for (const Texture texture : trial_.textures) {
      NextSources(texture, /*narrow=*/false);
      for (const Sign sign : {Sign::kMoved, Sign::kMovedOrPending, Sign::kMovedBeyondFinite}) {
        GRADWIRE_LET(survey, local.Survey(most, sign));
        Keep("the survey of local steps", AsBytes(survey));
      }
      GRADWIRE_TRY(fingerprinter.Start(inputs_));
      GRADWIRE_LET(fingerprints, fingerprinter.Finish());
      Keep("the fingerprints", AsBytes(fingerprints));
      GRADWIRE_TRY(local.SetAside(most));
      NextSources(texture, /*narrow=*/false);
      GRADWIRE_TRY(local.TakeChange(all, 1.5F));
      GRADWIRE_TRY(Keep("the change", &local.anchor()));
      std::vector<Entries> additions(tiling_.blocks().size());
      for (std::size_t b = 0; b < additions.size(); ++b) {
        const auto last = static_cast<std::uint16_t>(tiling_.blocks()[b].size - 1);
        additions[b] = {{last}, {Draw(Texture::kSmooth, Dice().At(b))}};
        patcher.Add(replica, b, additions[b], 0.3F);
        if (b % 2 == 0) patcher.CopyAll(local.anchor(), b);
      }
      GRADWIRE_TRY(patcher.Flush());
      for (const bool carries : {true, false}) {
        GRADWIRE_TRY(local.Rebase(replica, &local.pending(), all, most, 0.3F, carries));
        GRADWIRE_TRY(Keep("the rebased weights", &inputs_));
      }
      NextSources(texture, /*narrow=*/false);
      GRADWIRE_TRY(local.Lead(replica, &replica, all, most, 1.5F, 0.3F));
      GRADWIRE_TRY(Keep("the leading weights", &inputs_));
      GRADWIRE_TRY(Keep("the change that they lead by", &local.led()));
    }
    return {};
  }

  const Trial& trial_;
  Tiling tiling_;
  Twin inputs_;
  std::uint64_t draws_ = 0;
  std::vector<Finding> findings_;
};

}  // namespace

float Draw(Texture texture, std::uint32_t draw) {
  const float uniform = static_cast<float>(draw >> 8) * 0x1p-23F - 1;
  switch (texture) {
    case Texture::kSmooth:
      return uniform;
    case Texture::kTied:
      return static_cast<float>(draw % 5) - 2;
    case Texture::kMostlyZero:
      return draw % 512 == 0 ? uniform : 0;
    case Texture::kZero:
      return 0;
    case Texture::kHeavyTailed:
      return uniform * uniform * uniform * static_cast<float>(1U << draw % 15);
    case Texture::kTiny:
      return uniform * 0x1p-120F;
  }
  return 0;
}

Status CompareWithEmulator(Device& device, const Trial& trial) {
  const std::unique_ptr<Device> emulator = OpenEmulator();
  GRADWIRE_LET(found, Player(device, trial).Play());
  GRADWIRE_LET(expected, Player(*emulator, trial).Play());
  for (std::size_t i = 0; i < expected.size(); ++i) {
    if (found[i].bytes != expected[i].bytes) return KernelsDiffer(device, expected[i].what);
  }
  return {};
}

Trial FirstUseTrial() {
  return {{70'001, 1, 4097, 33, 513}, {Texture::kTied, Texture::kHeavyTailed}};
}

Result<std::unique_ptr<Device>> OpenCheckedGpu(int index, const Loan& loan) {
  static std::mutex mutex;
  static std::set<int> checked;
  if (const std::lock_guard lock(mutex); !checked.contains(index)) {
    const Stopwatch stopwatch;
    GRADWIRE_LET(gpu, OpenGpu(index, loan));
    GRADWIRE_TRY(CompareWithEmulator(*gpu, FirstUseTrial()));
    checked.insert(index);
    LogDebug("the kernels have passed their check on ", gpu->name(), ", in ", stopwatch(), " s");
  }
  return OpenGpu(index, loan);
}

}  // namespace gradwire::cuda
