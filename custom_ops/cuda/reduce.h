// Reductions in a fixed order, so that results repeat exactly. Every thread gets the result.
// CUB's would need the size of a team at compile time.
#pragma once

#include "cuda/device.h"
#include "cuda/workspace.h"

namespace normonnx::cuda {

NORMONNX_DEVICE CentredSums shuffle_xor(const CentredSums& value, int mask) {
  return {shuffle_xor(value.sum, mask), shuffle_xor(value.squares, mask)};
}

NORMONNX_DEVICE Moments<float> shuffle_xor(const Moments<float>& value, int mask) {
  return {shuffle_xor(value.count, mask), shuffle_xor(value.mean, mask),
          shuffle_xor(value.m2, mask)};
}

NORMONNX_DEVICE float merge(float a, float b) { return a + b; }

NORMONNX_DEVICE CentredSums merge(const CentredSums& a, const CentredSums& b) {
  return {a.sum + b.sum, a.squares + b.squares};
}

// Over `lanes` neighbouring lanes, a power of two. The whole warp must call it.
template <class Value>
NORMONNX_DEVICE Value reduce_lanes(Value value, int lanes) {
  using cuda::merge;
  using normonnx::merge;
  NORMONNX_UNROLL
  for (int mask = 1; mask < kWarpLanes; mask *= 2) {
    if (mask >= lanes) break;
    const Value other = shuffle_xor(value, mask);
    // Both partners merge in the same order, and so round alike.
    const bool is_upper = thread_index() & mask;
    value = merge(Value(is_upper ? other : value), Value(is_upper ? value : other));
  }
  return value;
}

// Over a team of `size` neighbouring threads, a power of two. The whole block must call it.
template <class Value>
NORMONNX_DEVICE Value reduce_team(Value value, int size, Value* warp_slots) {
  value = reduce_lanes(value, size);
  if (size <= kWarpLanes) return value;
  const int warp = thread_index() / kWarpLanes, lane = thread_index() % kWarpLanes;
  const int warps = size / kWarpLanes;
  if (lane == 0) warp_slots[warp] = value;
  sync_block();
  return reduce_lanes(warp_slots[(warp & -warps) + (lane & (warps - 1))], warps);
}

}  // namespace normonnx::cuda
