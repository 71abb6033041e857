# Each target sets up its own virtual environment. Pick another with
#   make test PYTHON=python3.12 VENV=.venv-3.12
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-notebooks test-upgrades test-gpu lint notebook bench bench-gpu wheel
.PRECIOUS: $(VENV)/has-%

demo: $(VENV)/has-package
	$(BIN)/python examples/demo.py

test: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal -m "not notebooks" $(ARGS)

# Runs the notebooks, and lays their pictures and others out in Chromium.
test-notebooks: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 -m notebooks $(ARGS)

# The models again, with the settings that are due to become JAX's defaults. jax_scan3 is not among
# them, since JAX cannot differentiate a scan under it; tests/ir covers that one.
test-upgrades: $(VENV)/has-test
	JAX_CUSTOM_JVP3=1 JAX_CUSTOM_VJP3=1 JAX_REMAT3=1 $(BIN)/python -m pytest -q tests/models $(ARGS)

# Runs moves, a push and the models on CPU, and has XLA's GPU compiler build each program for H100s.
# It needs Linux and no GPU.
test-gpu: $(VENV)/has-gpu
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal --h100 \
		tests/gpu tests/models tests/partitioner/overlap/test_overlap.py $(ARGS)

lint: $(VENV)/has-lint $(VENV)/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

notebook: $(VENV)/has-notebook $(VENV)/has-examples
	$(BIN)/jupyter lab notebooks

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

bench-gpu: $(VENV)/has-gpu
	$(BIN)/python -m benchmarks gpu gpu_auto gpu_pipeline

# Builds the wheel, and runs the demo's three jobs and the command from it, outside the checkout.
wheel: $(VENV)/has-lint
	rm -rf build dist
	$(BIN)/python -m build --quiet
	set -e; place=$$(mktemp -d); trap 'rm -rf "$$place"' EXIT; \
	$(PYTHON) -m venv "$$place"; "$$place/bin/pip" install --quiet dist/*.whl; \
	cp examples/demo.py "$$place"; cd "$$place"; unset PYTHONPATH; \
	test -f lib/*/site-packages/reshard/py.typed; \
	bin/python demo.py; \
	bin/reshard run --shape 301,64 --mesh dp=2,tp=4 S0,P R,S1

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-package: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable . $(PINS)
	touch $@

$(VENV)/has-gpu: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[test,gpu-compiler]" $(PINS)
	touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]" $(PINS)
	touch $@
