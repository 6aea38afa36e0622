#pragma once

#include "gradwire/cli/connect.h"

namespace gradwire::cli {

// One job on all of its shards, for the operator's commands.
class FleetJob {
 public:
  // Every shard must be within reach, have the job and know the controls.
  static Result<FleetJob> Find(const FleetArguments& arguments);

  [[nodiscard]] BlockingClient& fleet() { return *fleet_; }
  [[nodiscard]] const std::vector<wire::DescriptionT>& shards() const { return shards_; }
  [[nodiscard]] const wire::JobSpecT& spec() const { return *shards_[0].job; }
  [[nodiscard]] std::string label() const;

  // To every shard. An error does not stop the rest from getting it.
  Status Order(const wire::ControlT& control);

  // Brings the shards to one round, has them pin it, and lets the job go on.
  Result<wire::Mark> Pin();

  // The pin of that round, if all shards have it.
  Result<wire::Mark> FindPin(std::uint64_t round) const;

 private:
  explicit FleetJob(std::unique_ptr<BlockingClient> fleet) : fleet_(std::move(fleet)) {}

  Status Survey();
  Status CheckKeepable() const;
  Result<std::uint64_t> Level();
  Result<wire::Mark> PinLevel();

  std::unique_ptr<BlockingClient> fleet_;
  std::vector<wire::DescriptionT> shards_;
};

// Null if the shard has no pin with that mark.
const wire::Kept* KeptAt(const wire::DescriptionT& shard, wire::Mark mark);

}  // namespace gradwire::cli
