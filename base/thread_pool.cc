#include "gradwire/base/thread_pool.h"

#include <cfenv>

#include "gradwire/base/log.h"
#include "gradwire/base/machine.h"

namespace gradwire {
namespace {

class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
};

}  // namespace

ThreadPool::ThreadPool(std::size_t threads) {
  constexpr std::size_t kLeftForOthers = 8;
  const std::size_t startable = threads > 1 ? StartableThreads(threads + kLeftForOthers) : 0;
  for (std::size_t lane = 1; lane + kLeftForOthers < startable; ++lane) {
    helpers_.emplace_back([this, lane] { Serve(lane); });
  }
  if (this->threads() >= threads) return;
  LogWarning("the system allows only ", this->threads(), " of ", threads,
             " threads for arithmetic, which gives the same results more slowly");
}

ThreadPool::~ThreadPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  started_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::ForEach(std::size_t count, const Task& task) {
  const DefaultFloatMode mode;
  if (helpers_.empty() || count <= 1) {
    for (std::size_t index = 0; index < count; ++index) task(index, 0);
    return;
  }
  std::unique_lock lock(mutex_);
  task_ = &task;
  count_ = count;
  next_ = 0;
  ++loops_;
  lock.unlock();
  started_.notify_all();
  for (std::size_t index = next_++; index < count; index = next_++) task(index, 0);
  // Only helpers that joined are awaited, so a busy machine's scheduler cannot hold the loop up.
  lock.lock();
  task_ = nullptr;
  finished_.wait(lock, [this] { return busy_ == 0; });
}

void ThreadPool::Serve(std::size_t lane) {
  const DefaultFloatMode mode;
  std::size_t loops_seen = 0;
  std::unique_lock lock(mutex_);
  while (true) {
    started_.wait(lock, [&] { return stopping_ || (task_ != nullptr && loops_ != loops_seen); });
    if (stopping_) return;
    loops_seen = loops_;
    const Task& task = *task_;
    const std::size_t count = count_;
    ++busy_;
    lock.unlock();
    for (std::size_t index = next_++; index < count; index = next_++) task(index, lane);
    lock.lock();
    if (--busy_ == 0) finished_.notify_one();
  }
}

}  // namespace gradwire
