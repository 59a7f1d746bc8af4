// Adds an X and a residual whose shapes differ.
#include "cpu/job.h"

namespace normonnx::cpu {

void add_broadcast_residual(const Job& job) {
  const Problem& p = job.p;
  const Broadcast& broadcast = *p.broadcast;
  // A run is the last axes, along which neither is repeated.
  size_t outer_rank = broadcast.rank;
  int64_t run = 1;
  while (outer_rank > 0) {
    const size_t axis = outer_rank - 1;
    const bool is_repeated = !broadcast.x_strides[axis] || !broadcast.residual_strides[axis];
    if (is_repeated && broadcast.shape[axis] > 1) break;
    run *= broadcast.shape[axis];
    --outer_rank;
  }

  const int64_t bytes = p.element_bytes();
  job.parallel(p.size() / run, how_many(kTaskSize, run), [&](int64_t first, int64_t count) {
    Problem one_run = p;
    one_run.fusion = nullptr;
    for (int64_t index = first; index < first + count; ++index) {
      int64_t x_start = 0, residual_start = 0, rest = index;
      for (size_t axis = outer_rank; axis-- > 0; rest /= broadcast.shape[axis]) {
        x_start += rest % broadcast.shape[axis] * broadcast.x_strides[axis];
        residual_start += rest % broadcast.shape[axis] * broadcast.residual_strides[axis];
      }
      one_run.x = static_cast<const char*>(p.x) + x_start * bytes;
      one_run.residual = static_cast<const char*>(p.residual) + residual_start * bytes;
      one_run.sum = static_cast<char*>(p.sum ? p.sum : p.y) + index * run * bytes;
      job.loops.run_before(one_run, 0, run);
    }
  });
}

}  // namespace normonnx::cpu
