#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "gradwire/base/random.h"
#include "gradwire/ps_server/journal/store.h"

namespace gradwire::testing {

// A disk that keeps only the promises of Store.
class MemoryStore : public Store {
 public:
  using Contents = std::map<std::string, Bytes, std::less<>>;

  Status Write(const std::vector<Change>& changes, bool sync) override {
    for (const Change& change : changes) Apply(change, contents);
    unsynced_.push_back(changes);
    if (writes++ == failing_write) return {StatusCode::kUnavailable, "the power is gone"};
    if (sync) Persist(unsynced_.size());
    return {};
  }

  Status WriteBulk(const std::vector<Change>& changes) override {
    for (const Change& change : changes) unsettled_keys_.push_back(change.key);
    return Write(changes, /*sync=*/false);
  }

  // It takes two calls, as a real disk takes time.
  Result<bool> Settle(std::uint64_t /*bulk_writes*/) override {
    settling_ = !settling_ && !unsettled_keys_.empty();
    if (!settling_) unsettled_keys_.clear();
    return !settling_;
  }

  Result<std::optional<Bytes>> Get(std::string_view key) override {
    const auto found = contents.find(key);
    return found == contents.end() ? std::nullopt : std::optional(found->second);
  }

  Result<std::optional<std::string>> FirstKeyFrom(std::string_view key) override {
    const auto found = contents.lower_bound(key);
    return found == contents.end() ? std::nullopt : std::optional(found->first);
  }

  // Loses a random number of the latest unsynced writes, and any of the unsettled ones.
  void Crash(Random& random) {
    Persist(random.Below(unsynced_.size() + 1));
    for (const std::string& key : std::exchange(unsettled_keys_, {})) {
      if (random.Below(2) == 0) durable_.erase(key);
    }
    contents = durable_;
  }

  Contents contents;
  std::uint64_t writes = 0;
  std::uint64_t failing_write = UINT64_MAX;
  std::function<void(const Change&)> on_durable;

 private:
  static void Apply(const Change& change, Contents& to) {
    if (!change.erase_until.empty()) {
      to.erase(to.lower_bound(change.key), to.lower_bound(change.erase_until));
      return;
    }
    Bytes& value = to[change.key] = {};
    for (const Frame& part : change.value) {
      value.insert(value.end(), part.view().begin(), part.view().end());
    }
  }

  void Persist(std::size_t count) {
    for (std::size_t i = 0; i < count; ++i) {
      for (const Change& change : unsynced_[i]) {
        Apply(change, durable_);
        if (on_durable) on_durable(change);
      }
    }
    unsynced_.clear();
  }

  Contents durable_;
  std::vector<std::vector<Change>> unsynced_;
  std::vector<std::string> unsettled_keys_;
  bool settling_ = false;
};

}  // namespace gradwire::testing
