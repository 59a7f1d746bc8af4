// Layer, RMS and L2 norm over the channels of ORT's blocked layout. A position's channels lie in
// one short run in each block. A Block here is the blocks of some neighbouring positions.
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
    for (int64_t first = 0, offset = 0; first < channels; first += block, offset += stride) {
      for_vectors(0, std::min(block, channels - first),
                  [&](int64_t at, auto lanes)
                      NORMONNX_LAMBDA { visit(offset + at, first + at, lanes); });
    }
  }
};

// Up to kLanes positions, whose entries in the tile begin at `at`.
template <bool kCentred>
struct Positions {
  ChannelVectors vectors;
  const float* x;
  int64_t count, at;

  NORMONNX_INLINE void choose_pivots(Tile& tile) const {
    const int64_t sampled = std::min({kLanes, vectors.block, vectors.channels});
    Vec sum = 0;
    if constexpr (kCentred) {
      sum = sum_each(0, count, [&](int64_t i) NORMONNX_LAMBDA {
        const float* const first = x + i * vectors.block;
        return sampled == kLanes ? load(first) : load(first, Part{sampled});
      });
    }
    store(tile.centre + at, sum * (1.f / sampled));
  }

  // Returns whether the pivots were near enough to the means.
  NORMONNX_INLINE bool measure(const Problem& p, Tile& tile) const {
    Vec sums[kLanes], squares[kLanes];
    for_bands<kUnroll>(count, [&](int64_t first, auto band) NORMONNX_LAMBDA {
      Sums<kCentred> totals[band.value];
      vectors.for_each([&](int64_t offset, int64_t, auto lanes) NORMONNX_LAMBDA {
        NORMONNX_UNROLLED for (int64_t i = 0; i < band.value; ++i) {
          totals[i].add(x + (first + i) * vectors.block + offset, tile.centre[at + first + i],
                        lanes);
        }
      });
      NORMONNX_UNROLLED for (int64_t i = 0; i < band.value; ++i) {
        sums[first + i] = totals[i].sum;
        squares[first + i] = totals[i].squares;
      }
    });
    const auto total = [&](Vec* parts) NORMONNX_LAMBDA {
      return sum_each(0, count, [&](int64_t i) NORMONNX_LAMBDA { return parts[i]; });
    };
    const Vec sum = kCentred ? total(sums) : Vec(0);
    return !store_statistics<kCentred>(p, tile, at, vectors.channels, sum, total(squares));
  }
};

template <bool kCentred>
void measure_positions(const Problem& p, const Block& blocks, Tile& tile) {
  const ChannelVectors vectors{p.middle, p.fusion->block, blocks.stride};
  const float* const x = static_cast<const float*>(source_of(p)) + blocks.start;
  const int64_t count = blocks.length / vectors.block;
  for (int64_t at = 0; at < count; at += kLanes) {
    const Positions<kCentred> positions{vectors, x + at * vectors.block,
                                        std::min(kLanes, count - at), at};
    positions.choose_pivots(tile);
    for (bool may_retry = true; !positions.measure(p, tile) && may_retry; may_retry = false) {
      store(tile.centre + at, load(tile.centre + at) + load(tile.offset + at));
    }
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
  vectors.for_each([&](int64_t offset, int64_t channel, auto lanes) NORMONNX_LAMBDA {
    const float* const x = static_cast<const float*>(source_of(p)) + blocks.start + offset;
    float* const y = static_cast<float*>(p.y) + blocks.start + offset;
    const Vec scale = channel_values(scales, channel, lanes);
    const Vec bias = channel_values(biases, channel, lanes);
    for (int64_t i = 0, at = 0; at < length; ++i, at += block) {
      prefetch(x + at, length);
      const Vec unit = PlaneMap(tile.map(i))(load(x + at, lanes));
      store(y + at, activate(xsimd::fma(unit, scale, bias)), lanes);
    }
  });
}

}  // namespace
}  // namespace normonnx::cpu
