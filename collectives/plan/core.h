#pragma once

#include "gradwire/collectives/plan/dense_sums.h"

namespace gradwire::collectives {

// The state machine of one operation on one rank. Each call checks its arguments, and then adds
// stages to a plan. The arguments must outlive that plan, and it must be done before the next call.
class Core {
 public:
  Core(const Core&) = delete;
  Core& operator=(const Core&) = delete;
  virtual ~Core() = default;

  [[nodiscard]] const ChannelSpec& spec() const { return spec_; }

  // The first call. No rank gets through it unless all have the same settings.
  virtual void Start(Plan& plan, Mailbox& mailbox) {
    mailbox_ = &mailbox;
    plan.Await([&mailbox]() -> Result<bool> { return mailbox.Met(); });
    plan.Do([&mailbox] { mailbox.Begin(Call::kStart, 0); });
    PlanTreeSum(plan, mailbox, branch_, {}, {});
  }

 protected:
  // `branch` is this rank's part of a tree whose edges join peers.
  Core(ChannelSpec spec, Branch branch) : spec_(std::move(spec)), branch_(std::move(branch)) {}

  [[nodiscard]] Mailbox& mailbox() const { return *mailbox_; }
  [[nodiscard]] const Branch& branch() const { return branch_; }

 private:
  ChannelSpec spec_;
  Branch branch_;
  Mailbox* mailbox_ = nullptr;
};

}  // namespace gradwire::collectives
