// Vector loads for rows and planes that are no multiple of a vector, such as planes of 7x7. A
// block's segments follow each other in X, so only the two ends of its whole range are ragged.
#pragma once

#include "cuda/arguments.h"
#include "cuda/pack.h"

namespace normonnx::cuda {

// Stages `count` elements of X in their order, and returns where the first one is. The whole block
// must call it. The copy has X's own distance from a 16-byte boundary, for which the plan has room.
template <class T>
NORMONNX_DEVICE T* load_by_block(const Arguments& a, int64_t first, int count) {
  using Vector = Pack<uint32_t, kVectorBytes / 4>;
  constexpr int kWidth = kVectorBytes / sizeof(T);
  const T* x = static_cast<const T*>(a.problem.x) + first;
  const int skew = static_cast<int>(reinterpret_cast<uintptr_t>(x) % kVectorBytes / sizeof(T));
  T* staged = reinterpret_cast<T*>(shared_memory() + a.plan.workspace_bytes) + skew;

  const int to_boundary = (kWidth - skew) % kWidth;
  const int head = to_boundary < count ? to_boundary : count;
  const int tail = count - (count - head) % kWidth;
  for (int i = head + thread_index() * kWidth; i < tail; i += block_threads() * kWidth) {
    if (has_async_copy()) {
      copy_async(staged + i, x + i);
    } else {
      *reinterpret_cast<Vector*>(staged + i) = *reinterpret_cast<const Vector*>(x + i);
    }
  }
  const int ragged = thread_index() < head ? thread_index() : tail + thread_index() - head;
  if (ragged < count) staged[ragged] = x[ragged];
  await_copies();
  sync_block();  // Threads go on to read what others have loaded.
  return staged;
}

}  // namespace normonnx::cuda
