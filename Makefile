PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: install demo test test-slow test-gpu lint benchmark constraints

install: .venv/all-extras

demo: .venv/base
	$(BIN)/autotune search examples/digits/autotune.yaml --budget 70s

test: install
	OMP_WAIT_POLICY=passive $(BIN)/pytest -m "not (alone or gpu or slow)" -n 2 --dist worksteal
	$(BIN)/pytest -m "(alone or gpu) and not slow"

test-slow: install
	$(BIN)/pytest -m slow

test-gpu: install
	$(BIN)/pytest -m gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: install
	$(BIN)/python -m benchmarks $(DATA)

# Pins what is installed now.
constraints:
	$(BIN)/pip list --format freeze --exclude-editable --exclude pip | sed 's/+.*//' > constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	@touch $@

.venv/all-extras: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[hf,timm,torchao,llm,mcp,serve,server,dev]"
	@touch $@ .venv/base
