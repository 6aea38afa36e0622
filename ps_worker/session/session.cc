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
    : model_(std::move(model)), rpc_(rpc), pool_(config.threads) {
  hello_.worker = Box(rpc_.options().worker);
  hello_.job = Box(wire::JobSpecT());
  hello_.job->model = Box(model_.ToWire());
  hello_.job->settings = Box(config.settings);
  hello_.founders = Box(founders);
  hello_.lease_ms = static_cast<std::uint32_t>(config.lease.count());
  for (const Parameter& each : parameters) tensor_of_parameter_.push_back(model_.Find(each.name));
  links_.reserve(rpc_.shards());
}

Task<> Session::Find(wire::IfExists if_exists, const Search& search) {
  const auto introduce = [&](ShardLink& link) { return link.Introduce(if_exists); };
  for (const Millis since = rpc_.now();;) {
    if (search.first_alone) co_await introduce(links_[0]);
    auto others = std::span(links_).subspan(search.first_alone ? 1 : 0);
    co_await ForAll(others, introduce);

    const auto odd = std::ranges::find_if(links_, [&](const ShardLink& link) {
      return !link.welcome() || link.welcome()->run != links_[0].welcome()->run;
    });
    if (odd == links_.end()) co_return true;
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
Task<> Session::Leave(bool finished, bool interrupted) {
  Task<> first = links_[0].Leave(finished, interrupted);
  const auto leave = [=](ShardLink& link) { return link.Leave(finished, interrupted); };
  auto others = std::span(links_).subspan(1);
  co_await ForAll(others, leave);
  co_return co_await first;
}

}  // namespace gradwire
