// The epilogues. Each keeps NaN.
#pragma once

#include <cmath>

#include "cuda/pack.h"

namespace normonnx::cuda {

// y * sigmoid(t)
NORMONNX_DEVICE float gated(float y, float t) {
  constexpr float kLog2E = 1.44269504f;
  return y * fast_reciprocal(1 + fast_exp2(-kLog2E * t));
}

NORMONNX_DEVICE float gelu(float y) {
  constexpr float kInverseRootTwo = 0.70710678f;
  return y / 2 * (1 + erff(y * kInverseRootTwo));
}

// (1 + tanh(t)) / 2 is sigmoid(2t).
NORMONNX_DEVICE float gelu_tanh(float y) {
  constexpr float kLinear = 1.59576912f;  // 2 * sqrt(2 / pi)
  constexpr float kCubic = kLinear * 0.044715f;
  return gated(y, y * (kLinear + kCubic * y * y));
}

// sinf has a slow path that uses local memory. The square has period pi, so whole half turns are
// taken off here, with frequency / pi as the sum of two floats.
template <int kWidth>
NORMONNX_DEVICE Floats<kWidth> snake(const Floats<kWidth>& y, float frequency, float amplitude) {
  constexpr double kInversePi = 0.31830988618379067;
  constexpr float kHigh = kInversePi, kLow = kInversePi - kHigh;
  const float high = frequency * kHigh;
  const float low = fmaf(frequency, kLow, fmaf(frequency, kHigh, -high));
  return make_pack<float, kWidth>([&](int i) {
    const float wave = sin_pi(fmaf(low, y[i], fmaf(high, y[i], -rintf(high * y[i]))));
    return y[i] + amplitude * wave * wave;
  });
}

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
