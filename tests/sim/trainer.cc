#include "tests/sim/trainer.h"

#include <algorithm>
#include <cstring>

#include "gradwire/base/text.h"
#include "gradwire/compression/simd/kernels.h"
#include "tests/support/values.h"

namespace gradwire::sim {
namespace {

constexpr std::uint64_t kStepsPerCheckpoint = 4;
constexpr std::size_t kFrozen = 4;

// Sorted by name, and kMostProcesses * kTokensPerProcess elements in all.
std::vector<TensorSpec> Tensors() {
  return {{"a", {10, 30}}, {"b", {3}}, {"c", {20, 10}}, {"d", {0, 4}}, {"e", {5, 53}}};
}

Bytes BytesOf(std::span<const float> values) {
  return {AsBytes(values).begin(), AsBytes(values).end()};
}

}  // namespace

SavedState::SavedState(WorkerState view, std::vector<float> own_momentum)
    : state(std::move(view)), momentum(std::move(own_momentum)) {
  for (TensorState& t : state.tensors) {
    for (const auto& [name, array] : kStateArrays) {
      t.*array = arrays.emplace_back((t.*array).begin(), (t.*array).end());
    }
  }
}

Trainer::Trainer(const Scenario& scenario, std::size_t process, std::uint32_t rank,
                 const std::string& if_exists, std::shared_ptr<const SavedState> resume_from,
                 Hooks hooks)
    : weights(kMostProcesses * kTokensPerProcess),
      momentum(weights.size()),
      scenario_(scenario),
      number_(process),
      resume_from_(std::move(resume_from)),
      hooks_(std::move(hooks)),
      options_(scenario.options),
      process_(std::make_unique<Process>(process, scenario.shards,
                                         Random(scenario.seed).Fork(process))) {
  const bool like_rank_0 = rank == 0 || scenario.same_weights;
  if (scenario.kind != Kind::kElastic || !like_rank_0) {
    weights = testing::RandomValues(weights.size(), like_rank_0 ? 0 : process);
  }
  std::span<float> rest = weights;
  for (const TensorSpec& spec : Tensors()) {
    parameters_.push_back({spec.name, spec.shape, rest.first(spec.elements())});
    rest = rest.subspan(spec.elements());
  }
  parameters_[kFrozen].frozen = scenario.freezes;
  options_.servers = "";
  for (std::uint32_t s = 0; s < scenario.shards; ++s) *options_.servers += Cat("shard", s, ":1,");
  options_.job = "sim";
  options_.if_exists = if_exists;
  options_.rank = rank;
  options_.world_size = std::max(scenario.workers, rank + 1);
  options_.timeout = scenario.kind == Kind::kElastic ? 90 : 300;
  options_.round_timeout = 300;
  options_.extras = Access();
  WorkerConfig config = *WorkerConfig::From(options_);
  config.longest_upload = scenario.defers ? std::optional(Millis(0)) : std::nullopt;
  config.keeps_frozen = scenario.freezes;
  config.fits_link = scenario.fitting_steps > 0;
  if (scenario.planned) {
    config.settings.plan = wire::Plan::Near;
    config.settings.last_density = 0.5;
  }
  if (scenario.options.guard) {
    config.settings.small_density = std::min(2 * config.settings.density, 1.0);
    config.settings.outer_restraint = 2;
  }
  worker_ = *Sequencer::Open(config, options_, parameters_, process_->Dial());
  worker_->recipe().AskForLocalSteps(scenario.fitting_steps);
  process_->Launch([this] {
    outcome_ = Train();
    worker_->Abandon();
  });
}

// The program must end while all that it uses is there.
Trainer::~Trainer() {
  hooks_ = {[](Trainer&) {}, [](Trainer&) {}, [](const auto&) {}, [] { return false; }};
  process_->Kill();
}

ExtrasAccess Trainer::Access() {
  const auto read = [this](bool whole) -> Result<Extras> {
    Extras extras;
    if (scenario_.has_buffer) extras.buffers = {{"statistic", "F32", {}, BytesOf({&statistic, 1})}};
    if (whole) extras.optimizer_state = BytesOf(momentum);
    return extras;
  };
  const auto write = [this](const Extras& extras, bool whole) {
    if (scenario_.has_buffer)
      std::memcpy(&statistic, extras.buffers[0].bytes.data(), sizeof(float));
    if (whole)
      std::memcpy(momentum.data(), extras.optimizer_state.data(), extras.optimizer_state.size());
    return Status();
  };
  return {read, write};
}

Status Trainer::Called(const Status& status) {
  GRADWIRE_TRY(status);
  hooks_.after_call(*this);
  process_->Yield();
  return {};
}

Status Trainer::Train() {
  GRADWIRE_TRY(worker_->Join(options_));
  joined_ = true;
  if (resume_from_) {
    GRADWIRE_LET(restored, worker_->Load(resume_from_->state));
    if (restored) momentum = resume_from_->momentum;
  }
  GRADWIRE_TRY(Called({}));

  const bool elastic = scenario_.kind == Kind::kElastic;
  const Random dice = Random(scenario_.seed).Fork(session().config().rank);
  const std::uint64_t steps = scenario_.steps + (elastic ? number_ % 4 : 0);
  for (std::uint64_t step; (step = elastic ? steps_taken_ : worker_->stats().steps) < steps;) {
    if (dice.Fork(step).Below(10) == 0) GRADWIRE_TRY(Called(worker_->Sync()));
    GRADWIRE_TRY(Called(Step(step)));
    for (float& weight : scenario_.clamps ? parameters_[0].values : std::span<float>())
      weight = std::clamp(weight, -0.5F, 0.5F);
    if (scenario_.kind == Kind::kRestart && (step + 1) % kStepsPerCheckpoint == 0)
      GRADWIRE_TRY(Called(Save()));
  }
  while (hooks_.lingers()) {
    GRADWIRE_TRY(worker_->BeginStep({}).status());
    StepFromMeans();
    GRADWIRE_TRY(Called({}));
  }
  leaving_ = true;
  return Called(worker_->Close(/*finished=*/true));
}

Status Trainer::Save() {
  GRADWIRE_TRY(worker_->Checkpoint().status());
  GRADWIRE_LET(state, worker_->State());
  hooks_.save(std::make_shared<SavedState>(std::move(state), momentum));
  return {};
}

Status Trainer::Step(std::uint64_t step) {
  const std::uint32_t rank = session().config().rank;
  std::vector<float> gradient(weights.size());
  SgdGroup group{.learning_rate = 1};
  const bool elastic = scenario_.kind == Kind::kElastic;
  if (elastic) {
    gradient[number_ * kTokensPerProcess + step] = 1;
  } else {
    gradient = testing::RandomValues(weights.size(), step * 8 + rank);
    for (std::size_t i = 0; i < weights.size(); ++i) gradient[i] += weights[i];
    group = {0.1 / static_cast<double>(1 + step), 0.9, scenario_.weight_decay};
  }
  std::vector<Gradient> gradients;
  for (const Parameter& parameter : parameters_) {
    const std::size_t offset = parameter.values.data() - weights.data();
    gradients.push_back({std::span(gradient).subspan(offset, parameter.values.size())});
  }
  if (!elastic && (step + rank) % 3 == 0) gradients[2] = {};
  if (scenario_.freezes && step < scenario_.thaws_at) gradients[kFrozen] = {};
  statistic += static_cast<float>(rank);
  if (worker_->next_step().takes_gradients) ++steps_taken_;
  GRADWIRE_LET(order, worker_->BeginStep({gradients, {&group, 1}, 1}));
  if (order.source == StepSource::kOwnGradients) return StepLocally(gradients);
  StepFromMeans();
  return {};
}

Status Trainer::StepLocally(const std::vector<Gradient>& gradients) {
  const float rate = scenario_.kind == Kind::kElastic ? 1 : 0.01F;
  for (std::size_t i = 0; i < gradients.size(); ++i)
    simd::AddScaled(gradients[i].values, -rate, parameters_[i].values.data());
  ++steps_taken_;
  return worker_->EndLocalStep({});
}

void Trainer::StepFromMeans() {
  for (std::size_t t = 0; t < parameters_.size(); ++t) {
    const auto [mean, rate] = worker_->recipe().mean(t);
    const std::size_t offset = parameters_[t].values.data() - weights.data();
    for (std::size_t i = 0; i < mean.size(); ++i) {
      momentum[offset + i] = 0.5F * momentum[offset + i] + mean[i];
      weights[offset + i] -= rate * momentum[offset + i];
    }
  }
  hooks_.after_step(*this);
}

}  // namespace gradwire::sim
