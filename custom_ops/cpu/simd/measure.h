// Statistics in one pass, as sums about a pivot: the mean of the first few values. Where the pivot
// turns out to be far from the mean, the sums are taken again about the mean that they gave.
#pragma once

#include "cpu/loops.h"
#include "cpu/simd/memory.h"

namespace normonnx::cpu {
namespace {

// Cancellation multiplies the rounding error of the variance by 1 + offset² / variance.
constexpr float kMaxOffsetSquaredPerVariance = 2;

// Fills kLanes entries from their sums. Returns whether those are accurate, and otherwise leaves a
// better pivot in `centre`.
template <bool kCentred>
NORMONNX_INLINE bool settle(const Problem& p, Tile& tile, int64_t at, float count, Vec sum,
                            Vec squares, bool may_retry) {
  Vec offset = 0, m2 = squares;
  if constexpr (kCentred) {
    offset = sum * (1 / count);
    const Vec excess = offset * sum;
    m2 = squares - excess;
    if (may_retry && xsimd::any(excess > m2 * kMaxOffsetSquaredPerVariance)) {
      store(tile.centre + at, load(tile.centre + at) + offset);
      return false;
    }
    m2 = xsimd::max(m2, Vec(0));
  } else {
    store(tile.centre + at, Vec(0));
  }
  const Vec scale = normalizer<Vec>(p, {count, offset, m2});
  store(tile.offset + at, offset);
  store(tile.m2 + at, m2);
  store(tile.scale + at, scale);
  store(tile.shift + at, -offset * scale);
  return true;
}

template <bool kCentred>
struct Sums {
  Vec sum = 0, squares = 0;

  template <class T, class Lanes>
  NORMONNX_INLINE void add(const T* x, Vec pivot, const Lanes& lanes) {
    Vec v = load(x, lanes);
    if constexpr (kCentred) {
      v = keep(v - pivot, lanes);
      sum += v;
    }
    squares = xsimd::fma(v, v, squares);
  }

  NORMONNX_INLINE Sums operator+(const Sums& other) const {
    return {sum + other.sum, squares + other.squares};
  }
};

template <bool kCentred, class T>
NORMONNX_INLINE Sums<kCentred> sum_run(const T* x, const Extent& extent, Vec pivot) {
  Sums<kCentred> a;
  int64_t i = 0;
  if (extent.whole >= 8 * kLanes) {
    Sums<kCentred> b, c, d;  // Four chains hide the latency of an addition.
    for (; i + 4 * kLanes <= extent.whole; i += 4 * kLanes) {
      a.add(x + i, pivot, Whole{});
      b.add(x + i + kLanes, pivot, Whole{});
      c.add(x + i + 2 * kLanes, pivot, Whole{});
      d.add(x + i + 3 * kLanes, pivot, Whole{});
    }
    a = (a + b) + (c + d);
  }
  extent.each([&](int64_t at, const auto& lanes) NORMONNX_LAMBDA { a.add(x + at, pivot, lanes); },
              i);
  return a;
}

// kLanes runs share each horizontal sum, square root and division.
template <bool kCentred, class T>
void measure_runs(const Problem& p, const T* x, const Block block, Tile& tile) {
  const Extent extent(block.length);
  const auto lanes_from = [&](int64_t first) { return std::min(kLanes, block.count - first); };
  Vec sums[kLanes], squares[kLanes];
  if constexpr (kCentred) {
    const Part head(std::min(kLanes, block.length));
    for (int64_t first = 0; first < block.count; first += kLanes) {
      const int64_t count = lanes_from(first);
      for (int64_t i = 0; i < count; ++i) sums[i] = load(x + (first + i) * block.stride, head);
      store(tile.centre + first, sum_each(sums, count) * (1.f / head.count));
    }
  }
  for (int64_t first = 0; first < block.count; first += kLanes) {
    const int64_t count = lanes_from(first);
    for (bool may_retry = true;; may_retry = false) {
      for (int64_t i = 0; i < count; ++i) {
        const Vec pivot = kCentred ? tile.centre[first + i] : 0;
        const auto run = sum_run<kCentred>(x + (first + i) * block.stride, extent, pivot);
        sums[i] = run.sum;
        squares[i] = run.squares;
      }
      const Vec sum = kCentred ? sum_each(sums, count) : Vec(0);
      if (settle<kCentred>(p, tile, first, block.length, sum, sum_each(squares, count), may_retry))
        break;
    }
  }
}

// Reads a few rows side by side, so that memory is walked along the rows.
template <bool kCentred, class T>
void measure_columns(const Problem& p, const T* x, const Block block, Tile& tile) {
  constexpr int64_t kBand = 8;
  const Extent extent(block.length);
  const int64_t head = std::min(2 * kBand, block.count);
  extent.each([&](int64_t j, const auto& lanes) NORMONNX_LAMBDA {
    Vec sum = 0;
    for (int64_t i = 0; kCentred && i < head; ++i) sum += load(x + i * block.stride + j, lanes);
    store(tile.centre + j, sum * (1.f / head));
  });

  Sums<kCentred> totals[Tile::kCapacity / kLanes];
  const auto add_band = [&](const T* top, int64_t rows, int64_t j, const auto& lanes)
                            NORMONNX_LAMBDA {
                              const Vec pivot = load(tile.centre + j);
                              Sums<kCentred> band;
#pragma GCC unroll 8
                              for (int64_t i = 0; i < rows; ++i)
                                band.add(top + i * block.stride + j, pivot, lanes);
                              return band;
                            };
  for (bool may_retry = true;; may_retry = false) {
    for (int64_t first = 0; first < block.count; first += kBand) {
      const int64_t rows = std::min(kBand, block.count - first);
      extent.each([&](int64_t j, const auto& lanes) NORMONNX_LAMBDA {
        const auto band = add_band(x + first * block.stride, rows, j, lanes);
        totals[j / kLanes] = first ? totals[j / kLanes] + band : band;
      });
    }
    bool is_accurate = true;
    for (int64_t j = 0; j < block.length; j += kLanes) {
      const auto& [sum, squares] = totals[j / kLanes];
      is_accurate &= settle<kCentred>(p, tile, j, block.count, sum, squares, may_retry);
    }
    if (is_accurate) return;
  }
}

}  // namespace
}  // namespace normonnx::cpu
