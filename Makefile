PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers
ENGINES := .engines
# By default, files with few tests go last, and they are the slow ones.
PARALLEL := --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-slow test-engines check benchmark

demo: .venv/installed
	$(BIN)/endlens study --wrapped-goals 40 --no-umap --out out/demo

test: .venv/installed
	$(BIN)/python -m compileall -q src
	NUMBA_DISABLE_JIT=1 OMP_NUM_THREADS=1 $(BIN)/pytest $(PARALLEL) -m "not slow" $(ARGS)

test-slow: .venv/installed
	$(BIN)/pytest -m slow $(ARGS)

test-engines: .venv/installed $(ENGINES)/installed $(ENGINES)/vllm/installed
	PATH="$(CURDIR)/$(ENGINES)/llama/bin:$(CURDIR)/$(ENGINES)/ollama/bin:$$PATH" $(BIN)/pytest tests/engines $(ARGS)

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

$(ENGINES)/installed:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(ENGINES)/llama --channel conda-forge 'llama.cpp=*=cpu*'
	micromamba create --quiet --yes --prefix $(CURDIR)/$(ENGINES)/ollama --channel conda-forge 'ollama=*=cpu*'
	$(BIN)/python -m pip install --quiet gguf
	touch $@

$(ENGINES)/vllm/installed: pyproject.toml
	$(PYTHON) tests/engines/install_vllm.py $(ENGINES)/vllm
	touch $@
