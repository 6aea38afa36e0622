gradwire_component(worker
  SOURCES caller.cc codec_options.cc config.cc connection.cc custodian.cc defaults.cc depot.cc embedded.cc fleet.cc
          heartbeat.cc local_model.cc pump.cc recipe.cc replica.cc reporter.cc shard_link.cc
          transfer.cc worker.cc worker_core.cc worker_core_recipes.cc worker_core_state.cc
          federated/client_store.cc federated/federation.cc federated/host.cc
          federated/host_config.cc federated/host_join.cc federated/shelf.cc parameters.cc
          local_arrays.cc device/device_arrays.cc device/device_model.cc device/device_sender.cc
          device/placement.cc averager.cc edits.cc fingerprints.cc joined_weights.cc stop_signals.cc
          worker_impl.cc
  PUBLIC gradwire::server gradwire::cuda)

if(GRADWIRE_TORCH)
  add_library(gradwire_torch STATIC
    torch/archive.cc torch/decentralized_optimizer.cc torch/mirror.cc torch/optimizer.cc
    torch/placement.cc torch/rendezvous.cc)
  add_library(gradwire::torch ALIAS gradwire_torch)
  target_link_libraries(gradwire_torch PUBLIC gradwire::worker gradwire::collectives gradwire::libtorch)
endif()
