#pragma once

#include <string>

#include "gradwire/schema/message_generated.h"

namespace gradwire {

// A shard's status in Prometheus's text format. docs/reference/metrics.md lists the metrics.
std::string RenderMetrics(const wire::ShardStatusT& status);

}  // namespace gradwire
