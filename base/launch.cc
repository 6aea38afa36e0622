#include "gradwire/base/launch.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <charconv>

#include "gradwire/base/bytes.h"
#include "gradwire/base/environment.h"
#include "gradwire/base/hash.h"
#include "gradwire/base/limits.h"

namespace gradwire {
namespace {

using MaybeCount = std::optional<std::int64_t>;

// Below the ports that Linux hands out by itself, and PyTorch's 29500.
constexpr std::uint16_t kFirstDerivedPort = 20000;
constexpr std::uint16_t kDerivedPorts = 9000;

// Slurm numbers its own steps, such as the batch script's and salloc's shell's, from here.
constexpr std::int64_t kFirstSpecialStep = 0xfffffff0;

// The names of a launcher's variables. Those that it lacks are empty.
struct Launcher {
  const char* rank;
  const char* size;
  const char* local_size;
};

constexpr Launcher kTorchrun{"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"};

// These come before Slurm, whose srun may have started their daemons.
constexpr std::array<Launcher, 5> kMpiLaunchers = {{
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"},  // MPICH and Intel MPI.
    {"JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_SIZE"},
    {"FLUX_TASK_RANK", "FLUX_JOB_SIZE", ""},
}};

// Some launchers tell the size only to an MPI library.
constexpr std::array kBareRanks = {"PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE", "PMI_ID"};

std::function<Runtime()>& RuntimeSource() {
  // Never destroyed, since it may hold a function of an interpreter that ends first.
  static auto* const source = new std::function<Runtime()>([] { return Runtime(); });
  return *source;
}

bool IsSet(const char* variable) { return !Environment(variable).empty(); }

Result<MaybeCount> CountIn(const char* variable) {
  const std::string text = Environment(variable);
  if (text.empty()) return MaybeCount();
  std::int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error == std::errc() && end == text.data() + text.size()) return MaybeCount(value);
  return Error(StatusCode::kInvalidArgument, variable, " is ", Quote(text),
               ", but must be a whole number");
}

// What is typed into the shell of `srun --pty bash` has the variables of task 0, but runs once.
bool InSlurmShell() {
  if (!IsSet("SLURM_PTY_PORT") || Environment("SLURM_TASK_PID") == Cat(getpid())) return false;
  // The tasks of an srun from that shell inherit its variables too, but not its terminal.
  const int terminal = open("/dev/tty", O_RDONLY | O_CLOEXEC);
  if (terminal >= 0) close(terminal);
  return terminal >= 0;
}

// A batch script has SLURM_PROCID and SLURM_NTASKS too, but it is one process.
Result<bool> StartedBySrun() {
  GRADWIRE_LET(task, CountIn("SLURM_PROCID"));
  if (task != 0) return task.has_value();
  GRADWIRE_LET(step, CountIn(IsSet("SLURM_STEP_ID") ? "SLURM_STEP_ID" : "SLURM_STEPID"));
  if (step && (*step < 0 || *step >= kFirstSpecialStep)) return false;
  return (step || IsSet("SLURM_STEP_NUM_TASKS")) && !InSlurmShell();
}

// The launchers that have had a hand in this process, innermost first, apart from torchrun.
Result<std::vector<Launcher>> OuterLaunchers() {
  std::vector<Launcher> found;
  for (const Launcher& each : kMpiLaunchers) {
    if (IsSet(each.rank)) found.push_back(each);
  }
  GRADWIRE_LET(srun, StartedBySrun());
  const char* const tasks = IsSet("SLURM_STEP_NUM_TASKS") ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS";
  if (srun) found.push_back({"SLURM_PROCID", tasks, ""});
  for (const char* const rank : kBareRanks) {
    if (IsSet(rank)) found.push_back({rank, "", ""});
  }
  return found;
}

// A group that is smaller than the job is only a part of it. One that is larger than WORLD_SIZE was
// spawned by a process for each node, whose variables it has inherited.
Result<std::optional<Runtime::Group>> GroupOfJob(const Runtime& runtime, MaybeCount world_size) {
  if (!runtime.group) return runtime.group;
  if (!world_size) {
    GRADWIRE_LET(named, CountIn(kTorchrun.size));
    world_size = named;
  }
  return runtime.group->size >= world_size.value_or(1) ? runtime.group : std::nullopt;
}

// One of the two numbers, and who has said so.
struct Told {
  MaybeCount value;
  std::string origin;

  void Offer(MaybeCount offered, std::string_view by) {
    if (!value && offered) *this = {offered, std::string(by)};
  }

  Status Read(const char* variable) {
    if (value) return {};
    GRADWIRE_LET(count, CountIn(variable));
    Offer(count, variable);
    return {};
  }
};

Status AskLaunchers(const LaunchHints& hints, Told& rank, Told& size) {
  const Runtime runtime = RuntimeSource()();
  GRADWIRE_LET(group, GroupOfJob(runtime, hints.world_size));
  if (group && group->size == hints.listed.value_or(group->size)) {
    size.Offer(group->size, "the process group");
    if (size.value != 1) rank.Offer(group->rank, "the process group");
  }
  GRADWIRE_TRY(size.Read(kTorchrun.size));
  if (hints.world_size != 1) GRADWIRE_TRY(rank.Read(kTorchrun.rank));
  size.Offer(hints.listed, "the list of peers");
  if (size.value == 1) return {};
  if (!rank.value && runtime.spawn_index > 0) {
    rank.Offer(runtime.spawn_index, "mp.spawn");
    return {};  // Any other launcher has counted its parent.
  }
  GRADWIRE_LET(launchers, OuterLaunchers());
  for (const Launcher& each : launchers) {
    GRADWIRE_TRY(rank.Read(each.rank));
    GRADWIRE_TRY(size.Read(each.size));
  }
  rank.Offer(runtime.spawn_index, "mp.spawn");
  return {};
}

// Of a list such as "gpu[03-05,9],cpu1".
std::string FirstHost(std::string_view hosts) {
  std::string first;
  bool in_range = false;
  bool skipping = false;
  for (const char each : hosts) {
    if (each == '[' || each == ']') {
      in_range = each == '[';
      skipping = false;
    } else if (in_range && (each == '-' || each == ',')) {
      skipping = true;
    } else if (each == ',') {
      break;
    } else if (!skipping) {
      first += each;
    }
  }
  return first;
}

// The same in all ranks of one mpirun on this machine. Empty if nothing is.
std::string MpiLaunchName() {
  if (IsSet("PMIX_NAMESPACE")) return Environment("PMIX_NAMESPACE");
  // MPICH names no job, but each rank has a socket that leads to the process that started them.
  Result<MaybeCount> socket = CountIn("PMI_FD");
  ucred parent{};
  socklen_t size = sizeof parent;
  const bool found =
      socket.ok() && *socket &&
      getsockopt(static_cast<int>(**socket), SOL_SOCKET, SO_PEERCRED, &parent, &size) == 0;
  return found && parent.pid > 0 ? Cat("pmi-", parent.pid) : "";
}

// Neither srun nor mpirun names a store, so all ranks work out the same place for one.
Status DeriveVenue(std::int64_t world_size, Venue& venue) {
  GRADWIRE_LET(launchers, OuterLaunchers());
  if (launchers.empty() || Environment(launchers.front().size) != Cat(world_size)) return {};
  const bool in_step = Environment("SLURM_PROCID") == Environment(launchers.front().rank) &&
                       Environment("SLURM_STEP_NUM_TASKS") == Cat(world_size);
  const bool by_srun = in_step && !IsSet(launchers.front().local_size);
  venue.one_machine |= by_srun ? Environment("SLURM_STEP_NUM_NODES") == "1"
                               : Environment(launchers.front().local_size) == Cat(world_size);
  if (venue.in_group) return {};
  if (venue.host.empty() && venue.one_machine) venue.host = "127.0.0.1";
  if (venue.host.empty() && by_srun) venue.host = FirstHost(Environment("SLURM_STEP_NODELIST"));
  if (venue.port != 0) return {};
  if (!by_srun) {
    venue.launch = venue.one_machine || IsSet("PMIX_NAMESPACE") ? MpiLaunchName() : "";
  } else if (IsSet("SLURM_JOB_ID")) {
    venue.launch = Cat(Environment("SLURM_JOB_ID"), ".", Environment("SLURM_STEP_ID"));
  }
  if (venue.launch.empty()) return {};
  venue.port = kFirstDerivedPort + Hash(AsBytes(venue.launch)) % kDerivedPorts;
  return {};
}

}  // namespace

void AskRuntimeThrough(std::function<Runtime()> ask) { RuntimeSource() = std::move(ask); }

Result<Launch> Launch::Find(const LaunchHints& hints) {
  Told rank{hints.rank, "the options"};
  Told size{hints.world_size, "the options"};
  if (!rank.value || !size.value) GRADWIRE_TRY(AskLaunchers(hints, rank, size));
  if (!size.value && rank.value > 0) {
    return Error(StatusCode::kInvalidArgument, "this process has rank ", *rank.value, ", from ",
                 rank.origin, ", but nothing says of how many, so each would train alone. Call ",
                 "init_process_group first, or set world_size, or WORLD_SIZE. For runs that are ",
                 "meant to be separate, set world_size to 1");
  }
  const std::int64_t ranks = size.value.value_or(1);
  if (ranks < 1 || ranks > kMaxWorkers) {
    return Error(StatusCode::kInvalidArgument, "world_size is ", ranks, ", from ", size.origin,
                 ", but must be from 1 to ", kMaxWorkers);
  }
  if (!rank.value && ranks > 1 && !hints.rank_0_unless_told) {
    return Error(StatusCode::kInvalidArgument, "there are ", ranks, " ranks, from ", size.origin,
                 ", but this process does not know which it is. Set rank, or RANK");
  }
  const std::int64_t own = rank.value.value_or(0);
  if (own < 0 || own >= ranks) {
    return Error(StatusCode::kInvalidArgument, "rank is ", own, ", from ", rank.origin,
                 ", but must be from 0 to ", ranks - 1, " with a world_size of ", ranks,
                 size.value ? ", from " + size.origin : "");
  }
  return Launch{static_cast<std::uint32_t>(own), static_cast<std::uint32_t>(ranks), size.origin};
}

Result<std::optional<Launch>> Launch::OfSite() {
  const std::string text = Environment("GRADWIRE_SITE");
  if (text.empty()) return std::optional<Launch>();
  std::istringstream words(text);
  std::int64_t site = 0;
  std::int64_t sites = 0;
  char slash = 0;
  words >> site >> slash >> sites;
  if (words.fail() || !words.eof() || slash != '/' || site < 1 || site > sites ||
      sites > kMaxWorkers) {
    return Error(StatusCode::kInvalidArgument, "GRADWIRE_SITE is ", Quote(text), ", but must be ",
                 "like 2/3 for the second of three sites, with at most ", kMaxWorkers);
  }
  return std::optional(Launch{static_cast<std::uint32_t>(site - 1),
                              static_cast<std::uint32_t>(sites), "GRADWIRE_SITE"});
}

Result<Venue> Venue::Find(std::optional<std::int64_t> world_size) {
  GRADWIRE_LET(group, GroupOfJob(RuntimeSource()(), world_size));
  if (!world_size) {
    GRADWIRE_LET(launch, Launch::Find({.rank = 0}));
    world_size = launch.world_size;
  }
  Venue venue;
  venue.in_group = group && group->store_host;
  venue.host = Lower(venue.in_group ? *group->store_host : Environment("MASTER_ADDR"));
  venue.served = Environment("TORCHELASTIC_USE_AGENT_STORE") == "True";
  // The ranks of a smaller job within a launch may be anywhere.
  const std::int64_t all = venue.in_group ? group->size : *world_size;
  venue.one_machine = Environment(kTorchrun.local_size) == Cat(all);
  if (!venue.in_group) {
    GRADWIRE_LET(port, CountIn("MASTER_PORT"));
    if (port && (*port < 0 || *port > UINT16_MAX)) {
      return Error(StatusCode::kInvalidArgument, "MASTER_PORT is ", *port, ", which is no port");
    }
    venue.port = static_cast<std::uint16_t>(port.value_or(0));
  }
  GRADWIRE_TRY(DeriveVenue(all, venue));
  return venue;
}

}  // namespace gradwire
