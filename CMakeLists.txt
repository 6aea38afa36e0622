cmake_minimum_required(VERSION 3.25)

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  # Users get the code that is tested and measured, not CMake's default of -O0 or -O3.
  set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG" CACHE STRING "Flags of a Release build")
  if(NOT GRADWIRE_SANITIZE AND NOT DEFINED ENV{CMAKE_BUILD_TYPE})
    set(CMAKE_BUILD_TYPE Release CACHE STRING "The type of build")
  endif()
else()
  # A newer compiler's warnings about this code must not fail the project that contains it.
  set(CMAKE_COMPILE_WARNING_AS_ERROR OFF)
endif()

# The program, the Python package and the CMake package all take their version from here.
project(gradwire VERSION 0.1.0 LANGUAGES CXX)

option(GRADWIRE_PROGRAM "Build the gradwire program, which needs RocksDB" ON)
option(GRADWIRE_TORCH "Build gradwire::torch, which needs LibTorch" OFF)
option(GRADWIRE_PYTHON "Build the Python module, which needs nanobind" OFF)
option(GRADWIRE_TESTS "Build the tests, examples and benchmarks" OFF)
option(GRADWIRE_FUZZ "Build the fuzz targets, which needs Clang" OFF)
option(GRADWIRE_INSTALL "Give cmake --install something to do" ${PROJECT_IS_TOP_LEVEL})
set(GRADWIRE_SANITIZE "" CACHE STRING "What to pass to -fsanitize=")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

# Fusing a multiply with an add would make the bits depend on the instruction set.
add_compile_options(-ffp-contract=off -Wall -Wextra -Wpedantic -Wno-missing-field-initializers)
if(CMAKE_UNITY_BUILD AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # This warning is for headers, and takes each source file of a unity build for one.
  add_compile_options(-Wno-subobject-linkage)
endif()
if(GRADWIRE_SANITIZE)
  add_compile_options(-fsanitize=${GRADWIRE_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${GRADWIRE_SANITIZE})
endif()
if(GRADWIRE_FUZZ)
  # Clang 14 cannot compile coroutines with the function sanitizer.
  add_compile_options(-fsanitize=fuzzer-no-link -fno-sanitize=function)
endif()

include(cmake/Dependencies.cmake)
include(cmake/Component.cmake)

# Each depends only on those above it.
add_subdirectory(base)
add_subdirectory(compression)
add_subdirectory(schema)
add_subdirectory(transport)
add_subdirectory(collectives)
add_subdirectory(ps_server)
add_subdirectory(ps_worker)
if(GRADWIRE_PROGRAM)
  add_subdirectory(monitoring)
  add_subdirectory(storage)
  add_subdirectory(cli)
endif()
if(GRADWIRE_PYTHON)
  add_subdirectory(python)
endif()
if(GRADWIRE_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(examples)
  add_subdirectory(bench)
endif()
if(GRADWIRE_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
if(GRADWIRE_INSTALL)
  include(cmake/Install.cmake)
endif()
