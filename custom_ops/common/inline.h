// Marks small functions that the CPU's and CUDA's kernels share.
#pragma once

#ifdef __CUDACC__
#define NORMONNX_INLINE __host__ __device__ __forceinline__
#else
#define NORMONNX_INLINE inline __attribute__((always_inline))
#endif
