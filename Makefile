PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
PACKAGES := collectives dtensor parallel checkpoint integrations launch

.PHONY: conformance reference setup run bench sweep test test-ranks test-parallel test-others test-jobs test-long lint
.PHONY: pictures test-versions

setup: $(VENV)/.installed

# uv installs in a tenth of pip's time, but does not read pip's settings, which may name the only index in reach.
PROJECT := -e '.[mpich,test,lint]'
$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-deps '$(TORCH)' uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python $(PROJECT) || $(BIN)/pip install --quiet $(PROJECT)
	touch $@

# Trains with FSDP 2 x TP 2 and saves, then resumes with FSDP 4.
TRAIN = $(BIN)/shardmesh run --standalone --nproc-per-node 4 examples/train.py --device cpu --checkpoints runs/demo
run: setup
	rm -rf runs/demo
	$(TRAIN) --tp 2 --steps 60
	$(TRAIN) --tp 1 --steps 100

bench: setup
	$(BIN)/python -m benchmarks

# Three runs side by side fill each other's waits. Tests of how jobs start and end have real deadlines, and so priority.
JOB_TESTS := tests/launch tests/collectives/test_watchdog.py tests/harness
test: setup
	$(MAKE) --no-print-directory --keep-going --jobs --output-sync test-ranks test-jobs

# Ranks send many small messages, which cost less in MPI's shared memory than on gloo's sockets.
test-parallel test-others: export TEST_CPU_BACKEND := mpi
test-ranks: test-parallel test-others

# Once, or each run would fill the caches of Python and Inductor for itself.
$(VENV)/.warmed: $(VENV)/.installed
	$(BIN)/python -c 'from tests.harness import economy as e; e.configure(); e.warm_up_the_compiler()'
	touch $@

# These go with the others, so that the two runs take equally long.
MOVED_TESTS := $(addprefix tests/parallel/,auto choosing estimation hardware loading optim recompute verification)
test-parallel: $(VENV)/.warmed
	nice $(BIN)/pytest -m 'not long' tests/parallel $(addprefix --ignore=,$(MOVED_TESTS))

test-others: $(VENV)/.warmed
	nice $(BIN)/pytest -m 'not long' $(addprefix --ignore=,$(JOB_TESTS) $(filter-out $(MOVED_TESTS),$(wildcard tests/parallel/*)))

test-jobs: setup
	$(BIN)/pytest -m 'not long' $(JOB_TESTS)

test-long: setup
	$(BIN)/pytest -m long -n 2 --dist worksteal
	$(BIN)/pytest -m 'not long' $(addprefix --ignore=,$(JOB_TESTS))

# The tests on the oldest torch that pyproject.toml allows and on the newest that pip finds, in an environment each.
OLDEST_TORCH = $(shell sed -n 's/^ *"torch>=\([0-9.]*\)",$$/\1/p' pyproject.toml)
VERSIONS ?= oldest newest
torch_oldest = torch==$(OLDEST_TORCH)
torch_newest = torch
test-versions:
	status=0; $(foreach version,$(VERSIONS),$(MAKE) test-torch-$(version) || status=1;) exit $$status

# Each time, since there may be a newer torch than at the last run.
test-torch-%:
	$(PYTHON) -m venv build/torch-$*
	build/torch-$*/bin/pip install --quiet --upgrade '$(torch_$*)'
	$(MAKE) VENV=build/torch-$* TORCH='$(torch_$*)' test
	build/torch-$*/bin/python -c 'import torch; print("Passed on torch", torch.__version__)'

# PyTorch's op database on 4 ranks, beside PyTorch's DTensor; then the ops' other forms, and each rule by itself.
conformance: setup
	$(BIN)/python -m tests.conformance --stacks shardmesh torch
	$(BIN)/python -m tests.conformance --form inplace
	$(BIN)/python -m tests.conformance --form out
	$(BIN)/python -m tests.conformance --form sharing
	$(BIN)/python -m tests.conformance --form rules --samples 4

# Every model type of transformers through `parallelize`, beside one device.
MESH ?= dp=2 tp=2
sweep: setup
	$(BIN)/python -m tests.sweep $(MESH)

reference: setup
	$(BIN)/python docs/reference.py

pictures:
	$(PYTHON) docs/pictures.py

# mypy and import-linter do not follow setuptools' package-dir, so they read the packages through links.
build/namespace: Makefile
	rm -rf $@
	mkdir -p $@/shardmesh
	for package in $(PACKAGES); do ln -s ../../../$$package $@/shardmesh/$$package; done

lint: setup build/namespace
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=build/namespace $(BIN)/lint-imports
