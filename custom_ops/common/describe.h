// Checks a call's attributes and shapes, and turns it into a Problem. Whatever breaks a rule of
// docs/custom-ops.md throws std::invalid_argument.
#pragma once

#include <optional>
#include <vector>

#include "common/c_api.h"
#include "common/ops.h"
#include "common/problem.h"

namespace normonnx {

constexpr size_t kMaxRank = 64;  // NumPy's limit too. A set of axes fits one word.

using Tensor = NormonnxTensor;

// An op reads only the attributes that it has.
struct Attributes {
  float epsilon = 0;
  float alpha = 0;
  int64_t num_groups = 1;
  int64_t correction = 0;
  std::vector<int64_t> axes;
};

void check_attributes(const Op& op, const Attributes& attributes);

void check_rank(Input input, size_t rank);

// Takes checked attributes and one tensor per input of the op. The caller fills in `y` and `sum`.
// Returns nothing where X is empty.
std::optional<Problem> describe(const Op& op, DType dtype, const Attributes& attributes,
                                const Tensor* inputs);

}  // namespace normonnx
