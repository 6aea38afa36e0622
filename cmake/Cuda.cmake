# Turns CUDA on if there is an nvcc that can compile the kernels, unless GRADWIRE_CUDA says.
if(NOT DEFINED GRADWIRE_CUDA)
  find_package(CUDAToolkit 12 QUIET)
  if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
    set(GRADWIRE_CUDA ON CACHE BOOL "Build the GPU kernels, which needs CUDA 12 or later")
  else()
    set(GRADWIRE_CUDA OFF)
    message(NOTICE "gradwire: there is no nvcc 12 or later, so this build has no GPU kernels")
  endif()
endif()

if(GRADWIRE_CUDA)
  # find_package(Torch) discards CMAKE_CUDA_ARCHITECTURES and adds flags for a list of its own,
  # which may name GPUs that this nvcc no longer knows.
  if(TARGET torch_cuda)
    string(REGEX REPLACE "-gencode +[^ ]+" "" CMAKE_CUDA_FLAGS "${CMAKE_CUDA_FLAGS}")
  endif()
  if(TARGET torch_cuda OR NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    if(DEFINED ENV{CUDAARCHS})
      set(CMAKE_CUDA_ARCHITECTURES $ENV{CUDAARCHS})
    else()
      set(CMAKE_CUDA_ARCHITECTURES 80-real 90)  # The last also as PTX, for later GPUs.
    endif()
  endif()
  find_package(CUDAToolkit 12 REQUIRED)
  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  enable_language(CUDA)
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_EXTENSIONS OFF)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # CMake knows this only from 3.25.2 on.
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
endif()
