set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

# Fusing a multiply with an add would make the bits depend on the instruction set.
set(flags -ffp-contract=off -Wall -Wextra -Wpedantic -Wno-missing-field-initializers)
if(CMAKE_UNITY_BUILD AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # This warning is for headers, and takes each source file of a unity build for one.
  list(APPEND flags -Wno-subobject-linkage)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
