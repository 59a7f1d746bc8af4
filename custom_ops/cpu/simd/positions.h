// Layer, RMS and L2 norm over the channels of ORT's blocked layout. A position's channels lie in
// one short run in each block. A Block here is all the blocks of up to kMaxBatch positions.
#pragma once

#include "cpu/simd/columns.h"

namespace normonnx::cpu {
namespace {

// The vectors that hold the first position's channels, the padding apart.
struct ChannelVectors {
  int64_t channels, block, stride;

  // Calls visit(offset, channel, lanes) for each.
  template <class Visit>
  NORMONNX_INLINE void for_each(Visit visit) const {
    int64_t offset = 0;
    for_vectors(0, channels, [&](int64_t channel, auto lanes) NORMONNX_LAMBDA {
      visit(offset, channel, lanes);
      const bool ends_block = ((channel + kLanes) & (block - 1)) == 0;
      offset += ends_block ? stride - block + kLanes : kLanes;
    });
  }
};

template <bool kCentred>
void measure_positions(const Problem& p, const Block& blocks, Tile& tile) {
  const ChannelVectors vectors{p.middle, p.fusion->block, blocks.stride};
  const float* const x = static_cast<const float*>(source_of(p)) + blocks.start;
  const int64_t block = vectors.block, count = blocks.length / block;
  // A position's first vector is a run of its own, whose mean serves as the pivot.
  const Runs<kCentred, float> first_vectors{x, count, std::min(kLanes, p.middle), block, 0};
  first_vectors.choose_pivots(p, tile);

  Vec sums[kMaxBatch], squares[kMaxBatch];
  for (bool may_retry = true;; may_retry = false) {
    for_bands<kUnroll>(count, [&](int64_t first, auto band) NORMONNX_LAMBDA {
      SeveralSums<kCentred, band.value> totals;
      vectors.for_each([&](int64_t offset, int64_t, auto lanes) NORMONNX_LAMBDA {
        NORMONNX_UNROLLED for (int64_t i = 0; i < band.value; ++i) {
          totals.add(i, x + (first + i) * block + offset, tile.centre[first + i], lanes);
        }
      });
      NORMONNX_UNROLLED for (int64_t i = 0; i < band.value; ++i) {
        if (kCentred) sums[first + i] = totals.sums[i];
        squares[first + i] = totals.squares[i];
      }
    });
    const Runs<kCentred, float> positions{x, count, p.middle, block, 0};
    if (!positions.fill(p, tile, sums, squares) || !may_retry) return;
    move_pivots_to_means(tile, 0, count);
  }
}

template <class Lanes>
NORMONNX_INLINE Vec channel_values(const Parameter& parameter, int64_t channel, Lanes lanes) {
  if (!parameter.data) return 0;
  return parameter.stride ? load(parameter.data + channel, lanes) : Vec(*parameter.data);
}

// Leaves the padding alone. Fetches the next positions meanwhile.
template <Activation kActivation>
void write_positions(const Problem& p, const Block& blocks, const Tile& tile, Parameter scales,
                     Parameter biases) {
  const int64_t block = p.fusion->block, length = blocks.length;
  const Activate<kActivation> activate(p, 0);
  const ChannelVectors vectors{p.middle, block, blocks.stride};
  const float* const source = static_cast<const float*>(source_of(p)) + blocks.start;
  float* const target = static_cast<float*>(p.y) + blocks.start;
  vectors.for_each([&](int64_t offset, int64_t channel, auto lanes) NORMONNX_LAMBDA {
    const Vec scale = channel_values(scales, channel, lanes);
    const Vec bias = channel_values(biases, channel, lanes);
    for_bands<kUnroll>(length / block, [&](int64_t first, auto band) NORMONNX_LAMBDA {
      const int64_t at = offset + first * block;
      Vec v[band.value];
      NORMONNX_UNROLLED for (int64_t i = 0; i < band.value; ++i) {
        prefetch(source + at + i * block, length);
        const Vec unit = PlaneMap(tile.map(first + i))(load(source + at + i * block, lanes));
        v[i] = activate(xsimd::fma(unit, scale, bias));
      }
      NORMONNX_UNROLLED for (int64_t i = 0; i < band.value; ++i)
          store(target + at + i * block, v[i], lanes);
    });
  });
}

}  // namespace
}  // namespace normonnx::cpu
