#include "gradwire/schema/moments.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <utility>

#include "gradwire/base/limits.h"

namespace gradwire {
namespace {

// A level is a float's exponent and first three bits, so eight of them make a doubling.
constexpr int kBitsBelowLevel = 20;
constexpr std::uint32_t kHighestLevel = 255 * 8 - 1;

// A spike or a fault must stay with its worker, whose optimizer divides it out. So no row counts
// that is over 8 times the median of the workers' largest.
constexpr std::uint32_t kLevelsOutOfLine = 3 * 8;

struct RowsHead {
  std::uint32_t tensor = 0;
  std::uint32_t rows = 0;
  std::uint32_t top = 0;      // The largest row's level, which has the byte 255.
  std::uint32_t limit = 0;    // In a mean: the highest top that counted,
  std::uint32_t workers = 0;  // and how many did.
};

struct RowsRecord {
  // 0 for a row that is too far below the top.
  [[nodiscard]] std::uint32_t level(std::size_t row) const {
    return codes[row] == 0 ? 0 : std::max(head.top + codes[row], 255U) - 255;
  }

  RowsHead head;
  ByteView codes;
};

float ValueOfLevel(std::uint32_t level) { return std::bit_cast<float>(level << kBitsBelowLevel); }

// Above kHighestLevel for anything negative or not finite.
std::uint32_t LevelOf(float value) {
  const std::uint64_t bits = std::bit_cast<std::uint32_t>(value);
  return static_cast<std::uint32_t>((bits + (1U << (kBitsBelowLevel - 1))) >> kBitsBelowLevel);
}

void AppendRecord(const RowsRecord& record, Bytes& out) {
  for (const ByteView part : {AsBytes(std::span(&record.head, 1)), record.codes})
    out.insert(out.end(), part.begin(), part.end());
}

void AppendRows(RowsHead head, std::span<const float> rows, Bytes& out) {
  if (rows.empty() || out.size() + sizeof(head) + rows.size() > kMaxProfileBytes) return;
  head.rows = static_cast<std::uint32_t>(rows.size());
  head.top = LevelOf(std::ranges::max(rows, {}, LevelOf));
  if (head.top > kHighestLevel) return;
  Bytes codes(rows.size());
  std::ranges::transform(rows, codes.begin(), [&](float row) {
    return static_cast<std::uint8_t>(255 - std::min(head.top - LevelOf(row), 255U));
  });
  AppendRecord({head, codes}, out);
}

std::vector<RowsRecord> RecordsIn(ByteView bytes) {
  std::vector<RowsRecord> records;
  for (RowsHead head; bytes.size() >= sizeof(head); bytes = bytes.subspan(head.rows)) {
    std::memcpy(&head, bytes.data(), sizeof(head));
    bytes = bytes.subspan(sizeof(head));
    if (head.rows > bytes.size() || head.top > kHighestLevel) break;
    records.push_back({head, bytes.first(head.rows)});
  }
  return records;
}

std::pair<std::size_t, std::size_t> ShapeOf(const RowsRecord& record) {
  return {record.head.tensor, record.head.rows};
}

void AppendMean(std::vector<RowsRecord> records, Bytes& out) {
  std::vector<std::uint32_t> tops;
  tops.reserve(records.size());
  for (const RowsRecord& each : records) tops.push_back(each.head.top);
  std::ranges::sort(tops);
  RowsHead head = records[0].head;
  head.limit = tops[(tops.size() - 1) / 2] + kLevelsOutOfLine;
  std::erase_if(records, [&](const RowsRecord& each) { return each.head.top > head.limit; });
  head.workers = static_cast<std::uint32_t>(records.size());
  if (head.workers < 2) return;
  std::vector<float> means(head.rows);
  for (const RowsRecord& each : records) {
    for (std::size_t row = 0; row < means.size(); ++row)
      means[row] += ValueOfLevel(each.level(row)) / static_cast<float>(head.workers);
  }
  AppendRows(head, means, out);
}

// To follow a difference that may be mere rounding would hold a slowly changing row at its level.
void SetChanges(const RowsRecord& own, const RowsRecord& mean, float* scales, float* additions) {
  // It takes a late push to be so far above the mean. Its momentum would then make a huge step.
  const float least = 1 / static_cast<float>(std::max(mean.head.workers, 1U));
  for (std::size_t row = 0; row < own.codes.size(); ++row) {
    const std::uint32_t from = own.level(row);
    const std::uint32_t to = mean.level(row);
    if (to > from + 1) additions[row] = ValueOfLevel(to) - ValueOfLevel(from);
    if (to > 0 && to + 1 < from)
      scales[row] = std::max(ValueOfLevel(to) / ValueOfLevel(from), least);
  }
}

}  // namespace

Bytes ProfileOf(RowMeans means, std::span<const std::size_t> tensors) {
  Bytes profile;
  for (std::size_t p = 0; p < means.size(); ++p)
    AppendRows({.tensor = static_cast<std::uint32_t>(tensors[p])}, means[p], profile);
  return profile;
}

Bytes MeanOfProfiles(std::span<const ByteView> profiles) {
  std::map<std::pair<std::size_t, std::size_t>, std::vector<RowsRecord>> by_shape;
  for (const ByteView profile : profiles) {
    for (const RowsRecord& record : RecordsIn(profile)) by_shape[ShapeOf(record)].push_back(record);
  }
  Bytes mean;
  for (auto& [shape, records] : by_shape) AppendMean(std::move(records), mean);
  return mean;
}

Bytes Paired(ByteView own, ByteView mean) {
  const std::vector<RowsRecord> means = RecordsIn(mean);
  Bytes paired;
  for (const RowsRecord& record : RecordsIn(own)) {
    const auto found = std::ranges::lower_bound(means, ShapeOf(record), {}, ShapeOf);
    if (found == means.end() || ShapeOf(*found) != ShapeOf(record)) continue;
    if (record.head.top > found->head.limit) continue;
    AppendRecord(record, paired);
    AppendRecord(*found, paired);
  }
  return paired;
}

MomentChanges ChangesOf(ByteView paired, RowMeans means, std::span<const std::size_t> tensors) {
  if (paired.empty()) return {};
  std::map<std::pair<std::size_t, std::size_t>, std::size_t> firsts;  // By shape.
  std::size_t rows = 0;
  for (std::size_t p = 0; p < means.size(); ++p)
    firsts[{tensors[p], means[p].size()}] = std::exchange(rows, rows + means[p].size());
  MomentChanges changes{std::vector<float>(rows, 1), std::vector<float>(rows, 0)};
  const std::vector<RowsRecord> records = RecordsIn(paired);
  for (std::size_t r = 0; r + 1 < records.size(); r += 2) {
    const auto first = firsts.find(ShapeOf(records[r]));
    if (first == firsts.end() || ShapeOf(records[r + 1]) != first->first) continue;
    SetChanges(records[r], records[r + 1], changes.scales.data() + first->second,
               changes.additions.data() + first->second);
  }
  return changes;
}

}  // namespace gradwire
