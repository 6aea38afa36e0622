#pragma once

#include "tests/collectives/world.h"

namespace gradwire::collectives {

// Every algorithm with every comm_op and order, for 1, 2 or 4 ranks.
inline std::vector<DecentralizedOptions> TrainingVariants() {
  std::vector<DecentralizedOptions> all;
  for (const char* name : {"choco", "deepsqueeze", "dcd", "ecd"}) {
    all.push_back({.algorithm = name, .comm_op = "sign"});
    all.push_back({.algorithm = name, .comm_op = "compress_top_k", .density = 0.2});
    all.push_back({.algorithm = name, .comm_op = "compress_random_k", .density = 0.8});
    all.push_back({.algorithm = name, .comm_op = "quantize_qsgd", .quantize_level = 4});
  }
  all.push_back({"choco", {.topology = {{"hypercube"}}, .overlap = true}});
  for (const bool overlap : {false, true}) {
    all.push_back({"gossip", {.topology = {{"exponential"}, {"chain"}}, .overlap = overlap}});
    all.push_back({"gossip", {.message_drop_prob = 0.3, .overlap = overlap}});
    all.push_back({"relaysum-model", {.message_drop_prob = 0.3, .overlap = overlap}});
    all.push_back({"relaysum-grad", {.normalization_mode = "counts", .overlap = overlap}});
    all.push_back({"relaysum-mix", {.topology = {{"chain"}}, .overlap = overlap}});
  }
  return all;
}

}  // namespace gradwire::collectives
