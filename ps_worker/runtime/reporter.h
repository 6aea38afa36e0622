#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "gradwire/base/clock.h"
#include "gradwire/base/status.h"
#include "gradwire/schema/message_generated.h"

namespace gradwire {

// Gathers what a worker tells the shards' metrics. A report is about as large as a small push's
// header, so one in every push would show in the compression ratio.
class Reporter {
 public:
  Status Add(std::string_view name, double value);
  void CountStep(double encode_seconds);
  void CountEncoding(double seconds) { encode_seconds_ += seconds; }

  [[nodiscard]] double encode_seconds() const { return encode_seconds_; }

  [[nodiscard]] bool IsDue() const;
  wire::ReportT Take();

 private:
  struct Mean {
    double sum = 0;
    std::uint64_t count = 0;
  };

  std::map<std::string, Mean, std::less<>> scalars_;
  std::uint64_t steps_ = 0;
  double encode_seconds_ = 0;
  std::optional<Stopwatch> since_last_;
};

}  // namespace gradwire
