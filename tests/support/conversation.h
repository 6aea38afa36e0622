#pragma once

#include <functional>

#include "gradwire/ps_server/shard.h"
#include "gradwire/ps_worker/recipes/recipe.h"
#include "tests/support/frame_file.h"
#include "tests/support/memory_store.h"
#include "tests/support/values.h"

namespace gradwire::testing {

// Delivers requests and returns whatever responses are due. False ends the conversation.
using Counterpart =
    std::function<bool(const std::vector<RpcClient::Outgoing>&, std::vector<Frames>&)>;

template <typename T>
bool Drive(RpcClient& rpc, const Counterpart& peer, Task<T> task) {
  while (!task.done()) {
    std::vector<Frames> responses;
    if (!rpc.failure().ok() || !peer(rpc.TakeOutbox(), responses)) return false;
    for (const Frames& response : responses) rpc.OnMessage(0, response);
    rpc.OnTick(Millis(20));
  }
  return true;
}

// One worker's whole life, with every kind of request that a worker makes. Given the same
// responses it is the same every time, which makes it a fixture and a starting point for fuzzing.
class Conversation {
 public:
  explicit Conversation(Counterpart peer, const std::string& codec = {}) : peer_(std::move(peer)) {
    WorkerOptions options{
        .servers = "shard:1", .job = "fixture", .rank = 0, .world_size = 1, .codec = codec};
    if (codec.empty()) {
      options.density = 0.1;
      options.pull_density = 0.2;
      options.value_bits = 4;
      options.warmup_steps = 0;
      options.pull_overshoot = 0.5;
    }
    const std::span all(weights);
    recipe_ = *Recipe::Create(*WorkerConfig::From(options),
                              {{"w", {8, 10}, all.first(80)}, {"b", {10}, all.last(10)}}, 1);
  }

  bool Run() {
    if (!Finish(recipe_->session().Join()) || !Step() || !Finish(recipe_->session().Checkpoint()))
      return false;
    WorkerState state = recipe_->Save();
    const std::vector<float> pinned = weights;
    state.tensors[0].weights = std::span(pinned).first(80);
    state.tensors[1].weights = std::span(pinned).last(10);
    if (!Step() || !Finish(recipe_->Load(state)) || !Step()) return false;
    weights[0] += 1;
    return Finish(recipe_->session().Sync()) && Finish(recipe_->session().Leave(/*finished=*/true));
  }

  std::vector<float> weights = RandomValues(90, 0);

 private:
  bool Step() {
    const std::vector<float> values = RandomValues(90, 1 + recipe_->session().round());
    const std::array<Gradient, 2> gradients = {
        {{std::span(values).first(80)}, {std::span(values).last(10)}}};
    const SgdGroup group{0.1, 0.9, 0.01};
    return recipe_->Compress(gradients, {&group, 1}, 1).ok() && Finish(recipe_->Exchange());
  }

  template <typename T>
  bool Finish(Task<T> task) {
    return Drive(recipe_->session().rpc(), peer_, std::move(task));
  }

  Counterpart peer_;
  std::unique_ptr<Recipe> recipe_;
};

// Gives a shard one message, lets it finish its writing, and returns its responses.
inline std::vector<Frames> Exchange(Shard& shard, const Frames& request) {
  shard.OnMessage({}, request);
  shard.OnTick(Millis(20));
  while (shard.WriteCheckpoints()) continue;
  std::vector<Frames> responses;
  Result<std::vector<Outgoing>> outgoing = shard.Flush();
  for (Outgoing& each : *outgoing) responses.push_back(std::move(each.frames));
  return responses;
}

// The conversation with a real shard.
struct Recording {
  explicit Recording(const std::string& codec = {}) {
    Record([&](const Counterpart& shard) {
      Conversation conversation(shard, codec);
      const bool ended = conversation.Run();
      weights = conversation.weights;
      return ended;
    });
  }
  explicit Recording(bool (*play)(const Counterpart&)) { Record(play); }

  void Record(const std::function<bool(const Counterpart&)>& play) {
    const std::unique_ptr<Shard> shard = *Shard::Open({}, &store, 1);
    GRADWIRE_CHECK(play([&](const auto& sent, std::vector<Frames>& answers) {
      for (const RpcClient::Outgoing& request : sent) {
        AppendMessage(request.frames, requests);
        answers = Exchange(*shard, request.frames);
        for (const Frames& answer : answers) AppendMessage(answer, responses);
      }
      return true;
    }));
  }

  MemoryStore store;
  Bytes requests;
  Bytes responses;
  std::vector<float> weights;
};

// Answers from a recording, one response for each request.
inline Counterpart Replay(std::vector<Frames> recorded) {
  return [recorded = std::move(recorded), next = std::size_t{0}](const auto& requests,
                                                                 auto& responses) mutable {
    if (requests.empty()) return true;
    if (next == recorded.size()) return false;
    responses.push_back(recorded[next++]);
    return true;
  };
}

}  // namespace gradwire::testing
