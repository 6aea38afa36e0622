#pragma once

#include <cstdint>
#include <string>

#include "gradwire/ps_server/journal/journal.h"
#include "gradwire/ps_worker/options.h"

namespace gradwire::sim {

enum class Kind {
  kFixed,    // The workers stay. The run must end with the bits of an undisturbed one.
  kRestart,  // The same, but all workers are killed and resume from their checkpoints.
  kElastic,  // Workers die, pause and join, and disks vanish. Every gradient is accounted for, or,
             // where the shards hold no weights, the workers keep equal ones.
};

// Chances are in thousandths: for each message, or in each tick.
struct Faults {
  std::uint64_t loss = 0;
  std::uint64_t duplication = 0;
  std::uint64_t longest_delay_ms = 1;
  std::uint64_t partition = 0;
  std::uint64_t shard_crash = 0;
  std::uint64_t disk_loss = 0;
  std::uint64_t worker_trouble = 0;
  std::uint64_t crash_at_write = UINT64_MAX;  // Of shard 0.

  // What befalls the last rank after its third step.
  Millis pause{0};
  Millis outage{0};                  // Its links are down.
  bool outage_for_all = false;       // So are everyone's, and they come back one by one.
  bool dies_between_pushes = false;  // Only shard 0 gets its next one.
};

struct Scenario {
  static Scenario FromSeed(std::uint64_t seed);

  std::uint64_t seed = 0;
  Kind kind = Kind::kFixed;
  std::uint32_t shards = 1;
  std::uint32_t workers = 1;
  std::uint64_t steps = 0;
  double weight_decay = 0;
  bool has_buffer = false;
  bool clamps = false;                  // The trainers edit their weights after every step.
  bool same_weights = false;            // The trainers all start with rank 0's.
  bool defers = false;                  // The first weights reach the shards during training.
  bool freezes = false;                 // A tensor is frozen, and stays with the workers until...
  std::uint64_t thaws_at = UINT64_MAX;  // ...this step.
  std::uint32_t fitting_steps = 0;      // If not 0, the job changes to so many local steps.
  bool planned = false;                 // Its last round is denser.
  WorkerOptions options;
  JournalOptions journal;
  Faults faults;
};

struct Report {
  std::string violation;  // Empty if every invariant held and every worker finished.
  std::uint64_t weights_hash = 0;

  // What happened, so that a test can tell that the faults bite.
  std::uint64_t first_shard_writes = 0;
  std::uint64_t crashes = 0;
  std::uint64_t reseeds = 0;
  std::uint64_t evictions = 0;
  std::uint64_t handed_back = 0;
  std::uint64_t restarts = 0;
  std::uint64_t missed_means = 0;
  std::uint64_t rounds_before_weights = 0;  // Those closed while shard 0 was still owed some.
  std::uint64_t lead = 0;  // The most steps that rank 0 was ahead of the last rank.

  bool operator==(const Report&) const = default;
  void operator+=(const Report& other) {
    crashes += other.crashes;
    reseeds += other.reseeds;
    evictions += other.evictions;
    handed_back += other.handed_back;
    restarts += other.restarts;
    missed_means += other.missed_means;
    rounds_before_weights += other.rounds_before_weights;
  }
};

// Runs the real shards and workers on a fake clock, network and disk.
Report Simulate(const Scenario& scenario);

}  // namespace gradwire::sim
