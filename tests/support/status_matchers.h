#pragma once

#include <gmock/gmock.h>

#include "gradwire/base/status.h"

#define ASSERT_OK(status) ASSERT_EQ((status).message(), "")
#define EXPECT_OK(status) EXPECT_EQ((status).message(), "")

namespace gradwire::testing {

inline ::testing::AssertionResult Fails(const Status& status, StatusCode code,
                                        std::string_view words) {
  if (status.code() == code && status.message().find(words) != std::string::npos) {
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure()
         << "code " << static_cast<int>(status.code()) << ": " << status.message();
}

}  // namespace gradwire::testing
