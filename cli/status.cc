#include <algorithm>
#include <iomanip>
#include <iostream>

#include "gradwire/base/text.h"
#include "gradwire/cli/fleet.h"
#include "gradwire/schema/status_report.h"

namespace gradwire::cli {
namespace {

using Row = std::vector<std::string>;

std::string Megabytes(std::uint64_t bytes) {
  return Cat(std::fixed, std::setprecision(1), static_cast<double>(bytes) / 1e6, " MB");
}

// The job's name comes last, where its width on the screen does not matter.
void AddRows(const wire::ShardStatusT& status, const std::string& server, const std::string& only,
             std::vector<Row>& rows) {
  const std::string shard = Cat(status.place->shard(), " of ", status.place->shards());
  if (status.jobs.empty())
    rows.push_back({shard, server, only.empty() ? "no jobs" : Cat("no job ", Quote(only))});
  for (const auto& job : status.jobs) {
    rows.push_back({shard, server, job->state, Cat(job->round), Cat(job->members.size()),
                    Cat(job->elements), Megabytes(job->bytes_pushed), Megabytes(job->bytes_pulled),
                    Cat(std::fixed, std::setprecision(1), CompressionRatio(*job), "x"), job->name});
  }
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
  GRADWIRE_LET(fleet, Fleet::Connect(arguments));
  std::vector<Row> rows = {{"SHARD", "SERVER", "STATE", "ROUND", "WORKERS", "WEIGHTS", "PUSHED",
                            "PULLED", "RATIO", "JOB"}};
  std::vector<std::string> objects;
  std::vector<std::string> errors;
  for (std::size_t shard = 0; shard < fleet->shards(); ++shard) {
    const std::string& server = fleet->caller().options().servers[shard];
    Result<Message> response = fleet->Call(shard, wire::InspectT());
    const auto* const status = response.ok() ? response->As<wire::ShardStatusT>() : nullptr;
    if (status == nullptr) {
      errors.push_back(response.ok() ? Cat(server, " gave no status")
                                     : response.status().message());
      continue;
    }
    AddRows(*status, server, arguments.job, rows);
    objects.push_back(ToJson(*status));
  }
  if (json) std::cout << "[" << Join(objects, ",") << "]\n";
  if (!json && rows.size() > 1) PrintTable(rows);
  return errors.empty() ? Status() : Status(StatusCode::kUnavailable, Join(errors, "\ngradwire: "));
}

}  // namespace gradwire::cli
