#pragma once

#include <vector>

#include "gradwire/ps_worker/device/device_model.h"
#include "gradwire/ps_worker/types.h"

namespace gradwire {

// The weights that a worker got from a job in mid-run, until its first step. A trainer that loads
// its old model over them must not set the whole job back by what would pass for an edit.
class JoinedWeights {
 public:
  // `parameters` are on the host.
  JoinedWeights(const std::vector<Parameter>& parameters, DeviceModel* device)
      : parameters_(parameters), device_(device) {}

  Status Keep();
  void Forget() { kept_ = {}; }
  [[nodiscard]] bool kept() const { return !kept_.empty(); }

  // Whether they have changed as they would if a model was loaded.
  Result<bool> Replaced();
  Status PutBack();

 private:
  const std::vector<Parameter>& parameters_;
  DeviceModel* device_;
  std::vector<std::vector<float>> kept_;
};

}  // namespace gradwire
