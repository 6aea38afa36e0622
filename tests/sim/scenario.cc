#include "tests/sim/scenario.h"

#include "gradwire/base/random.h"

namespace gradwire::sim {
namespace {

template <typename T>
T OneOf(Random& random, std::initializer_list<T> choices) {
  return choices.begin()[random.Below(choices.size())];
}

void ChooseNumerics(Scenario& s, Random& random) {
  s.options.recipe = OneOf(random, {"dgc", "dgc-paper", "delta", "gradient"});
  if (s.options.recipe == "delta") {
    s.options.local_steps = OneOf(random, {1, 3});
    s.options.overlap = OneOf(random, {false, true});
    s.options.lookahead = OneOf(random, {0, 2});
    s.options.outer_optimizer = OneOf(random, {"sgd", "nesterov", "adam"});
    s.options.outer_lr = 0.1;
  }
  if (s.options.recipe == "delta") s.options.codec = OneOf(random, {"", "", "qsgd", "topk"});
  if (s.options.recipe == "gradient")
    s.options.codec = OneOf(random, {"", "", "powersgd", "randomk", "signsgd", "float4"});
  if (s.options.codec.empty()) {
    s.options.density = OneOf(random, {0.01, 0.1, 1.0});
    s.options.value_bits = OneOf(random, {2, 4, 32});
    s.options.warmup_steps = OneOf(random, {0, 6});
  }
  s.options.lease = 120;
  s.weight_decay = OneOf(random, {0.0, 0.01});
  s.clamps = OneOf(random, {false, false, true});
}

// Each gradient is a single 1, so that it can be followed wherever it goes.
void ChooseMembership(Scenario& s, Random& random) {
  s.options.density = OneOf(random, {0.001, 1.0});
  s.options.pull_density = OneOf(random, {0.001, 1.0});
  s.options.value_bits = 32;
  s.options.pull_overshoot = 0;
  s.options.warmup_steps = 0;
  s.options.lease = 3;
  s.options.recipe = OneOf(random, {"dgc", "dgc", "delta", "gradient"});
  if (s.options.recipe == "delta") {
    s.options.local_steps = OneOf(random, {1, 3});
    s.options.overlap = OneOf(random, {false, true});
    s.options.lookahead = s.options.residual_share = 0;
  }
  const std::uint64_t mode = s.options.recipe == "gradient" ? UINT64_MAX : random.Below(6);
  if (mode == 0 || mode == 1) s.options.quorum = static_cast<int>(1 + random.Below(s.workers));
  if (mode == 1 || mode == 2) s.options.round_deadline = 0.1;
  if (mode == 3) s.options.max_staleness = OneOf(random, {1, 3});
  s.journal.every_round = random.Below(5) != 0;
  s.faults.disk_loss = OneOf(random, {0, 0, 0, 2});
  s.faults.worker_trouble = OneOf(random, {2, 10});
}

void ChooseTransfers(Scenario& s, Random& random) {
  s.defers = OneOf(random, {false, true, true}) && s.options.max_staleness == 0;
  s.same_weights = OneOf(random, {false, true, true});
  if (s.kind == Kind::kElastic) return;
  s.freezes = OneOf(random, {false, true});
  s.thaws_at = OneOf<std::uint64_t>(random, {5, UINT64_MAX});
  s.options.fragments = OneOf(random, {1, 1, 2, 3});
  s.fitting_steps = OneOf(random, {0, 0, 2, 4});
  if (!s.options.codec.empty()) return;
  s.planned = OneOf(random, {false, true});
  if (OneOf(random, {false, true})) s.options.guard = 8;
}

}  // namespace

Scenario Scenario::FromSeed(std::uint64_t seed) {
  Random random(seed);
  Scenario s;
  s.seed = seed;
  s.kind = OneOf(random, {Kind::kFixed, Kind::kRestart, Kind::kElastic, Kind::kElastic});
  s.shards = 1 + random.Below(3);
  s.workers = 1 + random.Below(4);
  s.steps = 8 + random.Below(17);
  s.has_buffer = OneOf(random, {false, true});
  s.journal.checkpoint_interval = Millis(OneOf(random, {30, 500, 100'000}));
  s.journal.checkpoint_slice_bytes = OneOf(random, {1, 1 << 20});
  s.faults.loss = OneOf(random, {0, 20, 150});
  s.faults.duplication = OneOf(random, {0, 50, 200});
  s.faults.longest_delay_ms = OneOf(random, {1, 30, 400});
  s.faults.partition = OneOf(random, {0, 3});
  s.faults.shard_crash = OneOf(random, {0, 3, 15});
  if (s.kind == Kind::kRestart) s.faults.worker_trouble = 8;
  if (s.kind == Kind::kElastic) {
    ChooseMembership(s, random);
  } else {
    ChooseNumerics(s, random);
  }
  if (s.options.recipe == "delta") ChooseTransfers(s, random);
  return s;
}

}  // namespace gradwire::sim
