#include <algorithm>
#include <iomanip>
#include <iostream>

#include "gradwire/base/launch.h"
#include "gradwire/base/limits.h"
#include "gradwire/base/version.h"
#include "gradwire/cli/connect.h"
#include "gradwire/ps_worker/runtime/forecast.h"

namespace gradwire::cli {
namespace {

constexpr int kEchoes = 5;
constexpr std::uint32_t kFirstLoadBytes = 64 << 10;
constexpr double kLoadSeconds = 1;
constexpr int kMostLoads = 12;

void PrintFinding(std::string_view topic, std::string_view finding) {
  std::cout << "  " << std::left << std::setw(12) << topic << finding << '\n' << std::flush;
}

std::string Rounded(double value) {
  return Cat(std::fixed, std::setprecision(value < 10 ? 1 : 0), value);
}

std::string Duration(double seconds) {
  return seconds < 1 ? Rounded(1e3 * seconds) + " ms" : Rounded(seconds) + " s";
}

std::string Size(double bytes) {
  return bytes < 1e6 ? Rounded(bytes / 1e3) + " kB" : Rounded(bytes / 1e6) + " MB";
}

Result<double> TimeEcho(BlockingClient& client, std::size_t shard, std::uint32_t up,
                        std::uint32_t down) {
  const Stopwatch stopwatch;
  GRADWIRE_TRY(client.Call(shard, {wire::EchoT{.bytes = down}, {Frame(Bytes(up))}}).status());
  return stopwatch();
}

// TCP starts slowly, so the load grows until it takes a while, and the best rate counts.
Result<double> MeasureRate(BlockingClient& client, std::size_t shard, bool up, double round_trip) {
  double best = 0;
  std::uint32_t bytes = kFirstLoadBytes;
  for (int load = 0; load < kMostLoads; ++load) {
    GRADWIRE_LET(seconds, TimeEcho(client, shard, up ? bytes : 0, up ? 0 : bytes));
    // A short load's time is mostly the round trip, and little can be told from what is left.
    best = std::max(best, bytes / std::max(seconds - round_trip, seconds / 2));
    if (seconds > kLoadSeconds + 4 * round_trip) break;
    bytes = std::min(2 * bytes, kMaxEchoBytes);
  }
  return best;
}

Status CheckShard(BlockingClient& client, std::size_t shard, bool has_token) {
  GRADWIRE_LET(response, client.Call(shard, wire::InspectT()));
  const auto* const status = response.As<wire::ShardStatusT>();
  if (status == nullptr) return Error(StatusCode::kCorrupt, "it gave no status");
  PrintFinding("Reach", "it answers");
  PrintFinding("Token", has_token ? "accepted, and traffic is encrypted" : "none is needed");
  PrintFinding("Version", status->version == kVersion
                              ? Cat(kVersion, ", as here")
                              : Cat(Quote(status->version), ", but ", kVersion, " here"));
  if (status->place->shard() != shard || status->place->shards() != client.shards()) {
    return Error(StatusCode::kMismatch, "it is shard ", status->place->shard(), " of ",
                 status->place->shards(), ". List all of the servers, in shard order");
  }
  return status->shortage.empty()
             ? Status()
             : Error(StatusCode::kUnavailable, "it holds its jobs: ", status->shortage);
}

Result<Path> MeasurePath(BlockingClient& client, std::size_t shard) {
  Path path{.round_trip_seconds = kMaxSeconds};
  for (int i = 0; i < kEchoes; ++i) {
    GRADWIRE_LET(seconds, TimeEcho(client, shard, 0, 0));
    path.round_trip_seconds = std::min(path.round_trip_seconds, seconds);
  }
  PrintFinding("Round trip", Duration(path.round_trip_seconds));
  for (const bool up : {true, false}) {
    GRADWIRE_LET(rate, MeasureRate(client, shard, up, path.round_trip_seconds));
    (up ? path.bytes_up_per_second : path.bytes_down_per_second) = rate;
    PrintFinding(up ? "Upload" : "Download", Rounded(8e-6 * rate) + " Mbit/s");
  }
  return path;
}

Status PrintForecast(const DoctorArguments& model, const Path& path) {
  WorkerOptions options;
  const bool sgd = model.optimizer == "sgd";
  options.optimizer = {.sgd = sgd, .adaptive = !sgd, .momentum = 0.9, .elements = model.parameters};
  GRADWIRE_LET(f, Forecast::For(options, path, model.step_seconds));
  std::cout << "\nWith " << model.parameters << " trained parameters and default settings\n";
  PrintFinding("Plan",
               Cat(f.plan, ", with a round every ", f.local_steps,
                   f.local_steps == 1 ? " step" : " steps", f.overlap ? " in the background" : ""));
  PrintFinding("Round", Cat(Duration(f.round_seconds), " for ", Size(f.bytes_up), " up and ",
                            Size(f.bytes_down), " down"));
  if (model.step_seconds > 0) {
    PrintFinding("Step", Cat(Duration(f.step_seconds), " besides compressing, against ",
                             Duration(model.step_seconds), " alone"));
  } else {
    PrintFinding("Step", Cat(Duration(f.step_seconds), f.overlap ? ", or" : " plus",
                             " its time alone", f.overlap ? " if that is longer" : ""));
  }
  const double bytes = sizeof(float) * static_cast<double>(model.parameters);
  PrintFinding("Weights",
               Cat(Duration(bytes / path.bytes_up_per_second), " to upload them once, and ",
                   Duration(bytes / path.bytes_down_per_second), " for a site that joins late"));
  return {};
}

}  // namespace

Status Doctor(const FleetArguments& arguments, const DoctorArguments& model) {
  GRADWIRE_TRY(Launch::OfSite().status());
  GRADWIRE_LET(options, OptionsOf(arguments));
  GRADWIRE_LET(client, BlockingClient::Connect(options));
  // All shards are taken to share this machine's link, and a round waits for the slowest.
  Path worst{0, INFINITY, INFINITY};
  std::size_t faulty = 0;
  for (std::size_t shard = 0; shard < client->shards(); ++shard) {
    std::cout << "Shard " << shard << " at " << options.servers[shard].ToString() << '\n';
    const Status checked = CheckShard(*client, shard, options.token.has_value());
    Result<Path> path = checked.ok() ? MeasurePath(*client, shard) : checked;
    if (!path.ok()) {
      PrintFinding("Fault", path.status().message());
      ++faulty;
      continue;
    }
    worst = {std::max(worst.round_trip_seconds, path->round_trip_seconds),
             std::min(worst.bytes_up_per_second, path->bytes_up_per_second),
             std::min(worst.bytes_down_per_second, path->bytes_down_per_second)};
  }
  if (faulty > 0)
    return Error(StatusCode::kUnavailable, faulty, " of ", client->shards(),
                 " shards cannot be used");
  if (model.parameters > 0) return PrintForecast(model, worst);
  std::cout << "\nTo see what step time to expect, add for example --parameters 124M.\n";
  return {};
}

}  // namespace gradwire::cli
