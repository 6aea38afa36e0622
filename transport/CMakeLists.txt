pkg_check_modules(zmq REQUIRED IMPORTED_TARGET GLOBAL libzmq)
pkg_check_modules(sodium REQUIRED IMPORTED_TARGET libsodium)
find_path(CPPZMQ_INCLUDE_DIR zmq.hpp REQUIRED)

gradwire_component(transport
  SOURCES address.cc dialer.cc listener.cc socket_io.cc token.cc
  PUBLIC gradwire::base
  PRIVATE PkgConfig::zmq PkgConfig::sodium)
target_include_directories(gradwire_transport SYSTEM PRIVATE ${CPPZMQ_INCLUDE_DIR})
