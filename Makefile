PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: run test setup lint sync export

run: setup  # every table and figure, in small
	$(BIN)/add-nbs reproduce --profile quick

test: lint sync  # pytest runs every notebook too
	$(BIN)/pytest -n 2 --dist worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

sync: setup
	$(BIN)/python tests/check_sync.py

export: setup  # after editing a notebook
	$(BIN)/ruff format nbs
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

setup: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@
