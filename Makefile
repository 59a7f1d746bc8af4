VENV ?= .venv
PYTHON := $(VENV)/bin/python

.PHONY: demo test test-install test-oldest lint setup setup-runtimes setup-bench

demo: setup
	$(VENV)/bin/normonnx demo

test: setup
	$(PYTHON) -m pytest -q -n 2

test-install: setup
	$(PYTHON) tests/check_install.py $(WAYS)

# Each `name>=version` of the dependencies, as `name==version`.
oldest = $(shell sed -En '/^dependencies/,/]/s/ *"(.*)>=([0-9.]*).*/\1==\2/p' pyproject.toml)

test-oldest: setup
	$(PYTHON) -m pip install -q --upgrade --target build/oldest $(oldest)
	PYTHONPATH=$(abspath build/oldest) NORMONNX_EXAMPLES=30 \
		$(PYTHON) -m pytest -q -n 2 $(filter-out %torch_exports.py,$(wildcard tests/test_*.py))

lint: setup
	$(call install_extra,lint)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	git ls-files '*.cpp' '*.h' '*.cu' | xargs $(VENV)/bin/clang-format --dry-run -Werror

setup: $(VENV)/installed

$(VENV)/installed: pyproject.toml $(shell find custom_ops -type f)
	test -x $(PYTHON) || python3 -m venv $(VENV)
	$(PYTHON) -m pip install -q -e ".[test]"
	touch $@

# $(call install_extra,name), without building the library again.
install_extra = $(PYTHON) -m pip install -q "normonnx[$(1)]"

setup-runtimes: setup
	$(call install_extra,openvino)
	$(call install_extra,tract)

setup-bench: setup
	$(call install_extra,bench)

-include custom_ops/cpu.mk custom_ops/cuda/cuda.mk
