#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "gradwire/base/status.h"
#include "gradwire/transport/address.h"

// The subcommands of the gradwire program, with their arguments as typed. main.cc explains each.
namespace gradwire::cli {

struct ServeArguments {
  std::string listen = "127.0.0.1:7600";
  std::string http;
  std::uint32_t shard = 0;
  std::uint32_t shards = 1;
  std::string data_dir;
  std::string durability = "journal";
  double checkpoint_interval = 300;
  std::uint32_t threads = 1;
  std::uint64_t max_memory = 0;
  std::string token_file;
  bool insecure = false;
  std::string log_level = "info";
  std::string log_format = "text";
};

struct HostArguments {
  std::uint32_t sites = 2;
  std::string job = "run-1";
  std::string address;
  std::string listen = "0.0.0.0:7600";
  std::string http = "127.0.0.1:7700";
  std::string data_dir = "gradwire-data";
};

struct DoctorArguments {
  std::uint64_t parameters = 0;
  double step_seconds = 0;
  std::string optimizer = "adamw";
};

struct FleetArguments {
  std::string servers;
  std::string job;
  std::string token_file;
  double timeout = 10;
};

struct ReshardArguments {
  std::vector<std::string> from;
  std::vector<std::string> to;
  std::string job;
};

// `ready` is called with the address, once the shard serves there.
Status Serve(const ServeArguments& arguments,
             const std::function<void(const Address&)>& ready = {});

// `serve` has the defaults for all that `arguments` leave out.
Status Host(const HostArguments& arguments, ServeArguments serve);
Status Doctor(const FleetArguments& arguments, const DoctorArguments& model);
Status PrintStatus(const FleetArguments& arguments, bool json);
Status Delete(const FleetArguments& arguments);
Status Export(const FleetArguments& arguments, const std::string& path, bool allow_stale);
Status Import(const FleetArguments& arguments, const std::string& path);
Status Pause(const FleetArguments& arguments, bool paused);
Status Remove(const FleetArguments& arguments, std::uint32_t rank);
Status Checkpoint(const FleetArguments& arguments);
Status RollBack(const FleetArguments& arguments, std::uint64_t round);

// With no round, it makes a checkpoint first.
Status BackUp(const FleetArguments& arguments, const std::string& path,
              std::optional<std::uint64_t> round);
Status Restore(const FleetArguments& arguments, const std::string& path);
Status Reshard(const ReshardArguments& arguments);

// With no job, a new admin secret.
Status PrintToken(const std::string* job, std::optional<std::uint32_t> rank,
                  const std::string& token_file);

}  // namespace gradwire::cli
