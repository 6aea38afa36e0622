#include "gradwire/schema/hyper.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "gradwire/base/limits.h"
#include "gradwire/base/text.h"

namespace gradwire {
namespace {

std::array<float, 4> Values(const wire::Group& group) {
  return {group.learning_rate(), group.momentum(), group.weight_decay(),
          group.nesterov() ? 1.0F : 0.0F};
}

}  // namespace

Status CheckHyper(const wire::HyperT& hyper, std::size_t tensors) {
  if (hyper.groups.empty() || hyper.groups.size() > kMaxGroups) {
    return Error(StatusCode::kLimit, "there must be 1 to ", kMaxGroups, " parameter groups, not ",
                 hyper.groups.size());
  }
  constexpr std::array kNames = {"learning rate", "momentum", "weight decay"};
  for (std::size_t g = 0; g < hyper.groups.size(); ++g) {
    const std::array<float, 4> values = Values(hyper.groups[g]);
    for (std::size_t i = 0; i < kNames.size(); ++i) {
      if (std::isfinite(values[i]) && values[i] >= 0) continue;
      return Error(StatusCode::kInvalidArgument, "the ", kNames[i], " of parameter group ", g,
                   " is ", values[i], ", but must be finite and not negative");
    }
  }
  const auto unknown = [&](std::uint16_t g) { return g != kNoGroup && g >= hyper.groups.size(); };
  if ((!hyper.tensor_groups.empty() && hyper.tensor_groups.size() != tensors) ||
      std::ranges::any_of(hyper.tensor_groups, unknown)) {
    return Error(StatusCode::kCorrupt, "the parameter groups do not fit the model");
  }
  return {};
}

Status CheckRates(std::span<const float> rates) {
  if (rates.empty()) return {};
  wire::HyperT hyper;
  for (const float rate : rates) hyper.groups.emplace_back(rate, 0, 0, false);
  return CheckHyper(hyper, 0);
}

std::vector<float> RatesOf(const wire::HyperT& hyper) {
  std::vector<float> rates;
  rates.reserve(hyper.groups.size());
  for (const wire::Group& group : hyper.groups) rates.push_back(group.learning_rate());
  return rates;
}

const wire::Group* GroupOf(const wire::HyperT& hyper, std::size_t tensor) {
  const std::uint16_t group = hyper.tensor_groups.empty() ? 0 : hyper.tensor_groups[tensor];
  return group == kNoGroup ? nullptr : &hyper.groups[group];
}

wire::HyperT MergeHypers(std::span<const wire::HyperT* const> hypers, std::size_t tensors,
                         bool& disagree) {
  wire::HyperT merged;
  merged.tensor_groups.assign(tensors, kNoGroup);
  std::map<std::array<float, 4>, std::uint16_t> numbers;
  disagree = false;
  for (const wire::HyperT* const hyper : hypers) {
    for (std::size_t t = 0; t < tensors; ++t) {
      const wire::Group* const group = GroupOf(*hyper, t);
      if (group == nullptr) continue;
      if (const wire::Group* const earlier = GroupOf(merged, t)) {
        disagree = disagree || Values(*earlier) != Values(*group);
        continue;
      }
      // Only workers that disagree can exhaust the numbers; their tensors then share the last.
      const auto next = static_cast<std::uint16_t>(std::min(merged.groups.size(), kMaxGroups - 1));
      merged.tensor_groups[t] = numbers.try_emplace(Values(*group), next).first->second;
      if (merged.tensor_groups[t] == merged.groups.size()) merged.groups.push_back(*group);
    }
  }
  Abbreviate(merged);
  return merged;
}

void Abbreviate(wire::HyperT& hyper) {
  if (std::ranges::all_of(hyper.tensor_groups, [](std::uint16_t group) { return group == 0; })) {
    hyper.tensor_groups.clear();
  }
}

bool HasWeightDecay(const wire::HyperT& hyper) {
  return std::any_of(hyper.groups.begin(), hyper.groups.end(),
                     [](const wire::Group& group) { return group.weight_decay() > 0; });
}

MomentumStep DecayStep(const wire::Group& group) {
  return {group.weight_decay(), group.momentum(), -group.learning_rate(), group.nesterov()};
}

}  // namespace gradwire
