PYTHON_VERSION := $(file < .python-version)
PYTHON ?= python$(PYTHON_VERSION)
# A command that runs its arguments with no network but loopback, as a second guard around the test cluster.
ISOLATE ?=
# For test-gpu: anything that `reid data import` reads, and the parts to run. The defaults are synthetic and all.
SOURCE ?=
PARTS ?=
BIN := .venv/bin
INSTALLED := .venv/.installed
PARALLEL_PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n logical --maxprocesses 4

.PHONY: install demo test test-slow test-gpu check

install: $(INSTALLED)

# Ray has no build for the newest Python. Where the version that it needs is missing, uv downloads it.
.venv/pyvenv.cfg: .python-version
	if $(PYTHON) -c '' 2>/dev/null; then $(PYTHON) -m venv --clear .venv; else \
	  python3 -m venv --clear .uv && .uv/bin/pip install --quiet uv && \
	  .uv/bin/uv venv --quiet --clear --seed --python $(PYTHON_VERSION) .venv && rm -r .uv; fi

$(INSTALLED): .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/reid sweep demo
	$(BIN)/reid report demo

test: $(INSTALLED)
	$(PARALLEL_PYTEST) --dist loadfile -m "not slow and not cluster and not gpu"

test-slow: $(INSTALLED)
	$(PARALLEL_PYTEST) --dist worksteal -m "slow and not cluster"
	$(ISOLATE) $(BIN)/pytest -m cluster

test-gpu: $(INSTALLED)
	$(BIN)/python -m tests.gpu.acceptance $(PARTS) $(if $(SOURCE),--source "$(SOURCE)")

check: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
