set(NORMONNX_CUDA_ARCHITECTURES "75-real;80-real;86-real;89-real;90"
  CACHE STRING "As CMAKE_CUDA_ARCHITECTURES. Later devices compile the PTX of the last.")
set(NORMONNX_CUDA_RUNTIME cudart_static CACHE STRING "Or cudart, which tests can replace")
option(NORMONNX_CUDA_STRICT "Fail on register spills, local memory and warnings" OFF)

add_library(cuda_kernels OBJECT backend.cu plan.cpp)
# The library needs them too, where CMake is older than nvcc and finds no default.
set_target_properties(cuda_kernels normonnx_ops PROPERTIES
  CUDA_ARCHITECTURES "${NORMONNX_CUDA_ARCHITECTURES}"
  CUDA_STANDARD 17
  CUDA_VISIBILITY_PRESET hidden)
target_compile_options(cuda_kernels PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--threads=0>)
if(NORMONNX_CUDA_STRICT)
  set(strict --Werror=all-warnings
    -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)
  target_compile_options(cuda_kernels PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${strict}>")
endif()

# The static runtime opens the driver at its first call, so the library loads where there is none.
find_package(CUDAToolkit REQUIRED)
target_sources(normonnx_ops PRIVATE $<TARGET_OBJECTS:cuda_kernels>)
target_link_libraries(normonnx_ops PRIVATE CUDA::${NORMONNX_CUDA_RUNTIME})
