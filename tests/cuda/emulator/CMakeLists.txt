# The CUDA kernels, compiled for the host. UBSan is what catches a misaligned vector.
set(cuda ${PROJECT_SOURCE_DIR}/cuda)
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)

add_library(fiber OBJECT fiber.cpp)
# Fortified builds and shadow stacks forbid jumps between stacks.
target_compile_options(fiber PRIVATE -O2 -U_FORTIFY_SOURCE
  $<$<STREQUAL:${CMAKE_SYSTEM_PROCESSOR},x86_64>:-fcf-protection=none>)

add_library(emulated_kernels OBJECT ${cuda}/plan.cpp ${cuda}/without_cpu.cpp
  emulated_backend.cpp emulated_provider.cpp emulated_runtime.cpp scheduler.cpp)
target_include_directories(emulated_kernels PRIVATE .)
target_compile_options(emulated_kernels PRIVATE -O1 -g1 ${sanitizers}
  $<$<CXX_COMPILER_ID:GNU>:--param=asan-use-after-return=0>)

set_source_files_properties(${PROJECT_SOURCE_DIR}/common/ort_register.cpp
  TARGET_DIRECTORY normonnx_ops PROPERTIES COMPILE_DEFINITIONS RegisterCustomOps=RegisterLibraryOps)
target_sources(normonnx_ops PRIVATE $<TARGET_OBJECTS:fiber> $<TARGET_OBJECTS:emulated_kernels>)
target_link_options(normonnx_ops PRIVATE ${sanitizers})
