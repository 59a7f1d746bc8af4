// Gives the ops what ORT's CUDA provider would: a stream, and scratch. The rest is the real ORT.
#include <array>
#include <atomic>
#include <cstring>

#include "common/c_api.h"
#include "common/ort_abi.h"
#include "emulated_runtime.h"

using namespace normonnx::ort;

// The library's own RegisterCustomOps, which this build renames.
extern "C" Status RegisterLibraryOps(OrtSessionOptions* options, const ApiBase* base);

namespace {

enum Position : size_t {
#define POSITION(position, name, ...) name = position,
  NORMONNX_ORT_FUNCTIONS(POSITION)
#undef POSITION
      kEnd
};

std::array<void*, kEnd> table;
std::atomic<int> live_scratch_buffers;

Status get_stream(const OrtKernelContext*, void** stream) {
  *stream = emulator::stream();
  return nullptr;
}

// Of its exact size, for ASan, and full of NaN.
Status get_scratch(const OrtKernelContext*, const OrtMemoryInfo*, size_t bytes, void** scratch) {
  *scratch = std::memset(new char[bytes], 0xFF, bytes);
  ++live_scratch_buffers;
  return nullptr;
}

Status free_scratch(OrtAllocator*, void* scratch) {
  delete[] static_cast<char*>(scratch);
  --live_scratch_buffers;
  return nullptr;
}

}  // namespace

extern "C" NORMONNX_EXPORT Status RegisterCustomOps(OrtSessionOptions* options,
                                                    const ApiBase* base) {
  std::memcpy(table.data(), base->GetApi(kApiVersion), sizeof table);
  table[KernelContext_GetGPUComputeStream] = reinterpret_cast<void*>(get_stream);
  table[KernelContext_GetScratchBuffer] = reinterpret_cast<void*>(get_scratch);
  table[AllocatorFree] = reinterpret_cast<void*>(free_scratch);
  const ApiBase patched{[](uint32_t) { return reinterpret_cast<const ApiTable*>(table.data()); },
                        base->GetVersionString};
  return RegisterLibraryOps(options, &patched);
}

extern "C" NORMONNX_EXPORT int normonnx_emulator_live_scratch_buffers() {
  return live_scratch_buffers;
}
