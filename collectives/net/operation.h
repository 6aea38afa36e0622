#pragma once

#include "gradwire/collectives/net/mesh.h"
#include "gradwire/collectives/plan/core.h"

namespace gradwire::collectives {

// A channel of a mesh, for an algorithm that computes on the caller's thread.
class Operation final : public Mailbox {
 public:
  // It has no channel until Open.
  explicit Operation(const PeerGroup& group) : mesh_(group.mesh_) {}
  ~Operation() override { End(); }

  // Opens the core's channel, and starts the core on it.
  Status Open(Core& core);

  // Runs the plan that `make` makes. A failure of `make` changes nothing, and any other is final.
  // With `after_close`, a plan that need not wait also runs after an orderly end.
  Status Run(const std::function<Status(Plan&)>& make, bool after_close = false);

  // Waits until the peers have all that was sent.
  Status Close();

  Status Report(const std::string& name, double value);

  [[nodiscard]] Place place() const { return mesh_->place(); }
  [[nodiscard]] PeerStats stats() const;
  [[nodiscard]] bool closed() const;

  bool Met() override;
  void Begin(Call call, std::uint64_t step) override;
  void Send(Rank to, Frame body, std::size_t values) override;
  Delivery Take(Rank from) override;

 private:
  void End();

  template <typename Work>
  auto WithChannel(const Work& work) const {
    return mesh_->With([&](Router& /*board*/) { return work(*channel_); });
  }

  std::shared_ptr<Mesh> mesh_;
  std::shared_ptr<Channel> channel_;
  std::mutex running_;
};

}  // namespace gradwire::collectives
