#include "gradwire/ps_server/request_checks.h"

#include <algorithm>

#include "gradwire/base/limits.h"
#include "gradwire/base/text.h"
#include "gradwire/schema/guard.h"
#include "gradwire/schema/settings.h"

namespace gradwire {
namespace {

Status CheckPlace(wire::Place expected, wire::Place actual) {
  if (expected.shard() == actual.shard() && expected.shards() == actual.shards()) return {};
  return Error(StatusCode::kMismatch, "this server is shard ", actual.shard(), " of ",
               actual.shards(), ", but is listed as shard ", expected.shard(), " of ",
               expected.shards(), ". List all of the servers, in shard order");
}

Status CheckWorldSize(std::uint32_t world_size) {
  if (world_size <= kMaxWorkers) return {};
  return Error(StatusCode::kLimit, "a job can have ", kMaxWorkers, " workers, not ", world_size);
}

Status Require(bool holds, std::string_view what) {
  return holds ? Status() : Error(StatusCode::kInvalidArgument, "a request has ", what);
}

Status CheckRound(std::uint64_t round) {
  return Require(round <= kMaxRound, "an impossible round");
}

bool IsWeight(float weight) { return weight >= 0.5 / kMaxWeight && weight <= kMaxWeight; }

Status CheckMerges(const wire::ContributeT& contribute, const Frames& payload) {
  GRADWIRE_TRY(Require(IsWeight(contribute.weight), "an impossible weight"));
  GRADWIRE_TRY(Require(contribute.merges.size() == payload.size(), "frames without a rule"));
  return Require(std::all_of(contribute.merges.begin(), contribute.merges.end(),
                             [](wire::Merge merge) { return merge <= wire::Merge::MAX; }),
                 "an unknown rule");
}

Status CheckWork(const wire::PushT& push) {
  GRADWIRE_TRY(Require(push.steps <= kMaxLocalSteps, "too many steps"));
  GRADWIRE_TRY(Require(push.note.size() <= kMaxNoteBytes, "too long a note"));
  GRADWIRE_TRY(Require(push.moments.size() <= kMaxProfileBytes, "too long a profile"));
  return Require(IsWeight(push.weight) && push.pace >= 0.5 / kMaxLocalSteps && push.pace <= 1 &&
                     push.step_seconds >= 0 && push.step_seconds <= kMaxSeconds,
                 "an impossible weight or pace");
}

Status CheckReport(const wire::ReportT& report) {
  GRADWIRE_TRY(Require(report.scalars.size() <= kMaxScalars, "too many scalars"));
  GRADWIRE_TRY(
      Require(report.encode_seconds >= 0 && report.wait_seconds >= 0, "an impossible time"));
  for (const auto& scalar : report.scalars) {
    GRADWIRE_TRY(CheckName("a scalar's name", scalar->name, kMaxScalarNameBytes));
  }
  return {};
}

}  // namespace

Status CheckRequest(const Message& request, wire::Place place) {
  if (request.As<wire::InspectT>() != nullptr) return {};
  if (const auto* echo = request.As<wire::EchoT>())
    return Require(echo->bytes <= kMaxEchoBytes, "too long an echo");
  // Such a ping follows an Inspect of all jobs.
  if (request.As<wire::PingT>() != nullptr && request.header.job.empty()) return {};
  GRADWIRE_TRY(CheckName("the job's name", request.header.job, kMaxJobNameBytes));
  if (const wire::Part* const part = request.header.part.get()) {
    GRADWIRE_TRY(Require(
        part->index() < part->count() && part->count() <= kMaxParts && !request.header.deposit,
        "an impossible part"));
  }
  if (request.header.report) GRADWIRE_TRY(CheckReport(*request.header.report));
  if (const auto* push = request.As<wire::PushT>()) {
    GRADWIRE_TRY(Require(push->base <= push->round, "a base after its round"));
    GRADWIRE_TRY(CheckWork(*push));
    GRADWIRE_TRY(Require(
        push->fitting_steps <= kMaxLocalSteps && (!push->cadence || IsPossible(*push->cadence)),
        "an impossible plan"));
    return CheckRound(push->round);
  }
  if (const auto* hello = request.As<wire::HelloT>()) {
    GRADWIRE_TRY(CheckPlace(*hello->place, place));
    GRADWIRE_TRY(CheckWorldSize(hello->founders->world_size()));
    GRADWIRE_TRY(Require(hello->worker->incarnation() != 0, "no incarnation"));
    GRADWIRE_TRY(Require(hello->if_exists <= wire::IfExists::MAX, "an unknown if_exists"));
    GRADWIRE_TRY(Require(hello->job->settings != nullptr, "no settings"));
    GRADWIRE_TRY(Require(
        hello->job->settings->federated || hello->worker->rank() < hello->founders->world_size(),
        "too high a rank"));
    return CheckSettings(*hello->job->settings);
  }
  if (const auto* upload = request.As<wire::UploadT>()) {
    GRADWIRE_TRY(CheckPlace(*upload->place, place));
    GRADWIRE_TRY(CheckWorldSize(upload->founders->world_size()));
    GRADWIRE_TRY(Require(upload->purpose <= wire::Purpose::MAX, "an unknown purpose"));
    GRADWIRE_TRY(Require(upload->job->generation != 0, "no generation"));
    GRADWIRE_TRY(Require(upload->job->deposit == request.header.deposit, "a misplaced deposit"));
    if (upload->kept) {
      GRADWIRE_TRY(Require(upload->purpose == wire::Purpose::Import && upload->job->settings &&
                               !request.header.part && IsPossible(upload->kept->guard()) &&
                               upload->kept->mark().round() == upload->round,
                           "an impossible backup"));
    }
    if (request.header.deposit) {
      GRADWIRE_TRY(Require(upload->purpose == wire::Purpose::Replace && !upload->job->settings &&
                               upload->founders->world_size() == 0,
                           "a deposit with workers"));
    }
    return CheckRound(upload->round);
  }
  if (const auto* rewind = request.As<wire::RewindT>()) {
    GRADWIRE_TRY(CheckWorldSize(rewind->founders->world_size()));
    GRADWIRE_TRY(Require(rewind->next != 0, "no generation"));
    return CheckRound(rewind->saved->round());
  }
  if (const auto* contribute = request.As<wire::ContributeT>())
    return CheckMerges(*contribute, request.payload);

  if (const auto* control = request.As<wire::ControlT>()) {
    return Require(control->order <= wire::Order::MAX && control->rank < kMaxWorkers,
                   "an unknown order or rank");
  }
  if (const auto* vote = request.As<wire::VoteT>()) return CheckWorldSize(vote->world_size);
  if (const auto* catch_up = request.As<wire::CatchUpT>()) return CheckRound(catch_up->until);
  if (const auto* roll = request.As<wire::RollT>())
    return Require(roll->clients.size() <= kMaxDrawnClients, "too many clients");
  if (const auto* fill = request.As<wire::FillT>())
    return Require(fill->blocks.size() == request.payload.size(), "blocks without weights");
  if (const auto* pin = request.As<wire::PinT>()) return CheckRound(pin->round);
  if (const auto* describe = request.As<wire::DescribeT>())
    return CheckPlace(*describe->place, place);
  return {};
}

std::size_t PayloadFramesOf(const Frame& header) {
  using wire::Body;
  Message request;
  static_cast<void>(Decode({header}, request));  // Which misses the payload.
  const Body kind = request.header.body.type;
  const bool has_payload = kind == Body::Push || kind == Body::UploadPage ||
                           kind == Body::Contribute || kind == Body::Fill || kind == Body::Echo;
  return has_payload ? request.header.frames : 0;
}

}  // namespace gradwire
