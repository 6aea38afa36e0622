# The programs of `./dev check aarch64`, which builds this project for each of two processors.
cmake_minimum_required(VERSION 3.25)
project(gradwire_aarch64 LANGUAGES CXX)

set(root ${CMAKE_CURRENT_SOURCE_DIR}/../..)
set(GRADWIRE_PROGRAM OFF)
set(GRADWIRE_CUDA OFF)
add_compile_options(-Werror)
add_subdirectory(${root} gradwire EXCLUDE_FROM_ALL)

include(${root}/cmake/Language.cmake)
find_package(GTest REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(hwy REQUIRED IMPORTED_TARGET libhwy)
include_directories(${root})

list(APPEND simulator auditor.cc process.cc scenario.cc simulation.cc trainer.cc)
list(TRANSFORM simulator PREPEND ../sim/)
add_executable(digests digests.cc ${simulator})
target_link_libraries(digests PRIVATE gradwire::worker GTest::gmock)

add_executable(rank rank.cc)
target_link_libraries(rank PRIVATE gradwire::worker)

file(GLOB_RECURSE tests CONFIGURE_DEPENDS ../compression/*_test.cc)
list(FILTER tests EXCLUDE REGEX "/cuda/[^/]*$")
add_executable(compression_test ../support/main.cc ${tests})
target_link_libraries(compression_test PRIVATE gradwire::compression GTest::gmock PkgConfig::hwy)
