# Finds all that the chosen options need, and names everything that is missing in one error.
include(${CMAKE_CURRENT_LIST_DIR}/WorkerLibraries.cmake)

gradwire_find_package(nlohmann_json nlohmann-json3-dev)
find_path(CPPZMQ_INCLUDE_DIR zmq.hpp)
gradwire_need(CPPZMQ_INCLUDE_DIR cppzmq-dev)
find_path(FLATBUFFERS_INCLUDE_DIR flatbuffers/flatbuffers.h)
gradwire_need(FLATBUFFERS_INCLUDE_DIR libflatbuffers-dev)
find_program(FLATC flatc)
gradwire_need(FLATC flatbuffers-compiler)

if(GRADWIRE_PROGRAM)
  gradwire_find_package(CLI11 libcli11-dev)
  gradwire_find_module(httplib cpp-httplib libcpp-httplib-dev)
  gradwire_find_module(prometheus prometheus-cpp-core prometheus-cpp-dev)
  gradwire_find_module(rocksdb rocksdb librocksdb-dev)
endif()

if(GRADWIRE_TORCH)
  include(${CMAKE_CURRENT_LIST_DIR}/LibTorch.cmake)
  gradwire_find_libtorch()
endif()

if(GRADWIRE_PYTHON)
  find_package(Python 3.11 COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  gradwire_need(Python_FOUND python3-dev)
endif()

if(gradwire_missing)
  gradwire_describe_missing(remedy)
  message(FATAL_ERROR "${remedy}")
endif()
