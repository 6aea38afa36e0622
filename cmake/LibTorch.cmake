# The target gradwire::libtorch, for the build and for find_package(gradwire) alike.

# Makes it from the LibTorch in the folder `root`, and sets GRADWIRE_TORCH_VERSION. It is the
# target `torch` if find_package(Torch) has made that, and otherwise only the CPU libraries: the
# CMake files of a CUDA build insist on the CUDA toolkit, which those do not need.
function(gradwire_add_libtorch root)
  file(STRINGS ${root}/share/cmake/Torch/TorchConfigVersion.cmake line
       REGEX "^set\\(PACKAGE_VERSION ")
  string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${line}")
  set(GRADWIRE_TORCH_VERSION ${version} PARENT_SCOPE)
  if(TARGET gradwire::libtorch)
    return()
  endif()
  add_library(gradwire::libtorch INTERFACE IMPORTED)
  if(TARGET torch)
    target_link_libraries(gradwire::libtorch INTERFACE ${TORCH_LIBRARIES})
  else()
    target_include_directories(gradwire::libtorch INTERFACE
      ${root}/include ${root}/include/torch/csrc/api/include)
    target_link_libraries(gradwire::libtorch INTERFACE
      ${root}/lib/libtorch_cpu.so ${root}/lib/libc10.so)
  endif()
endfunction()

# Takes the LibTorch of an earlier find_package(Torch), or else that in the torch package of
# Python_EXECUTABLE if that is set, or else calls find_package(Torch). Sets GRADWIRE_TORCH_ROOT.
macro(gradwire_find_libtorch)
  if(Python_EXECUTABLE AND NOT TARGET torch)
    execute_process(
      COMMAND ${Python_EXECUTABLE} -c
              "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
      OUTPUT_VARIABLE GRADWIRE_TORCH_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    if(NOT GRADWIRE_TORCH_ROOT)
      message(FATAL_ERROR "GRADWIRE_TORCH needs LibTorch, but ${Python_EXECUTABLE} has no torch "
                          "package. Install it there, or unset Python_EXECUTABLE and put a "
                          "LibTorch folder in CMAKE_PREFIX_PATH.")
    endif()
  else()
    # A CUDA build of Torch takes this for CUDA's standard too, and CMake 3.25 knows no CUDA 20.
    set(gradwire_standard ${CMAKE_CXX_STANDARD})
    set(CMAKE_CXX_STANDARD 17)
    find_package(Torch REQUIRED)
    set(CMAKE_CXX_STANDARD ${gradwire_standard})
    set(GRADWIRE_TORCH_ROOT ${TORCH_INSTALL_PREFIX})
  endif()
  gradwire_add_libtorch(${GRADWIRE_TORCH_ROOT})
endmacro()
