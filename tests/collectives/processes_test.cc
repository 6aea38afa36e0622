// Real processes over ZeroMQ, beside the simulator.

#include <sys/mman.h>
#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "tests/collectives/variants.h"

namespace gradwire::collectives {
namespace {

// What the processes of one test share.
struct Noticeboard {
  std::atomic<bool> offered;
  std::array<char, 256> offer;
  std::array<std::array<char, 4096>, 4> reports;
};

// Runs `work` in a process for each rank, and returns what each has returned.
std::vector<std::string> InProcesses(Rank size, double timeout,
                                     const std::function<std::string(const PeerGroup&)>& work) {
  auto* const board = new (mmap(nullptr, sizeof(Noticeboard), PROT_READ | PROT_WRITE,
                                MAP_SHARED | MAP_ANONYMOUS, -1, 0)) Noticeboard{};
  PeerOptions options{.peers = "", .world_size = size, .timeout = timeout};
  options.publish = [board](const std::string& offer) {
    offer.copy(board->offer.data(), board->offer.size() - 1);
    board->offered = true;
    return Status();
  };
  options.fetch = [board]() -> Result<std::string> {
    while (!board->offered) std::this_thread::sleep_for(Millis(1));
    return std::string(board->offer.data());
  };
  std::vector<pid_t> children;
  for (Rank rank = 0; rank < size; ++rank) {
    children.push_back(fork());
    if (children.back() != 0) continue;
    alarm(300);
    options.rank = rank;
    Result<PeerGroup> group = PeerGroup::Connect(options);
    const std::string report = group.ok() ? work(*group) : group.status().message();
    report.copy(board->reports[rank].data(), board->reports[rank].size() - 1);
    if (group.ok()) std::ignore = group->Close();
    _exit(0);
  }
  std::vector<std::string> reports;
  for (const pid_t child : children) {
    waitpid(child, nullptr, 0);
    reports.emplace_back(board->reports[reports.size()].data());
  }
  munmap(board, sizeof(Noticeboard));
  return reports;
}

std::string Digest(const Floats& values) { return Cat(std::hex, Hash(AsBytes(values)), " "); }

// Three steps of each variant at once, on threads and tags of their own, and then each allreduce.
struct Programme {
  static constexpr int kSteps = 3;
  static constexpr std::int64_t kWeights = 90;

  static std::vector<std::pair<std::size_t, AllReduceOptions>> Sums() {
    std::vector<std::pair<std::size_t, AllReduceOptions>> sums;
    for (const char* algorithm : {"all-to-one", "ring", "big-ring"}) {
      for (const std::size_t size : {3, 300'001}) {
        for (const double density : {1.0, 0.4}) sums.push_back({size, {algorithm, density}});
      }
    }
    return sums;
  }

  static std::vector<std::string> Simulate(Rank size) {
    std::vector<std::string> reports(size);
    World world(size);
    for (const DecentralizedOptions& options : TrainingVariants()) {
      Trainers ranks(world, RandomValues(kWeights, 0), options);
      for (int step = 0; step < kSteps; ++step) ranks.Step(RandomRows(size, kWeights, step));
      for (Rank rank = 0; rank < size; ++rank) reports[rank] += Digest(ranks.weights[rank]);
    }
    for (const auto& [length, options] : Sums()) {
      Summers ranks(world, length, options);
      std::string digests = Digest(ranks.Apply(RandomRows(size, length, 0)));
      digests += Digest(ranks.Flush());
      for (std::string& report : reports) report += digests;
    }
    return reports;
  }

  static Result<std::string> Train(const PeerGroup& group, const DecentralizedOptions& options) {
    Floats weights = RandomValues(kWeights, group.rank());
    GRADWIRE_LET(training, Decentralized::Open(group, {{{"w", {kWeights}, weights}}}, options));
    for (int step = 0; step < kSteps; ++step) {
      const Floats change = RandomRows(group.world_size(), kWeights, step)[group.rank()];
      for (std::size_t i = 0; i < weights.size(); ++i) weights[i] += change[i];
      GRADWIRE_TRY(training->Step());
    }
    return Digest(weights);
  }

  static Result<std::string> Run(const PeerGroup& group) {
    std::vector<DecentralizedOptions> variants = TrainingVariants();
    std::vector<std::string> digests(variants.size());
    std::vector<std::thread> threads;
    for (std::size_t v = 0; v < variants.size(); ++v) {
      variants[v].averaging.tag = static_cast<std::int64_t>(v);
      threads.emplace_back([&, v] {
        Result<std::string> digest = Train(group, variants[v]);
        digests[v] = digest.ok() ? *digest : digest.status().message();
      });
    }
    for (std::thread& thread : threads) thread.join();
    for (const auto& [length, options] : Sums()) {
      GRADWIRE_LET(sum, AllReduce::Open(group, static_cast<std::int64_t>(length), options));
      Floats values = RandomValues(length, group.rank());
      GRADWIRE_TRY(sum->Apply(values, values));
      digests.push_back(Digest(values));
      GRADWIRE_TRY(sum->Flush(values));
      digests.push_back(Digest(values));
    }
    return Join(digests, "");
  }
};

TEST(Processes, GiveTheSimulatorsBits) {
  for (const Rank size : {1, 2, 4}) {
    const std::vector<std::string> reports = InProcesses(size, 120, [](const PeerGroup& group) {
      Result<std::string> report = Programme::Run(group);
      return report.ok() ? *report : report.status().message();
    });
    EXPECT_EQ(reports, Programme::Simulate(size));
  }
}

TEST(Processes, AllNameAKilledOne) {
  const std::vector<std::string> reports = InProcesses(4, 4, [](const PeerGroup& group) {
    Result<std::unique_ptr<AllReduce>> sum = AllReduce::Open(group, 100);
    Status status = sum.status();
    for (Floats values(100); status.ok(); status = (*sum)->Apply(values, values)) {
      if (group.rank() == 2 && (*sum)->stats().steps == 3) raise(SIGKILL);
    }
    return status.message();
  });
  for (const Rank rank : {0, 1, 3}) {
    EXPECT_THAT(reports[rank], ::testing::ContainsRegex(
                                   "rank 2 at 127.0.0.1:[0-9]+ has given no sign of life for 4 s"));
  }
}

}  // namespace
}  // namespace gradwire::collectives
