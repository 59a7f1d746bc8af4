#include "emulated_runtime.h"

#include <cstdio>
#include <map>
#include <mutex>

#include "common/c_api.h"
#include "scheduler.h"

namespace emulator {

// Mirrored in emulation.py.
struct Settings {
  int multiprocessors;
  int default_shared_bytes;
  int max_shared_bytes;
  int has_clusters;
  int backwards;
  int last_clusters;
  int plans_only;      // Checks each launch, but runs no thread.
  int failing_launch;  // Counted from 1; 0 for none.
};

namespace {

struct Runtime {
  Settings settings;
  int launches;
  std::map<const void*, int> shared_limits;
  normonnx::cuda::Plan last_plan;
};

std::mutex mutex;
Runtime runtime;
int ordinal = 0;

cudaError_t check_launch(const Grid& grid, cudaStream_t on, const void* kernel) {
  const Settings& device = runtime.settings;
  const int limit = runtime.shared_limits.try_emplace(kernel, device.default_shared_bytes).first->second;
  if (on != stream()) return cudaErrorInvalidResourceHandle;
  if (grid.blocks == 0 || grid.block_threads == 0 || grid.block_threads > 1024) {
    return cudaErrorInvalidConfiguration;
  }
  if (grid.shared_bytes > static_cast<size_t>(limit)) return cudaErrorInvalidValue;
  if (grid.cluster_blocks > (device.has_clusters ? 8 : 1) || grid.blocks % grid.cluster_blocks) {
    return cudaErrorInvalidClusterSize;
  }
  return ++runtime.launches == device.failing_launch ? cudaErrorLaunchFailure : cudaSuccess;
}

}  // namespace

cudaStream_t stream() { return reinterpret_cast<cudaStream_t>(&runtime); }

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   const normonnx::cuda::Plan& plan, const std::function<void()>& thread) {
  const std::lock_guard lock(mutex);
  const Grid grid{config.gridDim.x, config.numAttrs ? config.attrs->val.clusterDim.x : 1,
                  config.blockDim.x, config.dynamicSmemBytes};
  if (const cudaError_t error = check_launch(grid, config.stream, kernel)) return error;
  runtime.last_plan = plan;
  const Settings& settings = runtime.settings;
  if (!settings.plans_only) {
    run_grid(grid, {settings.backwards != 0, static_cast<unsigned>(settings.last_clusters)}, thread);
  }
  return cudaSuccess;
}

}  // namespace emulator

using emulator::runtime;

const char* cudaGetErrorString(cudaError_t error) {
  constexpr const char* texts[] = {"no error",
                                   "invalid argument",
                                   "invalid configuration argument",
                                   "invalid cluster size",
                                   "invalid resource handle",
                                   "unspecified launch failure"};
  return texts[error];
}

cudaError_t cudaGetDevice(int* device) {
  *device = emulator::ordinal;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const emulator::Settings& device = runtime.settings;
  const int values[] = {device.multiprocessors, device.default_shared_bytes,
                        device.max_shared_bytes, device.has_clusters};
  *value = values[attribute];
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  attributes->ptxVersion = 90;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute, int value) {
  const std::lock_guard lock(emulator::mutex);
  if (value > runtime.settings.max_shared_bytes) return cudaErrorInvalidValue;
  runtime.shared_limits[kernel] = value;
  return cudaSuccess;
}

extern "C" {

// Makes a new device the current one, and returns its stream.
NORMONNX_EXPORT void* normonnx_emulator_configure(const emulator::Settings* settings) {
  runtime = {*settings, 0, {}, {}};
  ++emulator::ordinal;
  return emulator::stream();
}

// As JSON.
NORMONNX_EXPORT const char* normonnx_emulator_last_plan() {
  constexpr const char* strategies[] = {"fused", "split", "apply-only"};
  const normonnx::cuda::Plan& plan = runtime.last_plan;
  static char text[512];
  std::snprintf(text, sizeof text,
                R"({"strategy": "%s", "launches": %d, "width": %d, "lanes": %d, "threads": %d,)"
                R"( "cluster_blocks": %d, "blocks": %ld, "pieces": %ld, "length": %ld,)"
                R"( "chunks": %ld, "chunk_length": %ld, "shared_bytes": %zu,)"
                R"( "scratch_bytes": %zu, "combine_team": %d})",
                strategies[static_cast<int>(plan.strategy)], runtime.launches, plan.width,
                plan.lanes, plan.threads, plan.cluster_blocks, plan.blocks, plan.pieces,
                plan.length, plan.chunks, plan.chunk_length, plan.shared_bytes, plan.scratch_bytes,
                plan.combine.team);
  return text;
}
}
