// The activations. They spend nothing on the last bit or on subnormal results.
#pragma once

#include <cmath>

#include "common/polynomials.h"
#include "cpu/simd/vector.h"

namespace normonnx::cpu {
namespace {

constexpr double kPi = 3.14159265358979323846;
constexpr double kLog2E = 1.44269504088896340736;

// 2^n, from a float whose lowest bits hold n + 127. That is 0 for -127 and infinity for 128.
NORMONNX_INLINE Vec power_of_two(Vec rounded) {
  return xsimd::bitwise_cast<float>(xsimd::bitwise_cast<uint32_t>(rounded) << 23);
}

constexpr float kRounder = 0x1.8p23f + 127;

// For t up to 0, with a relative error of 2e-7.
NORMONNX_INLINE Vec exp2(Vec t) {
  t = xsimd::max(t, Vec(-127));
  const Vec rounded = t + kRounder;
  return power_of_two(rounded) * polynomial(t - (rounded - kRounder), 1.f, 0.693147004f,
                                            0.240222424f, 0.0555073358f, 0.00967151672f,
                                            0.0013264739f);
}

// y / (1 + exp(-u)). Here exp(-u) is 2^n (even + odd) / (even - odd), to 4e-7, and its division
// merges with the other. The exponent is counted in eighths, so that y (even - odd) cannot
// overflow.
NORMONNX_INLINE Vec times_sigmoid(Vec y, Vec u) {
  const Vec rate = float(-kLog2E / 8), rounder = kRounder / 8, slope = 8.67783655f / 8;
  u = xsimd::min(xsimd::max(u, Vec(-88.7f)), Vec(88));
  const Vec rounded = xsimd::fma(u, rate, rounder);
  const Vec fraction = xsimd::fms(u, rate, rounded - rounder);
  const Vec even = xsimd::fma(fraction, fraction, Vec(25.0391f / 64));
  const Vec above = xsimd::fma(fraction, slope, even), below = xsimd::fnma(fraction, slope, even);
  return y * below / xsimd::fma(above, power_of_two(rounded), below);
}

NORMONNX_INLINE Vec leak(Vec y, Vec slope) { return xsimd::select(y < 0.f, y * slope, y); }

// Each activation is made once per run, from the problem and the run's channel.
template <Activation kActivation>
struct Activate {
  Vec alpha;

  NORMONNX_INLINE explicit Activate(float slope) : alpha(slope) {}
  NORMONNX_INLINE Activate(const Problem& p, int64_t) : alpha(p.alpha) {}

  NORMONNX_INLINE Vec operator()(Vec y) const {
    if constexpr (kActivation == Activation::Relu) {
      return xsimd::max(y, Vec(0));  // In this order NaN passes through.
    } else if constexpr (kActivation == Activation::LeakyRelu) {
      return leak(y, alpha);
    } else if constexpr (kActivation == Activation::Silu) {
      return times_sigmoid(y, y);
    } else if constexpr (kActivation == Activation::GeluTanh) {
      constexpr double factor = 2 * 0.797884560802865356;  // (1 + tanh u) / 2 = σ(2u)
      return times_sigmoid(y, y * polynomial(y * y, float(factor), float(factor * 0.044715)));
    } else if constexpr (kActivation == Activation::Gelu) {
      const Vec tail = exp2(log2_normal_tail(xsimd::abs(y)));
      return y * xsimd::select(y < 0.f, tail, 1.f - tail);
    } else {
      return y;
    }
  }
};

// sin² has period π, so only the fraction of y · frequency / π matters. That product is formed to
// 48 bits, which keeps the fraction accurate for large arguments.
template <>
struct Activate<Activation::Snake> {
  double rate;
  Vec amplitude;

  NORMONNX_INLINE Activate(const Problem& p, int64_t channel)
      : rate(p.frequency[channel] * (1 / kPi)), amplitude(p.amplitude[channel]) {}

  NORMONNX_INLINE Vec fraction(Vec y) const {
#if defined(__FMA__) || defined(__aarch64__)
    const float high = static_cast<float>(rate), low = static_cast<float>(rate - high);
    const Vec rest = xsimd::fma(y, Vec(low), xsimd::fms(y, Vec(high), xsimd::nearbyint(y * high)));
    return rest - xsimd::nearbyint(rest);
#else
    const auto of_pair = [&](__m128 pair) NORMONNX_LAMBDA {
      const auto periods = xsimd::batch<double>(_mm_cvtps_pd(pair)) * rate;
      return _mm_cvtpd_ps(periods - xsimd::nearbyint(periods));
    };
    return _mm_movelh_ps(of_pair(y), of_pair(_mm_movehl_ps(y, y)));
#endif
  }

  NORMONNX_INLINE Vec operator()(Vec y) const {
    const Vec f = fraction(y), square = f * f;
    return xsimd::fma(amplitude * square, sinc_squared(square), y);
  }
};

// The rest are only in stages.

struct Elu {
  Vec alpha;

  NORMONNX_INLINE Vec operator()(Vec y) const {
    const Vec negative = xsimd::fms(exp2(xsimd::min(y, Vec(0)) * float(kLog2E)), alpha, alpha);
    return xsimd::select(y < 0.f, negative, y);
  }
};

struct Clip {
  Vec low, high;

  // In this order NaN passes through.
  NORMONNX_INLINE Vec operator()(Vec y) const { return xsimd::min(xsimd::max(y, low), high); }
};

struct HardSwish {
  Vec alpha, beta;

  NORMONNX_INLINE Vec operator()(Vec y) const {
    return y * Clip{0.f, 1.f}(xsimd::fma(y, alpha, beta));
  }
};

}  // namespace
}  // namespace normonnx::cpu
