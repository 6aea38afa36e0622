gradwire_component(storage
  SOURCES database.cc rocks_files.cc rocks_store.cc room.cc seal_file.cc
  PUBLIC gradwire::server
  PRIVATE ${rocksdb_LINK_LIBRARIES})
# Without the flags of its pkg-config file, which would lower the C++ standard.
target_include_directories(gradwire_storage SYSTEM PRIVATE ${rocksdb_INCLUDE_DIRS})
