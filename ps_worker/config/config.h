#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "gradwire/base/clock.h"
#include "gradwire/ps_worker/options.h"
#include "gradwire/ps_worker/types.h"
#include "gradwire/schema/message_generated.h"
#include "gradwire/transport/address.h"
#include "gradwire/transport/token.h"

namespace gradwire {

// A worker's options, complete and valid.
struct WorkerConfig {
  static Result<WorkerConfig> From(const WorkerOptions& options,
                                   const std::vector<Parameter>& parameters = {});

  // The first part, or the only one, sees to the buffers and hosts any embedded shard.
  [[nodiscard]] bool is_first_part() const { return !part || part->index == 0; }

  std::vector<Address> servers;  // Empty: rank 0 hosts one.
  std::optional<Token> token;
  std::string job;
  wire::IfExists if_exists = wire::IfExists::Join;
  std::uint32_t rank = 0;
  std::uint32_t world_size = 1;
  wire::SettingsT settings;
  std::uint64_t seed = 0;
  Millis timeout{0};
  Millis round_timeout{0};
  Millis lease{0};
  Millis outage{0};  // As in Hello.
  std::uint32_t threads = 1;
  bool embedded = false;
  bool share_buffers = true;
  bool pools_moments = false;
  bool may_go_in_lockstep = false;  // See Recipe::in_lockstep.
  bool fits_link = false;
  std::optional<wire::SettingsT> former_settings;  // As defaults.h has them.
  // A new job's upload goes on during training if it would take longer than this.
  std::optional<Millis> longest_upload;
  bool keeps_frozen = false;    // The shards get frozen parameters only if someone needs them.
  bool uploads_frozen = false;  // They get them, even if the job was created without.
  std::optional<DeviceOptions> device;
  std::optional<double> pace;
  float weight = 1;
  std::optional<PartOptions> part;     // Unset if this process is the whole rank.
  std::uint64_t trained_elements = 0;  // In the whole model, if the trainer has said.
};

// The trainer's extras, checked, with the buffers sorted by name. Empty if it gives no access.
Result<Extras> ReadExtras(const ExtrasAccess& access, bool with_buffers, bool whole);

}  // namespace gradwire
