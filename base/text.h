#pragma once

#include <locale>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "gradwire/base/status.h"

namespace gradwire {

// Streams stand in for fmt, because LibTorch and spdlog ship versions of it that cannot meet.
template <typename... Parts>
std::string Cat(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  out.precision(12);
  out << std::boolalpha;
  (out << ... << parts);
  return std::move(out).str();
}

template <typename... Parts>
Status Error(StatusCode code, const Parts&... parts) {
  return {code, Cat(parts...)};
}

template <typename Range>
std::string Join(const Range& items, std::string_view separator = ", ") {
  std::string joined;
  std::string_view before;
  for (const auto& item : items) {
    joined += Cat(before, item);
    before = separator;
  }
  return joined;
}

// `text` as a JSON string, so that a name can neither break a log line nor forge one.
std::string Quote(std::string_view text);

// Such as "12.5 MB".
std::string Megabytes(std::uint64_t bytes);

std::string_view Trim(std::string_view text);
std::string Lower(std::string_view text);

// The position of `text` among `names`, whatever its case and with _ for -.
Result<std::size_t> Choose(std::string_view option, std::string_view text,
                           const std::vector<std::string_view>& names);

// Accepts 1 to `max_bytes` bytes of UTF-8 without control characters. `what` opens the error.
Status CheckName(std::string_view what, std::string_view name, std::size_t max_bytes);

}  // namespace gradwire
