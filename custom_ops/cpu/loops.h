// The inner loops. They are compiled once per instruction set, from simd/; the code that divides
// the work among them is compiled once.
#pragma once

#include <cstdint>

#include "common/combine.h"

namespace normonnx::cpu {

// Sums are kept in float32 over at most this many values, and merged in float64 beyond.
constexpr int64_t kMaxRun = 4096;
constexpr int64_t kMaxColumnHeight = 1024;

// The statistics and maps of neighbouring runs or columns, one entry for each.
struct alignas(64) Tile {
  static constexpr int64_t kCapacity = 512;

  // y = (x - centre) * scale + shift. After measuring, this is the map to unit variance.
  float centre[kCapacity];
  float scale[kCapacity];
  float shift[kCapacity];
  // The mean is centre + offset, which holds more digits than one float.
  float offset[kCapacity];
  float m2[kCapacity];

  Moments<double> moments(int64_t i, int64_t count) const {
    return {static_cast<double>(count), double{centre[i]} + offset[i], m2[i]};
  }

  Affine<float> map(int64_t i) const { return {centre[i], scale[i], shift[i]}; }

  void set(int64_t i, const Affine<float>& map) {
    centre[i] = map.centre;
    scale[i] = map.scale;
    shift[i] = map.shift;
  }
};

// `count` runs of `length` contiguous elements, `stride` apart, from element `start` of the tensor.
struct Block {
  int64_t start;
  int64_t count;
  int64_t length;
  int64_t stride;
};

struct WriteHints {
  int64_t ahead = 0;  // How many elements further on the input is read next, to prefetch it.
  bool bypass_cache = false;
};

struct Loops {
  // One entry per run. Runs are at most kMaxRun long.
  void (*measure_runs)(const Problem&, const void* x, const Block&, Tile&);
  // One entry per position in the runs. There are at most kMaxColumnHeight runs.
  void (*measure_columns)(const Problem&, const void* x, const Block&, Tile&);

  // out = X + residual.
  void (*add_residual)(const Problem&, int64_t start, int64_t length, void* out);

  // These map x to Y and apply the activation.
  // One entry per run, the first of them being of `channel`.
  void (*write_planes)(const Problem&, const Block&, const Tile&, int64_t channel, WriteHints);
  // One entry per run, then the parameters of `row` and on, from `column` on.
  void (*write_rows)(const Problem&, const void* x, const Block&, const Tile&, int64_t row,
                     int64_t column, WriteHints);
  // One entry per position, then one scale and one bias per run.
  void (*write_columns)(const Problem&, const Block&, const Tile&, Parameter scale, Parameter bias,
                        WriteHints);
};

using SelectLoops = Loops(DType, Activation);
SelectLoops baseline_loops, avx2_loops, avx512_loops;

}  // namespace normonnx::cpu
