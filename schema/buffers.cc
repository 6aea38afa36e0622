#include "gradwire/schema/buffers.h"

#include <algorithm>
#include <cstring>

#include "gradwire/base/text.h"
#include "gradwire/schema/model.h"

namespace gradwire {
namespace {

template <typename Number>
void AverageInto(Bytes& mean, std::span<const ByteView> parts, std::span<const double> weights) {
  for (std::size_t at = 0; at + sizeof(Number) <= mean.size(); at += sizeof(Number)) {
    double sum = 0;
    double total = 0;
    bool agreed = true;
    for (std::size_t p = 0; p < parts.size(); ++p) {
      Number value = 0;
      std::memcpy(&value, &parts[p][at], sizeof value);
      const double weight = weights.empty() ? 1 : weights[p];
      sum += weight * value;
      total += weight;
      agreed = agreed && std::memcmp(&parts[p][at], &mean[at], sizeof value) == 0;
    }
    const auto value = static_cast<Number>(sum / total);
    if (!agreed) std::memcpy(&mean[at], &value, sizeof value);
  }
}

}  // namespace

std::vector<std::string> LayoutOf(const Extras& extras) {
  std::vector<std::string> lines;
  lines.reserve(extras.buffers.size());
  for (const Buffer& buffer : extras.buffers) {
    lines.push_back(
        Cat(Quote(buffer.name), " of type ", buffer.type, " and shape ", ShapeText(buffer.shape)));
  }
  return lines;
}

Status CheckSameBuffers(const Extras& own, const Extras& job) {
  const std::vector<std::string> ours = LayoutOf(own);
  const std::vector<std::string> theirs = LayoutOf(job);
  const auto [a, b] = std::ranges::mismatch(ours, theirs);
  if (a == ours.end() && b == theirs.end()) return {};
  return Error(StatusCode::kMismatch, "this worker has the buffer ", a == ours.end() ? "none" : *a,
               " where the job has ", b == theirs.end() ? "none" : *b,
               ". Run the same model on every worker, or set share_buffers to false");
}

wire::Merge MergeOf(const Buffer& buffer) {
  if (buffer.type == "F32") return wire::Merge::MeanOfFloats;
  return buffer.type == "F64" ? wire::Merge::MeanOfDoubles : wire::Merge::First;
}

Bytes Merged(wire::Merge merge, std::span<const ByteView> parts, std::span<const double> weights) {
  Bytes merged(parts[0].begin(), parts[0].end());
  if (merge == wire::Merge::MeanOfFloats) AverageInto<float>(merged, parts, weights);
  if (merge == wire::Merge::MeanOfDoubles) AverageInto<double>(merged, parts, weights);
  return merged;
}

Bytes ValuesOf(const std::vector<Buffer>& buffers) {
  Bytes values;
  for (const Buffer& buffer : buffers) {
    values.insert(values.end(), buffer.bytes.begin(), buffer.bytes.end());
  }
  return values;
}

void SetValues(ByteView values, std::vector<Buffer>& buffers) {
  for (Buffer& buffer : buffers) {
    GRADWIRE_CHECK(buffer.bytes.size() <= values.size());
    std::copy_n(values.begin(), buffer.bytes.size(), buffer.bytes.begin());
    values = values.subspan(buffer.bytes.size());
  }
}

}  // namespace gradwire
