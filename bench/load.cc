// A load generator: plays many workers of one job from one process, and prints the rounds' times
// as JSON. Each has its own connections, pushes random entries, and does not decode the replies.

#include <CLI/CLI.hpp>
#include <cmath>
#include <deque>
#include <iostream>
#include <nlohmann/json.hpp>
#include <thread>

#include "gradwire/base/limits.h"
#include "gradwire/base/random.h"
#include "gradwire/base/text.h"
#include "gradwire/compression/format/update.h"
#include "gradwire/ps_worker/config/config.h"
#include "gradwire/ps_worker/rpc/blocking_client.h"
#include "gradwire/ps_worker/session/transfer.h"
#include "gradwire/transport/dialer.h"

namespace gradwire {
namespace {

// Pushes are made beforehand. Workers take turns with them, so that each round differs.
constexpr std::size_t kSparePushes = 61;
constexpr Millis kLease{600'000};  // There are no heartbeats.

struct Arguments {
  WorkerOptions worker;
  std::uint32_t workers = 1;
  std::int64_t elements = 25'557'032;
  std::uint64_t rounds = 100;
  double pause = 0;
  float weight_decay = 0;
};

Frames RandomUpdate(const Share& share, const wire::SettingsT& settings, Random random) {
  const auto uniform = [&] { return static_cast<double>(random.Below(1 << 30) + 1) / (1 << 30); };
  const auto gap = [&] { return std::floor(std::log(uniform()) / std::log1p(-settings.density)); };
  Update::Packer packer;
  Entries entries;
  Bytes bytes;
  for (std::size_t b = 0; b < share.blocks.size(); ++b) {
    entries.clear();
    for (auto i = std::llround(gap()); i < share.block_sizes[b]; i += 1 + std::llround(gap())) {
      entries.positions.push_back(static_cast<std::uint16_t>(i));
      const double size = 1e-3 * (1 + uniform());
      entries.values.push_back(static_cast<float>(uniform() < 0.5 ? -size : size));
    }
    EncodeBlock(entries, share.block_sizes[b], static_cast<int>(settings.value_bits), bytes);
    packer.Add(b, bytes);
  }
  return packer.Finish().frames();
}

// Replaces the job with one whose weights are all 1.
Status CreateJob(const WorkerConfig& config, const Model& model, const wire::HelloT& hello) {
  GRADWIRE_LET(fleet,
               BlockingClient::Connect({config.servers, config.token, config.job, config.timeout}));
  std::vector<std::uint64_t> replaces;
  for (std::size_t shard = 0; shard < fleet->shards(); ++shard) {
    GRADWIRE_LET(response, fleet->Run(Describe(fleet->rpc(), shard)));
    const auto* const old = response.As<wire::DescriptionT>();
    if (old != nullptr && config.if_exists != wire::IfExists::Replace) {
      return Error(StatusCode::kMismatch, "job ", Quote(config.job), " exists. Choose another ",
                   "name, or pass --replace to discard it");
    }
    replaces.push_back(old == nullptr ? 0 : old->job->generation);
  }
  std::vector<float> weights(model.elements(), 1);
  ThreadPool pool(1);
  GRADWIRE_LET(transfers, TransfersOf(fleet->rpc(), FreshSeed(), model, {weights}, {}, pool));
  wire::UploadT upload;
  upload.purpose = wire::Purpose::Replace;
  upload.job = Box(*hello.job);
  upload.job->run = upload.job->generation = Random(FreshSeed()).NextId();
  upload.founders = Box(*hello.founders);
  GRADWIRE_LET(created, fleet->Run(UploadAll(transfers, upload, replaces)));
  return created ? Status() : Error(StatusCode::kUnavailable, "a shard dropped the new job");
}

// The workers' callers, all behind one dialer. A line is one worker's connection to one shard.
class Crowd {
 public:
  using Request = std::function<Message(std::uint32_t rank, std::size_t shard)>;

  static Result<Crowd> Connect(const WorkerConfig& config) {
    Crowd crowd;
    std::vector<Address> lines;
    for (std::uint32_t rank = 0; rank < config.world_size; ++rank) {
      RpcOptions options = RpcOptions::For(config.servers, config.job, config.token);
      options.worker = {rank + 1, rank};
      options.timeout = config.timeout;
      crowd.callers_.emplace_back(options);
      lines.insert(lines.end(), config.servers.begin(), config.servers.end());
    }
    if (lines.size() > kMaxShards) {
      return Error(StatusCode::kLimit, "one process can play ", kMaxShards,
                   " workers times shards, not ", lines.size());
    }
    GRADWIRE_LET(dialer, Dialer::Create(lines, config.token));
    crowd.dialer_ = std::move(dialer);
    return crowd;
  }

  // Calls on every line at once. Each response must be a `Body`.
  template <typename Body>
  Result<std::vector<Message>> Ask(const Request& request) {
    const std::size_t shards = callers_[0].shards();
    std::vector<Task<Message>> calls;
    for (std::size_t line = 0; line < callers_.size() * shards; ++line) {
      const auto rank = static_cast<std::uint32_t>(line / shards);
      calls.push_back(Call<Body>(callers_[rank], line % shards, request(rank, line % shards)));
    }
    for (Ticker ticker; !std::ranges::all_of(calls, &Task<Message>::done);) {
      GRADWIRE_TRY(Turn(ticker.Lap()));
    }
    std::vector<Message> responses;
    responses.reserve(calls.size());
    for (Task<Message>& call : calls) responses.push_back(call.result());
    return responses;
  }

  [[nodiscard]] const RpcClient& first() const { return callers_[0]; }

 private:
  template <typename Body>
  static Task<Message> Call(RpcClient& rpc, std::size_t shard, Message request) {
    Message response = co_await rpc.Call(shard, std::move(request));
    if (response.As<Body>() == nullptr) co_await rpc.Unexpected(shard, response);
    co_return response;
  }

  Status Turn(Millis elapsed) {
    const std::size_t shards = callers_[0].shards();
    for (std::size_t rank = 0; rank < callers_.size(); ++rank) {
      callers_[rank].OnTick(elapsed);
      GRADWIRE_TRY(callers_[rank].failure());
      for (const RpcClient::Outgoing& message : callers_[rank].TakeOutbox()) {
        dialer_->Send(rank * shards + message.shard, message.frames);
      }
    }
    dialer_->Receive(Millis(10), [&](std::size_t line, const Frames& frames) {
      callers_[line / shards].OnMessage(line % shards, frames);
    });
    return {};
  }

  std::deque<RpcClient> callers_;
  std::unique_ptr<Dialer> dialer_;
};

std::unique_ptr<wire::Identity> Who(std::uint32_t rank) {
  return Box(wire::Identity(rank + 1, rank));
}

// Every worker must have had the same delta from a shard, and it must not be empty.
Status CheckRound(const std::vector<Message>& replies, std::size_t shards, std::uint64_t round) {
  const auto same = [](const Frame& a, const Frame& b) {
    return std::ranges::equal(a.view(), b.view());
  };
  for (std::size_t line = 0; line < replies.size(); ++line) {
    const wire::OutcomeT& outcome = *replies[line].As<wire::OutcomeT>();
    if (outcome.round != round + 1 || outcome.handed_back || replies[line].payload.empty() ||
        !std::ranges::equal(replies[line].payload, replies[line % shards].payload, same)) {
      return Error(StatusCode::kCorrupt, "rank ", line / shards, " missed round ", round);
    }
  }
  return {};
}

Result<nlohmann::json> Play(Arguments arguments) {
  arguments.worker.world_size = arguments.workers;
  arguments.worker.rank = 0;
  arguments.worker.warmup_steps = 0;
  GRADWIRE_LET(config, WorkerConfig::From(arguments.worker));
  const std::size_t shards = config.servers.size();
  GRADWIRE_LET(model, Model::Create({{"weight", {arguments.elements}}}));
  GRADWIRE_LET(shares, LayOut(model, static_cast<std::uint32_t>(shards)));
  GRADWIRE_LET(crowd, Crowd::Connect(config));

  wire::HelloT hello;
  hello.job = Box(wire::JobSpecT());
  hello.job->model = Box(model.ToWire());
  hello.job->settings = Box(config.settings);
  hello.founders = Box(wire::Founders(config.world_size, kLease.count()));
  hello.lease_ms = kLease.count();
  GRADWIRE_TRY(CreateJob(config, model, hello));
  GRADWIRE_LET(welcomes, crowd.Ask<wire::WelcomeT>([&](std::uint32_t rank, std::size_t shard) {
    hello.worker = Who(rank);
    hello.place = Box(wire::Place(shard, shards));
    return hello;
  }));

  std::vector<Frames> updates((config.world_size + kSparePushes) * shards);
  for (std::size_t i = 0; i < updates.size(); ++i) {
    updates[i] = RandomUpdate(shares[i % shards], config.settings, Random(i));
  }
  wire::PushT push;
  push.hyper = Box(wire::HyperT());
  push.hyper->groups.emplace_back(0.05F, 0.9F, arguments.weight_decay, false);
  nlohmann::json rounds;
  for (; push.round < arguments.rounds; push.base = ++push.round) {
    std::this_thread::sleep_for(FromSeconds(arguments.pause));
    const std::uint64_t sent = crowd.first().bytes_sent();
    const std::uint64_t received = crowd.first().bytes_received();
    const Stopwatch stopwatch;
    GRADWIRE_LET(replies, crowd.Ask<wire::OutcomeT>([&](std::uint32_t rank, std::size_t shard) {
      push.worker = Who(rank);
      push.epoch = welcomes[shard].As<wire::WelcomeT>()->epoch;
      const std::size_t turn = push.round * config.world_size + rank;
      return Message(push, updates[(turn * shards + shard) % updates.size()]);
    }));
    rounds.push_back({{"seconds", stopwatch()},
                      {"bytes_pushed", crowd.first().bytes_sent() - sent},
                      {"bytes_pulled", crowd.first().bytes_received() - received}});
    GRADWIRE_TRY(CheckRound(replies, shards, push.round));
  }
  GRADWIRE_TRY(crowd
                   .Ask<wire::DoneT>([](std::uint32_t rank, std::size_t /*shard*/) {
                     wire::LeaveT leave;
                     leave.worker = Who(rank);
                     leave.finished = true;
                     return leave;
                   })
                   .status());
  return rounds;
}

}  // namespace
}  // namespace gradwire

int main(int argc, char** argv) {
  gradwire::Arguments a;
  CLI::App app("Plays many workers. Prints each round's seconds, and one worker's bytes.", "load");
  app.option_defaults()->always_capture_default();
  app.add_option("--servers", a.worker.servers)->envname("GRADWIRE_SERVERS")->required();
  app.add_option("--job", a.worker.job)->envname("GRADWIRE_JOB")->required();
  app.add_flag_callback(
      "--replace", [&] { a.worker.if_exists = "replace"; }, "Discard any job of that name");
  app.add_option("--workers", a.workers);
  app.add_option("--elements", a.elements, "The model's parameters");
  app.add_option("--density", a.worker.density);
  app.add_option("--weight-decay", a.weight_decay);
  app.add_option("--screening", a.worker.screening);
  app.add_option("--rounds", a.rounds);
  app.add_option("--pause", a.pause, "Seconds between rounds, in which real workers would compute")
      ->check(CLI::Range(0.0, 60.0));
  CLI11_PARSE(app, argc, argv);
  gradwire::Result<nlohmann::json> rounds = gradwire::Play(a);
  if (!rounds.ok()) {
    std::cerr << "load: " << rounds.status().message() << "\n";
    return 1;
  }
  std::cout << *rounds << "\n";
}
