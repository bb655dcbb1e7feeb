name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12"]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: make setup PIP_FLAGS="--no-compile --no-cache-dir"
      - name: Download the UCI tables, since no test may
        run: .venv/bin/python -c "from add_nbs.data import uci; [uci.load_uci(name) for name in uci.DATASETS]"
      - run: ADD_NBS_DATA="$HOME/.cache/add-nbs/uci" ADD_NBS_REQUIRE_DATA=1 make test wheel-check

  # The quick tests, at both ends of the versions that pyproject.toml allows, and on the other systems.
  quick:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: lowest, os: ubuntu-latest, python: "3.11", resolution: lowest-direct }
          - { name: newest, os: ubuntu-latest, python: "3.13", resolution: highest }
          - { name: macOS, os: macos-latest, python: "3.12", resolution: highest }
          - { name: Windows, os: windows-latest, python: "3.12", resolution: highest }
    defaults:
      run:
        shell: bash
    env:
      OMP_NUM_THREADS: "1"
      PYTHONUTF8: "1" # for the tests' own files
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v7
      - uses: astral-sh/setup-uv@v7
        with:
          python-version: ${{ matrix.python }}
          activate-environment: true
      - run: uv pip install --resolution ${{ matrix.resolution }} -r pyproject.toml
      - run: uv pip install --no-deps -e .
      - run: uv pip install pytest hypothesis openpyxl xlwt
      - name: Install the benchmark's peers, whose tests skip without them
        if: matrix.name == 'newest'
        run: uv pip install jax numpyro pyro-ppl && uv pip install --no-deps bayesian-torch
      - run: uv pip list
      - run: python -m pytest @tests/quick.txt
