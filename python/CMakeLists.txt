find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# Both land beside the package's sources, so that it imports from the checkout.
set(package ${CMAKE_CURRENT_SOURCE_DIR}/gradwire)
nanobind_add_module(_core NB_SUPPRESS_WARNINGS bindings.cc)
target_link_libraries(_core PRIVATE gradwire::worker)
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD OFF)
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
nanobind_add_stub(core_stub MODULE _core OUTPUT ${package}/_core.pyi PYTHON_PATH ${package}
                  DEPENDS _core)
