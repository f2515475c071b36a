cmake_minimum_required(VERSION 3.18)
project(padless LANGUAGES CXX)

option(PADLESS_WERROR "Treat compiler warnings as errors" OFF)
option(PADLESS_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP)
if(NOT OpenMP_CXX_FOUND)
  message(WARNING "OpenMP was not found: padless's CPU kernels will use one thread.")
endif()

find_program(CCACHE ccache)
if(CCACHE AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  # Without this setting, ccache stores nothing that uses a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER
      ${CMAKE_COMMAND} -E env CCACHE_SLOPPINESS=pch_defines,time_macros ${CCACHE})
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cpp)
# The loop that sums a short bag ran 1.5x slower or faster with where the linker happened to put it.
# These files unroll by hand what matters, and -O3 only makes them slower to compile.
set(row_sums_options -falign-functions=64)
if(NOT PADLESS_SANITIZE)
  list(APPEND row_sums_options -O2 -ftree-vectorize)
endif()
set_source_files_properties(csrc/tables/lookup.cpp csrc/tables/int8_lookup.cpp
                            PROPERTIES COMPILE_OPTIONS "${row_sums_options}")
set_source_files_properties(csrc/tables/groups.cpp PROPERTIES COMPILE_OPTIONS -falign-functions=64)

# Each instruction set gets an extension module of its own. Nothing is linked across them, so
# the linker cannot hand an older CPU the AVX-512 copy of an inline function.
function(add_build name)
  nanobind_add_module(${name} NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
  target_compile_definitions(${name} PRIVATE PADLESS_BUILD=${name})
  target_include_directories(${name} PRIVATE csrc)
  target_precompile_headers(${name} PRIVATE csrc/core/array.h csrc/core/parallel.h)
  target_compile_options(${name} PRIVATE ${ARGN} -ffp-contract=fast -fno-math-errno
                         -Wall -Wextra -Wno-psabi $<$<BOOL:${PADLESS_WERROR}>:-Werror>)
  if(PADLESS_SANITIZE)
    set(sanitize -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
    target_compile_options(${name} PRIVATE ${sanitize} -O0 -g1)
    target_compile_definitions(${name} PRIVATE _GLIBCXX_ASSERTIONS)
    target_link_options(${name} PRIVATE ${sanitize})
  endif()
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${name} PRIVATE OpenMP::OpenMP_CXX)
  endif()
  install(TARGETS ${name} LIBRARY DESTINATION padless/_native)
endfunction()

add_build(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # `builds` in csrc/module.cpp asks the CPU for these same features.
  set(avx2_flags -mavx2 -mfma -mf16c)
  add_build(avx2 ${avx2_flags})
  add_build(avx512 ${avx2_flags} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
endif()
