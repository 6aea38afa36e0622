#pragma once

#include <gmock/gmock.h>

#include "gradwire/base/status.h"

#define ASSERT_OK(status) ASSERT_TRUE(::gradwire::testing::Succeeds(status))
#define EXPECT_OK(status) EXPECT_TRUE(::gradwire::testing::Succeeds(status))

namespace gradwire::testing {

inline ::testing::AssertionResult Succeeds(const Status& status) {
  return status.ok() ? ::testing::AssertionSuccess()
                     : ::testing::AssertionFailure() << status.message();
}

inline ::testing::AssertionResult Fails(const Status& status, StatusCode code,
                                        std::string_view words) {
  if (status.code() == code && status.message().find(words) != std::string::npos) {
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure()
         << "code " << static_cast<int>(status.code()) << ": " << status.message();
}

}  // namespace gradwire::testing
