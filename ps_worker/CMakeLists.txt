gradwire_component(worker
  SOURCES rpc/rpc_client.cc config/codec_options.cc config/config.cc runtime/worker_runtime.cc sharing/state_sync.cc config/defaults.cc session/deposit_client.cc runtime/embedded.cc rpc/blocking_client.cc
          rpc/heartbeat.cc recipes/local_model.cc rpc/socket_driver.cc encoding/push_encoder.cc session/replica.cc runtime/reporter.cc session/shard_link.cc
          session/transfer.cc worker.cc worker_core.cc worker_core_recipes.cc worker_core_state.cc
          federated/client_store.cc federated/federation.cc federated/host.cc
          federated/host_config.cc federated/host_join.cc federated/blob_store.cc config/parameters.cc
          recipes/local_arrays.cc device/device_arrays.cc device/device_model.cc device/device_encoder.cc
          device/placement.cc sharing/averager.cc edits/edits.cc edits/fingerprints.cc edits/joined_weights.cc runtime/stop_signals.cc
          worker_impl.cc
  PUBLIC gradwire::server gradwire::cuda)

if(GRADWIRE_TORCH)
  add_library(gradwire_torch STATIC
    torch/archive.cc torch/decentralized_optimizer.cc torch/replicas.cc torch/optimizer.cc
    torch/placement.cc torch/rendezvous.cc)
  add_library(gradwire::torch ALIAS gradwire_torch)
  target_link_libraries(gradwire_torch PUBLIC gradwire::worker gradwire::collectives gradwire::libtorch)
endif()
