#include "gradwire/collectives/train/quantizer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "gradwire/base/text.h"
#include "gradwire/compression/codecs/parts/body.h"
#include "gradwire/compression/codecs/registry.h"

namespace gradwire::collectives {
namespace {

enum CommOp : std::size_t { kExact, kSign, kTopK, kRandomK, kQsgd, kCommOps };
constexpr std::array<std::string_view, kCommOps> kCodecOfCommOp = {"none", "sign", "topk",
                                                                   "randomk", "qsgd"};

Result<CommOp> CommOpOf(const DecentralizedOptions& options, bool contracts) {
  if (!options.comm_op) {
    return options.density ? kTopK : options.quantize_level || !contracts ? kQsgd : kSign;
  }
  // The codecs' own names work too.
  Result<std::size_t> index =
      Choose("", *options.comm_op, {kCodecOfCommOp.begin(), kCodecOfCommOp.end()});
  if (!index.ok()) {
    index = Choose("comm_op", *options.comm_op,
                   {"none", "sign", "compress-top-k", "compress-random-k", "quantize-qsgd"});
  }
  if (!index.ok()) return index.status();
  return static_cast<CommOp>(*index);
}

Result<Knobs> KnobsOf(CommOp op, const DecentralizedOptions& options, bool contracts) {
  Knobs given;
  if (options.density) given["density"] = *options.density;
  if (options.is_biased) given["is_biased"] = *options.is_biased ? 1 : 0;
  if (options.quantize_level) {
    given["quantize_level"] = static_cast<double>(*options.quantize_level);
    GRADWIRE_TRY((Knob{"quantize_level", 0, Knob::kWhole, 1, 32}.Check(given["quantize_level"])));
  }
  Knobs presets;
  if (op == kTopK || op == kRandomK) presets["density"] = 0.01;
  if (op == kRandomK || op == kQsgd) presets["is_biased"] = contracts ? 1 : 0;
  if (op == kQsgd) presets["quantize_level"] = contracts ? 7 : 15;
  GRADWIRE_TRY(CheckAllUsed(given, presets, Cat("the comm_op ", kCodecOfCommOp[op])));
  given.merge(presets);
  return given;
}

// A step must not be much larger than the share of a tensor's square that one message carries, or
// the errors feed on each other. The factors are from trials on a small network.
double StableStepsize(CommOp op, const Knobs& knobs, bool sends_weights,
                      std::size_t largest_tensor) {
  constexpr double kLargest = 0.9;
  if (op == kExact) return kLargest;
  if (op == kSign) return sends_weights ? 0.1 : kLargest;
  double share = 1;
  if (op != kQsgd) {
    share = knobs.at("density");
  } else if (const double bits = knobs.at("quantize_level"); bits < 32) {
    const double spread = std::sqrt(static_cast<double>(largest_tensor)) / (std::exp2(bits) - 1);
    share = 1 / (1 + std::min(spread * spread, spread));
  }
  if (share == 1) return kLargest;
  return std::min(kLargest, share * (op == kRandomK ? 0.5 : 2) / (sends_weights ? 2 : 1));
}

}  // namespace

Result<Quantizer> Quantizer::Create(const DecentralizedOptions& options, bool contracts,
                                    const std::vector<std::size_t>& tensor_sizes, Rank rank) {
  GRADWIRE_LET(op, CommOpOf(options, contracts));
  GRADWIRE_LET(knobs, KnobsOf(op, options, contracts));
  std::string settings = Cat("comm_op=", kCodecOfCommOp[op], "\n");
  for (const auto& [name, value] : knobs) settings += Cat(name, "=", Exact(value), "\n");
  if (op == kQsgd) knobs["bucket_size"] = 0;  // One norm for a tensor.
  GRADWIRE_LET(codec, MakeCodec(kCodecOfCommOp[op], knobs));

  Quantizer quantizer(codec, Random(static_cast<std::uint64_t>(options.averaging.seed)).Fork(rank));
  quantizer.settings_ = settings;
  const std::size_t largest = tensor_sizes.empty() ? 0 : std::ranges::max(tensor_sizes);
  quantizer.stepsizes_ = {StableStepsize(op, knobs, /*sends_weights=*/false, largest),
                          StableStepsize(op, knobs, /*sends_weights=*/true, largest)};
  for (const std::size_t size : tensor_sizes) {
    quantizer.blocks_.push_back(FullBlocks(size));
    // A value with its gap takes at most 65 bits.
    quantizer.max_message_bytes_ += 9 * size + 32 * quantizer.blocks_.back().size();
  }
  return quantizer;
}

Frame Quantizer::Encode(std::span<const float> values, std::uint64_t step) const {
  ThreadPool pool(1);
  Bytes message;
  for (std::size_t t = 0; t < blocks_.size(); ++t) {
    const std::size_t size = std::accumulate(blocks_[t].begin(), blocks_[t].end(), std::size_t{0});
    std::vector<Bytes> out(blocks_[t].size());
    codec_.Encode({values.first(size), blocks_[t], out, random_.Fork(step).Fork(t), pool});
    values = values.subspan(size);
    for (const Bytes& block : out) {
      const std::array count = {static_cast<std::uint32_t>(block.size())};
      message.insert(message.end(), AsBytes(count).begin(), AsBytes(count).end());
      message.insert(message.end(), block.begin(), block.end());
    }
  }
  return Frame(std::move(message));
}

Status Quantizer::Add(ByteView message, std::initializer_list<Target> targets) const {
  BodyReader body(message);
  Entries entries;
  std::size_t start = 0;
  for (const std::vector<std::uint32_t>& tensor : blocks_) {
    for (const std::size_t size : tensor) {
      if (const ByteView block = body.Take(body.Get<std::uint32_t>()); !block.empty()) {
        GRADWIRE_TRY(DecodeBlock(block, size, entries));
        for (const Target& target : targets) {
          entries.AddTo(target.values.subspan(start, size), target.scale);
        }
      }
      start += size;
    }
  }
  return body.End();
}

}  // namespace gradwire::collectives
