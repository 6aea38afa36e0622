execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

if(SKBUILD)
  set(package ${CMAKE_CURRENT_BINARY_DIR})
elseif(GRADWIRE_MODULE_DIR)
  set(package ${GRADWIRE_MODULE_DIR})
else()
  # The module and its stub land beside the package's sources, so that it imports from the checkout.
  set(package ${CMAKE_CURRENT_SOURCE_DIR}/gradwire)
endif()
block()
  set(CMAKE_UNITY_BUILD OFF)  # For nanobind's own sources, which this call adds as a library.
  nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS bindings.cc
                      codec_bindings.cc collective_bindings.cc federation_bindings.cc
                      launch_bindings.cc)
endblock()
set_target_properties(_core PROPERTIES UNITY_BUILD "${CMAKE_UNITY_BUILD}")
target_link_libraries(_core PRIVATE gradwire::worker gradwire::collectives)
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
nanobind_add_stub(core_stub MODULE _core OUTPUT ${package}/_core.pyi PYTHON_PATH ${package}
                  DEPENDS _core)

# The keywords that take one number, flag or string. options.py types the others.
set(table ${PROJECT_SOURCE_DIR}/schema/options.inc)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${table})
set(row "\nGRADWIRE_OPTION\\(([a-z0-9_]+),[ \n]+(std::optional<)?(std::)?(bool|double|int|str)")
file(READ ${table} text)
string(REGEX MATCHALL ${row} keys "${text}")
list(FILTER keys EXCLUDE REGEX "\\((servers|token_file|pace),")
list(TRANSFORM keys REPLACE ${row} "    \\1: \\4 | None\n")
string(REPLACE ": double" ": float" keys ${keys})
file(CONFIGURE OUTPUT ${package}/_plain_options.py CONTENT "# Generated from schema/options.inc.
from typing import TypedDict\n\n\nclass PlainOptions(TypedDict, total=False):\n${keys}")
