// The CPU backend: chooses an instruction set once, and a loop for each call.
#include <cstdlib>
#include <string_view>

#include "common/c_api.h"
#include "cpu/job.h"

namespace normonnx::cpu {
namespace {

// An output this large would leave the caches before it is read anyway.
constexpr int64_t kMinBypassSize = 1 << 22;

struct InstructionSet {
  const char* name;
  SelectLoops* select_loops;
};

InstructionSet detect_instruction_set() {
#ifdef __x86_64__
  const char* variable = std::getenv("NORMONNX_ISA");
  const std::string_view cap = variable ? variable : "";
  // Every CPU with these two has F16C.
  if (cap == "sse2" || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) {
    return {"sse2", baseline_loops};
  }
  if (cap == "avx2" || !__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl")) {
    return {"avx2", avx2_loops};
  }
  return {"avx512", avx512_loops};
#else
  return {"neon", baseline_loops};
#endif
}

const InstructionSet& instruction_set() {
  static const InstructionSet chosen = detect_instruction_set();
  return chosen;
}

// Planes of one element would fill one lane. Where samples share their maps, (N, C, 1) is the
// channels-last (1, N, C).
Problem vectorizable(Problem p) {
  const bool shares_maps = p.norm == Norm::Batch || p.norm == Norm::MeanOnly ||
                           p.norm == Norm::BatchStats || p.norm == Norm::Weight;
  if (p.loop == Loop::Planes && p.inner == 1 && shares_maps && p.activation != Activation::Snake) {
    p.loop = Loop::Columns;
    p.inner = p.middle;
    p.middle = p.outer;
    p.outer = 1;
  }
  return p;
}

size_t scratch_bytes(const Problem& problem) {
  const Problem p = vectorizable(problem);
  return p.loop == Loop::Columns ? columns_scratch_bytes(p) : planes_scratch_bytes(p);
}

void run(const Problem& problem, const Resources& resources) {
  const Problem p = vectorizable(problem);
  const bool is_output_cached = p.x == p.y || (p.residual && !p.sum);
  const Job job{p, instruction_set().select_loops(p.dtype, p.activation), resources,
                p.size() >= kMinBypassSize && !is_output_cached};
  (p.loop == Loop::Planes ? run_planes : p.loop == Loop::Rows ? run_rows : run_columns)(job);
}

}  // namespace
}  // namespace normonnx::cpu

const normonnx::Backend& normonnx::cpu_backend() {
  static const Backend backend{"CPUExecutionProvider", Memory::Host, cpu::scratch_bytes, cpu::run};
  return backend;
}

const char* normonnx_instruction_set(void) { return normonnx::cpu::instruction_set().name; }
