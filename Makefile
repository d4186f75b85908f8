PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers

.PHONY: demo test check benchmark

demo: .venv/installed
	$(BIN)/endlens study --out out/demo

test: .venv/installed
	$(BIN)/pytest

check: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed $(PEERS)/installed
	$(BIN)/python benchmarks/trace_speed.py --peers $(PEERS)/bin/python $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(PEERS)/installed: benchmarks/peers.txt
	test -d $(PEERS) || $(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet --requirement benchmarks/peers.txt
	touch $@
