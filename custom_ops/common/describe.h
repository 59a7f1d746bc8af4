// Checks a call's attributes and shapes, and turns it into a Problem. Whatever breaks a rule of
// docs/custom-ops.md throws std::invalid_argument.
#pragma once

#include <optional>
#include <vector>

#include "common/c_api.h"
#include "common/ops.h"
#include "common/problem.h"

namespace normonnx {

using Tensor = NormonnxTensor;

struct FusionSettings {
  Fusion fusion;  // Without its tensors.
  int64_t channels = 0;
};

// An op reads only the attributes that it has.
struct Attributes {
  float epsilon = 0;
  float floor = 0;
  float offset = 0;
  float alpha = 0;
  int64_t num_groups = 1;
  int64_t correction = 0;
  std::vector<int64_t> axes;
  std::optional<FusionSettings> fused = {};
};

void check_attributes(const Op& op, const Attributes& attributes);

// Checks the settings, and appends the inputs of the stages to those of the op.
FusionSettings add_fusion(Op& op, const NormonnxFusion& settings);

void check_input_count(const Op& op, size_t count);

void check_rank(Input input, size_t rank);

class Description {
 public:
  // Takes checked attributes and one tensor per input of the op.
  Description(const Op& op, DType dtype, const Attributes& attributes, const Tensor* inputs);
  Description(const Description&) = delete;  // The public members point into the private ones.

  Tensor output;  // Only its shape counts.
  // Nothing where the output is empty. The caller fills in `y` and `sum`.
  std::optional<Problem> problem;

 private:
  Broadcast broadcast_;
  Fusion fusion_;
};

}  // namespace normonnx
