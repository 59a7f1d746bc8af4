cmake_minimum_required(VERSION 3.18)
project(normonnx_ops LANGUAGES CXX)

option(NORMONNX_CUDA "Build the CUDA kernels too" OFF)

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

add_library(normonnx_ops SHARED
  common/backend.cpp
  common/c_api.cpp
  common/describe.cpp
  common/ops.cpp
  common/ort_kernel.cpp
  common/ort_register.cpp)
set_target_properties(normonnx_ops PROPERTIES SUFFIX .so)
if(NOT APPLE)
  # ORT unloads a library with its session options. The op table and thread buffers outlive those.
  target_link_options(normonnx_ops PRIVATE
    "LINKER:-z,nodelete"
    "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/common/exports.map")
endif()

# Each of these folders adds its sources to normonnx_ops.
add_subdirectory(cpu)
if(NORMONNX_CUDA)
  enable_language(CUDA)
  add_subdirectory(cuda)
  target_compile_definitions(normonnx_ops PRIVATE NORMONNX_WITH_CUDA)
endif()

install(TARGETS normonnx_ops LIBRARY DESTINATION normonnx/lib)
