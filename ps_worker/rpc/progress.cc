#include "gradwire/ps_worker/rpc/progress.h"

#include "gradwire/base/log.h"

namespace gradwire {
namespace {

constexpr Millis kQuietFor{2000};
constexpr Millis kBarInterval{250};
constexpr Millis kLineInterval{10'000};
constexpr std::size_t kBarWidth = 12;

}  // namespace

void Progress::Set(std::size_t shard, std::string_view activity, std::uint64_t done,
                   std::uint64_t total) {
  if (std::exchange(activity_, activity) != activity) Clear();
  const auto [found, is_new] = parts_.try_emplace(shard);
  Part& part = found->second;
  done = std::min(done, total);
  if (done != part.done) advanced_at_ = age_;
  part = {is_new ? done : std::min(part.first, done), done, total};
}

void Progress::End(std::size_t shard, bool whole) {
  const auto found = parts_.find(shard);
  if (found == parts_.end()) return;
  if (whole) Set(shard, activity_, found->second.total, found->second.total);
  found->second.ended = true;
  if (std::ranges::all_of(parts_, [](const auto& each) { return each.second.ended; })) Clear();
}

void Progress::Clear() {
  if (shown_at_ > Millis(0) && HasStatusLine()) SetStatusLine("");
  parts_.clear();
  age_ = advanced_at_ = shown_at_ = {};
}

Progress::Part Progress::Sum() const {
  Part sum;
  for (const auto& [shard, part] : parts_)
    sum = {sum.first + part.first, sum.done + part.done, sum.total + part.total};
  return sum;
}

std::string Progress::Text() const {
  const Part sum = Sum();
  if (sum.total == 0) return {};
  std::string text =
      Cat(activity_, ": ", 100 * sum.done / sum.total, "% of ", Megabytes(sum.total));
  if (sum.done == sum.first) return text;
  const double whole = ToSeconds(advanced_at_) * static_cast<double>(sum.total - sum.first) /
                       static_cast<double>(sum.done - sum.first);
  const auto left = std::llround(whole - ToSeconds(age_));
  return left > 0 ? Cat(text, ", about ", left, " s left") : text;
}

void Progress::Tick(Millis elapsed) {
  if (parts_.empty()) return;
  age_ += elapsed;
  const Part sum = Sum();
  if (age_ < kQuietFor || sum.total == 0) return;
  const bool bar = HasStatusLine();
  if (shown_at_ > Millis(0) && age_ - shown_at_ < (bar ? kBarInterval : kLineInterval)) return;
  shown_at_ = age_;
  if (!bar) return LogInfo(Text());
  const std::size_t filled = kBarWidth * sum.done / sum.total;
  SetStatusLine(
      Cat("[", std::string(filled, '#'), std::string(kBarWidth - filled, '-'), "] ", Text()));
}

}  // namespace gradwire
