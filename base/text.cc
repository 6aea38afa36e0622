#include "gradwire/base/text.h"

#include <algorithm>
#include <iomanip>
#include <nlohmann/json.hpp>

namespace gradwire {
namespace {

using Json = nlohmann::json;

bool IsUtf8(std::string_view text) {
  const Json value = text;
  return value.dump(-1, ' ', false, Json::error_handler_t::ignore) == Quote(text);
}

}  // namespace

std::string Quote(std::string_view text) {
  return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string Megabytes(std::uint64_t bytes) {
  return Cat(std::fixed, std::setprecision(1), static_cast<double>(bytes) / 1e6, " MB");
}

std::string_view Trim(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

std::string Lower(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = std::tolower(c, std::locale::classic());
  return lower;
}

Result<std::size_t> Choose(std::string_view option, std::string_view text,
                           const std::vector<std::string_view>& names) {
  std::string name = Lower(Trim(text));
  std::replace(name.begin(), name.end(), '_', '-');
  const auto found = std::find(names.begin(), names.end(), name);
  if (found != names.end()) return static_cast<std::size_t>(found - names.begin());
  return Error(StatusCode::kInvalidArgument, option, " is ", Quote(text), ", but must be one of ",
               Join(names));
}

Status CheckName(std::string_view what, std::string_view name, std::size_t max_bytes) {
  if (name.empty()) return Error(StatusCode::kInvalidArgument, what, " must not be empty");
  if (name.size() > max_bytes) {
    return Error(StatusCode::kLimit, what, " has ", name.size(), " bytes; the limit is ",
                 max_bytes);
  }
  const auto is_control = [](unsigned char c) { return c < 0x20 || c == 0x7f; };
  if (std::any_of(name.begin(), name.end(), is_control) || !IsUtf8(name)) {
    return Error(StatusCode::kInvalidArgument, what, " ", Quote(name),
                 " must be UTF-8 text without control characters");
  }
  return {};
}

}  // namespace gradwire
