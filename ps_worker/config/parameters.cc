#include "gradwire/ps_worker/config/parameters.h"

#include <map>

#include "gradwire/base/text.h"

namespace gradwire {
namespace {

// Memory under two names would get each update twice.
Status CheckDisjoint(const std::vector<Parameter>& parameters) {
  std::map<const float*, const Parameter*> by_start;
  for (const Parameter& parameter : parameters) {
    if (parameter.values.empty()) continue;
    const float* const start = parameter.values.data();
    const auto after = by_start.lower_bound(start + parameter.values.size());
    const Parameter* const before = after == by_start.begin() ? nullptr : std::prev(after)->second;
    if (before != nullptr && std::less<>()(start, before->values.data() + before->values.size())) {
      return Error(StatusCode::kInvalidArgument, Quote(before->name), " and ",
                   Quote(parameter.name),
                   " share memory. Tie weights by making them one parameter");
    }
    by_start[start] = &parameter;
  }
  return {};
}

}  // namespace

Result<Model> ModelOf(const std::vector<Parameter>& parameters, bool needs_values) {
  std::vector<TensorSpec> specs;
  specs.reserve(parameters.size());
  for (const Parameter& parameter : parameters) specs.push_back({parameter.name, parameter.shape});
  GRADWIRE_LET(model, Model::Create(specs));
  GRADWIRE_TRY(needs_values ? CheckValues(parameters, model) : CheckDisjoint(parameters));
  return std::move(model);
}

Status CheckValues(const std::vector<Parameter>& parameters, const Model& model) {
  for (const Parameter& each : parameters) {
    const TensorSpec& spec = model.tensors()[model.Find(each.name)];
    if (each.values.size() == spec.elements()) continue;
    return Error(StatusCode::kInvalidArgument, Quote(spec.name), " has shape ",
                 ShapeText(spec.shape), " but ", each.values.size(), " values");
  }
  return CheckDisjoint(parameters);
}

}  // namespace gradwire
