#pragma once

#include <bit>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

namespace gradwire {

static_assert(std::endian::native == std::endian::little, "all formats are little-endian");

using Bytes = std::vector<std::uint8_t>;
using ByteView = std::span<const std::uint8_t>;

template <typename Range>
ByteView AsBytes(const Range& range) {
  return {reinterpret_cast<const std::uint8_t*>(range.data()),
          range.size() * sizeof(*range.data())};
}

// Immutable bytes at any alignment, which copies share.
class Frame {
 public:
  Frame() = default;
  Frame(std::shared_ptr<const void> owner, ByteView view) : owner_(std::move(owner)), view_(view) {}
  explicit Frame(Bytes bytes) {
    auto owner = std::make_shared<const Bytes>(std::move(bytes));
    view_ = *owner;
    owner_ = std::move(owner);
  }
  static Frame CopyOf(ByteView view) { return Frame(Bytes(view.begin(), view.end())); }

  [[nodiscard]] ByteView view() const { return view_; }
  [[nodiscard]] std::size_t size() const { return view_.size(); }

 private:
  std::shared_ptr<const void> owner_;
  ByteView view_;
};

using Frames = std::vector<Frame>;

inline std::size_t TotalBytes(std::span<const Frame> frames) {
  std::size_t total = 0;
  for (const Frame& frame : frames) total += frame.size();
  return total;
}

}  // namespace gradwire
