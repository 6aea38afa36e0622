#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "gradwire/base/status.h"

// What torchrun, srun, mpirun and their like have told this process.
namespace gradwire {

// What no variable says, and only the trainer's own runtime knows.
struct Runtime {
  struct Group {
    std::int64_t rank = 0;
    std::int64_t size = 1;
    // Unset if the group has no store, and empty if its store is on no host, as a file is.
    std::optional<std::string> store_host;
  };

  std::optional<Group> group;               // PyTorch's default process group.
  std::optional<std::int64_t> spawn_index;  // Among the processes of one mp.spawn.
};

// The functions below then call `ask` each time. Set it before any thread uses them.
void AskRuntimeThrough(std::function<Runtime()> ask);

// What the trainer has said itself, which comes before any launcher.
struct LaunchHints {
  std::optional<std::int64_t> rank;
  std::optional<std::int64_t> world_size;
  std::optional<std::int64_t> listed;  // The ranks that it has addresses for.
  bool rank_0_unless_told = false;     // Safe only where a second rank 0 would be refused.
};

struct Launch {
  // Takes what the hints lack from the first that has it of: the process group, unless it is
  // smaller than the job; RANK and WORLD_SIZE; mp.spawn; MPI; and Slurm. With none it is rank 0
  // of 1.
  static Result<Launch> Find(const LaunchHints& hints = {});

  // A site's place among the sites of its job, from GRADWIRE_SITE. A site is one worker.
  static Result<std::optional<Launch>> OfSite();

  std::uint32_t rank = 0;
  std::uint32_t world_size = 1;
  std::string origin;  // Of the world size, for errors.
};

// The store through which the ranks of a job can meet.
struct Venue {
  // For the launcher's own world size, if none is given.
  static Result<Venue> Find(std::optional<std::int64_t> world_size = {});

  [[nodiscard]] bool has_store() const { return in_group || (!host.empty() && port != 0); }

  bool in_group = false;  // The store is the process group's.
  std::string host;       // Empty if it is unknown, or the store has none.
  std::uint16_t port = 0;
  bool served = false;  // By torchrun's agent. Otherwise rank 0 serves it at the host and port.
  std::string launch;   // If the port was derived: tells this launch from another on the same.
  bool one_machine = false;
};

}  // namespace gradwire
