# The kernels and their drivers.
gradwire_component(cuda
  SOURCES bucket_coder.cc emulator.cc encoder.cc local_passes.cc memory.cc patcher.cc self_check.cc
          top_k.cc
  PUBLIC gradwire::compression)

if(GRADWIRE_CUDA)
  target_sources(gradwire_cuda PRIVATE gpu.cu)
  set_target_properties(gradwire_cuda PROPERTIES CUDA_RUNTIME_LIBRARY None)
  # A fused multiply-add would give other bits than the CPU's. Warning 2810 takes assigning a
  # Status for dropping one.
  set_source_files_properties(gpu.cu PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
    COMPILE_OPTIONS "--fmad=false;--expt-relaxed-constexpr;--diag-suppress=2810;--threads=0;-Wno-deprecated-gpu-targets")
  target_link_libraries(gradwire_cuda PRIVATE CUDA::cudart_static)
else()
  target_sources(gradwire_cuda PRIVATE no_gpu.cc)
endif()
