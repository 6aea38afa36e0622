#include <algorithm>
#include <iomanip>
#include <iostream>

#include "gradwire/base/text.h"
#include "gradwire/cli/connect.h"
#include "gradwire/schema/status_report.h"

namespace gradwire::cli {
namespace {

using Row = std::vector<std::string>;

std::string Fixed(double value, int decimals, std::string_view unit) {
  return Cat(std::fixed, std::setprecision(decimals), value, unit);
}

std::string Brief(double value) { return Cat(std::setprecision(4), value); }

// The job's name comes last, where its width on the screen does not matter.
void AddJobRows(const wire::ShardStatusT& status, const std::string& server,
                const std::string& only, std::vector<Row>& rows) {
  const std::string shard = Cat(status.place->shard(), " of ", status.place->shards());
  if (status.jobs.empty())
    rows.push_back({shard, server, only.empty() ? "no jobs" : Cat("no job ", Quote(only))});
  for (const auto& job : status.jobs) {
    rows.push_back(
        {shard, server, job->state, Cat(job->round), Cat(job->members.size()), Cat(job->elements),
         Megabytes(job->bytes_pushed), Megabytes(job->bytes_pulled),
         CompressionRatio(*job) == 0 ? "-" : Fixed(CompressionRatio(*job), 1, "x"),
         status.durability == "memory" ? "never" : Fixed(job->checkpoint_age, 0, " s ago"),
         job->name});
  }
}

void AddNotes(const wire::ShardStatusT& status, const std::string& server,
              std::vector<std::string>& notes) {
  const std::string shard = Cat("Shard ", status.place->shard(), " at ", server);
  if (!status.shortage.empty()) {
    notes.push_back(Cat(shard, " holds its jobs: ", status.shortage,
                        ". It goes on by itself when there is room."));
  }
  for (const auto& job : status.jobs) {
    for (const auto& worker : job->workers) {
      if (worker->aside)
        notes.push_back(
            Cat(shard, " has set rank ", worker->rank, " of job ", Quote(job->name), " aside."));
    }
    std::vector<std::uint64_t> rounds = job->pinned_rounds;
    std::ranges::sort(rounds);
    if (!rounds.empty() && status.place->shard() == 0)
      notes.push_back(
          Cat("Job ", Quote(job->name), " has checkpoints at rounds [", Join(rounds), "]."));
  }
  if (status.connections_turned_away > 0) {
    notes.push_back(Cat(shard, " has turned ", status.connections_turned_away,
                        " connections away. It has ", status.connections, ", and its limit on ",
                        "open files (ulimit -Hn) leaves room for ", status.connection_limit, "."));
  }
}

std::vector<Row> WorkerRows(const wire::JobStatusT& job) {
  std::vector<Row> rows = {{"RANK", "STATE", "STEPS/S", "LAST HEARD", "BEHIND", "WAITED FOR",
                            "LEFT OUT", "ENCODE", "RESIDUAL", "REPORTED"}};
  for (const auto& worker : job.workers) {
    const bool awaited = std::ranges::binary_search(job.waiting_for, worker->rank);
    const char* const activity = awaited ? "awaited" : "member";
    const char* const presence = worker->aside ? "set aside" : activity;
    Row& row = rows.emplace_back(
        Row{Cat(worker->rank), worker->member ? presence : "gone", Brief(worker->steps_per_second),
            Fixed(worker->silent_seconds, 1, " s ago"), Cat(worker->lag_rounds),
            Fixed(worker->lag_seconds, 1, " s"), Cat(worker->pushes_left_out)});
    if (!worker->report || worker->report->steps == 0) continue;
    const wire::ReportT& report = *worker->report;
    std::vector<std::string> scalars;
    scalars.reserve(report.scalars.size());
    for (const auto& each : report.scalars)
      scalars.push_back(Cat(each->name, "=", Brief(each->value)));
    row.push_back(Fixed(report.encode_seconds * 1e3 / static_cast<double>(report.steps), 2, " ms"));
    row.push_back(Brief(report.residual_norm));
    row.push_back(Join(scalars));
  }
  return rows;
}

void PrintTable(const std::vector<Row>& rows) {
  std::vector<std::size_t> widths(rows.front().size());
  for (const Row& row : rows) {
    for (std::size_t c = 0; c < row.size(); ++c) widths[c] = std::max(widths[c], row[c].size());
  }
  for (const Row& row : rows) {
    for (std::size_t c = 0; c + 1 < row.size(); ++c) {
      std::cout << row[c] << std::string(widths[c] + 2 - row[c].size(), ' ');
    }
    std::cout << row.back() << '\n';
  }
}

}  // namespace

Status PrintStatus(const FleetArguments& arguments, bool json) {
  GRADWIRE_LET(fleet, Connect(arguments));
  std::vector<Row> rows = {{"SHARD", "SERVER", "STATE", "ROUND", "WORKERS", "WEIGHTS", "PUSHED",
                            "PULLED", "RATIO", "CHECKPOINT", "JOB"}};
  std::vector<Row> workers;  // Of the one job asked for, as the first shard to have it sees them.
  std::vector<std::string> objects;
  std::vector<std::string> notes;
  std::vector<std::string> errors;
  for (std::size_t shard = 0; shard < fleet->shards(); ++shard) {
    const std::string& server = fleet->rpc().options().servers[shard];
    Result<Message> response = fleet->Call(shard, wire::InspectT());
    const auto* const status = response.ok() ? response->As<wire::ShardStatusT>() : nullptr;
    if (status == nullptr) {
      errors.push_back(response.ok() ? Cat(server, " gave no status")
                                     : response.status().message());
      continue;
    }
    AddJobRows(*status, server, arguments.job, rows);
    AddNotes(*status, server, notes);
    if (workers.empty() && !arguments.job.empty() && !status->jobs.empty()) {
      workers = WorkerRows(*status->jobs[0]);
    }
    objects.push_back(ToJson(*status));
  }
  if (json) std::cout << "[" << Join(objects, ",") << "]\n";
  if (!json && rows.size() > 1) PrintTable(rows);
  if (!json && workers.size() > 1) {
    std::cout << '\n';
    PrintTable(workers);
  }
  if (!json && !notes.empty()) std::cout << '\n' << Join(notes, "\n") << '\n';
  return errors.empty() ? Status() : Status(StatusCode::kUnavailable, Join(errors, "\ngradwire: "));
}

}  // namespace gradwire::cli
