// The epilogues. Each keeps NaN.
#pragma once

#include <cmath>

#include "common/polynomials.h"
#include "cuda/pack.h"

namespace normonnx::cuda {

// y * sigmoid(t)
NORMONNX_DEVICE float gated(float y, float t) {
  constexpr float kLog2E = 1.44269504f;
  return y * fast_reciprocal(1 + fast_exp2(-kLog2E * t));
}

// erff takes twice the instructions, which would set the pace for 16-bit types.
NORMONNX_DEVICE float gelu(float y) {
  const float tail = fast_exp2(log2_normal_tail(fabsf(y)));
  return y * (y < 0 ? tail : 1 - tail);
}

// (1 + tanh(t)) / 2 is sigmoid(2t).
NORMONNX_DEVICE float gelu_tanh(float y) {
  constexpr float kLinear = 1.59576912f;  // 2 * sqrt(2 / pi)
  constexpr float kCubic = kLinear * 0.044715f;
  return gated(y, y * (kLinear + kCubic * y * y));
}

// sin² has period π, so only the fraction of y * frequency / π matters. With frequency / π as the
// sum of two floats, that fraction stays accurate for large arguments.
class Snake {
 public:
  NORMONNX_DEVICE Snake(float frequency, float amplitude) : amplitude_(amplitude) {
    constexpr double kInversePi = 0.31830988618379067;
    constexpr float kHigh = kInversePi, kLow = kInversePi - kHigh;
    high_ = frequency * kHigh;
    low_ = fmaf(frequency, kLow, fmaf(frequency, kHigh, -high_));
  }

  template <int kWidth>
  NORMONNX_DEVICE Floats<kWidth> operator()(const Floats<kWidth>& y) const {
    return make_pack<float, kWidth>([&](int i) {
      const float rest = fmaf(low_, y[i], fmaf(high_, y[i], -rintf(high_ * y[i])));
      const float fraction = rest - rintf(rest), square = fraction * fraction;
      return fmaf(amplitude_ * square, sinc_squared(square), y[i]);
    });
  }

 private:
  float high_, low_, amplitude_;
};

// Calls loop(activate), where activate(pack) is the problem's activation, so that the choice is
// made outside the loop. Snake needs a channel, and is left to the caller.
template <int kWidth, class Loop>
NORMONNX_DEVICE void with_activation(const Problem& p, Loop loop) {
  const auto run = [&](auto function) {
    loop([&](const Floats<kWidth>& y) {
      return make_pack<float, kWidth>([&](int i) { return function(y[i]); });
    });
  };
  switch (p.activation) {
    case Activation::Relu:
      return run([](float y) { return y < 0 ? 0.0f : y; });
    case Activation::LeakyRelu:
      return run([&](float y) { return y < 0 ? p.alpha * y : y; });
    case Activation::Silu:
      return run([](float y) { return gated(y, y); });
    case Activation::Gelu:
      return run([](float y) { return gelu(y); });
    case Activation::GeluTanh:
      return run([](float y) { return gelu_tanh(y); });
    default:
      return run([](float y) { return y; });
  }
}

}  // namespace normonnx::cuda
