#include "gradwire/collectives/plan/exchange.h"

#include "gradwire/base/thread_pool.h"

namespace gradwire::collectives {

void Plan::Do(std::function<void()> work) {
  Await([work = std::move(work)]() -> Result<bool> {
    work();
    return true;
  });
}

void Plan::Try(std::function<Status()> work) {
  Await([work = std::move(work)]() -> Result<bool> {
    GRADWIRE_TRY(work());
    return true;
  });
}

Result<bool> Plan::Advance() {
  Result<bool> done = true;
  ThreadPool(1).ForEach(1, [&](std::size_t /*index*/, std::size_t /*lane*/) {
    for (; !stages_.empty(); stages_.pop_front()) {
      done = stages_.front()();
      if (!done.ok() || !*done) return;
    }
  });
  return done;
}

}  // namespace gradwire::collectives
