#include "tests/sim/trainer.h"

#include "gradwire/base/text.h"
#include "gradwire/compression/simd/kernels.h"
#include "gradwire/schema/settings.h"
#include "tests/support/values.h"

namespace gradwire::sim {
namespace {

constexpr std::uint64_t kStepsPerCheckpoint = 4;

// Sorted by name, and kMostProcesses * kTokensPerProcess elements in all.
std::vector<TensorSpec> Tensors() {
  return {{"a", {10, 30}}, {"b", {3}}, {"c", {20, 10}}, {"d", {0, 4}}, {"e", {5, 53}}};
}

Task<> Restores(WorkerCore& core, const WorkerState& state) {
  const WorkerCore::Loaded loaded = co_await core.Load(state);
  co_return loaded == WorkerCore::Loaded::kRestored;
}

}  // namespace

SavedState::SavedState(WorkerState view) : state(std::move(view)) {
  for (TensorState& t : state.tensors) {
    for (const auto& [name, array] : kStateArrays) {
      t.*array = arrays.emplace_back((t.*array).begin(), (t.*array).end());
    }
  }
}

Trainer::Trainer(const Scenario& scenario, std::size_t process, std::uint32_t rank,
                 const std::string& if_exists, std::shared_ptr<const SavedState> resume_from)
    : weights(kMostProcesses * kTokensPerProcess),
      scenario_(scenario),
      process_(process),
      resume_from_(std::move(resume_from)),
      random_(Random(scenario.seed).Fork(process)),
      quota_(scenario.steps + random_.Below(4)) {
  if (scenario.kind != Kind::kElastic || rank != 0) {
    weights = testing::RandomValues(weights.size(), process);
  }
  std::span<float> rest = weights;
  for (const TensorSpec& spec : Tensors()) {
    parameters_.push_back({spec.name, spec.shape, rest.first(spec.elements())});
    rest = rest.subspan(spec.elements());
  }
  WorkerOptions options = scenario.options;
  options.servers = "";
  for (std::uint32_t s = 0; s < scenario.shards; ++s) *options.servers += Cat("shard", s, ":1,");
  options.job = "sim";
  options.if_exists = if_exists;
  options.rank = rank;
  options.world_size = std::max(scenario.workers, rank + 1);
  options.timeout = scenario.kind == Kind::kElastic ? 90 : 300;
  options.round_timeout = 300;
  WorkerConfig config = *WorkerConfig::From(options);
  // Deposits are not simulated, so under "gradient" all start from the same weights.
  if (!ShardsHoldWeights(config.settings)) std::ranges::fill(weights, 0.5F);
  core_ = *WorkerCore::Create(config, parameters_, random_.Next());
  Begin(Phase::kJoining, core_->Join());
}

void Trainer::Begin(Phase phase, Task<> task) {
  phase_ = phase;
  task_.emplace(std::move(task));
}

bool Trainer::Advance(bool linger) {
  if (task_) {
    if (!task_->done()) return false;
    task_.reset();
    if (phase_ == Phase::kStepping) FinishStep();
    if (phase_ == Phase::kPinning) just_saved = std::make_shared<SavedState>(core_->Save());
    if (phase_ == Phase::kLeaving) phase_ = Phase::kFinished;
    return true;
  }
  const bool elastic = scenario_.kind == Kind::kElastic;
  if (phase_ == Phase::kJoining && resume_from_) {
    Begin(Phase::kLoading, Restores(*core_, resume_from_->state));
  } else if (phase_ == Phase::kStepping && scenario_.kind == Kind::kRestart &&
             core_->round() % kStepsPerCheckpoint == 0) {
    Begin(Phase::kPinning, core_->Checkpoint());
  } else if (phase_ == Phase::kStepping && random_.Below(10) == 0) {
    Begin(Phase::kSyncing, core_->Sync());
  } else if (elastic ? steps_taken_ < quota_ : core_->round() < scenario_.steps) {
    Step();
  } else if (linger) {
    Begin(Phase::kStepping, core_->Exchange());
  } else {
    Begin(Phase::kLeaving, core_->Leave(/*finished=*/true));
  }
  return false;
}

void Trainer::Step() {
  std::vector<float> gradient(weights.size());
  SgdGroup group{.learning_rate = 1};
  const bool elastic = scenario_.kind == Kind::kElastic;
  if (elastic) {
    gradient[process_ * kTokensPerProcess + steps_taken_] = 1;
  } else {
    gradient = testing::RandomValues(weights.size(), core_->round() * 8 + core_->config().rank);
    for (std::size_t i = 0; i < weights.size(); ++i) gradient[i] += weights[i];
    group = {0.1 / static_cast<double>(1 + core_->round()), 0.9, scenario_.weight_decay};
  }
  std::vector<Gradient> gradients;
  for (const Parameter& parameter : parameters_) {
    const std::size_t offset = parameter.values.data() - weights.data();
    gradients.push_back({std::span(gradient).subspan(offset, parameter.values.size())});
  }
  if (!elastic && (core_->round() + core_->config().rank) % 3 == 0) gradients[2] = {};
  if (core_->config().settings.recipe == wire::Recipe::Delta) {
    StepLocally(gradients);
  } else {
    GRADWIRE_CHECK(core_->Compress(gradients, {&group, 1}, 1).ok());
  }
  ++steps_taken_;
  Begin(Phase::kStepping, core_->Exchange());
}

void Trainer::StepLocally(const std::vector<Gradient>& gradients) {
  for (bool due = false; !due; due = *core_->local().Count(/*skipped=*/false)) {
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      simd::AddScaled(gradients[i].values, -0.01F, parameters_[i].values.data());
    }
  }
  GRADWIRE_CHECK(core_->CompressChange().ok());
  if (core_->config().settings.overlap) core_->Rebase(/*exchanged=*/false);
}

void Trainer::FinishStep() {
  const wire::SettingsT& settings = core_->config().settings;
  if (settings.recipe == wire::Recipe::Delta && !settings.overlap)
    core_->Rebase(/*exchanged=*/true);
  if (ShardsHoldWeights(settings)) return;
  if (!core_->in_step()) core_->rpc().Fail(Error(StatusCode::kCorrupt, "a mean was missed"));
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    const auto [values, rate] = core_->mean(i);
    simd::AddScaled(values, -rate, parameters_[i].values.data());
  }
}

}  // namespace gradwire::sim
