// The few calls of the CUDA runtime that the library makes, with the runtime's own checks.
#pragma once

#include <cstddef>
#include <functional>

#include "cuda/plan.h"

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorInvalidConfiguration,
  cudaErrorInvalidClusterSize,
  cudaErrorInvalidResourceHandle,
  cudaErrorLaunchFailure,
};
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerBlock,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrClusterLaunch,
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaLaunchAttributeID { cudaLaunchAttributeClusterDimension };

using cudaStream_t = struct EmulatedStream*;

struct dim3 {
  dim3(unsigned x_size = 1) : x(x_size) {}
  unsigned x;
};
struct cudaFuncAttributes {
  int ptxVersion;
};
struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    struct {
      unsigned x, y, z;
    } clusterDim;
  } val;
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel);
cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value);

namespace emulator {

// The only stream that takes launches. It is not the default stream.
cudaStream_t stream();
cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   const normonnx::cuda::Plan& plan, const std::function<void()>& thread);

}  // namespace emulator

template <typename Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Arguments),
                               const Arguments& arguments) {
  return emulator::launch(*config, reinterpret_cast<const void*>(kernel), arguments.plan,
                          [&] { kernel(arguments); });
}
