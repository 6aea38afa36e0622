
#include <CLI/CLI.hpp>
#include <cmath>
#include <iostream>

#include "gradwire/base/limits.h"
#include "gradwire/base/log.h"
#include "gradwire/base/machine.h"
#include "gradwire/base/version.h"
#include "gradwire/cli/commands.h"

namespace gradwire::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kMisused = 2;
constexpr unsigned kMostDefaultThreads = 8;
constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";

// A key = value file for `serve` alone, whose keys are its flags with - or _, in any case.
class ServeConfig : public CLI::ConfigTOML {
 public:
  explicit ServeConfig(const CLI::App& serve) : serve_(serve) {
    arrayBounds('\1', '\2');  // No flag takes a list, so spaces and commas are part of a value.
  }

  std::vector<CLI::ConfigItem> from_config(std::istream& input) const override {
    std::string text(std::istreambuf_iterator<char>(input), {});
    if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
    std::replace(text.begin(), text.end(), '\r', '\n');
    std::istringstream lines(text);
    std::vector<CLI::ConfigItem> items = CLI::ConfigTOML::from_config(lines);
    std::erase_if(items, [](const auto& item) { return item.name == "++" || item.name == "--"; });
    for (CLI::ConfigItem& item : items) {
      item.name = Lower(item.name);
      std::replace(item.name.begin(), item.name.end(), '_', '-');
      if (item.parents.size() == 1 && Lower(item.parents[0]) == "serve") item.parents.clear();
      if (!item.parents.empty() || serve_.get_option_no_throw("--" + item.name) == nullptr) {
        throw CLI::ConfigError(Cat("--config: ", Quote(item.fullname()),
                                   " is not a flag of serve. ",
                                   "Write lines of `flag = value`, in UTF-8"));
      }
      if (item.inputs.at(0).find_first_of("\"'") == 0) {
        throw CLI::ConfigError(
            Cat("--config: the value of ", item.name, " has no closing quote. ",
                "A # starts a comment even in quotes; pass such a value as a flag"));
      }
      item.parents = {"serve"};
    }
    return items;
  }

 private:
  const CLI::App& serve_;
};

// Gives each flag its GRADWIRE_* variable, and drops the white space around values.
void ReadEnvironment(CLI::App& command) {
  for (CLI::Option* const option : command.get_options()) {
    if (option == command.get_help_ptr() || option->get_lnames().empty()) continue;
    std::string name = "GRADWIRE_" + option->get_lnames().front();
    for (char& c : name) c = c == '-' ? '_' : std::toupper(c, std::locale::classic());
    option->envname(name)->transform(
        [](const std::string& value) { return std::string(Trim(value)); });
  }
}

// CLI::Range alone would let NaN through.
CLI::Validator Seconds() {
  const auto check = [](const std::string& text) {
    double value = 0;
    const bool valid = CLI::detail::lexical_cast(text, value) && value > 0 && value <= kMaxSeconds;
    return valid ? "" : Cat(text, " is not a number of seconds above 0 and up to ", kMaxSeconds);
  };
  return {check, "SECONDS"};
}

// CLI11 would read a padded number such as 010 as octal.
std::string Decimal(const std::string& text) {
  return text.empty() ? text : text.substr(std::min(text.find_first_not_of('0'), text.size() - 1));
}

void AddTokenFile(CLI::App& command, std::string& path) {
  command.add_option("--token-file", path, "A file with the token, in place of GRADWIRE_TOKEN");
}

CLI::App* AddServe(CLI::App& app, ServeArguments& a) {
  const Allowance allowance = Allowance::Read();
  a.threads = std::min(allowance.cores, kMostDefaultThreads);
  a.max_memory = allowance.memory_bytes;
  CLI::App& serve = *app.add_subcommand("serve", "Run one shard")->fallthrough();
  serve.option_defaults()->always_capture_default();
  serve.add_option("--listen", a.listen, "host:port for workers; port 0 takes a free one");
  serve.add_option("--http", a.http, "host:port for the live page, /metrics and the probes");
  serve.add_option("--shard", a.shard, "Which shard this is, from 0")
      ->transform(Decimal)
      ->check(CLI::Range(0U, kMaxShards - 1));
  serve.add_option("--shards", a.shards, "How many there are")
      ->transform(Decimal)
      ->check(CLI::Range(1U, kMaxShards));
  serve.add_option("--data-dir", a.data_dir, "Where jobs are stored; without it, only in memory");
  serve.add_option("--durability", a.durability, "Journal every round, or keep checkpoints only")
      ->transform(CLI::IsMember({"journal", "checkpoints"}, CLI::ignore_case));
  serve
      .add_option("--checkpoint-interval", a.checkpoint_interval,
                  "Most seconds between checkpoints")
      ->check(Seconds());
  serve.add_option("--threads", a.threads, "Threads for the arithmetic of a round")
      ->transform(Decimal)
      ->check(CLI::Range(1U, kMaxThreads));
  serve.add_option("--max-memory", a.max_memory, "Refuse jobs past this, such as 16GiB")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description("SIZE"));
  AddTokenFile(serve, a.token_file);
  serve.add_flag("--insecure", a.insecure, "Listen beyond loopback even without a token");
  serve.add_option("--log-level", a.log_level, "The least that is logged")
      ->transform(CLI::IsMember({"debug", "info", "warning", "error"}, CLI::ignore_case));
  serve.add_option("--log-format", a.log_format, "Plain lines, or a JSON object on each")
      ->transform(CLI::IsMember({"text", "json"}, CLI::ignore_case));
  ReadEnvironment(serve);
  serve.footer(
      "`--config FILE` reads these from lines of `flag = value`. The command line wins over "
      "the file, and the file over the environment.");
  return &serve;
}

// Each command has arguments of its own: CLI11 reads the environment for all of them, so shared
// ones would let another command's variable overwrite a flag.
CLI::App* AddFleetCommand(CLI::App& app, const std::string& name, const std::string& purpose,
                          Status& status, std::function<Status(const FleetArguments&)> run) {
  const auto a = std::make_shared<FleetArguments>();
  CLI::App& command = *app.add_subcommand(name, purpose);
  command.add_option("--servers", a->servers, "host:port,host:port in shard order")
      ->default_val("127.0.0.1:7600");
  command.add_option("--job", a->job, "The job's name")
      ->required(name != "status" && name != "doctor");
  AddTokenFile(command, a->token_file);
  ReadEnvironment(command);
  command.add_option("--timeout", a->timeout, "Seconds to wait for a silent shard")
      ->capture_default_str()
      ->check(Seconds());
  return command.callback([&status, a, run = std::move(run)] { status = run(*a); });
}

CLI::App* AddHost(CLI::App& app, HostArguments& a) {
  CLI::App& host = *app.add_subcommand("host", "Serve a job, and print a line for each site");
  host.option_defaults()->always_capture_default();
  host.add_option("--sites", a.sites, "How many sites train from the start")
      ->transform(Decimal)
      ->check(CLI::Range(1U, kMaxWorkers));
  host.add_option("--job", a.job, "The job's name");
  host.add_option("--address", a.address, "The host, or host:port, that the sites dial");
  host.add_option("--listen", a.listen, "host:port for the sites");
  host.add_option("--http", a.http, "host:port for the live page, /metrics and the probes");
  host.add_option("--data-dir", a.data_dir, "Where the jobs and the admin secret are stored");
  return &host;
}

void AddModel(CLI::App& doctor, DoctorArguments& a) {
  const std::map<std::string, double> units = {{"k", 1e3}, {"m", 1e6}, {"b", 1e9}};
  doctor
      .add_option_function<double>(
          "--parameters", [&a](double count) { a.parameters = std::llround(count); },
          "How many the model trains, such as 124M or 1.5B")
      ->transform(CLI::AsNumberWithUnit(units).description(""))
      ->check(CLI::Range(1.0, static_cast<double>(kMaxModelElements)).description(""));
  doctor.add_option("--step-seconds", a.step_seconds, "What a step takes at this site alone")
      ->check(Seconds());
  doctor.add_option("--optimizer", a.optimizer, "Choose adamw for any adaptive one")
      ->capture_default_str()
      ->transform(CLI::IsMember({"adamw", "sgd"}, CLI::ignore_case));
}

CLI::Option* AddRank(CLI::App& command, std::optional<std::uint32_t>& rank, std::string purpose) {
  return command.add_option("--rank", rank, std::move(purpose))
      ->transform(Decimal)
      ->check(CLI::Range(0U, kMaxWorkers - 1));
}

struct ControlArguments {
  std::optional<std::uint32_t> rank;
  std::optional<std::uint64_t> round;
  std::string path;
};

void AddControls(CLI::App& app, ControlArguments& c, Status& status) {
  using Fleet = const FleetArguments&;
  const auto add_round = [&c](CLI::App* command, std::string purpose) {
    return command->add_option("--round", c.round, std::move(purpose))
        ->transform(Decimal)
        ->check(CLI::Range(std::uint64_t{0}, kMaxRound).description(""));
  };
  AddFleetCommand(app, "pause", "Have a job's workers wait", status,
                  [](Fleet a) { return Pause(a, true); });
  AddFleetCommand(app, "resume", "Let a paused job go on", status,
                  [](Fleet a) { return Pause(a, false); });
  AddRank(*AddFleetCommand(app, "remove", "Drop a worker, and revoke its tokens", status,
                           [&c](Fleet a) { return Remove(a, c.rank.value()); }),
          c.rank, "The worker's rank, from 0")
      ->required();
  AddFleetCommand(app, "checkpoint", "Keep a job's state, to roll back to", status, Checkpoint);
  add_round(AddFleetCommand(app, "rollback", "Take a job back to a kept checkpoint", status,
                            [&c](Fleet a) { return RollBack(a, c.round.value()); }),
            "The checkpoint's round, as `gradwire status` lists it")
      ->required();
  CLI::App* const backup =
      AddFleetCommand(app, "backup", "Copy a running job's state to a directory", status,
                      [&c](Fleet a) { return BackUp(a, c.path, c.round); });
  backup->add_option("directory", c.path, "One that does not exist yet")->required();
  add_round(backup, "Copy this kept checkpoint, and make no new one");
  AddFleetCommand(app, "restore", "Create a job from a backup", status,
                  [&c](Fleet a) { return Restore(a, c.path); })
      ->add_option("directory", c.path, "One that backup wrote")
      ->required();
}

int Main(int argc, char** argv) {
  CLI::App app("gradwire: a parameter server that compresses both ways", "gradwire");
  app.set_version_flag("--version", Cat("gradwire ", kVersion));
  app.require_subcommand(0, 1);  // So that a misspelt one is named.
  app.set_config("--config", "", "A file of flags for serve")->envname("GRADWIRE_CONFIG");

  Status status;
  ServeArguments serve;
  const CLI::App* const server = AddServe(app, serve)->callback([&] { status = Serve(serve); });
  app.config_formatter(std::make_shared<ServeConfig>(*server));

  HostArguments host;
  AddHost(app, host)->callback([&, defaults = serve] { status = Host(host, defaults); });
  DoctorArguments model;
  AddModel(*AddFleetCommand(app, "doctor", "Test the path to the shards", status,
                            [&](const FleetArguments& a) { return Doctor(a, model); }),
           model);

  bool json = false;
  AddFleetCommand(app, "status", "Show the shards and their jobs", status,
                  [&](const FleetArguments& a) { return PrintStatus(a, json); })
      ->add_flag("--json", json, "Print JSON instead of a table");
  std::string path;
  bool allow_stale = false;
  CLI::App* const exporter =
      AddFleetCommand(app, "export", "Write a job's model from one round to a file", status,
                      [&](const FleetArguments& a) { return Export(a, path, allow_stale); });
  exporter->add_option("file", path, "A .safetensors file")->required();
  exporter->add_flag("--allow-stale", allow_stale,
                     "Take old buffers or weights if no worker gives fresh ones");
  AddFleetCommand(app, "import", "Create a job from a file's weights", status,
                  [&](const FleetArguments& a) { return Import(a, path); })
      ->add_option("file", path,
                   "A .safetensors file from export, or with just the model's parameters")
      ->required();
  AddFleetCommand(app, "delete", "Remove a job from the shards", status, Delete);
  ControlArguments controls;
  AddControls(app, controls, status);

  ReshardArguments reshard;
  CLI::App& resharder = *app.add_subcommand("reshard", "Copy stopped jobs to another shard count");
  resharder.add_option("--from", reshard.from, "Every shard's data directory")->required();
  resharder.add_option("--to", reshard.to, "A directory for each new shard, in order")->required();
  resharder.add_option("--job", reshard.job, "Only this job");
  resharder.callback([&] { status = Reshard(reshard); });

  std::string job;
  std::string token_file;
  CLI::App& token =
      *app.add_subcommand("token", "Print a new admin secret, or a token for a job or a worker");
  CLI::Option* const for_job =
      token.add_option("--job", job, "Derive from the admin secret a token for this job alone");
  std::optional<std::uint32_t> rank;
  AddRank(token, rank, "Make it for this worker alone")->needs(for_job);
  AddTokenFile(token, token_file);
  token.callback([&] { status = PrintToken(*for_job ? &job : nullptr, rank, token_file); });

  try {
    app.parse(argc, argv);
    if (app.get_subcommands().empty()) throw CLI::RequiredError::Subcommand(1);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kMisused;
  }
  if (status.ok()) return 0;
  if (server->parsed() && serve.log_format == "json") {
    LogError(status.message());
  } else {
    std::cerr << "gradwire: " << status.message() << '\n';
  }
  return kFailed;
}

}  // namespace
}  // namespace gradwire::cli

int main(int argc, char** argv) { return gradwire::cli::Main(argc, argv); }
