# A project of its own that uses an installed gradwire. tests/python/test_cmake.py builds it.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

option(FIND_TORCH "Call find_package(Torch) first, as a trainer that uses CUDA would" OFF)
set(COMPONENTS "" CACHE STRING "The components to insist on")

if(FIND_TORCH)
  find_package(Torch REQUIRED)
endif()
find_package(gradwire REQUIRED ${COMPONENTS})

add_executable(with_worker with_worker.cc)
target_link_libraries(with_worker PRIVATE gradwire::worker)

add_executable(with_collectives with_collectives.cc)
target_link_libraries(with_collectives PRIVATE gradwire::collectives)

if(TARGET gradwire::torch)
  add_executable(with_torch with_torch.cc)
  target_link_libraries(with_torch PRIVATE gradwire::torch)
endif()
