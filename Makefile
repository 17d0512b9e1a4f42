PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint benchmark gpu

demo: $(VENV)/.brittle
	$(BIN)/brittle compare --out runs/demo

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

DATA ?= neurips2017
benchmark: $(VENV)/.dev
	for name in speed white_box boundary corruptions; do \
		$(BIN)/python benchmarks/$$name.py --data $(DATA) || exit; \
	done

gpu: $(VENV)/.dev
	$(BIN)/pytest -k gpu
	$(BIN)/python benchmarks/speed.py --data $(DATA) \
		--only gpu-vit gpu-mixer gpu-resnet50 gpu-step gpu-queries

$(VENV)/.brittle: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --no-compile --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.brittle peers.txt
	$(BIN)/pip install --no-compile --editable '.[dev]'
	$(BIN)/pip install --no-compile --no-deps --requirement peers.txt
	touch $@
