gradwire_component(compression
  SOURCES block_codec.cc density.cc dgc.cc radix_select.cc residual.cc sampling.cc update.cc
          simd/kernels.cc
  PUBLIC gradwire::base
  PRIVATE PkgConfig::hwy)
# It includes itself once for each instruction set.
set_source_files_properties(simd/kernels.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
