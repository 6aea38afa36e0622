# One libFuzzer program for all targets; GRADWIRE_FUZZ_TARGET picks one.
add_executable(fuzz peers.cc targets.cc ${PROJECT_SOURCE_DIR}/cli/safetensors.cc)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/cli ${GRADWIRE_INCLUDE_DIR}/gradwire/cli SYMBOLIC)
target_include_directories(fuzz PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(fuzz PRIVATE gradwire::worker gradwire::collectives nlohmann_json::nlohmann_json)
target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
set_target_properties(fuzz PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
