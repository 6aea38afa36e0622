#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace gradwire {

// These numbers travel on the wire: append only.
enum class StatusCode : std::uint8_t {
  kOk = 0,
  kInvalidArgument = 1,  // The caller's options or data are wrong.
  kMismatch = 2,         // The caller disagrees with the job or the shard.
  kNotFinite = 3,        // NaN or infinity.
  kCorrupt = 4,          // Bytes from a peer or a disk cannot be trusted.
  kUnavailable = 5,      // A peer, port or file cannot be had.
  kLimit = 6,            // A stated limit would be exceeded.
  kDenied = 7,           // The token does not allow this.
  kFenced = 8,           // Another process or run has taken this worker's place.
  kNotFound = 9,
  kCancelled = 10,
};

// Success, or an error whose message names the cause and, where there is one, the remedy.
class [[nodiscard]] Status {
 public:
  Status() = default;
  Status(StatusCode code, std::string message) : code_(code), message_(std::move(message)) {}

  [[nodiscard]] bool ok() const { return code_ == StatusCode::kOk; }
  [[nodiscard]] StatusCode code() const { return code_; }
  [[nodiscard]] const std::string& message() const { return message_; }

  // The same status, with "`context`: " before an error's message.
  Status Within(std::string_view context) const;

 private:
  StatusCode code_ = StatusCode::kOk;
  std::string message_;
};

// Reports a broken invariant of gradwire's own and aborts. Never used on input.
[[noreturn]] void Panic(const char* file, int line, std::string_view what);

#define GRADWIRE_CHECK(condition) \
  ((condition) ? static_cast<void>(0) : ::gradwire::Panic(__FILE__, __LINE__, #condition))

// A value, or the error that explains its absence. Reading the value of an error aborts.
template <typename T>
class [[nodiscard]] Result {
 public:
  Result(T value) : value_(std::move(value)) {}
  Result(Status error) : status_(std::move(error)) { GRADWIRE_CHECK(!status_.ok()); }

  [[nodiscard]] bool ok() const { return status_.ok(); }
  [[nodiscard]] const Status& status() const { return status_; }

  T& operator*() & { return *operator->(); }
  T&& operator*() && { return std::move(*operator->()); }
  T* operator->() {
    if (!value_) Panic(__FILE__, __LINE__, status_.message());
    return &*value_;
  }

 private:
  Status status_;
  std::optional<T> value_;
};

#define GRADWIRE_TRY(expression)                                      \
  do {                                                                \
    if (::gradwire::Status failure_ = (expression); !failure_.ok()) { \
      return failure_;                                                \
    }                                                                 \
  } while (false)

// Declares `name` as the value of a Result, or returns its error.
#define GRADWIRE_LET(name, expression)                    \
  auto name##_result = (expression);                      \
  if (!name##_result.ok()) return name##_result.status(); \
  auto& name = *name##_result  // NOLINT(bugprone-macro-parentheses)

}  // namespace gradwire
