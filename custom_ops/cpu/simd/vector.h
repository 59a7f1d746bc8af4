// The SIMD type of the instruction set that this translation unit is compiled for.
#pragma once

#include <cstdint>
#include <xsimd/xsimd.hpp>

#include "common/problem.h"

#define NORMONNX_LAMBDA __attribute__((always_inline))

// Everything in simd/ is unnamed, so that the linker cannot swap one instruction set's copy of a
// function for another's.
namespace normonnx::cpu {
namespace {

using Vec = xsimd::batch<float>;
using Bits = xsimd::batch<uint32_t>;
using Ints = xsimd::batch<int32_t>;
constexpr int64_t kLanes = Vec::size;

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// Which lanes a load or store touches: all of them, or the first `count`.
struct Whole {};
struct Part {
  int64_t count;
  Vec::batch_bool_type mask;

  NORMONNX_INLINE explicit Part(int64_t count) : count(count) {
#ifdef __AVX512F__
    mask = static_cast<__mmask16>((1u << count) - 1);
#else
    constexpr float lanes[] = {0, 1, 2, 3, 4, 5, 6, 7};
    mask = Vec::load_unaligned(lanes) < Vec(static_cast<float>(count));
#endif
  }
};

NORMONNX_INLINE Vec keep(Vec v, Whole) { return v; }
NORMONNX_INLINE Vec keep(Vec v, const Part& part) { return xsimd::select(part.mask, v, Vec(0)); }

// A length in whole vectors and a rest, worked out once for many runs.
struct Extent {
  int64_t whole;
  Part rest;

  NORMONNX_INLINE explicit Extent(int64_t length)
      : whole(length & -kLanes), rest(length & (kLanes - 1)) {}

  template <class Step>
  NORMONNX_INLINE void each(Step step, int64_t from = 0) const {
    for (int64_t i = from; i < whole; i += kLanes) step(i, Whole{});
    if (rest.count) step(whole, rest);
  }
};

#ifdef __AVX512F__
// xsimd 14.1's haddp returns these sums in the wrong lanes. Each level adds neighbouring lanes, and
// halves the number of vectors.
template <int64_t kVectors>
NORMONNX_INLINE Vec fold(const Vec* vectors, int64_t count) {
  if constexpr (kVectors == 1) {
    return *vectors;
  } else {
    constexpr int64_t half = kVectors / 2;
    const Vec a = fold<half>(vectors, count);
    const Vec b = count > half ? fold<half>(vectors + half, count - half) : a;
    const Ints even(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    return Vec(_mm512_permutex2var_ps(a, even, b)) + Vec(_mm512_permutex2var_ps(a, even + 1, b));
  }
}
#endif

// Lane i is the sum of vectors[i], for i below `count`. The other lanes repeat some of those.
NORMONNX_INLINE Vec sum_each(Vec (&vectors)[kLanes], int64_t count) {
#ifdef __AVX512F__
  return fold<kLanes>(vectors, count);
#else
  if (count == 1) return xsimd::reduce_add(vectors[0]);
  for (int64_t i = count; i < kLanes; ++i) vectors[i] = vectors[0];
  return xsimd::haddp(vectors);
#endif
}

}  // namespace
}  // namespace normonnx::cpu
