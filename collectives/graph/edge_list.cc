#include "gradwire/collectives/graph/edge_list.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>
#include <fstream>

#include "gradwire/base/text.h"

namespace gradwire::collectives {
namespace {

constexpr std::size_t kMaxEdgeListBytes = std::size_t{128} << 20;
constexpr std::string_view kPadding = " \t,;|\"'()[]{}";

// The line's numbers, or nothing if it has anything else. Spreadsheets and numpy write 3 as "3.0".
std::optional<std::vector<std::int64_t>> WholeNumbersOf(std::string_view line) {
  constexpr std::string_view kNoBreakSpace = "\xc2\xa0";
  std::vector<std::int64_t> numbers;
  for (bool after_digit = false; !line.empty();) {
    const bool dash = line[0] == '-' && numbers.size() == 1 &&
                      (after_digit || line.starts_with("- ") || line.starts_with("--"));
    after_digit = false;
    if (dash || kPadding.find(line[0]) != std::string_view::npos) {
      line.remove_prefix(line.starts_with("--") ? 2 : 1);
    } else if (line.starts_with(kNoBreakSpace)) {
      line.remove_prefix(kNoBreakSpace.size());
    } else {
      double value = 0;
      const auto [end, error] = std::from_chars(line.data(), line.data() + line.size(), value);
      if (error != std::errc() || value != std::floor(value) || std::abs(value) > 1e15) return {};
      numbers.push_back(static_cast<std::int64_t>(value));
      line.remove_prefix(end - line.data());
      after_digit = true;
    }
  }
  return numbers;
}

bool IsDigit(char c) { return c >= '0' && c <= '9'; }

// It starts with a word. With two numbers, or one word and one number, it is more likely a mistyped
// edge.
bool IsHeading(std::string_view line) {
  const std::string separators = Cat(kPadding, "-");
  line.remove_prefix(line.find_first_not_of(kPadding));
  if (line[0] == '-' || IsDigit(line[0])) return false;
  std::size_t words = 0;
  std::size_t numbers = 0;
  for (std::size_t at = 0; at < line.size(); at = line.find_first_not_of(separators, at)) {
    ++(IsDigit(line[at]) ? numbers : words);
    at = line.find_first_of(separators, at);
  }
  return numbers != 2 && (numbers != 1 || words != 1);
}

// A spreadsheet's error cell starts with # too.
std::string_view WithoutComment(std::string_view line) {
  const std::string_view comment = line.substr(std::min(line.find('#'), line.size()));
  for (const std::string_view cell :
       {"#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}) {
    if (comment.starts_with(cell)) return line;
  }
  return line.substr(0, line.size() - comment.size());
}

Status NoEdge(std::size_t number, std::string_view line) {
  return Error(StatusCode::kInvalidArgument, "line ", number, " is ", Quote(line.substr(0, 80)),
               ", but must be two ranks, such as \"0 1\". Start a comment with #");
}

}  // namespace

Result<std::vector<Edge>> ParseEdgeList(std::string_view text) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  if (text.find('\0') != std::string_view::npos) {
    return Error(StatusCode::kInvalidArgument, "it is not UTF-8 text. Save it as that");
  }
  std::vector<Edge> edges;
  std::size_t headings = 0;
  Status only_headings;  // Blames the second, since the first may be one.
  for (std::size_t number = 1; !text.empty(); ++number) {
    const std::string_view whole = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(whole.size());
    text.remove_prefix(text.starts_with("\r\n") ? 2 : text.empty() ? 0 : 1);
    const std::string_view line = WithoutComment(whole);
    const std::optional<std::vector<std::int64_t>> ranks = WholeNumbersOf(line);
    if (ranks && ranks->size() == 2) {
      edges.emplace_back((*ranks)[0], (*ranks)[1]);
    } else if (!ranks && edges.empty() && line.find('#') == line.npos && IsHeading(line)) {
      if (++headings <= 2) only_headings = NoEdge(number, whole);
    } else if (!ranks || !ranks->empty()) {
      return NoEdge(number, whole);
    }
  }
  if (edges.empty() && headings > 1) return only_headings;
  return edges;
}

Result<std::vector<Edge>> ReadEdgeList(const std::string& path) {
  const std::string name = Cat("the edge list ", Quote(path));
  std::ifstream file(path, std::ios::binary);
  std::string text;
  for (std::string part(1 << 16, '\0'); file && text.size() <= kMaxEdgeListBytes;) {
    file.read(part.data(), std::ssize(part));
    text.append(part, 0, file.gcount());
  }
  if (!file.is_open() || file.bad()) {
    return Error(StatusCode::kInvalidArgument, name, " cannot be read: ", std::strerror(errno));
  }
  if (text.size() > kMaxEdgeListBytes) {
    return Error(StatusCode::kLimit, name, " has more than ", kMaxEdgeListBytes, " bytes");
  }
  Result<std::vector<Edge>> edges = ParseEdgeList(text);
  return edges.ok() ? std::move(edges) : edges.status().Within(name);
}

}  // namespace gradwire::collectives
