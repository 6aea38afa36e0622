#include "gradwire/ps_server/journal/backup.h"

#include <filesystem>
#include <iostream>

#include "gradwire/base/log.h"
#include "gradwire/base/random.h"
#include "gradwire/cli/fleet_job.h"
#include "gradwire/cli/fresh_deposit.h"
#include "gradwire/cli/stores.h"
#include "gradwire/ps_server/journal/job_name.h"
#include "gradwire/ps_worker/session/transfer.h"

namespace gradwire::cli {
namespace {

namespace fs = std::filesystem;

// Copies a shard's pin, or with none its deposit. False if the shard no longer has that.
Result<bool> Download(BlockingClient& fleet, std::size_t shard, const wire::DescriptionT& described,
                      const wire::Kept* pin, Journal& journal) {
  ThreadPool pool(1);
  GRADWIRE_LET(state, JobState::Create(*described.job, wire::Place(shard, fleet.shards()),
                                       UINT64_MAX, pool));
  wire::LedgerT ledger;
  ledger.epoch = Random(FreshSeed()).NextId();
  ledger.round = described.round;
  ledger.trained = true;
  wire::DumpT dump;
  dump.epoch = described.epoch;
  if (pin != nullptr) {
    dump.pin = Box(pin->mark());
    ledger.round = pin->mark().round();
    ledger.guard = Box(pin->guard());
    ledger.decaying = pin->decaying();
  }
  state->Reset(described.job->generation, ledger);
  const std::vector<Block>& blocks = state->weights().share().blocks;
  while (dump.first < blocks.size()) {
    GRADWIRE_LET(page, fleet.Call(shard, dump));
    if (page.As<wire::PageT>() == nullptr) return false;
    GRADWIRE_LET(next, TakeDumpPage(page.payload, dump.first, *state));
    dump.first = static_cast<std::uint32_t>(next);
  }
  const std::string& job = fleet.rpc().options().job;
  GRADWIRE_TRY(WriteJob(journal, pin ? job : DepositOf(job), *state, dump.pin.get()));
  return true;
}

Status DownloadDeposit(const FleetArguments& arguments, const wire::JobSpecT& spec,
                       std::span<const std::unique_ptr<Journal>> journals) {
  constexpr int kAttempts = 5;
  GRADWIRE_LET(options, OptionsOf(arguments));
  GRADWIRE_LET(deposits, DepositClient::Connect(options));
  GRADWIRE_LET(found, AwaitDeposit(deposits, spec, options.timeout));
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    GRADWIRE_LET(listing, deposits.Look());
    std::size_t shard = 0;
    for (; listing && shard < journals.size(); ++shard) {
      BlockingClient& client = deposits.client();
      GRADWIRE_LET(response, client.Run(Describe(client.rpc(), shard)));
      const auto* const described = response.As<wire::DescriptionT>();
      if (described == nullptr || described->epoch != listing->epochs[shard]) break;
      GRADWIRE_LET(copied, Download(client, shard, *described, nullptr, *journals[shard]));
      if (!copied) break;
    }
    if (shard < journals.size()) continue;
    if (!found.fresh) LogWarning("the backup has the buffers of round ", listing->round);
    return {};
  }
  return Error(StatusCode::kUnavailable, "the shards have no steady copy of the model's buffers. ",
               "Try again while a worker is training");
}

Result<std::uint64_t> WriteBackup(const FleetArguments& arguments, FleetJob& job,
                                  std::optional<std::uint64_t> round, const fs::path& folder) {
  GRADWIRE_LET(stores, OpenStores(ShardFolders(folder, job.shards().size()), /*read_only=*/false));
  std::vector<std::unique_ptr<Journal>> journals;
  for (std::size_t shard = 0; shard < stores.size(); ++shard) {
    GRADWIRE_LET(journal,
                 Journal::Open(*stores[shard].store, wire::Place(shard, stores.size()), {}));
    journal->SetRevocations(job.shards()[shard].revocations);
    journals.push_back(std::move(journal));
  }
  // Only now, since a new pin replaces an old one.
  GRADWIRE_LET(mark, round ? job.FindPin(*round) : job.Pin());
  if (job.spec().settings->deposits) GRADWIRE_TRY(DownloadDeposit(arguments, job.spec(), journals));
  for (std::size_t shard = 0; shard < stores.size(); ++shard) {
    const wire::DescriptionT& described = job.shards()[shard];
    GRADWIRE_LET(
        copied, Download(job.fleet(), shard, described, KeptAt(described, mark), *journals[shard]));
    if (copied) continue;
    return Error(StatusCode::kUnavailable, "newer checkpoints replaced that of round ",
                 mark.round(), " before it was copied. Pause the job, and try again");
  }
  return mark.round();
}

}  // namespace

Status BackUp(const FleetArguments& arguments, const std::string& path,
              std::optional<std::uint64_t> round) {
  std::error_code error;
  const fs::path folder = (fs::absolute(path, error).lexically_normal() / "").parent_path();
  if (path.starts_with('~'))
    return Error(StatusCode::kInvalidArgument, Quote(path), " begins with ~. Write it in full");
  if (fs::exists(folder, error))
    return Error(StatusCode::kInvalidArgument, Quote(path), " exists. Name a new directory");
  GRADWIRE_LET(job, FleetJob::Find(arguments));
  const fs::path draft = Cat(folder.string(), ".partial-", std::hex, FreshSeed());
  Result<std::uint64_t> written = WriteBackup(arguments, job, round, draft);
  if (written.ok()) fs::rename(draft, folder, error);
  if (written.ok() && error)
    written = Error(StatusCode::kUnavailable, Quote(path), ": ", error.message());
  fs::remove_all(draft, error);
  GRADWIRE_TRY(written.status());
  std::cout << "wrote round " << *written << " of " << job.label() << " to " << Quote(path) << '\n';
  return {};
}

}  // namespace gradwire::cli
