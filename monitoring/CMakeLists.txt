pkg_check_modules(prometheus REQUIRED IMPORTED_TARGET prometheus-cpp-core)
pkg_check_modules(httplib REQUIRED IMPORTED_TARGET cpp-httplib)

gradwire_component(monitoring
  SOURCES http_endpoint.cc metrics.cc
  PUBLIC gradwire::schema gradwire::transport
  PRIVATE PkgConfig::prometheus PkgConfig::httplib)
