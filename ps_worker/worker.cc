#include "gradwire/ps_worker/worker.h"

#include "gradwire/base/limits.h"
#include "gradwire/base/log.h"
#include "gradwire/ps_worker/config/defaults.h"
#include "gradwire/ps_worker/config/parameters.h"
#include "gradwire/ps_worker/encoding/placement.h"
#include "gradwire/ps_worker/rpc/socket_driver.h"
#include "gradwire/ps_worker/sequencer.h"
#include "gradwire/ps_worker/session/job_plan.h"
#include "gradwire/schema/parts.h"
#include "gradwire/schema/settings.h"

namespace gradwire {
namespace {

Scheme SchemeFor(const wire::SettingsT& settings) {
  if (TraitsOf(settings).steps_locally) return Scheme::kDelta;
  return TraitsOf(settings).relays ? Scheme::kGradient : Scheme::kDgc;
}

Result<std::vector<std::size_t>> TensorsOf(const Session& session,
                                           std::span<const std::size_t> parameters) {
  std::vector<std::size_t> tensors;
  for (const std::size_t i : parameters) {
    if (i >= session.tensors().size())
      return Error(StatusCode::kInvalidArgument, "there is no parameter ", i);
    tensors.push_back(session.tensors()[i]);
  }
  return tensors;
}

}  // namespace

Worker::Worker(std::unique_ptr<Sequencer> impl) : impl_(std::move(impl)) {}

Worker::~Worker() {
  Abandon();
  if (impl_->runtime().forked()) std::ignore = impl_.release();
}

Status Worker::SettlePlan(WorkerOptions& options) {
  GRADWIRE_TRY(ConfigureLogFromEnvironment());
  return gradwire::SettlePlan(options);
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

Result<std::vector<std::vector<Stretch>>> Worker::Divide(const WorkerOptions& options,
                                                         const std::vector<Parameter>& parameters,
                                                         std::uint32_t most) {
  GRADWIRE_LET(config, WorkerConfig::From(options));
  GRADWIRE_LET(model, ModelOf(parameters, /*needs_values=*/false));
  const auto shards = static_cast<std::uint32_t>(config.embedded ? 1 : config.servers.size());
  GRADWIRE_LET(parts, StretchesOf(model, shards, std::clamp(most, 1U, kMaxParts)));
  for (std::vector<Stretch>& part : parts) {
    const std::vector<Stretch> by_tensor = part;
    for (std::size_t i = 0; i < part.size(); ++i)
      part[i] = by_tensor[model.Find(parameters[i].name)];
  }
  return std::move(parts);
}

Result<std::unique_ptr<Worker>> Worker::Connect(const WorkerOptions& options,
                                                const std::vector<Parameter>& parameters) {
  GRADWIRE_TRY(ConfigureLogFromEnvironment());
  GRADWIRE_LET(config, WorkerConfig::From(options, parameters));
  std::unique_ptr<EmbeddedShard> embedded;
  if (config.servers.empty()) {
    GRADWIRE_LET(arranged, EmbeddedShard::Arrange(config, options.rendezvous));
    embedded = std::move(arranged);
  }
  GRADWIRE_LET(driver, SocketDriver::Connect(config.servers, config.token));
  GRADWIRE_LET(sequencer, Sequencer::Open(config, options, parameters, std::move(driver),
                                          std::move(embedded)));
  std::unique_ptr<Worker> worker(new Worker(std::move(sequencer)));
  GRADWIRE_TRY(worker->impl_->Published(worker->impl_->Join(options)));
  return worker;
}

Scheme Worker::scheme() const { return SchemeFor(impl_->recipe().session().config().settings); }
std::uint32_t Worker::rank() const { return impl_->recipe().session().config().rank; }
std::uint32_t Worker::world_size() const { return impl_->recipe().session().config().world_size; }
bool Worker::hosts_shard() const { return impl_->runtime().hosts_shard(); }
bool Worker::closed() const { return impl_->runtime().closed(); }
bool Worker::shares_optimizer() const { return !impl_->recipe().session().holds_weights(); }
bool Worker::missed() const { return impl_->recipe().missed(); }

WorkerStats Worker::stats() const { return impl_->stats(); }

bool Worker::exact() const {
  const wire::SettingsT& settings = impl_->recipe().session().config().settings;
  return IsExact(settings) && !settings.overlap;
}

MeanGradient Worker::mean(std::size_t parameter) const {
  return impl_->recipe().mean(impl_->recipe().session().tensors().at(parameter));
}

NextStep Worker::next_step() const { return impl_->next_step(); }

Result<StepOrder> Worker::BeginStep(std::span<const Gradient> gradients,
                                    std::span<const SgdGroup> groups, std::optional<float> scale) {
  return impl_->Published(impl_->BeginStep({gradients, groups, scale}));
}

Status Worker::Step(std::span<const Gradient> gradients, std::span<const SgdGroup> groups,
                    float scale) {
  if (!next_step().takes_gradients) return impl_->recipe().NotOffered("Step");
  return BeginStep(gradients, groups, scale).status();
}

Status Worker::SetMomentum(std::size_t parameter, std::span<const float> values) {
  GRADWIRE_TRY(impl_->runtime().CheckOpen());
  GRADWIRE_LET(tensors, TensorsOf(impl_->recipe().session(), {&parameter, 1}));
  return impl_->Published(impl_->recipe().SetMomentum(tensors[0], values));
}

Result<bool> Worker::BeginLocalStep() {
  if (next_step().takes_gradients) return impl_->recipe().NotOffered("BeginLocalStep");
  GRADWIRE_TRY(BeginStep({}, {}).status());
  return next_step().moves_weights;
}

Status Worker::EndLocalStep(std::span<const std::size_t> untrained) {
  GRADWIRE_LET(tensors, TensorsOf(impl_->recipe().session(), untrained));
  return impl_->Published(impl_->EndLocalStep(tensors));
}

Result<std::vector<std::span<const float>>> Worker::SharedWeights() {
  return impl_->SharedWeights();
}

Status Worker::TakeSharedWeights() {
  return impl_->Published(impl_->TakeShared(/*from_shards=*/false));
}

void Worker::NoteSaved() { impl_->NoteSaved(); }

Status Worker::AverageGradients(std::span<float> gradients) {
  return impl_->AverageGradients(gradients);
}

Status Worker::Report(std::string_view name, double value) {
  return impl_->reporter().Add(name, value);
}

Status Worker::Sync() { return impl_->Published(impl_->Sync()); }
Status Worker::Flush() { return impl_->Published(impl_->Flush()); }
Status Worker::Prepare() { return impl_->Published(impl_->Prepare()); }
Stance Worker::stance() const { return impl_->stance(); }
void Worker::Align(const Stance& agreed) { impl_->Align(agreed); }
Pooling Worker::pooling() const { return impl_->pooling(); }
Result<MomentChanges> Worker::PoolMoments(RowMeans means) {
  return impl_->Published(impl_->PoolMoments(means));
}
Status Worker::SetNote(Bytes note) { return impl_->Published(impl_->SetNote(std::move(note))); }
Result<Bytes> Worker::Notes() { return impl_->Published(impl_->Notes()); }
Result<bool> Worker::Checkpoint() { return impl_->Published(impl_->Checkpoint()); }
Result<WorkerState> Worker::State() { return impl_->State(); }
Result<bool> Worker::Load(const WorkerState& state) { return impl_->Published(impl_->Load(state)); }

Status Worker::Close(bool finished) {
  if (closed() || impl_->runtime().forked()) return {};
  GRADWIRE_TRY(impl_->runtime().CheckIdle());
  Status status = impl_->Published(impl_->Close(finished));
  Abandon();
  return status;
}

void Worker::Abandon() { impl_->Abandon(); }

}  // namespace gradwire
