#include "gradwire/ps_server/journal/reshard.h"

#include <algorithm>
#include <cstring>
#include <ranges>
#include <set>

#include "gradwire/base/log.h"
#include "gradwire/base/random.h"
#include "gradwire/ps_server/journal/backup.h"
#include "gradwire/ps_server/journal/job_name.h"

namespace gradwire {
namespace {

using States = std::vector<std::unique_ptr<JobState>>;

wire::Place PlaceOf(std::size_t shard, std::size_t shards) {
  return {static_cast<std::uint32_t>(shard), static_cast<std::uint32_t>(shards)};
}

bool OfOneGeneration(const std::vector<wire::HeadT>& heads) {
  return std::ranges::all_of(heads, [&](const wire::HeadT& head) {
    return head.job->generation == heads[0].job->generation;
  });
}

// A stub's hash cannot be divided among other blocks.
Status CheckWhole(const std::string& job, const JobState& state) {
  if (state.stubs().empty()) return {};
  return Error(StatusCode::kMismatch, "only the workers have some weights of job ", Quote(job),
               ". Start the shards, let a worker with share_frozen=True join and close, and stop ",
               "them again");
}

// Calls `visit(from, to)` on matching pieces of each plane of `sources` and of `target`, until it
// returns false. The pieces cover all of `target`.
template <typename Visit>
bool ForEachOverlap(const States& sources, const JobState& target, const Visit& visit) {
  struct Piece {
    const Weights* weights;
    std::size_t block;
  };
  std::map<std::pair<std::uint32_t, std::uint64_t>, Piece> by_start;
  for (const auto& source : sources) {
    const std::vector<Block>& blocks = source->weights().share().blocks;
    for (std::size_t b = 0; b < blocks.size(); ++b) {
      by_start[{blocks[b].tensor, blocks[b].start}] = {&source->weights(), b};
    }
  }
  const std::vector<Block>& blocks = target.weights().share().blocks;
  for (std::size_t b = 0; b < blocks.size(); ++b) {
    for (std::size_t done = 0; done < blocks[b].size;) {
      const std::uint64_t position = blocks[b].start + done;
      const auto& [start, piece] = *std::prev(by_start.upper_bound({blocks[b].tensor, position}));
      const auto from = piece.weights->planes(piece.block);
      const auto to = target.weights().planes(b);
      const std::size_t skip = position - start.second;
      const std::size_t count = std::min(from[0].size() - skip, to[0].size() - done);
      for (std::size_t p = 0; p < Weights::kPlanes; ++p) {
        if (!visit(from[p].subspan(skip, count), to[p].subspan(done, count))) return false;
      }
      done += count;
    }
  }
  return true;
}

// Copies `sources` to one target, as its state or as a pin, and checks what the target then holds.
Status CopyTo(Store& store, Journal& journal, wire::Place place, const std::string& job,
              const States& sources, const wire::Mark* pin, ThreadPool& pool) {
  const JobState& first = *sources.front();
  {
    GRADWIRE_LET(state, JobState::Create(first.spec(), place, UINT64_MAX, pool));
    wire::LedgerT ledger = first.ledger();
    ledger.epoch = Random(FreshSeed()).NextId();
    if (pin != nullptr) ledger.round = pin->round();
    state->Reset(first.spec().generation, ledger);
    for (const auto& other : sources | std::views::drop(1))
      state->SetGuard(Merged(state->guard(), other->guard()));
    ForEachOverlap(sources, *state, [](std::span<float> from, std::span<float> to) {
      CopyFloats(from, to);
      return true;
    });
    GRADWIRE_TRY(WriteJob(journal, job, *state, pin));
  }
  RecordStore records(store);
  GRADWIRE_LET(head, ReadHead(records, job));
  GRADWIRE_LET(copy, RecoverJob(records, head, place, UINT64_MAX, pool));
  const auto same = [](std::span<float> from, std::span<float> to) {
    return std::memcmp(from.data(), to.data(), from.size_bytes()) == 0;
  };
  if (ForEachOverlap(sources, *copy.state, same)) return {};
  return Error(StatusCode::kCorrupt, "what was read back differs from the source. Discard it");
}

Result<std::unique_ptr<Journal>> OpenVacant(Store& store, wire::Place place,
                                            const std::vector<std::string>& jobs) {
  GRADWIRE_LET(journal, Journal::Open(store, place, {}));
  const auto taken = std::ranges::find_first_of(jobs, journal->jobs());
  if (taken != jobs.end()) {
    return Error(StatusCode::kMismatch, "it already has job ", Quote(*taken),
                 ". Use a new directory");
  }
  journal->HideNewJobs();
  return std::move(journal);
}

}  // namespace

Result<std::unique_ptr<Resharder>> Resharder::Open(std::vector<NamedStore> sources) {
  std::unique_ptr<Resharder> resharder(new Resharder);
  std::vector<NamedStore>& ordered = resharder->sources_;
  ordered.resize(sources.size());
  std::set<std::string> jobs;
  for (NamedStore& source : sources) {
    RecordStore records(*source.store);
    Result<std::optional<wire::ManifestT>> manifest = ReadManifest(records);
    GRADWIRE_TRY(manifest.status().Within(source.name));
    if (!*manifest) return Error(StatusCode::kNotFound, source.name, " has never held a shard");
    const wire::Place& place = *(*manifest)->place;
    if (place.shards() != ordered.size() || ordered[place.shard()].store) {
      return Error(StatusCode::kMismatch, source.name, " is shard ", place.shard(), " of ",
                   place.shards(), ", which does not fit the ", ordered.size(),
                   " directories given. Name the directory of each shard once");
    }
    for (const wire::Revocation& each : (*manifest)->revocations)
      AddRevocation(each, resharder->revocations_);
    for (const std::string& job : (*manifest)->jobs) {
      if (IsDeposit(job)) {
        resharder->deposits_.insert(job);
      } else {
        jobs.insert(job);
      }
    }
    ordered[place.shard()] = std::move(source);
  }
  resharder->jobs_.assign(jobs.begin(), jobs.end());
  return resharder;
}

Result<std::vector<wire::HeadT>> Resharder::Heads(const std::string& job) {
  std::vector<wire::HeadT> heads;
  for (const NamedStore& source : sources_) {
    RecordStore records(*source.store);
    Result<wire::HeadT> head = ReadHead(records, job);
    GRADWIRE_TRY(head.status().Within(Cat(JobLabel(job), " in ", source.name)));
    heads.push_back(std::move(*head));
  }
  return heads;
}

Status Resharder::Check(const std::string& job) {
  if (std::ranges::count(jobs_, job) == 0) {
    return Error(StatusCode::kNotFound, "there is no job ", Quote(job), " to copy");
  }
  GRADWIRE_LET(heads, Heads(job));
  if (OfOneGeneration(heads)) return {};
  return Error(StatusCode::kMismatch, "the directories hold different runs of job ", Quote(job),
               ". Name those of one fleet");
}

Result<States> Resharder::Load(const std::string& job, const std::vector<wire::HeadT>& heads) {
  States states;
  for (const NamedStore& source : sources_) {
    RecordStore records(*source.store);
    const std::size_t s = states.size();
    auto recovered = RecoverJob(records, heads[s], PlaceOf(s, sources_.size()), UINT64_MAX, pool_);
    GRADWIRE_TRY(recovered.status().Within(source.name));
    const JobState& state = *states.emplace_back(std::move(recovered->state));
    if (recovered->lost || state.round() != states[0]->round() || !state.held().empty()) {
      return Error(StatusCode::kMismatch, "job ", Quote(job),
                   " did not stop between two rounds: ", source.name,
                   recovered->lost ? " lost the rounds after " : " is at round ", state.round(),
                   state.held().empty() ? "" : " with pushes for it", ", and ", sources_[0].name,
                   " is at round ", states[0]->round(),
                   ". Start the shards, let a worker step and close, and stop them again");
    }
    GRADWIRE_TRY(CheckWhole(job, state));
  }
  return states;
}

Result<std::vector<std::uint64_t>> Resharder::Copy(const std::vector<std::string>& jobs,
                                                   const std::vector<NamedStore>& targets) {
  std::vector<std::unique_ptr<Journal>> journals;
  for (const NamedStore& target : targets) {
    auto journal = OpenVacant(*target.store, PlaceOf(journals.size(), targets.size()), jobs);
    GRADWIRE_TRY(journal.status().Within(target.name));
    journals.push_back(std::move(*journal));
  }
  std::vector<std::uint64_t> rounds;
  for (const std::string& job : jobs) {
    GRADWIRE_LET(round, CopyJob(job, targets, journals));
    rounds.push_back(round);
  }
  for (std::size_t t = 0; t < targets.size(); ++t) {
    std::vector<wire::Revocation> revocations = journals[t]->revocations();
    for (const wire::Revocation& each : revocations_) AddRevocation(each, revocations);
    journals[t]->SetRevocations(std::move(revocations));
    journals[t]->ShowNewJobs();
    GRADWIRE_TRY(journals[t]->Commit(/*replying=*/true).Within(targets[t].name));
  }
  return rounds;
}

Result<std::uint64_t> Resharder::CopyJob(const std::string& job,
                                         const std::vector<NamedStore>& targets,
                                         const std::vector<std::unique_ptr<Journal>>& journals) {
  const auto copy_to_all = [&](const States& states, const wire::Mark* pin) {
    for (std::size_t t = 0; t < targets.size(); ++t) {
      GRADWIRE_TRY(CopyTo(*targets[t].store, *journals[t], PlaceOf(t, targets.size()), job, states,
                          pin, pool_)
                       .Within(targets[t].name));
    }
    return Status();
  };
  GRADWIRE_LET(heads, Heads(job));
  std::vector<wire::Mark> pins = heads[0].pin_marks;  // Those that every source has.
  for (const wire::HeadT& head : heads) {
    std::erase_if(pins, [&](wire::Mark pin) { return !FindPin(head, pin); });
  }
  if (!pins.empty()) {
    GRADWIRE_LET(states, Load(job, heads));
    for (const wire::Mark& pin : pins) {
      bool whole = true;
      for (std::size_t s = 0; s < sources_.size(); ++s) {
        RecordStore records(*sources_[s].store);
        GRADWIRE_TRY(RecoverPin(records, heads[s], pin, *states[s]));
        whole = whole && states[s]->stubs().empty();
      }
      if (whole) {
        GRADWIRE_TRY(copy_to_all(states, &pin));
      } else {
        LogWarning("the pin at round ", pin.round(), " of job ", Quote(job),
                   " is not copied, since it lacks the frozen weights");
      }
    }
  }
  // A deposit that was cut short, or that a shard has lost, is of no use to anyone.
  if (deposits_.count(DepositOf(job)) == sources_.size()) {
    GRADWIRE_LET(parts, Heads(DepositOf(job)));
    if (OfOneGeneration(parts)) GRADWIRE_TRY(CopyJob(DepositOf(job), targets, journals).status());
  }
  GRADWIRE_LET(states, Load(job, heads));
  GRADWIRE_TRY(copy_to_all(states, nullptr));
  return states[0]->round();
}

}  // namespace gradwire
