# Sets can_build_kernel if there is a fit nvcc, and chooses the GPUs to build for. The kernel is
# optional, so an unfit nvcc must not fail the installation.

include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  return()
endif()

# CMake tells the version only after enable_language, which already needs the architectures.
execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_says ERROR_QUIET)
string(REGEX MATCH "release ([0-9]+\\.[0-9]+)" nvcc_release "${nvcc_says}")
set(nvcc_version "${CMAKE_MATCH_1}")
if(nvcc_release AND nvcc_version VERSION_LESS 11.8)
  message(WARNING "The kernel for cuda_expand is left out: it needs nvcc 11.8 or later, and "
                  "${CMAKE_CUDA_COMPILER} is ${nvcc_version}. All else works without it.")
  return()
endif()

set(can_build_kernel ON)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75-virtual 80-real 90-real) # The driver compiles for the rest.
  if(nvcc_version VERSION_GREATER_EQUAL 12.8)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real) # Blackwell.
  endif()
endif()
