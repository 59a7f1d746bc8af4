// Launches the kernels. Nothing here allocates or waits, so a call can be captured in a CUDA graph.
#include <algorithm>
#include <climits>
#include <stdexcept>
#include <string>

#include "common/backend.h"
#include "cuda/columns.h"
#include "cuda/partials.h"
#include "cuda/segments.h"

namespace normonnx::cuda {
namespace {

using Kernel = void (*)(Arguments);

struct Grid {
  int64_t blocks;
  int threads;
  int cluster_blocks;
  size_t shared_bytes;
};

void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(error));
}

// Always to the maximum, so that concurrent calls cannot lower each other's limit.
void raise_shared_limit(Kernel kernel, const Device& device) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             device.max_shared_bytes));
}

// A small device, or a slice of a large one, may have no room for a full cluster of full blocks.
int largest_cluster(Kernel kernel, const Device& device) {
  raise_shared_limit(kernel, device);
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(kMaxClusterBlocks);
  config.blockDim = dim3(kMaxSegmentThreads);
  config.dynamicSmemBytes = device.max_shared_bytes;
  int blocks = 0;
  const cudaError_t error = cudaOccupancyMaxPotentialClusterSize(&blocks, kernel, &config);
  return error == cudaSuccess && blocks > 1 ? std::min(blocks, kMaxClusterBlocks) : 1;
}

Device query_device(int ordinal) {
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, ordinal));
    return value;
  };
  Device device{attribute(cudaDevAttrMultiProcessorCount),
                attribute(cudaDevAttrMaxSharedMemoryPerBlock),
                attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin), 1};
  // A new device may be running code that was built for an older one, without clusters.
  const Kernel kernel = segments_kernel<float, 1, Loop::Rows>;
  cudaFuncAttributes code{};
  check(cudaFuncGetAttributes(&code, kernel));
  if (code.ptxVersion >= 90 && attribute(cudaDevAttrClusterLaunch)) {
    device.max_cluster_blocks = largest_cluster(kernel, device);
  }
  return device;
}

const Device& current_device() {
  thread_local int known_ordinal = -1;
  thread_local Device device;
  int ordinal = 0;
  check(cudaGetDevice(&ordinal));
  if (ordinal != known_ordinal) {
    device = query_device(ordinal);
    known_ordinal = ordinal;
  }
  return device;
}

void launch(Kernel kernel, const Grid& grid, const Arguments& arguments, const Device& device,
            void* stream) {
  if (grid.blocks > INT_MAX) throw std::runtime_error("X needs more blocks than a grid can have");
  if (grid.shared_bytes > static_cast<size_t>(device.default_shared_bytes)) {
    raise_shared_limit(kernel, device);
  }
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream);
  config.attrs = &cluster;
  config.numAttrs = grid.cluster_blocks > 1 ? 1 : 0;
  check(cudaLaunchKernelEx(&config, kernel, arguments));
}

template <class T, int kWidth>
Kernel kernel_of_loop(Loop loop) {
  if (loop == Loop::Rows) return segments_kernel<T, kWidth, Loop::Rows>;
  if (loop == Loop::Planes) return segments_kernel<T, kWidth, Loop::Planes>;
  return columns_kernel<T, kWidth>;
}

template <class T>
Kernel kernel_of_type(Loop loop, int width) {
  return width > 1 ? kernel_of_loop<T, kVectorBytes / sizeof(T)>(loop) : kernel_of_loop<T, 1>(loop);
}

Kernel choose_kernel(const Problem& p, int width) {
  if (p.dtype == DType::Float16) return kernel_of_type<Float16>(p.loop, width);
  if (p.dtype == DType::BFloat16) return kernel_of_type<BFloat16>(p.loop, width);
  return kernel_of_type<float>(p.loop, width);
}

size_t scratch_bytes(const Problem& problem) {
  return plan_launch(with_best_loop(problem), current_device()).scratch_bytes;
}

void run(const Problem& problem, const Resources& resources) {
  if (problem.norm == Norm::L2 || problem.norm == Norm::GlobalResponse)
    throw std::invalid_argument("there is no CUDA kernel");
  if (problem.broadcast) throw std::invalid_argument("on CUDA, residual must have the shape of X");
  const Problem p = with_best_loop(problem);
  const Device& device = current_device();
  const Plan plan = plan_launch(p, device);
  const Scratch scratch = Scratch::in(resources.scratch, plan.combine.cells);
  const auto run_pass = [&](Pass pass, Kernel kernel, const Grid& grid) {
    launch(kernel, grid, {p, plan, pass, scratch}, device, resources.stream);
  };
  const Kernel kernel = choose_kernel(p, plan.width);
  const Grid grid{plan.blocks, plan.threads, plan.cluster_blocks, plan.shared_bytes};
  if (plan.strategy == Strategy::Split) {
    run_pass(Pass::Measure, kernel, grid);
    run_pass(Pass::Combine, combine_kernel,
             {plan.combine.blocks, kCombineThreads, 1, sizeof(CombineWorkspace)});
  }
  run_pass(plan.strategy == Strategy::Fused ? Pass::Fused : Pass::Apply, kernel, grid);
}

}  // namespace
}  // namespace normonnx::cuda

const normonnx::Backend& normonnx::cuda_backend() {
  static const Backend backend{cuda::kProvider, Memory::Device, cuda::scratch_bytes, cuda::run};
  return backend;
}
