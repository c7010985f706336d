# Every target sets up what it needs, in .venv. None needs a GPU.

# The first of these that is 3.10 or later. Choose another with `make PYTHON=...`.
PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11 python3.10 python; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null && echo $$python && break; done)
BIN := .venv/bin
READY := .venv/.installed
# On all cores. ARGS=-n0 runs in one process.
PYTEST := $(BIN)/python -m pytest -n auto --dist loadgroup

.PHONY: demo test quick lint install

demo: $(READY)
	$(BIN)/python examples/classifier/run.py build/demo

test: $(READY)
	$(PYTEST) $(ARGS)

quick: $(READY)
	$(PYTEST) -m "not slow" $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(READY)

$(READY): pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check -e '.[dev]'
	touch $@

$(BIN)/pip:
	$(or $(PYTHON),$(error trtkit needs Python 3.10 or later. Install it, or name it with PYTHON=)) -m venv .venv
