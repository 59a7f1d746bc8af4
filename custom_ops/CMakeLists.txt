cmake_minimum_required(VERSION 3.18)
project(normonnx_ops LANGUAGES CXX)

option(NORMONNX_CUDA "Build the CUDA kernels too" OFF)

if(MSVC)
  message(FATAL_ERROR "The kernels need GCC or Clang: on Windows, put MinGW-w64 on PATH")
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(${CMAKE_CURRENT_SOURCE_DIR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

# Sets `result` to the folder of a Python package, or to nothing.
function(find_python_package name result)
  find_package(Python COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

file(GLOB common_sources CONFIGURE_DEPENDS common/*.cpp)
add_library(normonnx_ops SHARED ${common_sources})

# ORT unloads a library with its session options, and the op table and thread buffers outlive
# those. So each system is told to keep it: macOS does so unasked, for its thread-local variables.
if(WIN32)
  target_sources(normonnx_ops PRIVATE windows/stay_loaded.cpp)
  # Users' machines have none of MinGW's runtime libraries.
  target_link_options(normonnx_ops PRIVATE -static)
  set_target_properties(normonnx_ops PROPERTIES PREFIX "")
  # GCC spills AVX registers with aligned moves, to a stack that Windows aligns to 16 bytes only.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wa,-muse-unaligned-vector-move>)
elseif(NOT APPLE)
  target_link_options(normonnx_ops PRIVATE
    "LINKER:-z,nodelete"
    "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/common/exports.map")
endif()

# Each of these folders adds its sources to normonnx_ops.
add_subdirectory(cpu)
if(NORMONNX_CUDA)
  # pip fetches this nvcc where the user has none. Its libraries are in lib, and it looks in lib64.
  find_python_package(nvidia.cu13 cuda_wheels)
  if(SKBUILD AND EXISTS "${cuda_wheels}/bin/nvcc" AND NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${cuda_wheels}/bin/nvcc)
    set(ENV{CUDAFLAGS} "$ENV{CUDAFLAGS} -L\"${cuda_wheels}/lib\"")
    set(CUDA_CUDART ${cuda_wheels}/lib/libcudart.so.13 CACHE FILEPATH "")
  endif()
  enable_language(CUDA)
  add_subdirectory(cuda)
  target_compile_definitions(normonnx_ops PRIVATE NORMONNX_WITH_CUDA)
endif()

install(TARGETS normonnx_ops
  LIBRARY DESTINATION normonnx/lib
  RUNTIME DESTINATION normonnx/lib
  ARCHIVE EXCLUDE_FROM_ALL)
