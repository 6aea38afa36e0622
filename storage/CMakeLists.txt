gradwire_component(storage
  SOURCES rocks_store.cc seal_file.cc
  PUBLIC gradwire::server
  PRIVATE ${rocksdb_LINK_LIBRARIES})
# Without the flags of its pkg-config file, which would lower the C++ standard.
target_include_directories(gradwire_storage SYSTEM PRIVATE ${rocksdb_INCLUDE_DIRS})
