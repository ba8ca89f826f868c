cmake_minimum_required(VERSION 3.21...4.0)
project(tokenfeed LANGUAGES CXX)

option(TOKENFEED_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -Wconversion -Wshadow $<$<BOOL:${TOKENFEED_WERROR}>:-Werror>)
# Megatron's blend depends on how each product is rounded.
add_compile_options(-ffp-contract=off)

find_package(Threads REQUIRED)

# Everything but the bindings, so that it also builds without Python.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS csrc/*.cpp)
list(FILTER core_sources EXCLUDE REGEX "/csrc/bindings/")
add_library(tokenfeed_core STATIC ${core_sources})
target_include_directories(tokenfeed_core PUBLIC csrc)
target_link_libraries(tokenfeed_core PUBLIC Threads::Threads)

if(SKBUILD)
  set(PYBIND11_FINDPYTHON ON)
  find_package(pybind11 CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
  pybind11_add_module(_core NO_EXTRAS ${binding_sources})
  target_link_libraries(_core PRIVATE tokenfeed_core)
  install(TARGETS _core DESTINATION tokenfeed)
endif()
