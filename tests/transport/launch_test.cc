#include "gradwire/base/launch.h"

#include <gmock/gmock.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <map>
#include <thread>

#include "gradwire/base/text.h"
#include "gradwire/transport/listener.h"
#include "gradwire/transport/offer.h"

namespace gradwire {
namespace {

using ::testing::HasSubstr;

// The environment and the runtime of one process, for as long as it lives.
class Launched {
 public:
  explicit Launched(const std::string& variables, const Runtime& runtime = {}) {
    std::istringstream words(variables);
    for (std::string word; words >> word;) {
      const std::size_t sign = word.find('=');
      setenv(names_.emplace_back(word.substr(0, sign)).c_str(), word.substr(sign + 1).c_str(), 1);
    }
    AskRuntimeThrough([runtime] { return runtime; });
  }
  Launched(const Launched&) = delete;
  Launched& operator=(const Launched&) = delete;
  ~Launched() {
    for (const std::string& name : names_) unsetenv(name.c_str());
    AskRuntimeThrough([] { return Runtime(); });
  }

 private:
  std::vector<std::string> names_;
};

const std::string kBatchScript = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=8 ";
const std::string kSrunStep = kBatchScript + "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 ";
const std::string kOpenMpi = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 ";

Runtime InGroup(std::int64_t rank, std::int64_t size, const std::string& host = "") {
  return {Runtime::Group{rank, size, host}};
}

TEST(Launch, TakesItsPlaceFromTheInnermostLauncher) {
  struct Case {
    std::string variables, expected;
    LaunchHints hints;
    Runtime runtime;
  };
  const std::vector<Case> cases = {
      {"", "0 of 1"},
      {"RANK=1 WORLD_SIZE=2", "1 of 2"},
      {kOpenMpi, "2 of 3"},
      {"PMI_RANK=1 PMI_SIZE=5", "1 of 5"},
      {"MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=5", "1 of 5"},
      {kSrunStep, "0 of 4"},
      {kSrunStep + "SLURM_PROCID=3 PMIX_RANK=3", "3 of 4"},
      {kBatchScript, "0 of 1"},
      {kBatchScript + "SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=8", "0 of 1"},
      {kSrunStep + "SLURM_PROCID=1 RANK=5 WORLD_SIZE=16", "5 of 16"},
      {kSrunStep + "SLURM_PROCID=1 " + kOpenMpi, "2 of 3"},
      {kSrunStep + "SLURM_PROCID=1 WORLD_SIZE=4", "1 of 4"},
      {kSrunStep + "SLURM_PROCID=1 WORLD_SIZE=1", "0 of 1"},
      {kSrunStep + "SLURM_PROCID=1", "3 of 4", {.rank = 3}},
      {kSrunStep + "SLURM_PROCID=1", "1 of 4", {.world_size = 4}},
      {kSrunStep + "SLURM_PROCID=1", "0 of 1", {.world_size = 1}},
      {kSrunStep + "SLURM_PROCID=1", "1 of 6", {.listed = 6}},
      {"RANK=x WORLD_SIZE=y", "1 of 2", {1, 2}},
      {"", "1 of 2", {}, InGroup(1, 2)},
      {"", "1 of 2", {.rank = 1}, InGroup(1, 2)},
      {"", "1 of 2", {.world_size = 2}, InGroup(1, 2)},
      {"", "0 of 1", {.world_size = 1}, InGroup(1, 2)},
      {kSrunStep, "5 of 16", {}, InGroup(5, 16)},
      {"RANK=1 WORLD_SIZE=2", "5 of 16", {}, InGroup(5, 16)},
      {"RANK=3 WORLD_SIZE=4", "3 of 4", {}, InGroup(1, 2)},
      {"WORLD_SIZE=2", "0 of 2", {}, {.spawn_index = 0}},
      {"WORLD_SIZE=2", "1 of 2", {}, {.spawn_index = 1}},
      {"WORLD_SIZE=2", "0 of 2", {.rank_0_unless_told = true}},
      {"WORLD_SIZE=2", "does not know which it is"},
      {"PALS_RANKID=1", "from PALS_RANKID, but nothing says of how many"},
      {kSrunStep, "from mp.spawn, but nothing says of how many", {}, {.spawn_index = 1}},
      {kOpenMpi, "rank is 2, from OMPI_COMM_WORLD_RANK", {.world_size = 2}},
      {"PMI_RANK=0 PMI_SIZE=5000", "world_size is 5000, from PMI_SIZE"},
      {"PMI_RANK=0 PMI_SIZE=2.5", "PMI_SIZE is \"2.5\""},
  };
  for (const Case& each : cases) {
    const Launched process(each.variables, each.runtime);
    Result<Launch> launch = Launch::Find(each.hints);
    EXPECT_THAT(
        launch.ok() ? Cat(launch->rank, " of ", launch->world_size) : launch.status().message(),
        HasSubstr(each.expected))
        << each.variables;
  }
}

std::string StoreOf(const std::string& variables, const Runtime& runtime = {}) {
  const Launched process(variables, runtime);
  const Venue venue = *Venue::Find();
  if (!venue.has_store()) return "none";
  return Cat(venue.in_group ? "group " : "", venue.host, ":", venue.port);
}

TEST(Launch, AllRanksOfOneLaunchDeriveTheSameStore) {
  const std::string step = kSrunStep + "SLURM_STEP_NODELIST=r[2,4]gpu[03-05,9],cpu1 ";
  EXPECT_THAT(StoreOf(step), ::testing::MatchesRegex("r2gpu03:2[0-9]{4}"));
  EXPECT_EQ(StoreOf(step + "SLURM_PROCID=3 PMI_RANK=3 PMI_SIZE=4"), StoreOf(step));
  EXPECT_NE(StoreOf(step + "SLURM_STEP_ID=1"), StoreOf(step));
  EXPECT_EQ(StoreOf(step + "MASTER_PORT=9"), "r2gpu03:9");
  EXPECT_EQ(StoreOf(step + "MASTER_PORT=9 MASTER_ADDR=Head"), "head:9");
  EXPECT_EQ(StoreOf(step + "MASTER_PORT=9 SLURM_STEP_NUM_NODES=1"), "127.0.0.1:9");
  EXPECT_EQ(StoreOf(step + "MASTER_ADDR=head", InGroup(0, 4, "other")), "group other:0");

  const std::string mpirun = kOpenMpi + "PMIX_NAMESPACE=job@1 ";
  EXPECT_THAT(StoreOf(mpirun + "OMPI_COMM_WORLD_LOCAL_SIZE=3"), HasSubstr("127.0.0.1:2"));
  EXPECT_EQ(StoreOf(step + mpirun + "OMPI_COMM_WORLD_LOCAL_SIZE=2"), "none");

  std::array<int, 2> ends{};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
  const std::string hydra = "PMI_SIZE=2 MPI_LOCALNRANKS=2 PMI_RANK=";
  EXPECT_THAT(StoreOf(Cat(hydra, "0 PMI_FD=", ends[0])), HasSubstr("127.0.0.1:2"));
  EXPECT_EQ(StoreOf(Cat(hydra, "0 PMI_FD=", ends[0])), StoreOf(Cat(hydra, "1 PMI_FD=", ends[1])));
  EXPECT_EQ(StoreOf(hydra + "0"), "none");
  for (const int end : ends) close(end);
}

// Rank 0's listener, which admits connections for as long as it lives.
class Offerer {
 public:
  Offerer() : offer_(*Offer::Draft(2, address_)) {
    listener_ = *Listener::Bind({address_, *Token::Parse(offer_.secret)});
    offer_.port = listener_->address().port;
    thread_ = std::jthread([this](const std::stop_token& stop) {
      while (!stop.stop_requested()) listener_->Wait(Millis(5));
    });
  }

  [[nodiscard]] const Offer& offer() const { return offer_; }

 private:
  Address address_;
  Offer offer_;
  std::unique_ptr<Listener> listener_;
  std::jthread thread_;
};

// A store that outlasts processes.
struct AgentStore {
  Noticeboard OfNewProcess() {
    static int processes = 0;
    return {2, Cat(processes++),
            [this](const std::string& key, const std::string& value) {
              values[key] = value;
              return Status();
            },
            [this](const std::string& key) -> Result<std::string> { return values[key]; }};
  }

  std::map<std::string, std::string> values;
};

TEST(Noticeboard, ARestartedRankWaitsOutTheOfferOfAnEarlierRank0) {
  AgentStore store;
  const Offerer current;
  Offer stale = current.offer();  // Even its port has been taken again.
  stale.secret = Token::NewAdminSecret();
  ASSERT_TRUE(store.OfNewProcess().Post(stale.Text()).ok());
  EXPECT_THAT(store.OfNewProcess().Await(0.2, {}).status().message(), HasSubstr("does not answer"));

  int polls = 0;
  Result<std::string> found = store.OfNewProcess().Await(60, {}, [&] {
    return ++polls == 3 && !store.OfNewProcess().Post(current.offer().Text()).ok();
  });
  ASSERT_TRUE(found.ok()) << found.status().message();
  EXPECT_EQ(*found, current.offer().Text());
}

TEST(Noticeboard, ARestartedPeerWaitsForRank0ToRestartToo) {
  AgentStore store;
  const Offerer old;
  const Offerer current;
  ASSERT_TRUE(store.OfNewProcess().Post(old.offer().Text()).ok());
  EXPECT_EQ(*store.OfNewProcess().Await(60, 1), old.offer().Text());
  int polls = 0;
  const auto restart = [&] {
    return ++polls == 5 && !store.OfNewProcess().Post(current.offer().Text()).ok();
  };
  EXPECT_EQ(*store.OfNewProcess().Await(60, 1, restart), current.offer().Text());
}

TEST(Noticeboard, MeetingsPairUpInOrderAndAFailedOneDoesNotCount) {
  AgentStore store;
  const std::array<Offerer, 2> offerers;
  const Noticeboard first = store.OfNewProcess();
  const Noticeboard second = store.OfNewProcess();
  EXPECT_THAT(second.Await(0.01, {}).status().message(), HasSubstr("has announced nothing"));
  for (const Offerer& each : offerers) ASSERT_TRUE(first.Post(each.offer().Text()).ok());
  for (const Offerer& each : offerers) EXPECT_EQ(*second.Await(60, {}), each.offer().Text());
}

}  // namespace
}  // namespace gradwire
