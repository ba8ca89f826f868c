cmake_minimum_required(VERSION 3.21...4.0)
project(tokenfeed LANGUAGES CXX)

option(TOKENFEED_WERROR "Treat compiler warnings as errors" OFF)
option(TOKENFEED_CUDA "Build the CUDA kernel if nvcc is found" ON)
set(TOKENFEED_PROGRAM "" CACHE STRING "A program of tests/native to build")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(cxx_options -Wall -Wextra -Wconversion -Wshadow $<$<BOOL:${TOKENFEED_WERROR}>:-Werror>)
list(APPEND cxx_options -ffp-contract=off) # Megatron's blend depends on how each product is rounded.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${cxx_options}>")

find_package(Threads REQUIRED)

# Everything but the bindings, so that it also builds without Python.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS csrc/*.cpp)
list(FILTER core_sources EXCLUDE REGEX "/csrc/bindings/")
# Not a static library, from which the linker would drop the parsers, as nothing names them.
add_library(tokenfeed_core OBJECT ${core_sources})
target_include_directories(tokenfeed_core PUBLIC csrc)
target_link_libraries(tokenfeed_core PUBLIC Threads::Threads)

# Each folder is compiled as one file, which halves the time. So its files' private names must
# differ. The parsers in formats/ all use the same names, and are compiled one by one.
set_target_properties(tokenfeed_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(source ${core_sources})
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(GET folder FILENAME folder)
  if(NOT folder STREQUAL formats)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
  endif()
endforeach()
target_precompile_headers(tokenfeed_core PRIVATE <algorithm> <functional> <memory> <optional> <span>
                          <stdexcept> <string> <vector>)

if(TOKENFEED_PROGRAM)
  add_executable(${TOKENFEED_PROGRAM} tests/native/${TOKENFEED_PROGRAM}.cpp)
  target_link_libraries(${TOKENFEED_PROGRAM} PRIVATE tokenfeed_core ${TOKENFEED_LINK_FLAGS})
endif()

if(SKBUILD)
  set(PYBIND11_FINDPYTHON ON)
  find_package(pybind11 CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
  pybind11_add_module(_core NO_EXTRAS ${binding_sources})
  target_link_libraries(_core PRIVATE tokenfeed_core)
  # Most of their compile time is pybind11's.
  set_target_properties(_core PROPERTIES UNITY_BUILD ON)
  target_compile_options(_core PRIVATE $<$<CONFIG:Release>:-O2>)
  install(TARGETS _core DESTINATION tokenfeed)

  if(TOKENFEED_CUDA)
    include(cmake/nvcc.cmake)
  endif()
  if(can_build_kernel)
    enable_language(CUDA)
    pybind11_add_module(_cuda NO_EXTRAS csrc/bindings/cuda/module.cpp csrc/cuda/kernel.cu)
    target_include_directories(_cuda PRIVATE csrc)
    set_target_properties(_cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
    install(TARGETS _cuda DESTINATION tokenfeed)
  endif()
endif()
