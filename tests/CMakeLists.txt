find_package(GTest REQUIRED)
include(GoogleTest)
include_directories(${PROJECT_SOURCE_DIR})

add_library(test_main OBJECT support/main.cc)
target_link_libraries(test_main PUBLIC gradwire::base GTest::gmock)

add_library(jitter MODULE EXCLUDE_FROM_ALL support/jitter.cc)
set_target_properties(jitter PROPERTIES CXX_VISIBILITY_PRESET default)

function(gradwire_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE test_main ${ARG_LIBRARIES})
  target_compile_options(${name} PRIVATE -O1)  # Quicker to compile, and the tests are not the load.
  target_compile_definitions(${name} PRIVATE TESTS_DIR="${PROJECT_SOURCE_DIR}/tests")
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 PROPERTIES TIMEOUT 600)
endfunction()

# The programs are few because each one pays for the same headers again.
gradwire_test(compression_test
  SOURCES compression/block_codec_test.cc compression/dgc_test.cc compression/kernels_test.cc
          compression/residual_test.cc compression/schedule_test.cc
          compression/codecs/block_format_test.cc compression/codecs/every_codec_test.cc
          compression/codecs/examples_test.cc compression/codecs/method_test.cc
          compression/cuda/encoders_test.cc compression/cuda/self_check_test.cc
  LIBRARIES gradwire::compression gradwire::cuda PkgConfig::hwy)
gradwire_test(protocol_test
  SOURCES base/machine_test.cc monitoring/timeline_test.cc
          federated/rounds_test.cc federated/storm_test.cc federated/world.cc
          ps_server/buffer_averager_test.cc ps_server/rounds_test.cc ps_server/store_test.cc
          ps_worker/rpc_client_test.cc ps_worker/device_test.cc ps_worker/worker_test.cc
          ps_worker/feedback_test.cc ps_worker/slow_link_test.cc
          schema/fixture_test.cc schema/layout_test.cc schema/message_test.cc
          schema/guard_test.cc schema/moments_test.cc
          sim/sim_test.cc transport/address_test.cc transport/door_test.cc
          storage/power_cut_test.cc transport/bounds_test.cc
  LIBRARIES simulator gradwire::worker gradwire::storage gradwire::monitoring
            nlohmann_json::nlohmann_json PkgConfig::zmq)
gradwire_test(collectives_test
  SOURCES collectives/all_reduce_test.cc collectives/averaging_test.cc collectives/faults_test.cc
          collectives/processes_test.cc collectives/topology_test.cc collectives/training_test.cc
          collectives/world.cc
  LIBRARIES gradwire::collectives)
if(GRADWIRE_TORCH)
  gradwire_test(torch_test SOURCES ps_worker/torch_test.cc LIBRARIES gradwire::torch)
endif()
add_subdirectory(sim)
