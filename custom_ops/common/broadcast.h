// How X and the residual are read where their shapes differ.
#pragma once

#include <cstddef>
#include <cstdint>

namespace normonnx {

constexpr size_t kMaxRank = 64;  // NumPy's limit too. A set of axes fits one word.

// Strides count elements, and are 0 along the axes that a tensor is repeated over.
struct Broadcast {
  size_t rank;
  int64_t shape[kMaxRank];  // Of the sum.
  int64_t x_strides[kMaxRank];
  int64_t residual_strides[kMaxRank];
};

}  // namespace normonnx
