#include "gradwire/transport/address.h"

#include "tests/support/status_matchers.h"

namespace gradwire::testing {
namespace {

TEST(Address, ReadsServersAsPeopleTypeThem) {
  const std::vector<Address> want = {{"shard-0.example", 7600}, {"::1", 7601}};
  for (const char* const text :
       {"shard-0.example:7600,[::1]:7601", " TCP://Shard-0.Example:7600/ , tcp://[::1]:7601,\r\n",
        "shard-0.example:7600\r\n\r\n[::1]:7601"}) {
    EXPECT_EQ(*ParseServers(text), want) << text;
  }
  EXPECT_TRUE(ParseServers(" \n")->empty());
}

TEST(Address, SaysWhatIsWrong) {
  for (const auto& [text, words] :
       std::vector<std::pair<const char*, const char*>>{{"host", "has no port"},
                                                        {"[::1]", "has no port"},
                                                        {"host:70000", "no port from 0 to 65535"},
                                                        {"host:76x", "no port from 0 to 65535"},
                                                        {":7600", "no valid host"},
                                                        {"a;b:7600", "no valid host"},
                                                        {"::1:7600", "more than one colon"},
                                                        {"http://host:7700", "scheme"},
                                                        {"host:0", "port 0"},
                                                        {"a:1,A:1", "listed twice"}}) {
    EXPECT_TRUE(Fails(ParseServers(text).status(), StatusCode::kInvalidArgument, words)) << text;
  }
}

}  // namespace
}  // namespace gradwire::testing
