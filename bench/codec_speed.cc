// Times codecs on one tensor of 25M normal floats, on one thread: codec_speed NAME[,KNOB=VALUE]...
// For memcpy and then each codec it prints the median seconds to encode and to decode, and the
// relative L2 error.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <iostream>
#include <numbers>
#include <numeric>

#include "gradwire/base/float_buffer.h"
#include "gradwire/base/text.h"
#include "gradwire/compression/codecs/registry.h"
#include "gradwire/compression/format/element.h"

namespace gradwire {
namespace {

constexpr std::array<std::int64_t, 2> kShape = {5000, 5000};
constexpr std::size_t kElements = kShape[0] * kShape[1];

// After a first call that faults the memory in, up to 15 more, within about half a second.
double MedianSeconds(const std::function<void()>& work) {
  std::vector<double> times;
  work();
  while (times.size() < 15 && std::accumulate(times.begin(), times.end(), 0.0) < 0.5) {
    const auto start = std::chrono::steady_clock::now();
    work();
    times.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

void DrawNormal(std::span<float> values) {
  constexpr float kDeviation = 0.01F;
  Random random(1);
  const auto uniform = [&] { return static_cast<float>(random.Below(1 << 24) + 1) / (1 << 24); };
  for (float& value : values) {
    const float radius = std::sqrt(-2 * std::log(uniform()));
    value = kDeviation * radius * std::cos(2 * std::numbers::pi_v<float> * uniform());
  }
}

Result<Codec> CodecOf(const std::string& argument) {
  std::istringstream words(argument);
  std::string name;
  std::getline(words, name, ',');
  Knobs knobs;
  for (std::string knob; std::getline(words, knob, '='); words.ignore()) words >> knobs[knob];
  return MakeCodec(name, knobs);
}

void Measure(const Codec& codec, std::span<const float> values, std::span<float> decoded) {
  ThreadPool pool(1);
  const std::vector<std::uint32_t> sizes = FullBlocks(kElements);
  std::vector<Bytes> blocks(sizes.size());
  std::vector<float> state(codec.StateSize(kShape));
  const Encoding tensor{values, sizes, blocks, Random(1), pool, kShape, state};
  Entries entries;
  const auto decode = [&](bool keep) {
    if (keep) std::fill(decoded.begin(), decoded.end(), 0);
    for (std::size_t b = 0; b < sizes.size(); ++b) {
      if (blocks[b].empty()) continue;
      GRADWIRE_CHECK(DecodeBlock(blocks[b], sizes[b], entries).ok());
      if (keep) entries.AddTo(decoded.subspan(b * kMaxBlockElements, sizes[b]), 1);
    }
  };
  double encoding = MedianSeconds([&] { codec.Encode(tensor); });
  double decoding = MedianSeconds([&] { decode(false); });
  decode(true);
  if (codec.kind().answer != nullptr) {
    encoding += MedianSeconds([&] { codec.Answer(tensor, decoded); });
    decoding += MedianSeconds([&] { codec.Conclude(tensor, decoded); });
    decode(true);
    codec.Conclude(tensor, decoded);
  }
  double error = 0;
  double norm = 0;
  for (std::size_t i = 0; i < kElements; ++i) {
    error += std::pow(values[i] - decoded[i], 2);
    norm += std::pow(values[i], 2);
  }
  std::cout << encoding << ' ' << decoding << ' ' << std::sqrt(error / norm) << '\n' << std::flush;
}

Status Run(const std::vector<std::string>& arguments) {
  const FloatBuffer from(kElements);
  const FloatBuffer to(kElements, /*stagger=*/1);
  DrawNormal(from.span());
  const double copying = MedianSeconds(
      [&] { std::memcpy(to.span().data(), from.span().data(), from.span().size_bytes()); });
  std::cout << "memcpy " << copying << ' ' << copying << " 0\n";
  for (const std::string& argument : arguments) {
    GRADWIRE_LET(codec, CodecOf(argument));
    std::cout << argument << ' ';
    Measure(codec, from.span(), to.span());
  }
  return {};
}

}  // namespace
}  // namespace gradwire

int main(int argc, char** argv) {
  const gradwire::Status status = gradwire::Run({argv + 1, argv + argc});
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
