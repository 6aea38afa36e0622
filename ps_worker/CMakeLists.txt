file(GLOB layers CONFIGURE_DEPENDS config/*.cc device/*.cc edits/*.cc encoding/*.cc federated/*.cc
                                   recipes/*.cc rpc/*.cc runtime/*.cc session/*.cc sharing/*.cc)
gradwire_component(worker
  SOURCES ${layers} sequencer.cc worker.cc
  PUBLIC gradwire::server gradwire::cuda)

if(GRADWIRE_TORCH)
  add_library(gradwire_torch STATIC
    torch/archive.cc torch/decentralized_optimizer.cc torch/lending.cc torch/optimizer.cc
    torch/placement.cc torch/plain_state.cc torch/rendezvous.cc torch/replicas.cc
    torch/second_moments.cc)
  add_library(gradwire::torch ALIAS gradwire_torch)
  target_link_libraries(gradwire_torch PUBLIC gradwire::worker gradwire::collectives gradwire::libtorch
                        PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
endif()
