# PyPI has no xsimd of its own, but pythran ships its headers.
if(NOT XSIMD_INCLUDE_DIR)
  find_python_package(pythran pythran_dir)
  find_path(XSIMD_INCLUDE_DIR xsimd/xsimd.hpp HINTS ${pythran_dir} NO_CMAKE_FIND_ROOT_PATH)
  if(NOT XSIMD_INCLUDE_DIR)
    message(FATAL_ERROR "xsimd was not found: pip install pythran, or set XSIMD_INCLUDE_DIR")
  endif()
endif()

# The source says where to fuse a multiply and an add, so that a vector gives the same bits in the
# head, body and tail of a loop.
set(math_options -ffp-contract=off -fno-math-errno)

file(GLOB schedule_sources CONFIGURE_DEPENDS *.cpp)
file(GLOB simd_sources CONFIGURE_DEPENDS simd/*.cpp)

add_library(cpu_schedules OBJECT ${schedule_sources})
target_compile_options(cpu_schedules PRIVATE ${math_options})
target_sources(normonnx_ops PRIVATE $<TARGET_OBJECTS:cpu_schedules>)

function(add_instruction_set name)
  add_library(cpu_${name} OBJECT ${simd_sources})
  target_include_directories(cpu_${name} SYSTEM PRIVATE ${XSIMD_INCLUDE_DIR})
  target_compile_definitions(cpu_${name} PRIVATE NORMONNX_LOOPS=${name}_loops)
  # -O3 only clones loops that are already vectorized. GCC 12 warns inside its AVX-512 header.
  target_compile_options(cpu_${name} PRIVATE ${math_options} ${ARGN} $<$<CONFIG:Release>:-O2>
    $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
  # GCC otherwise emits the unrolled vectors one after another, and the activations wait on latency.
  target_compile_options(cpu_${name} PRIVATE
    $<$<AND:$<CXX_COMPILER_ID:GNU>,$<CONFIG:Release>>:-fschedule-insns -fsched-pressure>)
  target_sources(normonnx_ops PRIVATE $<TARGET_OBJECTS:cpu_${name}>)
endfunction()

set(processor ${CMAKE_SYSTEM_PROCESSOR})
if(CMAKE_OSX_ARCHITECTURES)
  set(processor ${CMAKE_OSX_ARCHITECTURES})
endif()

# Oldest first: of an inline function that several of them emit, the linker keeps the first copy.
add_instruction_set(baseline)
if(processor MATCHES "^(x86_64|AMD64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx2 ${avx2})
  add_instruction_set(avx512 ${avx2} -mavx512f -mavx512cd -mavx512dq -mavx512bw -mavx512vl)
elseif(NOT processor MATCHES "^(aarch64|arm64)$")
  message(FATAL_ERROR "The CPU kernels need x86-64 or AArch64, not ${processor}")
endif()
