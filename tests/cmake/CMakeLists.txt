cmake_minimum_required(VERSION 3.19)
project(digits C)

get_filename_component(root "${CMAKE_CURRENT_SOURCE_DIR}/../.." ABSOLUTE)
include(FetchContent)
FetchContent_Declare(mxpred SOURCE_DIR "${root}")
FetchContent_MakeAvailable(mxpred)

foreach(kind mxpred static)
  add_executable(digits-${kind} "${root}/c_examples/digits.c")
  target_link_libraries(digits-${kind} PRIVATE mxpred::${kind})
endforeach()

# The whole of the other library, so that each of its symbols meets ours.
target_link_libraries(digits-static PRIVATE -Wl,--whole-archive "${OTHER_RUST_LIBRARY}" -Wl,--no-whole-archive)
