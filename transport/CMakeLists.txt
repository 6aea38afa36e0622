gradwire_component(transport
  SOURCES address.cc congestion.cc connections.cc curve_server.cc dialer.cc fork_shield.cc greeting.cc
          listener.cc offer.cc socket_io.cc tcp_watch.cc token.cc zmtp_session.cc
  PUBLIC gradwire::base
  PRIVATE PkgConfig::zmq PkgConfig::sodium)
target_include_directories(gradwire_transport SYSTEM PRIVATE ${CPPZMQ_INCLUDE_DIR})
