// Takes the place of cpu/ in the builds that only test or time the CUDA kernels. They then need no
// xsimd, and cannot pass by running a CPU kernel.
#include <stdexcept>

#include "common/backend.h"
#include "common/c_api.h"

const normonnx::Backend& normonnx::cpu_backend() {
  static const Backend backend{"CPUExecutionProvider", Memory::Host,
                               [](const Problem&) -> size_t { return 0; },
                               [](const Problem&, const Resources&) {
                                 throw std::runtime_error("this build has no CPU kernels");
                               }};
  return backend;
}

const char* normonnx_instruction_set(void) { return "none"; }
