set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS live_page.html)
file(READ live_page.html live_page)
configure_file(live_page.h.in ${GRADWIRE_GENERATED_DIR}/gradwire/monitoring/live_page.h @ONLY)

gradwire_component(monitoring
  SOURCES http_endpoint.cc metrics.cc timeline.cc
  PUBLIC gradwire::schema gradwire::transport
  PRIVATE PkgConfig::prometheus PkgConfig::httplib nlohmann_json::nlohmann_json)
