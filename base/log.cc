#include "gradwire/base/log.h"

#include <spdlog/logger.h>
#include <spdlog/pattern_formatter.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdio>

#include "gradwire/base/environment.h"

namespace gradwire {
namespace {

std::atomic<bool> logs_json = false;

// Not in spdlog's registry, which belongs to the host program, and never destroyed, since
// background threads may log while that program exits.
spdlog::logger& Logger() {
  static auto* const logger =
      new spdlog::logger("gradwire", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  return *logger;
}

spdlog::level::level_enum Translate(LogLevel level) {
  constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                  spdlog::level::err, spdlog::level::off};
  return kLevels.at(static_cast<std::size_t>(level));
}

class QuotedMessage : public spdlog::custom_flag_formatter {
 public:
  void format(const spdlog::details::log_msg& message, const std::tm& /*time*/,
              spdlog::memory_buf_t& out) override {
    const std::string quoted = Quote({message.payload.data(), message.payload.size()});
    out.append(quoted.data(), quoted.data() + quoted.size());
  }

  [[nodiscard]] std::unique_ptr<custom_flag_formatter> clone() const override {
    return std::make_unique<QuotedMessage>();
  }
};

std::unique_ptr<spdlog::formatter> NewFormatter(bool json) {
  if (!json) return std::make_unique<spdlog::pattern_formatter>();
  auto formatter = std::make_unique<spdlog::pattern_formatter>(spdlog::pattern_time_type::utc);
  formatter->add_flag<QuotedMessage>('*').set_pattern(
      R"({"time":"%Y-%m-%dT%H:%M:%S.%eZ","level":"%l","logger":"%n","message":%*})");
  return formatter;
}

}  // namespace

void SetLogLevel(LogLevel level) { Logger().set_level(Translate(level)); }

bool IsLogged(LogLevel level) { return Logger().should_log(Translate(level)); }

void Log(LogLevel level, std::string_view line) {
  Logger().log(Translate(level), spdlog::string_view_t(line.data(), line.size()));
}

bool HasStatusLine() { return !logs_json && IsLogged(LogLevel::kInfo) && isatty(STDERR_FILENO); }

// The cursor goes back to the start, so that a line from anyone else covers it.
void SetStatusLine(std::string_view line) {
  std::ignore = std::fputs(Cat("\r", line, "\x1b[K\r").c_str(), stderr);
}

Status ConfigureLog(std::string_view level, std::string_view format) {
  if (!level.empty()) {
    GRADWIRE_LET(chosen, Choose("the log level", level, {"debug", "info", "warning", "error"}));
    SetLogLevel(static_cast<LogLevel>(chosen));
  }
  if (!format.empty()) {
    GRADWIRE_LET(chosen, Choose("the log format", format, {"text", "json"}));
    logs_json = chosen == 1;
    Logger().set_formatter(NewFormatter(logs_json));
  }
  return {};
}

Status ConfigureLogFromEnvironment() {
  return ConfigureLog(Environment("GRADWIRE_LOG_LEVEL"), Environment("GRADWIRE_LOG_FORMAT"));
}

}  // namespace gradwire
