PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
PACKAGES := collectives dtensor parallel checkpoint launch

.PHONY: conformance reference setup run bench test test-long lint

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' -e '.[mpich,test,lint]'
	touch $@

# Trains with FSDP 2 x TP 2 and saves, then resumes with FSDP 4.
TRAIN = $(BIN)/shardmesh run --standalone --nproc-per-node 4 examples/train.py --device cpu --checkpoints runs/demo
run: setup
	rm -rf runs/demo
	$(TRAIN) --tp 2 --steps 60
	$(TRAIN) --tp 1 --steps 100

bench: setup
	$(BIN)/python -m benchmarks

PYTEST = $(BIN)/pytest -n 2 --dist worksteal
test: setup
	$(PYTEST) -m 'not long'

test-long: setup
	$(PYTEST) -m long

# PyTorch's op database on 4 ranks, beside PyTorch's DTensor; then the ops' other forms, and each rule by itself.
conformance: setup
	$(BIN)/python -m tests.conformance --stacks shardmesh torch
	$(BIN)/python -m tests.conformance --form inplace
	$(BIN)/python -m tests.conformance --form out
	$(BIN)/python -m tests.conformance --form sharing
	$(BIN)/python -m tests.conformance --form rules --samples 4

reference: setup
	$(BIN)/python docs/reference.py

# mypy and import-linter do not follow setuptools' package-dir, so they read the packages through links.
build/namespace:
	mkdir -p $@/shardmesh
	for package in $(PACKAGES); do ln -s ../../../$$package $@/shardmesh/$$package; done

lint: setup build/namespace
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=build/namespace $(BIN)/lint-imports
