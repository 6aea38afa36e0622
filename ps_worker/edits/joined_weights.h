#pragma once

#include <functional>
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
  void Forget();
  [[nodiscard]] bool kept() const { return !kept_.empty(); }

  // Whether they have changed as they would if a model was loaded.
  Result<bool> Replaced();
  Status PutBack();

  // The trainer has loaded a state that the job has left behind, and may yet load its model.
  // `older_of` gives a parameter's weights in that state, if it has them.
  void ExpectOlder(const std::function<std::span<const float>(std::size_t)>& older_of);
  [[nodiscard]] bool expects_older() const { return !older_.empty(); }

  // Puts back just those weights that are the older ones again, and stops expecting them.
  Status PutBackOverOlder();

 private:
  const std::vector<Parameter>& parameters_;
  DeviceModel* device_;
  std::vector<std::vector<float>> kept_;
  std::vector<std::vector<float>> older_;
};

}  // namespace gradwire
