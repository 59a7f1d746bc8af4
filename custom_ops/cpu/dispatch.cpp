// Chooses the instruction set that the CPU kernels run on.
#include <stdexcept>

#include "common/backend.h"
#include "common/c_api.h"

namespace normonnx {

const Backend& cpu_backend() {
  static const Backend backend{"CPUExecutionProvider", Memory::Host,
                               [](const Problem&) -> size_t { return 0; },
                               [](const Problem&, const Resources&) {
                                 throw std::runtime_error("this build has no CPU kernels");
                               }};
  return backend;
}

}  // namespace normonnx

const char* normonnx_instruction_set(void) { return "none"; }
