// Measures and writes strips of columns. A few rows are walked side by side, so that memory is read
// along the rows and what belongs to a column is loaded once for all of them.
#pragma once

#include "cpu/simd/measure.h"
#include "cpu/simd/write.h"

namespace normonnx::cpu {
namespace {

template <int64_t kCount>
using Count = std::integral_constant<int64_t, kCount>;

// Calls band(first, Count) on bands that cover `rows`.
template <int64_t kBand, class Band>
NORMONNX_INLINE void for_bands(int64_t rows, Band band) {
  int64_t first = 0;
  for (; first + kBand <= rows; first += kBand) band(first, Count<kBand>{});
  for (; first < rows; ++first) band(first, Count<1>{});
}

// The mean of a few rows, from all over the strip that begins at x.
template <bool kCentred, class T>
NORMONNX_INLINE void choose_column_pivots(const T* x, const Block& strip, float* pivots) {
  const int64_t sampled = kCentred ? std::min<int64_t>(8, strip.count) : 0;
  const int64_t gap = std::max<int64_t>(1, strip.count / 8) * strip.stride;
  for_vectors(0, strip.length, [&](int64_t j, auto lanes) NORMONNX_LAMBDA {
    Vec sum = 0;
    for (int64_t i = 0; i < sampled; ++i) sum += load(x + i * gap + j, lanes);
    store(pivots + j, kCentred ? sum * (1.f / sampled) : sum);
  });
}

NORMONNX_INLINE void move_pivots_to_means(Tile& tile, int64_t first, int64_t count) {
  for (int64_t j = first; j < first + count; j += kLanes) {
    store(tile.centre + j, load(tile.centre + j) + load(tile.offset + j));
  }
}

template <bool kCentred, class T>
void measure_columns(const Problem& p, const Block& strip, Tile& tile) {
  const Block block = strip;
  const T* const x = static_cast<const T*>(source_of(p)) + block.start;
  choose_column_pivots<kCentred>(x, block, tile.centre);

  for (bool may_retry = true;; may_retry = false) {
    Vec sums[Tile::kCapacity / kLanes], squares[Tile::kCapacity / kLanes];
    for (int64_t j = 0; j < block.length; j += kLanes) sums[j / kLanes] = squares[j / kLanes] = 0;
    for_bands<8>(block.count, [&](int64_t first, auto rows) NORMONNX_LAMBDA {
      for_vectors(0, block.length, [&](int64_t j, auto lanes) NORMONNX_LAMBDA {
        const size_t vector = size_t(j) / kLanes;
        Sums<kCentred> total{sums[vector], squares[vector]};
        total.template add_several<rows.value>(x + first * block.stride + j, block.stride,
                                               load(tile.centre + j), lanes);
        if (kCentred) sums[vector] = total.sum;
        squares[vector] = total.squares;
      });
    });
    uint64_t inaccurate = 0;
    for (int64_t j = 0; j < block.length; j += kLanes) {
      inaccurate |= store_statistics<kCentred>(p, tile, j, block.count, sums[j / kLanes],
                                               squares[j / kLanes]);
    }
    if (!inaccurate || !may_retry) return;
    move_pivots_to_means(tile, 0, block.length);
  }
}

template <class T, Activation kActivation>
void write_columns(const Problem& p, const Block& strip, const Tile& tile, Parameter scales,
                   Parameter biases) {
  const Block block = strip;
  const Activate<kActivation> activate(p, 0);
  const T* const source = static_cast<const T*>(source_of(p)) + block.start;
  T* const target = static_cast<T*>(p.y) + block.start;
  for_bands<4>(block.count, [&](int64_t first, auto rows) NORMONNX_LAMBDA {
    const T* const x = source + first * block.stride;
    T* const y = target + first * block.stride;
    Vec scale[rows.value], bias[rows.value];
    NORMONNX_UNROLLED for (int64_t i = 0; i < rows.value; ++i) {
      scale[i] = scales.data ? scales.data[(first + i) * scales.stride] : 1;
      bias[i] = biases.data ? biases.data[(first + i) * biases.stride] : 0;
    }
    for_vectors(0, block.length, [&](int64_t j, auto lanes) NORMONNX_LAMBDA {
      const Vec centre = load(tile.centre + j), unit = load(tile.scale + j),
                shift = load(tile.shift + j);
      Vec v[rows.value];
      NORMONNX_UNROLLED for (int64_t i = 0; i < rows.value; ++i) {
        v[i] = xsimd::fma(load(x + i * block.stride + j, lanes) - centre, unit, shift);
        v[i] = activate(xsimd::fma(v[i], scale[i], bias[i]));
      }
      NORMONNX_UNROLLED for (int64_t i = 0; i < rows.value; ++i)
          store(y + i * block.stride + j, v[i], lanes);
    });
  });
}

}  // namespace
}  // namespace normonnx::cpu
