#include "gradwire/ps_worker/session/session.h"

#include <algorithm>

#include "gradwire/base/log.h"

namespace gradwire {

Slices ByTensor(const std::vector<Parameter>& parameters, const Model& model) {
  Slices slices(parameters.size());
  for (const Parameter& each : parameters) slices[model.Find(each.name)] = each.values;
  return slices;
}

Session::Session(const WorkerConfig& config, Model model, const std::vector<Parameter>& parameters,
                 RpcClient& rpc, wire::Founders founders)
    : model_(std::move(model)),
      rpc_(rpc),
      pool_(config.threads),
      longest_upload_(config.longest_upload) {
  hello_.worker = Box(rpc_.options().worker);
  hello_.job = Box(wire::JobSpecT());
  hello_.job->plain = true;
  hello_.job->model = Box(model_.ToWire());
  hello_.job->settings = Box(config.settings);
  hello_.founders = Box(founders);
  hello_.lease_ms = static_cast<std::uint32_t>(config.lease.count());
  hello_.outage_ms = static_cast<std::uint32_t>(config.outage.count());
  for (const Parameter& each : parameters) tensor_of_parameter_.push_back(model_.Find(each.name));
  links_.reserve(rpc_.shards());
}

Task<std::vector<std::uint64_t>> Session::Generations(std::size_t first_shard) {
  std::vector<std::uint64_t> generations(links_.size());
  for (std::size_t s = first_shard; s < links_.size(); ++s) {
    const Message response = co_await Describe(rpc_, s);
    const auto* const description = response.As<wire::DescriptionT>();
    if (description != nullptr) generations[s] = description->job->generation;
  }
  co_return generations;
}

Task<> Session::Seed(wire::Purpose purpose, std::uint64_t run,
                     std::vector<std::uint64_t> replaces) {
  const auto stage = [&](ShardLink& link) {
    if (replaces[link.shard()] == run) return Succeeded();  // An earlier attempt got this far.
    return link.transfer().Stage(link.NewUpload(purpose, run, run, replaces[link.shard()]),
                                 longest_upload_);
  };
  const auto commit = [&](ShardLink& link) { return link.transfer().Commit(run); };
  const bool staged = co_await ForAll(links_, stage);
  if (!staged) co_return false;
  // Any host may create a federated job, so one that shard 0 has must be on all shards.
  const bool first_last = hello_.job->settings->federated != nullptr;
  auto others = std::span(links_).subspan(first_last ? 1 : 0);
  const bool committed = co_await ForAll(others, commit);
  if (!committed || !first_last) co_return committed;
  co_return co_await commit(links_[0]);
}

Task<> Session::Find(wire::IfExists if_exists, const Search& search) {
  for (const Millis since = rpc_.now();
       if_exists == wire::IfExists::Replace && search.may_create();) {
    std::vector<std::uint64_t> replaces = co_await Generations(0);
    const bool replaced = co_await Seed(wire::Purpose::Replace, search.run(), std::move(replaces));
    if (replaced) if_exists = wire::IfExists::Join;
    if (!replaced) co_await rpc_.Retry(0, since, "another process keeps replacing the job");
  }
  const auto introduce = [&](ShardLink& link) { return link.Introduce(if_exists); };
  for (const Millis since = rpc_.now();;) {
    if (search.first_alone) co_await introduce(links_[0]);
    auto others = std::span(links_).subspan(search.first_alone ? 1 : 0);
    co_await ForAll(others, introduce);

    const auto odd = std::ranges::find_if(links_, [&](const ShardLink& link) {
      return !link.welcome() || link.welcome()->run != links_[0].welcome()->run;
    });
    const auto waits = [](const ShardLink& link) {
      return link.has_stubs() && link.welcome()->waits;
    };
    const auto orphaned = [&](const ShardLink& link) {
      return waits(link) && link.welcome()->lack->orphaned;
    };
    if (std::ranges::any_of(links_, orphaned) && search.may_create()) {
      LogWarning("the workers of job ", Quote(rpc_.options().job), " stopped before its first ",
                 "weights had reached the shards, so it starts anew from this model's");
      std::vector<std::uint64_t> replaces;
      replaces.reserve(links_.size());
      for (const ShardLink& link : links_) replaces.push_back(link.generation());
      co_await Seed(wire::Purpose::Replace, search.run(), std::move(replaces));
    }
    if (odd == links_.end() && std::ranges::none_of(links_, waits)) co_return true;
    if (odd == links_.end() || std::ranges::any_of(links_, orphaned)) {
      co_await rpc_.Retry(0, since,
                          "no worker has sent the shards the rest of the job's first weights. If "
                          "all have stopped, restart rank 0");
      continue;
    }
    const bool trained = std::ranges::any_of(
        links_, [](const ShardLink& link) { return link.welcome() && !link.welcome()->untrained; });
    if (!trained && search.may_create()) {
      if (if_exists == wire::IfExists::Resume) {
        LogWarning("the shards have no job ", Quote(rpc_.options().job),
                   " to resume, so it is created");
      }
      co_await search.create();
    }
    const std::string reason = search.obstacle(rpc_.Name(odd->shard()), trained);
    co_await rpc_.Retry(0, since, reason);
  }
}

void Session::Attach(const wire::ReportT& report) {
  for (ShardLink& link : links_) link.Attach(report);
}

// Shard 0 alone decides who is last.
Task<> Session::LeaveShards(bool finished, bool interrupted) {
  Task<> first = links_[0].Leave(finished, interrupted);
  const auto leave = [=](ShardLink& link) { return link.Leave(finished, interrupted); };
  auto others = std::span(links_).subspan(1);
  co_await ForAll(others, leave);
  co_return co_await first;
}

}  // namespace gradwire
