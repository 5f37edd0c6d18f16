PYTHON ?= python3
BIN := .venv/bin
# The switch is part of each stamp's name, so that changing it installs again.
INSTALLED := .venv/installed$(CPP_AVAILABLE)
FOR_DEMO := .venv/installed-for-demo$(CPP_AVAILABLE)
LINEAR_ATTENTION := .venv/linear-attention
OLDEST_TORCH := .venv/oldest-torch
SOURCES := pyproject.toml setup.py constraints.txt $(wildcard csrc/*/* csrc/*/*/* tools/*.py)
PIP_INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
GPU_PYTHON_VERSION := 3.12
GPU_MACHINE := x86_64
GPU_CUDA_VERSION := 13.0
DEVICE := cuda
DEADLINE := inf
OUTPUT := outputs/gpu-check
# The machine's own Python, unless `make install` has run here and there is no bundle.
CHECKED_PYTHON := $(if $(wildcard gpu-bundle),$(PYTHON),$(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)))

.PHONY: install demo test test-all test-core lint benchmark docs sweep gpu-bundle gpu-check gpu-check-kernels

install: $(INSTALLED)

demo: $(FOR_DEMO)
	$(BIN)/oslo demo

# Every feature, and every pair of options.
test: lint
	$(BIN)/pytest -n 2 --dist worksteal -m 'not slow'

# Also the full products, all published models and builds, two hosts, the benchmarks and a fresh sweep.
test-all: lint $(LINEAR_ATTENTION) $(OLDEST_TORCH)
	$(BIN)/pytest -n 2 --dist worksteal

# These also hold without the native kernels: CPP_AVAILABLE=0 make test-core.
test-core: install
	$(BIN)/pytest -n 2 tests/modeling/test_same_answer.py tests/modeling/test_generate.py tests/modeling/test_errors.py \
		tests/modeling/test_classes.py tests/parallel/tensor/test_split.py tests/parallel/pipeline/test_one_f_one_b.py tests/compat \
		tests/checkpoint/test_load.py tests/checkpoint/test_merge.py tests/adapters tests/inference/test_batching.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

benchmark: install
	$(BIN)/python benchmarks/train_step.py
	$(BIN)/python benchmarks/decode.py

# Rewrites docs/reference.md and docs/config.md.
docs: install
	$(BIN)/python -m tools.reference

# Rewrites oslo/families/verified.json and docs/models.md. TYPES="llama bloom" checks only those again.
sweep: install
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m oslo.verification.sweep $(TYPES)

# Installs nothing: it uses the torch and pybind11 that $(PYTHON) has, and nvcc.
gpu-check-kernels:
	$(PYTHON) -m tests.gpu_check
	PYTHONPATH=. $(PYTHON) benchmarks/each_kernel.py --device cuda

# Where there is a network: the wheels that an offline GPU machine lacks.
gpu-bundle:
	$(PYTHON) -m tools.gpu.bundle --python-version $(GPU_PYTHON_VERSION) --machine $(GPU_MACHINE) \
		--cuda-version $(GPU_CUDA_VERSION)

# Needs no network. PARTS="kernels train-8b" runs only those, DEADLINE=540 ends within so many seconds,
# OUTPUT is the report's folder, and DEVICE=cpu rehearses without a GPU.
gpu-check:
	$(CHECKED_PYTHON) -m tools.gpu.check --device $(DEVICE) --deadline $(DEADLINE) --output "$(OUTPUT)" $(PARTS)

# For the one test that runs flash-linear-attention in Triton's interpreter.
$(LINEAR_ATTENTION): constraints.txt | $(BIN)/python
	rm -rf $@
	$(BIN)/python -m pip install --constraint constraints.txt --no-deps --target $@ fla-core triton

# For the tests that run again on the oldest release that oslo supports. On Linux that is a CUDA build, of 5 GB.
$(OLDEST_TORCH): | $(BIN)/python
	$(BIN)/python -m pip install --no-compile --target $@ 'torch==2.11.*'

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(INSTALLED): $(SOURCES) | $(BIN)/python
	rm -f .venv/installed* oslo/kernels/*.so
	$(PIP_INSTALL) '.[dev]'
	touch $@ $(FOR_DEMO)

# No extras, and only the kernels that this machine runs.
$(FOR_DEMO): $(SOURCES) | $(BIN)/python
	rm -f .venv/installed* oslo/kernels/*.so
	OSLO_BUILD_FOR_HOST=1 $(PIP_INSTALL) .
	touch $@
