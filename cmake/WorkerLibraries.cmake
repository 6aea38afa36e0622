# Finds what gradwire::worker links, for the build and for find_package(gradwire) alike. Nothing
# fails here: gradwire_missing collects the Debian packages of whatever is not found.
set(gradwire_missing "")

macro(gradwire_need found debian_package)
  if(NOT ${found})
    list(APPEND gradwire_missing ${debian_package})
  endif()
endmacro()

macro(gradwire_find_package name debian_package)
  find_package(${name} QUIET)
  gradwire_need(${name}_FOUND ${debian_package})
endmacro()

# Makes the target PkgConfig::<name>.
macro(gradwire_find_module name module debian_package)
  if(PkgConfig_FOUND)
    pkg_check_modules(${name} QUIET IMPORTED_TARGET ${module})
    gradwire_need(${name}_FOUND ${debian_package})
  endif()
endmacro()

function(gradwire_describe_missing result)
  list(JOIN gradwire_missing " " packages)
  # CMake does not wrap an indented line.
  set(${result} "gradwire needs packages that were not found. On Debian or Ubuntu, run:
  apt-get install ${packages}" PARENT_SCOPE)
endfunction()

gradwire_find_package(Threads libc6-dev)
gradwire_find_package(PkgConfig pkgconf)
gradwire_find_package(spdlog libspdlog-dev)
gradwire_find_module(hwy libhwy libhwy-dev)
gradwire_find_module(sodium libsodium libsodium-dev)
gradwire_find_module(xxhash libxxhash libxxhash-dev)
gradwire_find_module(zmq libzmq libzmq3-dev)
