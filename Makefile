VENV ?= .venv
PYTHON := $(VENV)/bin/python

.PHONY: demo test lint setup setup-bench

demo: setup
	$(VENV)/bin/normonnx demo

test: setup
	$(PYTHON) -m pytest -q -n 2

lint: setup
	$(PYTHON) -m pip install -q ruff mypy clang-format
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	git ls-files '*.cpp' '*.h' '*.cu' | xargs $(VENV)/bin/clang-format --dry-run -Werror

setup: $(VENV)/installed

$(VENV)/installed: pyproject.toml $(shell find custom_ops -type f)
	test -x $(PYTHON) || python3 -m venv $(VENV)
	$(PYTHON) -m pip install -q -e ".[test]"
	touch $@

setup-bench: setup
	$(PYTHON) -m pip install -q -e ".[test,bench]"

-include custom_ops/cpu.mk custom_ops/cuda/cuda.mk
