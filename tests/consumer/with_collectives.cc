// Sums a vector over the one rank of a group through gradwire::collectives, and prints it.

#include <iostream>
#include <vector>

#include "gradwire/collectives/all_reduce.h"
#include "gradwire/collectives/decentralized.h"

namespace {

gradwire::Status Sum(std::vector<float>& values) {
  GRADWIRE_LET(group, gradwire::PeerGroup::Connect({}));
  GRADWIRE_LET(sum, gradwire::AllReduce::Open(group, std::ssize(values)));
  GRADWIRE_TRY(sum->Apply(values, values));
  return sum->Close();
}

}  // namespace

int main() {
  std::vector<float> values = {2, 4};
  const gradwire::Status status = Sum(values);
  std::cout << status.message() << values[0] << ' ' << values[1] << '\n';
  return status.ok() ? 0 : 1;
}
