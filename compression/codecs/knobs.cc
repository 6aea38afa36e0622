#include "gradwire/compression/codecs/knobs.h"

#include <cmath>

#include "gradwire/base/text.h"

namespace gradwire {

Status Knob::Check(double value) const {
  const bool inside = value <= most && (type == kAboveLeast ? value > least : value >= least);
  const bool whole = type == kWhole || type == kFlag;
  if (inside && (!whole || value == std::floor(value))) return {};
  const std::string range = type == kAboveLeast
                                ? Cat("above ", least, " and at most ", most)
                                : Cat(whole ? "a whole number " : "", "from ", least, " to ", most);
  return Error(StatusCode::kInvalidArgument, name, " is ", value, ", but must be ",
               type == kFlag ? "true or false" : range);
}

double Knob::In(const Knobs& knobs) const {
  const auto found = knobs.find(std::string(name));
  return found == knobs.end() ? preset : found->second;
}

Status CheckAllUsed(const Knobs& given, const Knobs& used, std::string_view owner) {
  for (const auto& [name, value] : given) {
    if (used.contains(name)) continue;
    std::vector<std::string_view> names;
    for (const auto& each : used) names.push_back(each.first);
    return Error(StatusCode::kInvalidArgument, Quote(name), " is not a knob of ", owner,
                 ". Leave it out", names.empty() ? "" : "; the knobs are ", Join(names));
  }
  return {};
}

}  // namespace gradwire
