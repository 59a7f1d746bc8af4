# The CUDA targets, which docs/cuda.md explains.
NVCC ?= nvcc
CUDA_VENV ?= .venv-cuda
ORT_GPU ?= onnxruntime-gpu
GPU_PYTHON ?= python3
GPU_ARCHITECTURE ?= native

.PHONY: cuda install-cuda test-cuda-build test-cuda-emulated test-gpu sanitize-gpu bench-gpu

test: test-cuda-build test-cuda-emulated

nvcc_path := $(shell command -v $(NVCC))
needs_nvcc = $(if $(nvcc_path),,$(error $@ needs nvcc: put it on PATH, or set NVCC))
kernel_files := $(wildcard custom_ops/common/* custom_ops/cuda/*)

# The real library, with the CPU kernels.

define_for_cmake := --config-settings=cmake.define.
with_cuda = $(define_for_cmake)NORMONNX_CUDA=ON $(define_for_cmake)CMAKE_CUDA_COMPILER=$(nvcc_path)
installed_library := normonnx/lib/libnormonnx_ops.so
strict_library := build/cuda-strict/$(installed_library)

cuda: build/cuda/$(installed_library)

$(strict_library): with_cuda += $(define_for_cmake)NORMONNX_CUDA_STRICT=ON

build/%/$(installed_library): $(shell find custom_ops -type f) | setup
	$(needs_nvcc)
	$(PYTHON) -m pip install -q --no-deps --upgrade --target build/$* . $(with_cuda)
	touch $@

build/cuda.ptx: $(kernel_files)
	mkdir -p $(@D)
	$(NVCC) -std=c++17 -Icustom_ops -arch=sm_90 -ptx custom_ops/cuda/backend.cu -o $@

ifdef nvcc_path
test-cuda-build: $(strict_library) build/cuda.ptx
	NORMONNX_LIBRARY=$(strict_library) NORMONNX_PTX=build/cuda.ptx $(PYTHON) -m pytest -q tests/cuda
else
test-cuda-build:
	@echo "Skipped the CUDA build: $(NVCC) was not found."
endif

# The two ORT packages own the same files, so removing either damages the other.
install-cuda:
	$(needs_nvcc)
	test -x $(CUDA_VENV)/bin/python || python3 -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install -q . $(with_cuda)
	$(CUDA_VENV)/bin/python -m pip uninstall -q -y onnxruntime onnxruntime-gpu
	$(CUDA_VENV)/bin/python -m pip install -q "$(ORT_GPU)"

# The libraries for tests have no CPU kernels, and need nothing but a compiler.

test_sources := $(wildcard custom_ops/common/*.cpp) custom_ops/cuda/plan.cpp \
	tests/cuda/without_cpu.cpp
test_flags := -std=c++17 -Icustom_ops -DNORMONNX_WITH_CUDA
test_link_flags := -shared -Xlinker -z -Xlinker nodelete \
	-Xlinker --version-script=custom_ops/common/exports.map

emulator := tests/cuda/emulator
emulated_library := build/emulated/libemulated.so
emulated_objects := $(patsubst %.cpp,build/emulated/%.o,$(test_sources) $(wildcard $(emulator)/*.cpp))
emulated_headers := $(filter %.h %.mk,$(kernel_files)) $(wildcard $(emulator)/*.h)
# UBSan is what catches a misaligned vector.
sanitizers := -fsanitize=address,undefined -fno-sanitize-recover=all --param=asan-use-after-return=0
# Multiplies and adds are fused, as nvcc fuses them.
EMULATED_OPTIMIZATION ?= -O1 -fexpensive-optimizations -ffp-contract=fast
emulated_flags = $(test_flags) -I$(emulator) -fPIC -fvisibility=hidden -Wall -Wextra -g1 \
	-march=native $(EMULATED_OPTIMIZATION) $(sanitizers)

build/emulated/%.o: %.cpp $(emulated_headers)
	@mkdir -p $(@D)
	@$(CXX) $(emulated_flags) -c $< -o $@

build/emulated/custom_ops/common/ort_register.o: test_flags += -DRegisterCustomOps=RegisterLibraryOps
# Sanitizers, fortified builds and shadow stacks all object to jumps between stacks.
build/emulated/$(emulator)/fiber.o: sanitizers := -U_FORTIFY_SOURCE -fcf-protection=none

# Headers in the target's folder take the place of the real ones. That is how bugs are planted.
%/backend.emulated.o: custom_ops/cuda/backend.cu $(emulated_headers)
	@mkdir -p $(@D)
	@$(CXX) -I$* $(emulated_flags) -x c++ -c $< -o $@

%/libemulated.so: %/backend.emulated.o $(emulated_objects)
	@$(CXX) $(test_link_flags) $(sanitizers) $^ -o $@

.SECONDARY: $(emulated_objects) build/emulated/backend.emulated.o

# ASan looks for the C++ runtime when it starts, which is before Python loads it.
preloaded = $(foreach name,libasan.so libstdc++.so,$(shell $(CXX) -print-file-name=$(name)))
EMULATED_TESTS ?= -n 2 tests/cuda

test-cuda-emulated: setup
	$(MAKE) --no-print-directory -j2 $(emulated_library)
	NORMONNX_EMULATED_LIBRARY=$(emulated_library) ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$(preloaded)" $(PYTHON) -m pytest -q --capture=sys $(EMULATED_TESTS)

gpu_library := build/gpu/libgpu.so
gpu_environment := NORMONNX_GPU_LIBRARY=$(gpu_library) PYTHONPATH=.:tests:$$PYTHONPATH
gpu_python := $(gpu_environment) $(GPU_PYTHON)

$(gpu_library): $(kernel_files) $(test_sources)
	$(needs_nvcc)
	mkdir -p $(@D)
	$(NVCC) $(test_flags) -O2 -lineinfo -arch=$(GPU_ARCHITECTURE) -Xcompiler -fPIC \
		$(test_link_flags) custom_ops/cuda/backend.cu $(test_sources) -o $@

test-gpu: $(gpu_library)
	$(gpu_python) -m unittest -v tests.cuda.gpu_checks
	@if $(GPU_PYTHON) -c "import hypothesis, pytest" 2>/dev/null; \
	then $(gpu_python) -m pytest -q --confcutdir=tests/cuda tests/cuda; \
	else echo "Skipped the tests on hard data: they need pytest and hypothesis."; fi

# Without PyTorch's cache, each tensor is an allocation whose end the sanitizer knows.
sanitize-gpu: $(gpu_library)
	for tool in memcheck racecheck synccheck; do \
		$(gpu_environment) PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool \
			--error-exitcode 1 --kernel-name kns=normonnx $(GPU_PYTHON) -m unittest \
			tests.cuda.gpu_checks.Launchers.test_every_branch || exit; \
	done

bench-gpu: $(gpu_library)
	$(gpu_python) -m benchmarks.gpu $(BENCH_GPU)
