#include "gradwire/collectives/plan/settings.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "gradwire/base/text.h"

namespace gradwire::collectives {
namespace {

std::string_view TakeLine(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  return line;
}

}  // namespace

std::string Exact(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

Status CheckSameLines(std::string_view other_side, std::string_view other,
                      std::string_view own_side, std::string_view own, std::string_view remedy) {
  while (!own.empty() || !other.empty()) {
    const std::string_view ours = TakeLine(own);
    const std::string_view theirs = TakeLine(other);
    if (ours == theirs) continue;
    return Error(StatusCode::kMismatch, other_side, " has ",
                 theirs.empty() ? "nothing" : Printable(theirs), " where ", own_side, " has ",
                 ours.empty() ? "nothing" : ours, ". ", remedy);
  }
  return {};
}

std::string Printable(std::string_view text) {
  constexpr std::size_t kLongest = 2048;
  std::string shown(text.substr(0, kLongest));
  std::replace_if(
      shown.begin(), shown.end(), [](unsigned char c) { return c < ' ' || c == 0x7f; }, ' ');
  return shown;
}

}  // namespace gradwire::collectives
