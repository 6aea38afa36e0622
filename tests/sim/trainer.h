#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>

#include "gradwire/ps_worker/worker_core.h"
#include "tests/sim/scenario.h"

namespace gradwire::sim {

inline constexpr std::size_t kMostProcesses = 24;
inline constexpr std::size_t kTokensPerProcess = 32;

// A copy of a worker's state that outlives it.
struct SavedState {
  explicit SavedState(WorkerState view);
  SavedState(const SavedState&) = delete;

  WorkerState state;
  std::deque<std::vector<float>> arrays;
};

// One worker process: it joins, perhaps loads a state, trains, and leaves.
class Trainer {
 public:
  // The model's elements lie in `weights` in the order of its tensors. In an elastic run, process
  // p's gradient in its step s is a 1 at element p * kTokensPerProcess + s.
  Trainer(const Scenario& scenario, std::size_t process, std::uint32_t rank,
          const std::string& if_exists, std::shared_ptr<const SavedState> resume_from);

  // Starts the next operation if the last is done. With `linger` it passes rounds instead of
  // leaving, which keeps a replica in the job. True if an operation has just ended.
  bool Advance(bool linger);

  [[nodiscard]] WorkerCore& core() const { return *core_; }
  [[nodiscard]] bool joined() const { return phase_ > Phase::kJoining; }
  [[nodiscard]] bool leaving() const { return phase_ >= Phase::kLeaving; }
  [[nodiscard]] bool finished() const { return phase_ == Phase::kFinished; }
  [[nodiscard]] bool active() const { return !dead && !finished(); }
  [[nodiscard]] std::uint64_t steps_taken() const { return steps_taken_; }

  std::vector<float> weights;
  std::shared_ptr<const SavedState> just_saved;
  Millis asleep_until{0};
  Millis next_heartbeat{0};
  bool dead = false;

 private:
  enum class Phase { kJoining, kLoading, kStepping, kPinning, kSyncing, kLeaving, kFinished };

  void Begin(Phase phase, Task<> task);
  void Step();
  void StepLocally(const std::vector<Gradient>& gradients);
  void FinishStep();

  const Scenario& scenario_;
  std::size_t process_;
  std::shared_ptr<const SavedState> resume_from_;
  Random random_;
  std::vector<Parameter> parameters_;
  std::unique_ptr<WorkerCore> core_;
  std::optional<Task<>> task_;
  Phase phase_ = Phase::kJoining;
  std::uint64_t steps_taken_ = 0;
  std::uint64_t quota_;
};

}  // namespace gradwire::sim
