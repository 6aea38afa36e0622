gradwire_component(commands
  SOURCES backup.cc connect.cc controls.cc delete.cc doctor.cc export.cc fleet_job.cc
          fresh_deposit.cc host.cc import.cc reshard.cc restore.cc safetensors.cc serve.cc
          status.cc stores.cc token.cc
  PUBLIC gradwire::worker gradwire::monitoring gradwire::storage
  PRIVATE nlohmann_json::nlohmann_json)

add_executable(gradwire main.cc)
target_link_libraries(gradwire PRIVATE gradwire::commands CLI11::CLI11)
set_target_properties(gradwire PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
