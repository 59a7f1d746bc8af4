// Compiles only if common/ort_abi.h agrees with ONNX Runtime's official header.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "common/ort_abi.h"
#include "common/problem.h"

namespace {

namespace ort = normonnx::ort;

// An official type as ort_abi.h spells it.
template <class T>
struct Ours {
  using Type = std::conditional_t<std::is_enum_v<T>, int, T>;
  static_assert(sizeof(std::conditional_t<std::is_enum_v<T>, T, int>) == sizeof(int));
};
template <class T>
using OursOf = typename Ours<T>::Type;

// clang-format off
template <> struct Ours<const OrtApi*> { using Type = const ort::ApiTable*; };
template <> struct Ours<const OrtCustomOp*> { using Type = const ort::CustomOp*; };
// clang-format on

template <class Result, class... Parameters, bool kNoexcept>
struct Ours<Result (*)(Parameters...) noexcept(kNoexcept)> {
  using Type = OursOf<Result> (*)(OursOf<Parameters>...);
};

#define SAME_TYPE(Own, Official, name) \
  static_assert(std::is_same_v<decltype(Own::name), OursOf<decltype(Official::name)>>, #name);

#define CHECK_FUNCTION(position, name, ...)                                      \
  static_assert(offsetof(OrtApi, name) == position * sizeof(void (*)()), #name); \
  SAME_TYPE(ort::Api, OrtApi, name)

NORMONNX_ORT_FUNCTIONS(CHECK_FUNCTION)

#define CHECK_MEMBER(Own, Official, name)                                \
  static_assert(offsetof(Own, name) == offsetof(Official, name), #name); \
  SAME_TYPE(Own, Official, name)

CHECK_MEMBER(ort::ApiBase, OrtApiBase, GetApi)
CHECK_MEMBER(ort::ApiBase, OrtApiBase, GetVersionString)

#define CHECK_CALLBACK(name) CHECK_MEMBER(ort::CustomOp, OrtCustomOp, name)

CHECK_CALLBACK(CreateKernel)
CHECK_CALLBACK(GetName)
CHECK_CALLBACK(GetExecutionProviderType)
CHECK_CALLBACK(GetInputType)
CHECK_CALLBACK(GetInputTypeCount)
CHECK_CALLBACK(GetOutputType)
CHECK_CALLBACK(GetOutputTypeCount)
CHECK_CALLBACK(KernelCompute)
CHECK_CALLBACK(KernelDestroy)
CHECK_CALLBACK(GetInputCharacteristic)
CHECK_CALLBACK(GetOutputCharacteristic)
CHECK_CALLBACK(GetInputMemoryType)
CHECK_CALLBACK(GetVariadicInputMinArity)
CHECK_CALLBACK(GetVariadicInputHomogeneity)
CHECK_CALLBACK(GetVariadicOutputMinArity)
CHECK_CALLBACK(GetVariadicOutputHomogeneity)
CHECK_CALLBACK(CreateKernelV2)
CHECK_CALLBACK(KernelComputeV2)
CHECK_CALLBACK(InferOutputShapeFn)
CHECK_CALLBACK(GetStartVersion)
CHECK_CALLBACK(GetEndVersion)
CHECK_CALLBACK(GetMayInplace)
CHECK_CALLBACK(ReleaseMayInplace)
CHECK_CALLBACK(GetAliasMap)
CHECK_CALLBACK(ReleaseAliasMap)
CHECK_MEMBER(ort::CustomOp, OrtCustomOp, version)
static_assert(sizeof(ort::CustomOp) == sizeof(OrtCustomOp));

static_assert(ort::kApiVersion <= ORT_API_VERSION);
static_assert(ort::kFail == ORT_FAIL && ort::kInvalidArgument == ORT_INVALID_ARGUMENT);
static_assert(ort::kRequired == INPUT_OUTPUT_REQUIRED && ort::kOptional == INPUT_OUTPUT_OPTIONAL);
static_assert(ort::kMemTypeDefault == OrtMemTypeDefault);
static_assert(int(normonnx::DType::Float32) == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
static_assert(int(normonnx::DType::Float16) == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16);
static_assert(int(normonnx::DType::BFloat16) == ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16);

}  // namespace
