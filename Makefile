PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: setup demo test lint docs gpu-check bench-setup

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/scantrial demo --out runs/demo

test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# This builds the manual in site/, and fails on any broken link.
docs: setup
	$(BIN)/zensical build --strict

# This trains and reconstructs on the GPU, and compares with the CPU.
gpu-check: setup
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('No CUDA GPU is visible.')"
	$(BIN)/pytest -m gpu

# These peers' own dependencies would replace torch, and what is timed needs none of them.
bench-setup: setup
	$(INSTALL) --editable '.[dev,bench]'
	$(INSTALL) --no-deps fastmri==0.3.0 mirtorch==0.4.0 torchio==1.2.1
	@command -v bart >/dev/null || echo "Also install BART (Debian: bart), which is a peer."
