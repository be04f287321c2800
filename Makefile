PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt
PLUGINS := $(patsubst %/pyproject.toml,--editable %,$(wildcard plugins/*/pyproject.toml))

.PHONY: run test test-slow lint bench

run: .venv/installed
	$(BIN)/rlplug train $(ARGS)

test: .venv/installed-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup $(ARGS)

test-slow: .venv/installed-dev
	$(BIN)/python -m pytest -m slow $(ARGS)

bench: .venv/installed-dev
	$(INSTALL) --quiet mlx-lm-lora
	$(BIN)/python experiments/speed/bench.py $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy rlplug $(dir $(wildcard plugins/*/rlplug_*/__init__.py))
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt $(wildcard plugins/*/pyproject.toml) | $(BIN)/python
	$(INSTALL) --editable '.[torch,mlx,quantize,dev]' $(PLUGINS)
	touch $@ .venv/installed
