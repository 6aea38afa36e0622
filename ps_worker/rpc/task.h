#pragma once

#include <coroutine>
#include <exception>
#include <utility>
#include <vector>

namespace gradwire {

// A protocol written as a coroutine, which is a state machine that reads from top to bottom. It
// starts at once and runs until it awaits the RpcClient. Destroying it abandons it there.
template <typename T = bool>
class [[nodiscard]] Task {
 public:
  struct promise_type;
  using Handle = std::coroutine_handle<promise_type>;

  struct Handover : std::suspend_always {
    std::coroutine_handle<> await_suspend(Handle done) noexcept { return done.promise().awaiting; }
  };

  struct promise_type {
    Task get_return_object() { return Task(Handle::from_promise(*this)); }
    std::suspend_never initial_suspend() { return {}; }
    Handover final_suspend() noexcept { return {}; }
    void return_value(T result) { value = std::move(result); }
    void unhandled_exception() { std::terminate(); }

    T value{};
    std::coroutine_handle<> awaiting = std::noop_coroutine();
  };

  Task(Task&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  ~Task() {
    if (handle_) handle_.destroy();
  }

  [[nodiscard]] bool done() const { return handle_.done(); }
  T result() { return std::move(handle_.promise().value); }

  [[nodiscard]] bool await_ready() const { return done(); }
  void await_suspend(std::coroutine_handle<> awaiting) { handle_.promise().awaiting = awaiting; }
  T await_resume() { return result(); }

 private:
  explicit Task(Handle handle) : handle_(handle) {}

  Handle handle_;
};

// For work that turns out to be needless.
inline Task<> Succeeded() { co_return true; }

// Starts `start(item)` for every item, then awaits them all. True if each returns true.
template <typename Items, typename Start>
Task<> ForAll(Items& items, Start start) {
  std::vector<Task<>> tasks;
  tasks.reserve(items.size());
  for (auto& item : items) tasks.push_back(start(item));
  bool all = true;
  for (Task<>& task : tasks) {
    const bool succeeded = co_await task;
    all = all && succeeded;
  }
  co_return all;
}

}  // namespace gradwire
