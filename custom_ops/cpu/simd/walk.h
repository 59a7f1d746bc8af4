// The one loop over contiguous elements. It drives any number of sides at once: one that measures,
// one that writes, or both, which keeps memory busy in both directions.
#pragma once

#include <algorithm>

#include "cpu/loops.h"
#include "cpu/simd/vector.h"

namespace normonnx::cpu {
namespace {

// A length in steps, single vectors and a rest, worked out once for many runs.
struct Extent {
  int64_t steps_end, vectors_end;
  Part rest;

  NORMONNX_INLINE explicit Extent(int64_t length)
      : steps_end(length & -kStep), vectors_end(length & -kLanes), rest{length & (kLanes - 1)} {}
};

// A side has step(at) for kUnroll whole vectors, and vector(at, lanes) for one.
template <class... Sides>
NORMONNX_INLINE void walk(const Extent& extent, Sides&&... sides) {
  for (int64_t at = 0; at < extent.steps_end; at += kStep) (sides.step(at), ...);
  for (int64_t at = extent.steps_end; at < extent.vectors_end; at += kLanes) {
    (sides.vector(at, Whole{}), ...);
  }
  if (extent.rest.count) (sides.vector(extent.vectors_end, extent.rest), ...);
}

// Shorter runs gain less from aligned stores than they pay for a second partial vector.
constexpr int64_t kMinAlignedRun = 1024;

// How many elements of a run to take apart so that the rest is aligned. That follows the index in
// the tensor and not an address, so that the order of additions does not depend on where it lies.
NORMONNX_INLINE int64_t head_of(int64_t start, int64_t run_length) {
  return run_length >= kMinAlignedRun ? -start & (kLanes - 1) : 0;
}

}  // namespace
}  // namespace normonnx::cpu
