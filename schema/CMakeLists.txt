set(schemas job.fbs message.fbs record.fbs shelf.fbs)
set(output ${GRADWIRE_GENERATED_DIR}/gradwire/schema)
list(TRANSFORM schemas REPLACE "(.*)\\.fbs" "${output}/\\1_generated.h" OUTPUT_VARIABLE headers)
add_custom_command(
  OUTPUT ${headers}
  COMMAND ${FLATC} --cpp --scoped-enums --gen-object-api -o ${output} ${schemas}
  DEPENDS ${schemas}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})

gradwire_component(schema
  SOURCES ${headers} extras.cc guard.cc hyper.cc layout.cc message.cc model.cc pages.cc round_plan.cc settings.cc status_report.cc
          buffers.cc codec_settings.cc moments.cc parts.cc stub.cc
  PUBLIC gradwire::compression
  PRIVATE nlohmann_json::nlohmann_json)
target_include_directories(gradwire_schema SYSTEM PUBLIC
  $<BUILD_INTERFACE:${FLATBUFFERS_INCLUDE_DIR}>)
