// X + residual where one is smaller than their sum. That is rare, so it is a launch of its own.
#pragma once

#include "common/problem.h"
#include "cuda/device.h"

namespace normonnx::cuda {

constexpr int kSumThreads = 256;

struct SumArguments {
  Broadcast broadcast;
  int64_t size;
  int64_t step;  // The threads of the grid.
  const void* x;
  const void* residual;
  void* sum;
};

template <class T>
NORMONNX_KERNEL(kSumThreads, 1)
void broadcast_sum_kernel(const SumArguments a) {
  const int64_t first = int64_t{block_index()} * kSumThreads + thread_index();
  for (int64_t index = first; index < a.size; index += a.step) {
    int64_t x_offset = 0, residual_offset = 0, rest = index;
    NORMONNX_NO_UNROLL
    for (size_t axis = a.broadcast.rank; axis-- > 0;) {
      const int64_t position = rest % a.broadcast.shape[axis];
      rest /= a.broadcast.shape[axis];
      x_offset += position * a.broadcast.x_strides[axis];
      residual_offset += position * a.broadcast.residual_strides[axis];
    }
    const auto x = static_cast<float>(static_cast<const T*>(a.x)[x_offset]);
    const auto residual = static_cast<float>(static_cast<const T*>(a.residual)[residual_offset]);
    static_cast<T*>(a.sum)[index] = static_cast<T>(x + residual);
  }
}

}  // namespace normonnx::cuda
