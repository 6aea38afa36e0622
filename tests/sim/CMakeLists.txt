add_library(simulator OBJECT auditor.cc process.cc scenario.cc simulation.cc trainer.cc)
target_link_libraries(simulator PUBLIC gradwire::worker)

add_executable(simulate simulate.cc)
target_link_libraries(simulate PRIVATE simulator)

# A copy of ps_server with two faults that a test can switch on.
get_target_property(sources gradwire_server SOURCES)
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/ps_server/)
function(mutate name original mutated)
  set(source ${PROJECT_SOURCE_DIR}/ps_server/${name})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
  file(READ ${source} text)
  string(REPLACE "${original}" "${mutated}" edited "${text}")
  if(edited STREQUAL text)
    message(FATAL_ERROR "${name} no longer has '${original}'. Update the mutation.")
  endif()
  file(CONFIGURE OUTPUT mutated/${name} @ONLY CONTENT "#include \"tests/sim/mutant.h\"\n@edited@")
  list(REMOVE_ITEM sources ${source})
  set(sources ${sources} ${CMAKE_CURRENT_BINARY_DIR}/mutated/${name} PARENT_SCOPE)
endfunction()
mutate(rounds/job.cc "if (!state_->HasCounted(push))"
       "if (mutation == \"no duplicate check\" || !state_->HasCounted(push))")
mutate(shard.cc "Commit(outbox_needs_disk_)"
       "Commit(outbox_needs_disk_ != (mutation == \"reply first\"))")
add_library(mutant_server OBJECT ${sources})
target_link_libraries(mutant_server PUBLIC gradwire::schema gradwire::transport)

if(NOT GRADWIRE_SANITIZE)
  gradwire_test(mutant_test SOURCES mutant_test.cc LIBRARIES mutant_server simulator)
else()
  set_target_properties(mutant_server PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
