# The kernels' test and benchmark. This folder is also a project of its own, which needs only a C++
# compiler and nvcc: bench/gpu.py builds and runs it.
cmake_minimum_required(VERSION 3.25)
cmake_path(SET root NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../..)

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  project(gradwire_gpu LANGUAGES CXX)
  include(${root}/cmake/Language.cmake)
  include(${root}/cmake/Cuda.cmake)
  include(${root}/cmake/Component.cmake)
  foreach(folder base compression)
    file(CREATE_LINK ${root}/${folder} ${GRADWIRE_INCLUDE_DIR}/gradwire/${folder} SYMBOLIC)
  endforeach()
  add_subdirectory(${root}/compression/cuda cuda)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endif()

add_executable(gpu_check gpu_check.cc ${root}/compression/topk/density.cc)
target_link_libraries(gpu_check PRIVATE gradwire::cuda)
