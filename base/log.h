#pragma once

#include <string_view>

#include "gradwire/base/text.h"

namespace gradwire {

enum class LogLevel { kDebug, kInfo, kWarning, kError, kOff };

// Lines go to standard error. All of these may be called from any thread.
void SetLogLevel(LogLevel level);
void Log(LogLevel level, std::string_view line);
bool IsLogged(LogLevel level);

// On a terminal that shows text at the level "info": a last line that the next one replaces.
bool HasStatusLine();
void SetStatusLine(std::string_view line);

// Takes "debug", "info", "warning" or "error", and "text" or "json", as users type them. An empty
// one changes nothing.
Status ConfigureLog(std::string_view level, std::string_view format);

// The same, from GRADWIRE_LOG_LEVEL and GRADWIRE_LOG_FORMAT.
Status ConfigureLogFromEnvironment();

template <typename... Parts>
void LogDebug(const Parts&... parts) {
  if (IsLogged(LogLevel::kDebug)) Log(LogLevel::kDebug, Cat(parts...));
}

template <typename... Parts>
void LogInfo(const Parts&... parts) {
  Log(LogLevel::kInfo, Cat(parts...));
}

template <typename... Parts>
void LogWarning(const Parts&... parts) {
  Log(LogLevel::kWarning, Cat(parts...));
}

template <typename... Parts>
void LogError(const Parts&... parts) {
  Log(LogLevel::kError, Cat(parts...));
}

}  // namespace gradwire
