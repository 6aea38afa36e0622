file(GLOB_RECURSE codecs CONFIGURE_DEPENDS codecs/*.cc)
gradwire_component(compression
  SOURCES format/block_codec.cc topk/density.cc topk/top_k_encoder.cc topk/radix_select.cc topk/residual.cc topk/sampling.cc format/update.cc
          simd/kernels.cc simd/codec_kernels.cc ${codecs}
  PUBLIC gradwire::base
  PRIVATE PkgConfig::hwy)
# Each includes itself once for each instruction set.
set_source_files_properties(simd/kernels.cc simd/codec_kernels.cc
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
