#include "gradwire/ps_worker/runtime/reporter.h"

#include "gradwire/base/limits.h"
#include "gradwire/base/text.h"
#include "gradwire/schema/status_report.h"

namespace gradwire {
namespace {

constexpr double kSecondsBetweenReports = 1;

}  // namespace

Status Reporter::Add(std::string_view name, double value) {
  auto found = scalars_.find(name);
  if (found == scalars_.end()) {
    GRADWIRE_TRY(CheckName("a scalar's name", name, kMaxScalarNameBytes));
    if (scalars_.size() == kMaxScalars) {
      return Error(StatusCode::kLimit, "a worker can report ", kMaxScalars, " names, and ",
                   Quote(name), " is one more. Keep steps and other counts out of the names");
    }
    found = scalars_.emplace(name, Mean()).first;
  }
  found->second.sum += value;
  ++found->second.count;
  return {};
}

void Reporter::CountStep(double encode_seconds) {
  ++steps_;
  encode_seconds_ += encode_seconds;
}

bool Reporter::IsDue() const { return !since_last_ || (*since_last_)() >= kSecondsBetweenReports; }

wire::ReportT Reporter::Take() {
  since_last_ = Stopwatch();
  wire::ReportT report;
  report.steps = steps_;
  report.encode_seconds = encode_seconds_;
  for (auto& [name, mean] : scalars_) {
    if (mean.count == 0) continue;
    report.scalars.push_back(NewScalar(name, mean.sum / static_cast<double>(mean.count)));
    mean = {};
  }
  return report;
}

}  // namespace gradwire
