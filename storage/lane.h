#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "gradwire/base/status.h"

namespace gradwire {

// A thread that runs tasks in order. After one has failed it drops the rest. The destructor waits
// for all of them. Any thread may use it.
class Lane {
 public:
  void Post(std::function<Status()> task) {
    {
      const std::lock_guard lock(mutex_);
      tasks_.push_back(std::move(task));
    }
    posted_.notify_one();
  }

  // Whether all tasks are done within `patience`, or the error of the one that failed.
  Result<bool> IsDone(std::chrono::microseconds patience = {}) {
    std::unique_lock lock(mutex_);
    if (patience.count() > 0) emptied_.wait_for(lock, patience, [this] { return tasks_.empty(); });
    GRADWIRE_TRY(error_);
    return tasks_.empty();
  }

 private:
  void Run(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (posted_.wait(lock, stop, [this] { return !tasks_.empty(); })) {
      if (error_.ok()) {
        const std::function<Status()>& task = tasks_.front();
        lock.unlock();
        Status status = task();
        lock.lock();
        error_ = std::move(status);
      }
      tasks_.pop_front();
      if (tasks_.empty()) emptied_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any posted_;
  std::condition_variable emptied_;
  std::deque<std::function<Status()>> tasks_;  // The first may be running.
  Status error_;
  std::jthread thread_{[this](const std::stop_token& stop) { Run(stop); }};
};

}  // namespace gradwire
