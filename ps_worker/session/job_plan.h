#pragma once

#include "gradwire/ps_worker/options.h"

namespace gradwire {

// See Worker::SettlePlan.
Status SettlePlan(WorkerOptions& options);

}  // namespace gradwire
