PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

CUDA ?= 13

.PHONY: demo test bench gpu

# Generates text with a real model, which is downloaded on first use (270 MB).
demo: $(VENV)/.examples
	$(BIN)/python examples/generate.py

test: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4

# Races the peers. Installing them compiles llama.cpp, which takes a few minutes.
bench: $(VENV)/.peers
	$(BIN)/python -m benchmarks $(ARGS)

# On a machine with a GPU: the conformance suite for CuPy and JAX, the device's own tests, and the benchmark.
gpu: export XLA_PYTHON_CLIENT_PREALLOCATE = false
gpu: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[conformance,cuda$(CUDA),jax]" "jax[cuda$(CUDA)]" pytest-xdist torch
	$(BIN)/python -m pytest --numprocesses 8 conformance tests/cuda/test_device.py --xp cupy --xp jax.numpy
	$(BIN)/python -m benchmarks.gpu $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
