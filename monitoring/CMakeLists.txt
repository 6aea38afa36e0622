gradwire_component(monitoring
  SOURCES http_endpoint.cc metrics.cc
  PUBLIC gradwire::schema gradwire::transport
  PRIVATE PkgConfig::prometheus PkgConfig::httplib)
