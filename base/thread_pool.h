#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace gradwire {

// Runs loops on the calling thread and `threads - 1` others. Use it from one thread at a time.
class ThreadPool {
 public:
  // `lane` is below threads(), and no two tasks with the same lane run at once.
  using Task = std::function<void(std::size_t index, std::size_t lane)>;

  // It has fewer threads if the system allows no more.
  explicit ThreadPool(std::size_t threads);
  ~ThreadPool();

  [[nodiscard]] std::size_t threads() const { return helpers_.size() + 1; }

  // Calls `task` for each index below `count`, in any order, and returns when all are done.
  // Tasks see the default floating-point mode, even if the caller flushes subnormals to zero.
  void ForEach(std::size_t count, const Task& task);

 private:
  void Serve(std::size_t lane);

  std::mutex mutex_;
  std::condition_variable started_;
  std::condition_variable finished_;
  const Task* task_ = nullptr;  // Set while helpers may still join the loop.
  std::size_t count_ = 0;
  std::size_t loops_ = 0;
  std::size_t busy_ = 0;
  bool stopping_ = false;
  std::atomic<std::size_t> next_ = 0;
  std::vector<std::thread> helpers_;
};

}  // namespace gradwire
