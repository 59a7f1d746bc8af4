// Measures and writes the channels of ORT's blocked layout. A run is some positions of one block.
// The block's size divides a step of kUnroll vectors, so each of those keeps to its own channels.
#pragma once

#include "cpu/simd/columns.h"

namespace normonnx::cpu {
namespace {

// The first channel, within its block, of vector i of a step.
NORMONNX_INLINE int64_t channel_of(int64_t i, int64_t block) {
  return kLanes == 16 ? 0 : i * kLanes & (block - 1);
}

NORMONNX_INLINE int64_t positions_in(const Problem& p, int64_t length) {
  return p.fusion->block == 16 ? length >> 4 : length >> 3;
}

// Calls visit(at, i) for each vector after the whole steps of a run.
template <class Visit>
NORMONNX_INLINE void for_rest(int64_t length, Visit visit) {
  NORMONNX_UNROLLED for (int64_t i = 0; i < kUnroll - 1; ++i) {
    const int64_t at = (length & -kStep) + i * kLanes;
    if (at < length) visit(at, i);
  }
}

// Fills the entries of one block's channels, which begin at `entry`. Returns whether the pivots
// that were there lay near enough to the means.
template <bool kCentred>
NORMONNX_INLINE bool measure_block(const Problem& p, const float* x, int64_t length, Tile& tile,
                                   int64_t entry) {
  const int64_t block = p.fusion->block;
  Vec pivots[kUnroll];
  SeveralSums<kCentred, kUnroll> totals;
  NORMONNX_UNROLLED for (int64_t i = 0; i < kUnroll; ++i) {
    pivots[i] = load(tile.centre + entry + channel_of(i, block));
  }
  const auto add = [&](int64_t at, int64_t i)
                       NORMONNX_LAMBDA { totals.add(i, x + at, pivots[i], Whole{}); };
  for (int64_t at = 0; at + kStep <= length; at += kStep) {
    NORMONNX_UNROLLED for (int64_t i = 0; i < kUnroll; ++i) add(at + i * kLanes, i);
  }
  for_rest(length, add);

  uint64_t inaccurate = 0;
  for (int64_t channel = 0; channel < block; channel += kLanes) {
    Vec sum = 0, squares = 0;
    NORMONNX_UNROLLED for (int64_t i = 0; i < kUnroll; ++i) {
      if (channel_of(i, block) == channel) sum += totals.sums[i], squares += totals.squares[i];
    }
    inaccurate |=
        store_statistics<kCentred>(p, tile, entry + channel, positions_in(p, length), sum, squares);
  }
  return !inaccurate;
}

template <bool kCentred>
void measure_blocks(const Problem& p, const Block& runs, Tile& tile) {
  const int64_t block = p.fusion->block, positions = positions_in(p, runs.length);
  const float* x = static_cast<const float*>(source_of(p)) + runs.start;
  for (int64_t entry = 0; entry < runs.count * block; entry += block, x += runs.stride) {
    choose_column_pivots<kCentred>(x, {0, positions, block, block}, tile.centre + entry);
    for (bool may_retry = true;
         !measure_block<kCentred>(p, x, runs.length, tile, entry) && may_retry; may_retry = false) {
      move_pivots_to_means(tile, entry, block);
    }
  }
}

// Fetches what lies `ahead` of each element meanwhile.
template <Activation kActivation>
void write_blocks(const Problem& p, const Block& blocks, const Tile& tile, int64_t ahead) {
  const Block runs = blocks;
  const int64_t block = p.fusion->block;
  const Activate<kActivation> activate(p, 0);
  const float* upcoming = static_cast<const float*>(p.x) + runs.start;
  const float* x = static_cast<const float*>(source_of(p)) + runs.start;
  float* y = static_cast<float*>(p.y) + runs.start;
  for (int64_t entry = 0; entry < runs.count * block; entry += block) {
    Vec centre[kUnroll], scale[kUnroll], shift[kUnroll];
    NORMONNX_UNROLLED for (int64_t i = 0; i < kUnroll; ++i) {
      const int64_t j = entry + channel_of(i, block);
      centre[i] = load(tile.centre + j), scale[i] = load(tile.scale + j),
      shift[i] = load(tile.shift + j);
    }
    const auto result = [&](int64_t at, int64_t i) NORMONNX_LAMBDA {
      if (i * sizeof(Vec) % kLineBytes == 0) prefetch(upcoming + at, ahead);
      return activate(xsimd::fma(load(x + at) - centre[i], scale[i], shift[i]));
    };
    const int64_t steps_end = runs.length & -kStep;
    for (int64_t at = 0; at < steps_end; at += kStep) {
      Vec v[kUnroll];
      NORMONNX_UNROLLED for (int64_t i = 0; i < kUnroll; ++i) v[i] = result(at + i * kLanes, i);
      NORMONNX_UNROLLED for (int64_t i = 0; i < kUnroll; ++i) store(y + at + i * kLanes, v[i]);
    }
    for_rest(runs.length,
             [&](int64_t at, int64_t i) NORMONNX_LAMBDA { store(y + at, result(at, i)); });
    upcoming += runs.stride, x += runs.stride, y += runs.stride;
  }
}

}  // namespace
}  // namespace normonnx::cpu
