PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: run test test-gpu lab docs wheel-check setup kernels lint sync export mutations

run: setup  # every table and figure, in small
	$(BIN)/add-nbs reproduce --profile quick

test: setup  # pytest runs every notebook too
	$(MAKE) --no-print-directory -j 2 kernels mutations lint sync
	$(BIN)/pytest -n 2 --dist worksteal

test-gpu: setup  # fails without a CUDA device
	ADD_NBS_REQUIRE_GPU=1 $(BIN)/pytest -m gpu
	$(BIN)/add-nbs bench --gpu
	$(BIN)/add-nbs reproduce --profile quick --device cuda

lab: setup  # the notebooks, in JupyterLab
	test -x $(BIN)/jupyter-lab || $(BIN)/python -m pip install --quiet $(PIP_FLAGS) -c constraints.txt -e '.[lab]'
	$(BIN)/jupyter-lab --ServerApp.root_dir=. --LabApp.default_url=/lab/tree/nbs $(LAB_FLAGS)

docs: setup  # the site, into _docs/
	$(BIN)/python docs/site/make_site.py

wheel-check: setup  # build the wheel, and use it outside the checkout
	$(BIN)/python tests/check_wheel.py

mutations: setup  # each closed form, broken on purpose, must fail a check
	$(BIN)/python tests/check_mutations.py

kernels: setup
	$(BIN)/python tests/compile_kernels.py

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
	rm -f add_nbs/_modidx.py  # an index for nbdev's own site builder, which we do not use
	touch $(VENV)/installed  # the export rewrites pyproject.toml, which would start a new installation

setup: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) -c constraints.txt -e '.[dev]'
	touch $@
