#pragma once

#include <optional>
#include <vector>

#include "gradwire/compression/codecs/method.h"
#include "gradwire/ps_worker/options.h"
#include "gradwire/ps_worker/types.h"
#include "gradwire/schema/job_generated.h"
#include "gradwire/schema/model.h"

namespace gradwire {

// Whether the pushes have a codec in place of the recipe's own selection.
inline bool NamesPushCodec(const WorkerOptions& o) { return !o.codec.empty() || !o.memory.empty(); }

// Nothing if the options name no codec. Refuses those options that the codecs leave no use for.
Result<std::optional<Method>> ChooseMethod(const WorkerOptions& options);

// Turns `full_update_layers` from positions among `parameters` into positions in `model`, on which
// all workers and shards agree. Call it once, before the settings are used.
Status BindLayers(const std::vector<Parameter>& parameters, const Model& model,
                  wire::SettingsT& settings);

}  // namespace gradwire
