#include "common/ort_kernel.h"

#include <memory>

#include "common/ort_status.h"

namespace normonnx::ort {
namespace {

Attributes read_attributes(const Api& api, const Op& op, const OrtKernelInfo* info) {
  const auto read = [&](const char* name, const char* type, auto getter, auto... results) {
    if (Status status = getter(info, name, results...)) {
      api.ReleaseStatus(status);
      throw std::invalid_argument(std::string("needs the ") + type + " attribute " + name);
    }
  };
  const auto get_float = api.KernelInfoGetAttribute_float;
  const auto get_int = api.KernelInfoGetAttribute_int64;
  const auto get_ints = api.KernelInfoGetAttributeArray_int64;
  Attributes attributes;
  if (op.has(kEpsilon)) read("epsilon", "float", get_float, &attributes.epsilon);
  if (op.has(kGuards)) read("floor", "float", get_float, &attributes.floor);
  if (op.has(kGuards)) read("offset", "float", get_float, &attributes.offset);
  if (op.has(kCorrection)) read("correction", "int", get_int, &attributes.correction);
  if (op.has(kNumGroups)) read("num_groups", "int", get_int, &attributes.num_groups);
  if (op.activation == Activation::LeakyRelu) read("alpha", "float", get_float, &attributes.alpha);
  if (op.has(kAxes)) {
    size_t count = 0;
    read("axes", "ints", get_ints, nullptr, &count);
    attributes.axes.resize(count);
    read("axes", "ints", get_ints, attributes.axes.data(), &count);
  }
  check_attributes(op, attributes);
  return attributes;
}

struct IntraOpPool {
  const Api& api;
  OrtKernelContext* context;

  static void parallel_for(void* pool, void (*task)(void*, size_t), void* data, size_t count) {
    const auto& [api, context] = *static_cast<IntraOpPool*>(pool);
    check(api, api.KernelContext_ParallelFor(context, task, count, /*num_batch=*/0, data));
  }
};

// Freed while the kernel may still be running. That is safe because ORT's arena hands the block
// only to later work on the same stream.
class DeviceScratch {
 public:
  DeviceScratch(const Api& api, OrtKernelContext* context, const OrtValue* beside, size_t bytes)
      : api_(api), allocator_(nullptr, api.ReleaseAllocator) {
    if (bytes == 0) return;
    const OrtMemoryInfo* memory = nullptr;
    OrtAllocator* allocator = nullptr;
    check(api, api.GetTensorMemoryInfo(beside, &memory));
    check(api, api.KernelContext_GetAllocator(context, memory, &allocator));
    allocator_.reset(allocator);
    check(api, api.KernelContext_GetScratchBuffer(context, memory, bytes, &data_));
    if (!data_) throw std::bad_alloc();
  }

  ~DeviceScratch() {
    if (data_) api_.ReleaseStatus(api_.AllocatorFree(allocator_.get(), data_));
  }

  void* data() const { return data_; }

 private:
  const Api& api_;
  std::unique_ptr<OrtAllocator, void (*)(OrtAllocator*)> allocator_;
  void* data_ = nullptr;
};

}  // namespace

Kernel::Kernel(const Api& api, const Op& op, DType dtype, const Backend& backend,
               const OrtKernelInfo* info)
    : api_(api),
      op_(op),
      dtype_(dtype),
      backend_(backend),
      attributes_(read_attributes(api, op, info)) {}

Status Kernel::compute(OrtKernelContext* context) const {
  return status_of(api_, op_.name, [&] {
    int64_t shapes[kMaxInputs][kMaxRank];
    Tensor inputs[kMaxInputs] = {};
    for (size_t i = 0; i < op_.inputs.size(); ++i) inputs[i] = read_input(context, i, shapes[i]);
    Description description(op_, dtype_, attributes_, inputs);
    std::optional<Problem>& problem = description.problem;

    size_t output_count = 0;
    check(api_, api_.KernelContext_GetOutputCount(context, &output_count));
    void* y = output(context, 0, description.output);
    void* sum = output_count > 1 ? output(context, 1, description.output) : nullptr;
    if (!problem) return;
    if (!y) throw std::invalid_argument("the output Y is missing");
    problem->y = y;
    problem->sum = sum;
    if (backend_.memory == Memory::Host) {
      run_on_host(context, *problem);
    } else {
      run_on_device(context, *problem);
    }
  });
}

const OrtValue* Kernel::input(OrtKernelContext* context, size_t index) const {
  const OrtValue* value = nullptr;
  check(api_, api_.KernelContext_GetInput(context, index, &value));
  if (!value) {
    throw std::invalid_argument(std::string(input_name(op_.inputs[index])) + " is missing");
  }
  return value;
}

// Null for an output with an empty name.
void* Kernel::output(OrtKernelContext* context, size_t index, const Tensor& like) const {
  OrtValue* value = nullptr;
  check(api_, api_.KernelContext_GetOutput(context, index, like.shape, like.rank, &value));
  return value ? data(value) : nullptr;
}

void* Kernel::data(const OrtValue* value) const {
  void* pointer = nullptr;
  check(api_, api_.GetTensorMutableData(const_cast<OrtValue*>(value), &pointer));
  return pointer;
}

Tensor Kernel::read_input(OrtKernelContext* context, size_t index, int64_t* shape) const {
  const OrtValue* value = input(context, index);
  ShapeInfo* info = nullptr;
  check(api_, api_.GetTensorTypeAndShape(value, &info));
  const std::unique_ptr<ShapeInfo, void (*)(ShapeInfo*)> owner(info,
                                                               api_.ReleaseTensorTypeAndShapeInfo);
  size_t rank = 0;
  check(api_, api_.GetDimensionsCount(info, &rank));
  check_rank(op_.inputs[index], rank);
  check(api_, api_.GetDimensions(info, shape, rank));
  return {data(value), shape, rank};
}

void Kernel::run_on_host(OrtKernelContext* context, const Problem& problem) const {
  IntraOpPool pool{api_, context};
  backend_.run(problem, {host_scratch(backend_.scratch_bytes(problem)), nullptr,
                         IntraOpPool::parallel_for, &pool});
}

void Kernel::run_on_device(OrtKernelContext* context, const Problem& problem) const {
  const DeviceScratch scratch(api_, context, input(context, 0), backend_.scratch_bytes(problem));
  Resources resources;
  resources.scratch = scratch.data();
  check(api_, api_.KernelContext_GetGPUComputeStream(context, &resources.stream));
  backend_.run(problem, resources);
}

}  // namespace normonnx::ort
