PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: train test test-slurm test-gpu lint bench

train: $(INSTALLED)
	$(BIN)/python run.py experiment=quickstart

test: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 --dist worksteal

# Needs root, and Debian's slurm-wlm, munge and iproute2. Each worker starts a cluster of its own.
test-slurm: $(INSTALLED)
	$(BIN)/python -m pytest -m slurm -n 2 --dist worksteal tests/slurm

test-gpu: $(INSTALLED)
	$(BIN)/python -m pytest -m gpu tests/gpu

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# In an environment of its own, because litgpt holds back other packages.
bench:
	test -d .venv-bench || $(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet $(shell grep '^torch==' constraints.txt) -e '.[bench]'
	.venv-bench/bin/python -m benchmarks.throughput

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(None if (3, 11) <= sys.version_info < (3, 14) else "Baton needs Python 3.11 to 3.13: make PYTHON=python3.12")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@
