#include <gmock/gmock.h>

#include "gradwire/base/log.h"

int main(int argc, char** argv) {
  ::testing::InitGoogleMock(&argc, argv);
  gradwire::SetLogLevel(gradwire::LogLevel::kOff);
  for (const char* const name : {"GRADWIRE_SERVERS", "GRADWIRE_JOB", "GRADWIRE_TOKEN",
                                 "GRADWIRE_TOKEN_FILE", "RANK", "WORLD_SIZE", "MASTER_ADDR"}) {
    unsetenv(name);
  }
  return RUN_ALL_TESTS();
}
