"""Every notebook runs from top to bottom, alone, in a new process."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from nbdev.doclinks import nbglob

from add_nbs.experiments.harness.settings import load_profile

TOP = Path(__file__).parents[1]
NOTEBOOKS = sorted(nbglob(TOP / "nbs", as_path=True))
PEERS = {"02_contenders": "ngboost", "04_small_data": "ngboost", "11_posterior_check": "numpyro"}


@pytest.fixture(scope="session")
def run_notebook(shared_cache, tmp_path_factory):
    """A function that runs a notebook, and returns whether it passed and what it said."""
    settings, quick = tmp_path_factory.mktemp("settings") / "settings.ini", load_profile("quick").text
    shorter = {key: str(-(-int(n) // 5)) for key, n in quick.items() if key.endswith(("steps", "epochs"))}
    settings.write_text(
        "[quick]\n"
        + "".join(f"{key} = {' '.join(text.split())}\n" for key, text in (quick | shorter).items())
    )
    environment = os.environ | {
        "ADD_NBS_SETTINGS": str(settings),  # the small runs of the experiments take a fifth of their steps
        "ADD_NBS_CACHE": str(shared_cache),
        "ADD_NBS_OFFLINE": "1",
        "ADD_NBS_PROFILE": "quick",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "TRITON_INTERPRET": "1",
    }
    command, pipe = [sys.executable, TOP / "tests" / "notebook_server.py"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment, cwd=TOP) as server:

        def run(notebook):
            log = tmp_path_factory.mktemp("notebook") / "log"
            print(json.dumps([str(notebook), str(log)]), file=server.stdin, flush=True)
            status, said = int(server.stdout.readline()), log.read_text("utf-8", "replace")
            return status == 0 and "Success." in said, f"exit status {status}\n{said}"

        yield run


def test_every_notebook_is_run():
    on_disk = {path for path in TOP.glob("nbs/**/*.ipynb") if ".ipynb_checkpoints" not in path.parts}
    assert set(NOTEBOOKS) == on_disk and len(NOTEBOOKS) > 90


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_notebook(notebook, run_notebook):
    if notebook.parent.name == "gpu" and not find_spec("triton"):
        pytest.skip("Triton is not installed")
    passed, said = run_notebook(notebook)
    assert passed, said
    if (peer := PEERS.get(notebook.stem)) and not find_spec(peer):
        pytest.skip(f"{notebook.stem} ran without its check of {peer}, which is not installed")


def test_a_notebook_inherits_nothing_and_a_bad_cell_fails_it(run_notebook, tmp_path):
    def run(source):
        cell = {"cell_type": "code", "source": source, "metadata": {}, "outputs": [], "execution_count": None}
        notebook = {"cells": [cell], "metadata": {}, "nbformat": 4, "nbformat_minor": 4}
        (tmp_path / "trial.ipynb").write_text(json.dumps(notebook))
        return run_notebook(tmp_path / "trial.ipynb")

    assert run("import add_nbs, math; math.left_behind = 1")[0]
    passed, said = run("import math, sys; assert 'add_nbs' not in sys.modules; math.left_behind")
    assert not passed and "no attribute 'left_behind'" in said
