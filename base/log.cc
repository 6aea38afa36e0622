#include "gradwire/base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <array>

namespace gradwire {
namespace {

// Not in spdlog's registry, which belongs to the host program, and never destroyed, since
// background threads may log while that program exits.
spdlog::logger& Logger() {
  static auto* const logger =
      new spdlog::logger("gradwire", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  return *logger;
}

spdlog::level::level_enum Translate(LogLevel level) {
  constexpr std::array kLevels = {spdlog::level::info, spdlog::level::warn, spdlog::level::err,
                                  spdlog::level::off};
  return kLevels.at(static_cast<std::size_t>(level));
}

}  // namespace

void SetLogLevel(LogLevel level) { Logger().set_level(Translate(level)); }

void Log(LogLevel level, std::string_view line) {
  Logger().log(Translate(level), spdlog::string_view_t(line.data(), line.size()));
}

}  // namespace gradwire
