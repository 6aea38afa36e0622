#include "gradwire/ps_server/journal/backup.h"

namespace gradwire {

Result<Frames> DumpPage(const JobState& state, std::size_t first, const wire::Mark* pin,
                        Journal* journal, const std::string& job) {
  Frames page;
  std::size_t bytes = 0;
  for (std::size_t b = first;
       b < state.weights().share().blocks.size() && bytes < kPageBytes && page.size() < kPageSlices;
       ++b) {
    Frames planes;
    if (pin == nullptr) {
      planes = ReadPage(state.weights().planes(b));
    } else {
      GRADWIRE_LET(record, journal->ReadPinned(job, *pin, b));
      planes = std::move(record.payload);
      const Bytes& stub = record.As<wire::BlockT>()->stub;
      if (!stub.empty()) planes[0] = Frame::CopyOf(stub);
    }
    bytes += TotalBytes(planes);
    page.insert(page.end(), planes.begin(), planes.end());
  }
  return page;
}

Result<std::size_t> TakeDumpPage(const Frames& page, std::size_t first, JobState& state) {
  const std::size_t end = first + page.size() / Weights::kPlanes;
  if (end == first || end > state.weights().share().blocks.size())
    return Error(StatusCode::kCorrupt, "a page of the checkpoint has the wrong blocks");
  auto frame = page.begin();
  for (std::size_t b = first; b < end; ++b, frame += Weights::kPlanes) {
    GRADWIRE_TRY(WritePage({frame, frame + Weights::kPlanes}, state.weights().planes(b),
                           /*may_have_stubs=*/true));
    GRADWIRE_TRY(state.SetStub(b, Stub::From(frame->view())));
  }
  return end;
}

Status WriteJob(Journal& journal, const std::string& job, const JobState& state,
                const wire::Mark* pin) {
  journal.CreateJob(job, state, pin);
  while (!journal.WriteSlice(job)) GRADWIRE_TRY(journal.Commit(/*replying=*/false));
  return journal.Commit(/*replying=*/true);
}

}  // namespace gradwire
