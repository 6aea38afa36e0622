#include "gradwire/schema/message.h"

#include "gradwire/schema/envelope.h"

namespace gradwire {
namespace {

template <typename Vector>
std::size_t SizeOf(const Vector* vector) {
  return vector == nullptr ? 0 : vector->size();
}

constexpr std::size_t kSmallestTableBytes = 8;

// The sum of `bytes_of` each table in `tables`, and of the tables themselves.
template <typename Tables, typename BytesOf>
std::size_t SumOver(const Tables* tables, const BytesOf& bytes_of) {
  std::size_t sum = 0;
  if (tables == nullptr) return sum;
  for (const auto* const table : *tables) sum += kSmallestTableBytes + bytes_of(*table);
  return sum;
}

std::size_t ScalarBytes(const wire::Scalar& scalar) { return SizeOf(scalar.name()); }

std::size_t ReportBytes(const wire::Report* report) {
  return report == nullptr ? 0 : SumOver(report->scalars(), ScalarBytes);
}

std::size_t DeltaBytes(const wire::Delta& delta) {
  const wire::Hyper* const hyper = delta.hyper();
  if (hyper == nullptr) return 0;
  return SizeOf(hyper->groups()) * sizeof(wire::Group) + SizeOf(hyper->tensor_groups());
}

std::size_t JobBytes(const wire::JobStatus& job) {
  const auto worker_bytes = [](const auto& worker) { return ReportBytes(worker.report()); };
  return SizeOf(job.name()) + SizeOf(job.state()) + SizeOf(job.members()) +
         SizeOf(job.waiting_for()) + SizeOf(job.waiting_histogram()) + SizeOf(job.pinned_rounds()) +
         SumOver(job.workers(), worker_bytes) + SumOver(job.scalars(), ScalarBytes);
}

// The entries of a vector of tables may all point at the same bytes, and a small message would
// then unpack into a huge one. In an honest message each table and element takes bytes of its own.
bool FitsItsBytes(const wire::Header& header, std::size_t bytes) {
  std::size_t needed = ReportBytes(header.report());
  if (const auto* outcome = header.body_as_Outcome())
    needed += SumOver(outcome->deltas(), DeltaBytes);
  if (const auto* status = header.body_as_ShardStatus())
    needed += SumOver(status->jobs(), JobBytes);
  return needed <= bytes;
}

}  // namespace

Message FailureMessage(const Status& error) {
  const auto code = static_cast<std::uint8_t>(error.code());
  return wire::FailureT{.code = code, .message = error.message()};
}

Message WaitMessage(std::string reason, bool working) {
  return wire::WaitT{.reason = std::move(reason), .working = working};
}

Status ToStatus(const wire::FailureT& failure) {
  const auto code = static_cast<StatusCode>(failure.code);
  const bool known = code != StatusCode::kOk && code <= StatusCode::kCancelled;
  return {known ? code : StatusCode::kUnavailable, failure.message};
}

Frames Encode(Message message) {
  constexpr std::size_t kMaxOnlyFrameBytes = 16384;
  message.header.version = kProtocolVersion;
  if (message.payload.size() == 1) {
    const ByteView only = message.payload[0].view();
    if (!only.empty() && only.size() <= kMaxOnlyFrameBytes) {
      message.header.only_frame.assign(only.begin(), only.end());
      message.payload.clear();
    }
  }
  message.header.frames = static_cast<std::uint32_t>(message.payload.size());
  return Seal(message.header, message.payload);
}

Status Decode(const Frames& frames, Message& message) {
  GRADWIRE_TRY(OpenRoot("message", kProtocolVersion, frames.empty() ? Frame() : frames[0],
                        message.header, FitsItsBytes));
  if (message.header.frames != frames.size() - 1) {
    return Error(StatusCode::kCorrupt, "a message is truncated: it announces ",
                 message.header.frames, " payload frames but has ", frames.size() - 1);
  }
  if (message.header.body.value == nullptr) {
    return Error(StatusCode::kMismatch, "a message is of a kind that this gradwire does not know. ",
                 "Run the same release on workers and shards");
  }
  message.payload.assign(frames.begin() + 1, frames.end());
  if (!message.header.only_frame.empty()) {
    message.payload.emplace_back(std::exchange(message.header.only_frame, {}));
  }
  return {};
}

}  // namespace gradwire
