# Builds the library with cargo, for FetchContent and add_subdirectory. Defines mxpred::mxpred, the shared library, and
# mxpred::static. docs/installing.md describes the options.
cmake_minimum_required(VERSION 3.19)
project(mxpred LANGUAGES C)

include(packaging/rust-target.cmake)
set(MXPRED_RUST_TARGET "" CACHE STRING "Rust's name for the target, if it does not follow from the toolchain")
set(MXPRED_FEATURES "cuda,onnx,quantized" CACHE STRING "Cargo features, separated by commas")
set(MXPRED_PROFILE "release" CACHE STRING "The Cargo profile: release, compact or dev")
find_program(MXPRED_CARGO cargo HINTS "$ENV{HOME}/.cargo/bin" NO_CMAKE_FIND_ROOT_PATH REQUIRED)

set(target "${MXPRED_RUST_TARGET}")
if(NOT target)
  mxpred_rust_target(target)
endif()
string(REGEX REPLACE "^dev$" "debug" profile_folder "${MXPRED_PROFILE}")
set(built "${CMAKE_CURRENT_BINARY_DIR}/cargo/${target}/${profile_folder}")

set(link_arguments "")
set(import_library "")
set(system_libraries "")
set(static_input "${built}/libmxpred.a")
set(static "${static_input}")
if(WIN32)
  set(shared "${built}/mxpred.dll")
  set(import_library "${built}/libmxpred.dll.a")
  set(system_libraries ws2_32 userenv ntdll)
  if(MSVC)
    set(import_library "${built}/mxpred.dll.lib")
    set(static_input "${built}/mxpred.lib")
    set(static "${static_input}")
  endif()
elseif(APPLE)
  set(shared "${built}/libmxpred.dylib")
  set(soname "@rpath/libmxpred.dylib")
  set(link_arguments "-Clink-arg=-Wl,-install_name,${soname}")
else()
  find_package(Threads REQUIRED)
  set(shared "${built}/libmxpred.so")
  set(soname libmxpred.so)
  set(link_arguments "-Clink-arg=-Wl,-soname,${soname}")
  set(system_libraries ${CMAKE_THREAD_LIBS_INIT} ${CMAKE_DL_LIBS} m)
  if(CMAKE_HOST_UNIX)
    set(static "${CMAKE_CURRENT_BINARY_DIR}/libmxpred.a")
  endif()
endif()

set(compiler "${CMAKE_C_COMPILER}")
if(CMAKE_CROSSCOMPILING AND NOT MSVC)
  list(APPEND link_arguments "-Clinker=${CMAKE_C_COMPILER}")
  if(CMAKE_C_COMPILER_TARGET)
    list(APPEND link_arguments "-Clink-arg=--target=${CMAKE_C_COMPILER_TARGET}")
    string(APPEND compiler " --target=${CMAKE_C_COMPILER_TARGET}")
  endif()
  if(CMAKE_SYSROOT)
    list(APPEND link_arguments "-Clink-arg=--sysroot=${CMAKE_SYSROOT}")
  endif()
endif()

# Cargo knows what is out of date, so it runs with every build.
add_custom_target(mxpred-cargo
  COMMAND "${MXPRED_CARGO}" rustc --locked --lib --crate-type cdylib,staticlib --profile "${MXPRED_PROFILE}"
    --no-default-features "--features=${MXPRED_FEATURES}" --target "${target}"
    --target-dir "${CMAKE_CURRENT_BINARY_DIR}/cargo" -- ${link_arguments}
  BYPRODUCTS "${shared}" "${static_input}" ${import_library}
  WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
  USES_TERMINAL VERBATIM)

if(NOT static STREQUAL static_input)
  add_custom_command(OUTPUT "${static}"
    COMMAND "${CMAKE_COMMAND}" -E env "CC=${compiler}" "NM=${CMAKE_NM}" "OBJCOPY=${CMAKE_OBJCOPY}" "AR=${CMAKE_AR}"
      "${CMAKE_CURRENT_SOURCE_DIR}/packaging/hide-symbols.sh" "${static_input}" "${static}"
    DEPENDS "${static_input}"
    VERBATIM)
endif()
add_custom_target(mxpred-static DEPENDS "${static}")
add_dependencies(mxpred-static mxpred-cargo)

add_library(mxpred::mxpred SHARED IMPORTED GLOBAL)
add_dependencies(mxpred::mxpred mxpred-cargo)
set_target_properties(mxpred::mxpred PROPERTIES
  IMPORTED_LOCATION "${shared}"
  IMPORTED_IMPLIB "${import_library}"
  IMPORTED_SONAME "${soname}"
  INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_SOURCE_DIR}/include")

add_library(mxpred::static STATIC IMPORTED GLOBAL)
add_dependencies(mxpred::static mxpred-static)
set_target_properties(mxpred::static PROPERTIES
  IMPORTED_LOCATION "${static}"
  INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_SOURCE_DIR}/include"
  INTERFACE_LINK_LIBRARIES "${system_libraries}")
