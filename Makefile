PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow test-strict test-lm soak lint docs wheel-test bench

demo: $(VENV)/.plot
	$(BIN)/gradice demo $(ARGS)

test: $(VENV)/.test
	$(BIN)/python -m pytest -q -rsfE -n 2 --dist worksteal -m "not slow" $(ARGS)

# The tests that compile the largest programs, or train an example.
# The examples run for longer than they compile, so LLVM optimizes them.
test-slow: $(VENV)/.test
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m slow --ignore tests/examples $(ARGS)
	XLA_FLAGS=--xla_backend_optimization_level=2 $(BIN)/python -m pytest -q -n 2 --dist worksteal -m slow tests/examples $(ARGS)

# Runs a slice of the suite with JAX's implicit promotion of ranks and dtypes forbidden, in 32 and in 64 bits.
STRICT := JAX_NUMPY_RANK_PROMOTION=raise JAX_NUMPY_DTYPE_PROMOTION=strict
test-strict: $(VENV)/.test
	$(STRICT) $(BIN)/python -m pytest -q -n 2 --dist worksteal tests/strict $(ARGS)
	$(STRICT) JAX_ENABLE_X64=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal tests/strict $(ARGS)

# Checks gradice.lm against transformers, on two small models that it downloads, and the trainer with data loaders.
# Only these tests can import PyTorch.
test-lm: $(VENV)/.test $(VENV)/pytorch/peft
	PYTHONPATH=$(VENV)/pytorch $(BIN)/python -m pytest -q -rs tests/lm/reference tests/train/reference $(ARGS)

$(VENV)/pytorch: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --upgrade --target $@.new torch
	@mv $@.new $@

$(VENV)/pytorch/peft: | $(VENV)/pytorch
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --target $(@D) peft accelerate psutil

# Checks 2,000 random programs against enumeration, and kills training runs 200 times. It takes over an hour.
soak: $(VENV)/.test
	$(BIN)/python -m tests.soak
	$(BIN)/python -m tests.soak.kill

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/import_cycles.py

# Builds the manual, and runs its Python blocks and a short run of each example.
docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict --quiet
	$(BIN)/python -m pytest -q -n 2 --dist worksteal tests/manual $(ARGS)

# Installs a wheel, and then this commit by its git URL, outside the checkout, and runs the demo from each.
wheel-test: $(BIN)/python
	PYTHON=$(abspath $(BIN)/python) bash .ci/install-test

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.peers.install
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "gradice needs Python 3.14 or later: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

# One stamp for each of the package's extras.
$(VENV)/.plot $(VENV)/.test $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	$(if $(filter dev,$*),$(BIN)/python -m pip install --quiet --no-deps gymnax)
	@touch $@
