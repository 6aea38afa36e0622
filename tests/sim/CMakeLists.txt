add_library(simulator OBJECT auditor.cc process.cc scenario.cc simulation.cc trainer.cc)
target_link_libraries(simulator PUBLIC gradwire::worker)

add_executable(simulate simulate.cc)
target_link_libraries(simulate PRIVATE simulator)

# Copies of some sources, with faults that a test can switch on. They are linked before the
# libraries, and so take the place of the originals.
function(mutate name original mutated)
  set(source ${PROJECT_SOURCE_DIR}/${name})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
  if(NOT DEFINED text_of_${name})
    file(READ ${source} text_of_${name})
  endif()
  string(REPLACE "${original}" "${mutated}" edited "${text_of_${name}}")
  if(edited STREQUAL text_of_${name})
    message(FATAL_ERROR "${name} no longer has '${original}'. Update the mutation.")
  endif()
  set(text_of_${name} "${edited}" PARENT_SCOPE)
  set(mutated_names ${mutated_names} ${name} PARENT_SCOPE)
endfunction()
mutate(ps_server/rounds/job.cc "if (!state_->HasCounted(push))"
       [[if (mutation == "no duplicate check" || !state_->HasCounted(push))]])
mutate(ps_server/shard.cc "Commit(outbox_needs_disk_)"
       [[Commit(outbox_needs_disk_ != (mutation == "reply first"))]])
mutate(ps_worker/sequencer.cc "GRADWIRE_TRY(recipe_->SetStepsAside())"
       [[if (mutation != "sync drops steps") GRADWIRE_TRY(recipe_->SetStepsAside())]])
mutate(ps_worker/sequencer.cc "GRADWIRE_TRY(state_sync_.Fetch(/*holding=*/false))"
       [[if (mutation != "no first weights") GRADWIRE_TRY(state_sync_.Fetch(false))]])
mutate(ps_worker/sequencer.cc "Status Sequencer::CatchUp() {" [[Status Sequencer::CatchUp() {
       if (mutation == "no catching up") return session_.Align(session_.round()), Status();]])

if(NOT GRADWIRE_SANITIZE)
  list(REMOVE_DUPLICATES mutated_names)
  add_library(mutants OBJECT)
  foreach(name IN LISTS mutated_names)
    set(text "${text_of_${name}}")
    file(CONFIGURE OUTPUT mutated/${name} @ONLY CONTENT "#include \"tests/sim/mutant.h\"\n@text@")
    target_sources(mutants PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/mutated/${name})
  endforeach()
  target_compile_options(mutants PRIVATE -O1)
  target_link_libraries(mutants PUBLIC gradwire::worker)
  target_link_options(mutants INTERFACE LINKER:--allow-multiple-definition)
  gradwire_test(mutant_test SOURCES mutant_test.cc LIBRARIES mutants simulator)
endif()
