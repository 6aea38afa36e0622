// The one place that knows which class each recipe has.

#include "gradwire/ps_worker/config/codec_options.h"
#include "gradwire/ps_worker/config/parameters.h"
#include "gradwire/ps_worker/recipes/delta_recipe.h"
#include "gradwire/ps_worker/recipes/dgc_recipe.h"
#include "gradwire/ps_worker/recipes/gradient_recipe.h"
#include "gradwire/schema/parts.h"
#include "gradwire/schema/settings.h"

namespace gradwire {
namespace {

std::unique_ptr<Recipe> NewRecipe(wire::Recipe which, Recipe::Parts parts) {
  switch (which) {
    case wire::Recipe::Dgc:
    case wire::Recipe::DgcPaper:
      return std::make_unique<DgcRecipe>(parts);
    case wire::Recipe::Delta:
      return std::make_unique<DeltaRecipe>(parts);
    case wire::Recipe::Gradient:
      return std::make_unique<GradientRecipe>(parts);
  }
  return nullptr;
}

Result<ModelPart> OwnPartOf(const Model& whole, const WorkerConfig& config) {
  const auto shards = static_cast<std::uint32_t>(config.servers.size());
  if (config.part) return ModelPart::Cut(whole, shards, {config.part->index, config.part->count});
  GRADWIRE_LET(shares, LayOut(whole, shards));
  return ModelPart{whole, std::move(shares)};
}

}  // namespace

Result<std::unique_ptr<Recipe>> Recipe::Create(WorkerConfig config,
                                               const std::vector<Parameter>& parameters,
                                               std::uint64_t seed) {
  const bool needs_values = ShardsHoldWeights(config.settings) || config.settings.deposits;
  GRADWIRE_LET(whole, ModelOf(parameters, /*needs_values=*/false));
  GRADWIRE_TRY(BindLayers(parameters, whole, config.settings));
  GRADWIRE_LET(own, OwnPartOf(whole, config));
  Model& model = own.model;
  const Status values = CheckValues(parameters, model);
  if (needs_values) GRADWIRE_TRY(values);
  Parts parts{.shares = std::move(own.shares), .parameters = ByTensor(parameters, model)};
  if (config.device) {
    const std::string obstacle = PushEncoder::DeviceObstacle(config.settings);
    if (!obstacle.empty()) {
      return Error(StatusCode::kInvalidArgument, obstacle,
                   " has no GPU kernel. Give the worker arrays on the host");
    }
    const bool has_values = values.ok();
    GRADWIRE_LET(device, DeviceModel::Open(config, model, parts.shares,
                                           has_values ? parts.parameters : Slices()));
    parts.parameters = has_values ? device->parameters()->host() : Slices(parameters.size());
    parts.device = std::move(device);
  }
  parts.frozen.resize(parameters.size());
  for (const Parameter& each : parameters)
    parts.frozen[model.Find(each.name)] = each.frozen && config.keeps_frozen;
  const wire::Recipe which = config.settings.recipe;
  if (config.part) seed = config.part->seed;
  parts.session = RankSession::Create(std::move(config), std::move(model), parameters, seed);
  parts.session->NameWhole(whole);
  std::unique_ptr<Recipe> recipe = NewRecipe(which, std::move(parts));
  if (!recipe->device_) return recipe;
  GRADWIRE_TRY(recipe->device_->Wait());  // An allocation may have failed.
  GRADWIRE_TRY(recipe->device_->Publish());
  return recipe;
}

}  // namespace gradwire
