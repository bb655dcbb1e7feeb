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
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make setup PIP_FLAGS="--no-compile --no-cache-dir"
      - name: Download the UCI tables, since no test may
        run: .venv/bin/python -c "from add_nbs.data import uci; [uci.load_uci(name) for name in uci.DATASETS]"
      - run: ADD_NBS_DATA="$HOME/.cache/add-nbs/uci" ADD_NBS_REQUIRE_DATA=1 make test wheel-check
