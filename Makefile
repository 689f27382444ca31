PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
PACKAGES := collectives dtensor parallel checkpoint launch

.PHONY: setup test lint

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' -e '.[mpich,test,lint]'
	touch $@

test: setup
	$(BIN)/pytest -n 2

# mypy and import-linter do not follow setuptools' package-dir, so they read the packages through links.
build/namespace:
	mkdir -p $@/shardmesh
	for package in $(PACKAGES); do ln -s ../../../$$package $@/shardmesh/$$package; done

lint: setup build/namespace
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=build/namespace $(BIN)/lint-imports
