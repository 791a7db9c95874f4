PYTHON ?= python3
BIN := .venv/bin
# Many tests use one core, so two files run at a time.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
INSTALLED := .venv/.installed
DEVELOPING := .venv/.developing

.PHONY: demo test test-all lint bench gpu setup

demo: $(INSTALLED)
	$(BIN)/ruda-compile train --out out/demo --overwrite

test: lint
	$(PYTEST) -m "not slow"

test-all: lint
	$(PYTEST)

lint: $(DEVELOPING)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p ruda_compile
	$(BIN)/lint-imports

# For example: make bench ARGS="--workload toy --no-startup"
bench: $(DEVELOPING)
	$(BIN)/python -m benchmarks.step $(ARGS)

# Uses the Python that it is given, since a GPU machine has its own build of torch.
gpu:
	$(PYTHON) -m benchmarks.gpu $(ARGS)

setup: $(DEVELOPING)

# torch goes first and alone, so that no other package's range picks another release of it.
$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install torch==2.13.0
	$(BIN)/python -m pip install -e .
	touch $@

$(DEVELOPING): $(INSTALLED)
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@
