#include "tests/sim/auditor.h"

#include <cmath>

#include "gradwire/ps_server/journal/record_store.h"
#include "gradwire/schema/envelope.h"

namespace gradwire::sim {

void Auditor::Violate(std::string what) {
  if (violation_.empty()) violation_ = std::move(what);
}

void Auditor::SeeWeights(std::size_t shard, std::uint64_t epoch, std::uint64_t round,
                         std::uint64_t hash) {
  if (hashes_.try_emplace({shard, epoch, round}, hash).first->second == hash) return;
  Violate(Cat("shard ", shard, " has two sets of weights for round ", round));
}

void Auditor::SeeOwnWeights(const Trainer& trainer) {
  const std::uint64_t round = trainer.session().round();
  const std::uint64_t hash = Hash(AsBytes(trainer.weights), Hash(AsBytes(trainer.momentum)));
  if (own_hashes_.try_emplace({trainer.session().links()[0].welcome()->epoch, round}, hash)
          .first->second == hash) {
    strays_.erase(&trainer);
  } else if (!strays_.insert(&trainer).second) {
    Violate(Cat("workers have different weights or optimizer states in round ", round));
  }
}

void Auditor::SeeDurable(std::size_t shard, const Store::Change& change) {
  if (change.value.empty() || change.key.size() != StreamKey(0, 0).size()) return;
  Record record;
  GRADWIRE_CHECK(OpenRoot("record", kStoreVersion, change.value[0], record.entry).ok());
  // Checkpoints repeat held pushes, but only a log has seats.
  const std::string stream = change.key.substr(0, change.key.size() - sizeof(std::uint64_t));
  if (record.As<wire::SeatT>() != nullptr) logs_[shard].insert(stream);
  const auto* const held = record.As<wire::HeldT>();
  if (held == nullptr || !logs_[shard].contains(stream)) return;
  const wire::PushT& push = *held->push;
  if (journaled_.insert({shard, push.epoch ^ push.worker->incarnation(), push.round}).second)
    return;
  Violate(Cat("shard ", shard, " counted rank ", push.worker->rank(), "'s push for round ",
              push.round, " twice"));
}

void Auditor::CountTokens(const std::vector<const JobState*>& shards,
                          const std::vector<std::unique_ptr<Trainer>>& trainers, bool lossy) {
  std::vector<float> applied(kMostProcesses * kTokensPerProcess);
  for (const JobState* const shard : shards) {
    const Slices tensors = shard->model().Split(applied);
    const std::vector<Block>& blocks = shard->weights().share().blocks;
    for (std::size_t b = 0; b < blocks.size(); ++b) {
      const auto planes = shard->weights().planes(b);
      for (std::size_t i = 0; i < blocks[b].size; ++i) {
        tensors[blocks[b].tensor][blocks[b].start + i] = -(planes[0][i] + planes[1][i]);
      }
    }
  }
  for (std::size_t p = 0; p < trainers.size(); ++p) {
    const Trainer& trainer = *trainers[p];
    std::vector<float> owed;
    for (const TensorState& tensor : trainer.worker().recipe().Save().tensors) {
      for (std::size_t i = 0; i < tensor.residual.size(); ++i)
        owed.push_back(tensor.residual[i] + (tensor.pending.empty() ? 0 : tensor.pending[i]));
    }
    for (std::size_t step = 0; step < kTokensPerProcess; ++step) {
      const float share = applied[p * kTokensPerProcess + step];
      const float kept = owed[p * kTokensPerProcess + step];
      const bool made = step < trainer.steps_taken();
      const bool once =
          share > 0 && std::abs(1 / share - std::round(1 / share)) < 1e-3 && share <= 1;
      const bool may_vanish = !made || lossy || trainer.dead;
      if (share == 0 ? kept == 1 || (kept == 0 && may_vanish) : made && once && kept == 0) continue;
      Violate(Cat("the gradient of process ", p, " in step ", step, " has weight ", share,
                  " on the shards and ", kept, " in the worker"));
    }
  }
}

}  // namespace gradwire::sim
