MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
PYTHON ?= python3
PIP_ARGS ?=

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: serve test test-all lint kernels

serve: .venv/.serve
	exec $(BIN)/stagecoach serve $(MODEL) --default-stages 2 $(ARGS)

# Three workers on two cores, since many tests wait on heartbeats and on Ray.
test: MARKS := not slow
test test-all: .venv/.dev
	$(MAKE) --no-print-directory -j2 lint kernels
	$(BIN)/pytest -n 3 --dist loadgroup --no-loadscope-reorder -m "$(MARKS)" $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

kernels: .venv/.dev
	$(BIN)/python -m tests.support.kernels

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.serve: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv, which takes a few minutes the first time."
	$(INSTALL) -e .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) $(PIP_ARGS) -e '.[dev]'
	@touch .venv/.serve $@
