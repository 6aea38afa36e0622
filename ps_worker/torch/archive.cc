#include "gradwire/ps_worker/torch/archive.h"

#include <bit>

#include "gradwire/base/text.h"
#include "gradwire/ps_worker/torch/replicas.h"

namespace gradwire {
namespace {

constexpr std::int64_t kStateVersion = 1;
enum Field {
  kFormat,
  kRun,
  kRound,
  kRank,
  kIncarnation,
  kTensors,
  kGroups,
  kLocalSteps,
  kSkippedSteps,
  kBuffers,
  kMissedRounds,
  kCadence,
  kWorkers = kCadence + std::tuple_size_v<decltype(WorkerState::cadence)>,
  kFields
};

template <typename Number>
torch::Tensor TensorOf(std::span<const Number> values) {
  torch::Tensor tensor =
      torch::empty({std::ssize(values)}, c10::CppTypeToScalarType<Number>::value);
  std::copy(values.begin(), values.end(), tensor.data_ptr<Number>());
  return tensor;
}

std::vector<std::uint8_t> BytesIn(const c10::IValue& tensor) {
  const torch::Tensor bytes = tensor.toTensor().cpu();
  const std::uint8_t* const data = bytes.data_ptr<std::uint8_t>();
  return {data, data + bytes.numel()};
}

}  // namespace

void WriteArchive(const SavedWorker& saved, torch::serialize::OutputArchive& archive) {
  const WorkerState& state = saved.state;
  std::vector<std::int64_t> header = {kStateVersion,
                                      std::bit_cast<std::int64_t>(state.run),
                                      static_cast<std::int64_t>(state.round),
                                      state.rank,
                                      std::bit_cast<std::int64_t>(state.incarnation),
                                      std::ssize(state.tensors),
                                      static_cast<std::int64_t>(saved.groups),
                                      state.local_steps,
                                      state.skipped_steps,
                                      std::ssize(saved.buffers),
                                      static_cast<std::int64_t>(state.missed_rounds)};
  header.insert(header.end(), state.cadence.begin(), state.cadence.end());
  header.push_back(std::bit_cast<std::int32_t>(state.workers));
  archive.write("gradwire", c10::IValue(header));
  archive.write("method", c10::IValue(state.method));
  archive.write("moments", c10::IValue(TensorOf<std::uint8_t>(state.moments)));
  for (std::size_t i = 0; i < state.tensors.size(); ++i) {
    const TensorState& tensor = state.tensors[i];
    std::vector<c10::IValue> fields = {tensor.name, tensor.shape};
    for (const auto& [name, array] : kStateArrays) fields.emplace_back(TensorOf(tensor.*array));
    archive.write(Cat("tensor", i), c10::ivalue::Tuple::create(std::move(fields)));
  }
  for (std::size_t i = 0; i < saved.buffers.size(); ++i) {
    const Buffer& buffer = saved.buffers[i];
    archive.write(Cat("buffer", i),
                  c10::ivalue::Tuple::create(buffer.name, TensorOf<std::uint8_t>(buffer.bytes)));
  }
}

Result<SavedWorker> ReadArchive(torch::serialize::InputArchive& archive) {
  c10::IValue value;
  auto header =
      archive.try_read("gradwire", value) ? value.toIntVector() : std::vector<std::int64_t>();
  header.resize(kFields);
  if (header[kFormat] != kStateVersion) {
    return Error(StatusCode::kMismatch,
                 "the archive is not a gradwire optimizer's of format version ", kStateVersion,
                 ". Load one that this or an earlier release saved");
  }
  SavedWorker saved{{std::bit_cast<std::uint64_t>(header[kRun]),
                     static_cast<std::uint64_t>(header[kRound]),
                     static_cast<std::uint32_t>(header[kRank]),
                     std::bit_cast<std::uint64_t>(header[kIncarnation]),
                     {},
                     static_cast<std::uint32_t>(header[kLocalSteps]),
                     static_cast<std::uint32_t>(header[kSkippedSteps])},
                    {},
                    static_cast<std::size_t>(header[kGroups])};
  if (archive.try_read("method", value)) saved.state.method = value.toStringRef();
  if (archive.try_read("moments", value)) saved.state.moments = BytesIn(value);
  saved.state.missed_rounds = static_cast<std::uint64_t>(header[kMissedRounds]);
  std::copy(header.begin() + kCadence, header.begin() + kWorkers, saved.state.cadence.begin());
  saved.state.workers = std::bit_cast<float>(static_cast<std::int32_t>(header[kWorkers]));
  for (std::int64_t i = 0; i < header[kTensors]; ++i) {
    archive.read(Cat("tensor", i), value);
    const auto& fields = value.toTupleRef().elements();
    TensorState& tensor = saved.state.tensors.emplace_back(
        TensorState{fields.at(0).toStringRef(), fields.at(1).toIntVector()});
    for (std::size_t a = 0; a < kStateArrays.size() && a + 2 < fields.size(); ++a) {
      tensor.*kStateArrays[a].second =
          SpanOf(saved.arrays.emplace_back(Plain(fields[a + 2].toTensor())));
    }
  }
  for (std::int64_t i = 0; i < header[kBuffers]; ++i) {
    archive.read(Cat("buffer", i), value);
    const auto& fields = value.toTupleRef().elements();
    saved.buffers.push_back({fields.at(0).toStringRef(), {}, {}, BytesIn(fields.at(1))});
  }
  return saved;
}

}  // namespace gradwire
