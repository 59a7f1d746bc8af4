// The activations' minimax polynomials, lowest power first, for a float or a SIMD vector.
#pragma once

#include <cmath>

#include "common/problem.h"

namespace normonnx {

template <class Real, class... Higher>
NORMONNX_INLINE Real polynomial([[maybe_unused]] Real x, float lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return lowest;
  } else {
    using std::fma;  // Found by argument where Real is a SIMD type.
    return fma(polynomial(x, higher...), x, Real(lowest));
  }
}

// log2 of the normal distribution's tail beyond a positive `distance`. It falls for ever.
template <class Real>
NORMONNX_INLINE Real log2_normal_tail(Real distance) {
  return polynomial(distance, -1.f, -1.15110791f, -0.459177315f, -0.0526097976f, 0.00725193461f,
                    -0.000296989805f, -0.000114364564f, 2.32560888e-05f, -1.41571081e-06f);
}

// sin²(π f) / f², from the square of an f between -1/2 and 1/2.
template <class Real>
NORMONNX_INLINE Real sinc_squared(Real square) {
  return polynomial(square, 9.86960316f, -32.4696045f, 42.7257538f, -30.0887775f, 13.0006104f,
                    -3.28591394f);
}

}  // namespace normonnx
