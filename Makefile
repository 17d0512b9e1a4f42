PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# For the tests pip compiles nothing, so Python must keep what it compiles: torch and timm take 15 s.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo dev test test-all lint benchmark gpu

demo: $(VENV)/.brittle
	$(BIN)/brittle demo

dev: $(VENV)/.dev

PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal \
	--durations 30

test: $(VENV)/.dev
	$(PYTEST) -m "not slow"

test-all: $(VENV)/.dev
	$(PYTEST)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

DATA ?= neurips2017
benchmark: $(VENV)/.dev
	for name in speed white_box boundary corruptions; do \
		$(BIN)/python benchmarks/$$name.py --data $(DATA) || exit; \
	done

MODELS ?= robust
RESNET ?= timm/resnet18.a1_in1k
gpu: $(VENV)/.dev
	$(BIN)/pytest -k gpu
	$(BIN)/python benchmarks/gpu.py $(MODELS) --data $(DATA) --resnet $(RESNET)

$(VENV)/.brittle: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/.dev: pyproject.toml peers.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --no-compile --editable '.[dev]'
	$(BIN)/pip install --no-compile --no-deps --requirement peers.txt
	touch $@ $(VENV)/.brittle
