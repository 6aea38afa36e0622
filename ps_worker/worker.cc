#include "gradwire/ps_worker/worker.h"

#include "gradwire/base/log.h"
#include "gradwire/compression/format/block_form.h"
#include "gradwire/ps_worker/config/defaults.h"
#include "gradwire/ps_worker/device/placement.h"
#include "gradwire/ps_worker/worker_impl.h"
#include "gradwire/schema/settings.h"

namespace gradwire {
namespace {

Status RequireRecipe(const WorkerCore& core, bool fits, std::string_view call) {
  if (fits) return {};
  return Error(StatusCode::kInvalidArgument, call, " is not for the recipe ",
               kRecipeNames[static_cast<std::size_t>(core.config().settings.recipe)]);
}

Result<std::vector<std::size_t>> TensorsOf(const WorkerCore& core,
                                           std::span<const std::size_t> parameters) {
  std::vector<std::size_t> tensors;
  for (const std::size_t i : parameters) {
    if (i >= core.parameter_count())
      return Error(StatusCode::kInvalidArgument, "there is no parameter ", i);
    tensors.push_back(core.TensorOf(i));
  }
  return tensors;
}

}  // namespace

Worker::Worker(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

Worker::~Worker() {
  Abandon();
  if (impl_->connection->forked()) std::ignore = impl_.release();
}

Result<Scheme> Worker::SchemeOf(const WorkerOptions& options) {
  GRADWIRE_LET(settings, SettingsFrom(options));
  return SchemeFor(settings);
}

Result<std::optional<int>> Worker::DeviceFor(const WorkerOptions& options,
                                             std::span<const int> places) {
  GRADWIRE_TRY(ConfigureLogFromEnvironment());
  GRADWIRE_LET(settings, SettingsFrom(options));
  return options.on_device ? ChooseDevice(settings, places) : std::nullopt;
}

Result<std::unique_ptr<Worker>> Worker::Connect(const WorkerOptions& options,
                                                const std::vector<Parameter>& parameters) {
  GRADWIRE_TRY(ConfigureLogFromEnvironment());
  GRADWIRE_LET(config, WorkerConfig::From(options));
  GRADWIRE_LET(connection, WorkerRuntime::Open(config, options, parameters));
  std::unique_ptr<Worker> worker(
      new Worker(std::make_unique<Impl>(std::move(connection), options)));
  GRADWIRE_TRY(worker->impl_->Published(worker->impl_->Join(options)));
  return worker;
}

Scheme Worker::scheme() const { return impl_->scheme; }
std::uint32_t Worker::rank() const { return impl_->core.config().rank; }
std::uint32_t Worker::world_size() const { return impl_->core.config().world_size; }
bool Worker::hosts_shard() const { return impl_->connection->hosts_shard(); }
bool Worker::closed() const { return impl_->connection->closed(); }
bool Worker::missed() const { return impl_->missed; }

WorkerStats Worker::stats() const { return impl_->stats(); }

bool Worker::exact() const {
  const wire::SettingsT& s = impl_->core.config().settings;
  return s.density >= 1 && s.pull_density >= 1 && s.value_bits == kExactBits && !s.codecs &&
         s.local_steps == 1 && !s.overlap && !RoundsCloseEarly(s) && s.max_staleness == 0;
}

MeanGradient Worker::mean(std::size_t parameter) const {
  return scheme() != Scheme::kGradient || missed() ? MeanGradient() : impl_->core.mean(parameter);
}

Status Worker::Step(std::span<const Gradient> gradients, std::span<const SgdGroup> groups,
                    float scale) {
  GRADWIRE_TRY(RequireRecipe(impl_->core, scheme() != Scheme::kDelta, "Step"));
  return impl_->Published(impl_->Step(gradients, groups, scale));
}

Status Worker::SetMomentum(std::size_t parameter, std::span<const float> values) {
  GRADWIRE_TRY(RequireRecipe(impl_->core, scheme() == Scheme::kDgc, "SetMomentum"));
  GRADWIRE_TRY(impl_->connection->CheckOpen());
  GRADWIRE_LET(tensors, TensorsOf(impl_->core, {&parameter, 1}));
  return impl_->Published(impl_->core.SetMomentum(tensors[0], values));
}

Result<bool> Worker::BeginLocalStep() {
  GRADWIRE_TRY(RequireRecipe(impl_->core, scheme() == Scheme::kDelta, "BeginLocalStep"));
  GRADWIRE_TRY(impl_->Published(impl_->BeginStep()));
  return impl_->core.local().exchanges_next();
}

Result<LocalRates> Worker::RatesFor(std::span<const double> learning_rates) {
  GRADWIRE_TRY(RequireRecipe(impl_->core, scheme() == Scheme::kDelta, "RatesFor"));
  return impl_->core.RatesFor(learning_rates);
}

Status Worker::EndLocalStep(std::span<const std::size_t> untrained) {
  GRADWIRE_TRY(RequireRecipe(impl_->core, scheme() == Scheme::kDelta, "EndLocalStep"));
  GRADWIRE_LET(tensors, TensorsOf(impl_->core, untrained));
  impl_->core.edits()->Hold(tensors);
  return impl_->Published(impl_->CountLocalStep(/*skipped=*/false));
}

Result<std::vector<std::span<const float>>> Worker::SharedWeights() {
  GRADWIRE_TRY(RequireRecipe(impl_->core, scheme() == Scheme::kDelta, "SharedWeights"));
  return impl_->SharedWeights();
}

Status Worker::TakeSharedWeights() {
  return impl_->Published(impl_->TakeShared(/*from_shards=*/false));
}

void Worker::NoteSaved() { impl_->model_saved = true; }

Status Worker::Pass() { return impl_->Published(impl_->Pass()); }

Status Worker::AverageGradients(std::span<float> gradients) {
  return impl_->AverageGradients(gradients);
}

Status Worker::Report(std::string_view name, double value) {
  return impl_->connection->reporter().Add(name, value);
}

Status Worker::Sync() { return impl_->Published(impl_->Sync()); }
Result<bool> Worker::Checkpoint() { return impl_->Published(impl_->Checkpoint()); }
Result<WorkerState> Worker::State() { return impl_->State(); }
Result<bool> Worker::Load(const WorkerState& state) { return impl_->Published(impl_->Load(state)); }

Status Worker::Close(bool finished) {
  if (closed() || impl_->connection->forked()) return {};
  GRADWIRE_TRY(impl_->connection->CheckIdle());
  Status status = impl_->Published(impl_->Close(finished));
  Abandon();
  return status;
}

void Worker::Abandon() { impl_->Abandon(); }

}  // namespace gradwire
