configure_file(version.h.in ${GRADWIRE_GENERATED_DIR}/gradwire/base/version.h)

gradwire_component(base
  SOURCES files.cc hash.cc launch.cc log.cc machine.cc status.cc text.cc thread_pool.cc
  PUBLIC Threads::Threads
  PRIVATE nlohmann_json::nlohmann_json spdlog::spdlog PkgConfig::xxhash)
