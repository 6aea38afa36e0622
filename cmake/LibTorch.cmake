# Sets GRADWIRE_TORCH_LIBRARIES: to the LibTorch in the torch package of Python_EXECUTABLE if that
# is given, and otherwise to the one that find_package(Torch) finds.
if(NOT Python_EXECUTABLE)
  find_package(Torch REQUIRED)
  set(GRADWIRE_TORCH_LIBRARIES ${TORCH_LIBRARIES})
  return()
endif()

# The package's own CMake files insist on the CUDA toolkit, which its CPU library does not need.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
add_library(gradwire_libtorch INTERFACE)
target_include_directories(gradwire_libtorch SYSTEM INTERFACE
  ${torch_root}/include ${torch_root}/include/torch/csrc/api/include)
target_link_libraries(gradwire_libtorch INTERFACE
  ${torch_root}/lib/libtorch_cpu.so ${torch_root}/lib/libc10.so)
set(GRADWIRE_TORCH_LIBRARIES gradwire_libtorch)
