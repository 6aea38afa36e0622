#include "gradwire/ps_server/rights.h"

#include <algorithm>

namespace gradwire {
namespace {

template <typename... Requests>
const wire::Identity* SpeakerAmong(const Message& request) {
  const wire::Identity* speaker = nullptr;
  const auto look = [&](const auto* body) { speaker = body ? body->worker.get() : speaker; };
  (look(request.As<Requests>()), ...);
  return speaker;
}

// One that trains on here shows that the shard has lost nothing, so nobody may re-seed it.
bool ClaimsLostRounds(const Message& request, const Catalog::Entry& entry) {
  const JobState& state = entry.job->state();
  const auto is_ahead = [&](const auto* body) {
    return body != nullptr && body->epoch == state.ledger().epoch && body->base > state.round();
  };
  return entry.counters.rounds_closed > 0 &&
         (is_ahead(request.As<wire::PushT>()) || is_ahead(request.As<wire::CatchUpT>()));
}

constexpr std::string_view kRewinding = "rewind a job whose other workers are training";

// What it would be doing that it may not, or nothing.
std::string_view UploadOverreach(std::uint32_t rank, const wire::UploadT& upload, const Job* job) {
  if (upload.job->settings && upload.job->settings->federated) return "host federated clients";
  if (upload.kept) return "restore a backup";
  if (upload.job->deposit || upload.purpose == wire::Purpose::Restore) return {};
  if (upload.purpose == wire::Purpose::Import) return "import a job";
  if (upload.purpose == wire::Purpose::Rewind)
    return job == nullptr || job->MayBeRewoundBy(rank) ? "" : kRewinding;
  if (rank != 0) return "create a job";
  const bool discards = upload.purpose == wire::Purpose::Replace && job != nullptr &&
                        job->state().spec().generation != upload.job->generation &&
                        job->state().ledger().trained && !job->state().incomplete();
  return discards ? "replace a job that has trained. Its operator can `gradwire delete` it" : "";
}

std::string Overreach(std::uint32_t rank, const Message& request, const Catalog::Entry* entry) {
  const Job* const job = entry == nullptr ? nullptr : entry->job.get();
  if (const auto* upload = request.As<wire::UploadT>())
    return std::string(UploadOverreach(rank, *upload, job));
  if (request.As<wire::DeleteT>() != nullptr) return "delete a job";
  if (request.As<wire::RewindT>() != nullptr && job != nullptr && !job->MayBeRewoundBy(rank))
    return std::string(kRewinding);
  const auto* const pin = request.As<wire::PinT>();
  if (request.As<wire::ControlT>() != nullptr || request.As<wire::DumpT>() != nullptr ||
      (pin != nullptr && pin->worker->incarnation() == 0)) {
    return "control a job";
  }
  const wire::Identity* const speaker =
      SpeakerAmong<wire::HelloT, wire::PushT, wire::CatchUpT, wire::PingT, wire::LeaveT, wire::PinT,
                   wire::VoteT, wire::ContributeT, wire::CollectT, wire::WantT>(request);
  if (speaker == nullptr) return {};
  if (speaker->incarnation() != 0 && speaker->rank() != rank)
    return Cat("speak for rank ", speaker->rank());
  if (job == nullptr) return {};
  if (job->state().federated() != nullptr) return "host federated clients";
  return ClaimsLostRounds(request, *entry) ? "claim rounds that the shard has not closed" : "";
}

}  // namespace

Status CheckRights(const Bearer& bearer, const Message& request, const Catalog::Entry* entry,
                   std::span<const wire::Revocation> revocations) {
  if (!bearer.rank) return {};
  const std::uint64_t job = RevocationKey(bearer.job);
  const auto covers = [&](const wire::Revocation& each) {
    return each.job() == job && each.rank() == bearer.rank && each.until() >= bearer.issued;
  };
  if (std::ranges::any_of(revocations, covers)) {
    return Error(StatusCode::kDenied, "this token of rank ", *bearer.rank, " was revoked. The ",
                 "job's operator can make another with `gradwire token --job --rank`");
  }
  const std::string act = Overreach(*bearer.rank, request, entry);
  if (act.empty()) return {};
  return Error(StatusCode::kDenied, "the token is that of rank ", *bearer.rank, ", and may not ",
               act);
}

}  // namespace gradwire
