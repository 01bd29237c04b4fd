PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test benchmark recordings index

run: $(VENV)/.installed
	$(BIN)/streamlit run app.py

test: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy --num-workers 2
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

# DATA is MNIST's test set: a path, or the name under which torchvision downloads it.
DATA ?= MNIST
benchmark: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.accuracy --data $(DATA)
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.dashboard

recordings: $(VENV)/.installed
	$(BIN)/python -m scripts.record runs
	DAFL_HOME=$$(mktemp -d) $(BIN)/python -m scripts.record cifar10
	DAFL_HOME=$$(mktemp -d) $(BIN)/python -m scripts.record cifar100
	$(BIN)/python -m scripts.record grid
	$(BIN)/python -m scripts.record previews
	$(BIN)/python -m scripts.record experiments

index: $(VENV)/.installed-dev
	$(BIN)/python scripts/index_architectures.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: requirements.txt pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

$(VENV)/.installed-dev: requirements.txt pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e '.[dev]'
	$(BIN)/pip install --no-deps --group openvino
	touch $@ $(VENV)/.installed
