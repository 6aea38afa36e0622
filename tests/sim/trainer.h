#pragma once

#include <deque>
#include <memory>

#include "gradwire/ps_worker/sequencer.h"
#include "tests/sim/process.h"

namespace gradwire::sim {

inline constexpr std::size_t kMostProcesses = 24;
inline constexpr std::size_t kTokensPerProcess = 32;

// A copy of a trainer's state that outlives it.
struct SavedState {
  SavedState(WorkerState view, std::vector<float> own_momentum);
  SavedState(const SavedState&) = delete;

  WorkerState state;
  std::deque<std::vector<float>> arrays;
  std::vector<float> momentum;
};

// A training script, around the real worker: it joins, perhaps loads a state, trains, and closes.
class Trainer {
 public:
  struct Hooks {
    std::function<void(Trainer&)> after_call;
    std::function<void(Trainer&)> after_step;
    std::function<void(std::shared_ptr<const SavedState>)> save;
    std::function<bool()> lingers;  // If so it passes rounds, which keeps a replica in the job.
  };

  // The model's elements lie in `weights` in the order of its tensors. In an elastic run, process
  // p's gradient in its step s is a 1 at element p * kTokensPerProcess + s.
  Trainer(const Scenario& scenario, std::size_t process, std::uint32_t rank,
          const std::string& if_exists, std::shared_ptr<const SavedState> resume_from, Hooks hooks);
  ~Trainer();

  [[nodiscard]] Process& process() { return *process_; }
  [[nodiscard]] Sequencer& worker() const { return *worker_; }
  [[nodiscard]] RankSession& session() const { return worker_->recipe().session(); }
  [[nodiscard]] bool joined() const { return joined_; }
  [[nodiscard]] bool leaving() const { return leaving_; }
  [[nodiscard]] bool active() const { return !dead && !process_->ended(); }
  [[nodiscard]] const Status& outcome() const { return outcome_; }
  [[nodiscard]] std::uint64_t steps_taken() const { return steps_taken_; }

  std::vector<float> weights;
  std::vector<float> momentum;  // Its optimizer's, if that steps from the mean gradient.
  float statistic = 0;          // Its buffer, if it has one.
  Millis asleep_until{0};
  bool dead = false;

 private:
  [[nodiscard]] ExtrasAccess Access();
  Status Train();
  Status Called(const Status& status);
  Status Save();
  Status Step(std::uint64_t step);
  Status StepLocally(const std::vector<Gradient>& gradients);
  void StepFromMeans();

  const Scenario& scenario_;
  std::size_t number_;
  std::shared_ptr<const SavedState> resume_from_;
  Hooks hooks_;
  WorkerOptions options_;
  std::vector<Parameter> parameters_;
  std::unique_ptr<Process> process_;
  std::unique_ptr<Sequencer> worker_;
  Status outcome_;
  bool joined_ = false;
  bool leaving_ = false;
  std::uint64_t steps_taken_ = 0;
};

}  // namespace gradwire::sim
