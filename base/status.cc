#include "gradwire/base/status.h"

#include <cstdlib>

#include "gradwire/base/log.h"

namespace gradwire {

Status Status::Within(std::string_view context) const {
  return ok() ? Status() : Status(code_, Cat(context, ": ", message_));
}

void Panic(const char* file, int line, std::string_view what) {
  SetLogLevel(LogLevel::kError);
  LogError("internal error at ", file, ":", line, ": ", what);
  std::abort();
}

}  // namespace gradwire
