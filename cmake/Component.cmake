# Headers are included as "gradwire/<folder>/<file>.h". Links in the build tree give the source
# folders that prefix.
set(GRADWIRE_INCLUDE_DIR ${PROJECT_BINARY_DIR}/include)
set(GRADWIRE_GENERATED_DIR ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${GRADWIRE_INCLUDE_DIR}/gradwire ${GRADWIRE_GENERATED_DIR})

# Makes the current folder the library gradwire::<name>.
function(gradwire_component name)
  cmake_parse_arguments(ARG "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  cmake_path(GET CMAKE_CURRENT_SOURCE_DIR FILENAME folder)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${GRADWIRE_INCLUDE_DIR}/gradwire/${folder} SYMBOLIC)
  add_library(gradwire_${name} STATIC ${ARG_SOURCES})
  add_library(gradwire::${name} ALIAS gradwire_${name})
  target_compile_features(gradwire_${name} PUBLIC cxx_std_20)
  target_include_directories(gradwire_${name} PUBLIC $<BUILD_INTERFACE:${GRADWIRE_INCLUDE_DIR}>)
  target_include_directories(gradwire_${name} SYSTEM PUBLIC
    $<BUILD_INTERFACE:${GRADWIRE_GENERATED_DIR}>)
  # It is all headers, so users of the installed libraries need not have it.
  list(TRANSFORM ARG_PRIVATE REPLACE "^nlohmann_json::.*" "$<BUILD_INTERFACE:\\0>")
  target_link_libraries(gradwire_${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
endfunction()
