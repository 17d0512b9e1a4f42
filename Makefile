PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint benchmark

demo: $(VENV)/.brittle
	$(BIN)/brittle compare --out runs/demo

test: $(VENV)/.dev
	$(BIN)/pytest

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

DATA ?= neurips2017
benchmark: $(VENV)/.dev
	$(BIN)/python benchmarks/pgd_sweep.py --data $(DATA)
	$(BIN)/python benchmarks/white_box.py --data $(DATA)

$(VENV)/.brittle: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.brittle peers.txt
	$(BIN)/pip install --editable '.[dev]'
	$(BIN)/pip install --no-deps --requirement peers.txt
	touch $@
