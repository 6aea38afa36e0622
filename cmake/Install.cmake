# The install components: program, worker and torch; and python, in a wheel.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

if(SKBUILD)
  install(TARGETS _core DESTINATION gradwire COMPONENT python)
  install(FILES $<TARGET_FILE_DIR:_core>/_core.pyi $<TARGET_FILE_DIR:_core>/_plain_options.py
          DESTINATION gradwire COMPONENT python)
  if(GRADWIRE_PROGRAM)
    install(TARGETS gradwire DESTINATION gradwire/bin COMPONENT program)
    install(PROGRAMS python/launcher.py DESTINATION ${SKBUILD_SCRIPTS_DIR} RENAME gradwire
            COMPONENT program)
  endif()
  return()
endif()

if(GRADWIRE_PROGRAM)
  install(TARGETS gradwire COMPONENT program)
endif()

set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/gradwire)

function(gradwire_install_library component)
  cmake_parse_arguments(ARG "" "" "LIBRARIES;HEADERS" ${ARGN})
  foreach(name IN LISTS ARG_LIBRARIES)
    set_target_properties(gradwire_${name} PROPERTIES EXPORT_NAME ${name})
    install(TARGETS gradwire_${name} EXPORT ${component}-targets COMPONENT ${component}
            INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  endforeach()
  install(EXPORT ${component}-targets NAMESPACE gradwire:: DESTINATION ${config_dir}
          COMPONENT ${component})
  foreach(header IN LISTS ARG_HEADERS)
    cmake_path(GET header PARENT_PATH folder)
    install(FILES ${header} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/gradwire/${folder}
            COMPONENT ${component})
  endforeach()
endfunction()

# These headers are the whole C++ interface, and include no other header of ours. The libraries
# beneath the worker are there only to be linked.
gradwire_install_library(worker
  LIBRARIES worker server collectives transport schema cuda compression base
  HEADERS base/status.h ps_worker/options.h ps_worker/types.h ps_worker/worker.h schema/extras.h
          schema/options.inc schema/row_moments.h schema/stretch.h ps_worker/federated/federation.h
          collectives/all_reduce.h collectives/averaging.h collectives/decentralized.h
          collectives/peer_group.h collectives/topology.h)
install(FILES ${GRADWIRE_GENERATED_DIR}/gradwire/base/version.h
        DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/gradwire/base COMPONENT worker)
if(GRADWIRE_TORCH)
  gradwire_install_library(torch LIBRARIES torch
    HEADERS ps_worker/torch/decentralized_optimizer.h ps_worker/torch/optimizer.h)
  install(FILES cmake/LibTorch.cmake DESTINATION ${config_dir} COMPONENT torch)
endif()

configure_file(cmake/gradwireConfig.cmake.in package/gradwireConfig.cmake @ONLY)
write_basic_package_version_file(package/gradwireConfigVersion.cmake
                                 COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/package/gradwireConfig.cmake
              ${PROJECT_BINARY_DIR}/package/gradwireConfigVersion.cmake
              cmake/WorkerLibraries.cmake
        DESTINATION ${config_dir} COMPONENT worker)
