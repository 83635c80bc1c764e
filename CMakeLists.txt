cmake_minimum_required(VERSION 3.20)
project(tokenmill LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR "tokenmill compiles its kernels when it is installed, and found no C++20 "
    "compiler. Install one (on Debian or Ubuntu: apt install g++ python3-dev), or set CXX.")
endif()
enable_language(CXX)

option(TOKENMILL_SELFTEST "Build the kernels' self-test instead of the Python extension" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

# An object library, or the linker would drop the ops, which only register themselves.
file(GLOB sources CONFIGURE_DEPENDS
  csrc/cache/*.cc csrc/executor/*.cc csrc/ops/*.cc csrc/runtime/*.cc csrc/step/*.cc
  csrc/weights/*.cc)
add_library(core OBJECT ${sources} csrc/targets/dispatch.cc csrc/targets/portable.cc)
# Compiled together, the small files take a third of the time. Each target is compiled alone.
set_target_properties(core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 12)
set_source_files_properties(csrc/targets/portable.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(core PUBLIC csrc)
target_link_libraries(core PUBLIC Threads::Threads)
# The same answer needs every rounding to be the one that the source states. These flags
# come after the user's own, and undo any fast-math among them.
target_compile_options(core PUBLIC -fno-fast-math -ffp-contract=off -fno-math-errno)
target_compile_options(core PRIVATE -Wall -Wextra -Wno-psabi)

function(add_target name)
  target_sources(core PRIVATE csrc/targets/${name}.cc)
  set_source_files_properties(csrc/targets/${name}.cc PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  # With loop headers copied, GCC spills the sums of the integer tiles.
  add_target(avx2 -mavx2 -mfma -mf16c $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ch>)
  # GCC 12's own AVX-512 header trips its warnings about uninitialised values.
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c
    -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  add_target(avx512bw ${avx512})
  add_target(avx512 ${avx512} -mavx512vnni)
  add_target(zen5 ${avx512} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_target(neon -march=armv8.2-a+dotprod)
endif()

if(TOKENMILL_SELFTEST)
  add_executable(selftest tests/kernels/selftest.cc)
  target_link_libraries(selftest PRIVATE core)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NOMINSIZE csrc/python/module.cc csrc/python/records.cc)
  target_link_libraries(_native PRIVATE core)
  install(TARGETS _native LIBRARY DESTINATION tokenmill)
endif()
