# Each target sets up what it needs in .venv. It takes Python 3.11 or later, and a C compiler.

PYTHON ?= $(or $(shell for python in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done), \
	$(error Python 3.11 or later was not found: name it with PYTHON=/path/to/python))
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml setup.py $(wildcard src/tilewright/runtime/c/*)

.PHONY: demo test test-long lint gpu-check

demo: .venv/installed-demo
	@$(BIN)/tilewright demo

test: .venv/installed-dev
	@$(BIN)/pytest -q -n auto -m 'not long' $(PYTEST_ARGS)

test-long: .venv/installed-dev
	@$(BIN)/pytest -q -n auto -m long $(PYTEST_ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs an NVIDIA card. RACE_ARGS go to the race: --seeded, for one, downloads no model.
gpu-check: .venv/installed-dev .venv/installed-cuda
	$(BIN)/pip install --quiet --disable-pip-version-check onnxscript
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch finds no CUDA device")'
	$(BIN)/pytest -q tests/*/gpu -k cuda $(PYTEST_ARGS)
	$(BIN)/python benchmarks/gpu.py --precision f32 f16 $(RACE_ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# An editable install with one extra. It also builds the C runtime.
.venv/installed-%: $(BUILD_INPUTS) $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@
