// The hot loops of the pipeline. Each writes some spans from the cache while it measures as many
// later ones from memory.
#pragma once

#include "cpu/simd/measure.h"
#include "cpu/simd/write.h"

namespace normonnx::cpu {
namespace {

// `spans` spans, `stride` apart, of `runs` runs of `length`. A run is a row, a plane or a piece of
// one. Only rows come in pieces of several spans. The parameters do not change from one row to the
// next, nor wrap to the next sample.
template <class T>
struct Pass {
  int64_t spans, runs, length, stride;
  Traffic traffic;

  const T* x;
  T* y;
  const Tile* tile;
  int64_t entry;
  const float *scale, *bias;
  int64_t channel;

  const T* upcoming;
  const float* pivots;
  Vec *sums, *squares;
};

template <class T>
using RunPass = void(const Problem&, const Pass<T>&);

template <bool kCentred, class T, Activation kActivation, bool kMayStream>
void pass_over_rows(const Problem& p, const Pass<T>& pass) {
  const float *const scale = pass.scale, *const bias = pass.bias;
  const Activate<kActivation> activate(p, 0);
  const Traffic traffic = kMayStream ? pass.traffic : Traffic::Cached;
  const Extent extent(pass.length);
  const T *x = pass.x, *upcoming = pass.upcoming;
  T* y = pass.y;
  for (int64_t i = 0; i < pass.spans; ++i) {
    Sums<kCentred> sums;
    const RowMap<kCentred> map{PlaneMap(pass.tile->map(pass.entry + i)), scale, bias};
    walk(extent, Meter<kCentred, T>{upcoming, pass.pivots[i], sums},
         Writer{x, y, upcoming, traffic, map, activate});
    x += pass.stride, y += pass.stride, upcoming += pass.stride;
    if (kCentred) pass.sums[i] = sums.sum;
    pass.squares[i] = sums.squares;
  }
}

// An instance is a group of one.
template <class T, Activation kActivation, bool kMayStream>
void pass_over_groups(const Problem& p, const Pass<T>& pass) {
  const Traffic traffic = kMayStream ? pass.traffic : Traffic::Cached;
  const Extent extent(pass.length);
  const T *x = pass.x, *upcoming = pass.upcoming;
  T* y = pass.y;
  Sums<true> sums;
  for (int64_t i = 0, plane = 0, end = pass.runs;;) {
    const Affine<float> unit = pass.tile->map(pass.entry + i);
    PlaneMap map(unit);
    const Vec scale = pass.scale[plane];
    map.scale *= scale;
    map.shift = xsimd::fma(map.shift, scale, Vec(pass.bias[plane]));
    walk(extent, Meter<true, T>{upcoming, pass.pivots[i], sums},
         Writer{x, y, upcoming, traffic, map, Activate<kActivation>(p, pass.channel + plane)});
    x += pass.length, y += pass.length, upcoming += pass.length;
    if (++plane < end) continue;
    pass.sums[i] = sums.sum;
    pass.squares[i] = sums.squares;
    if (++i == pass.spans) return;
    sums = {};
    end += pass.runs;
  }
}

// Adds in the same order as the two above, and writes nothing.
template <bool kCentred, class T>
void measuring_pass(const Problem&, const Pass<T>& pass) {
  const Extent extent(pass.length);
  for (int64_t i = 0; i < pass.spans; ++i) {
    const T* upcoming = pass.upcoming + i * pass.stride;
    Sums<kCentred> sums;
    for (int64_t run = 0; run < pass.runs; ++run, upcoming += pass.length) {
      walk(extent, Meter<kCentred, T>{upcoming, pass.pivots[i], sums});
    }
    pass.sums[i] = sums.sum;
    pass.squares[i] = sums.squares;
  }
}

}  // namespace
}  // namespace normonnx::cpu
