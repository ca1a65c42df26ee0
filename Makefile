PYTHON ?= python3
MODEL ?= smollm2-135m
BIN := .venv/bin

.PHONY: demo test lint install

demo: install
	$(BIN)/python -m dialoc.experiments.patching --model $(MODEL)

test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@
