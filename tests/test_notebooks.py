"""Every notebook runs from top to bottom, alone, in a new process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "nbs").glob("*.ipynb"))


def test_the_notebooks_are_found():
    assert len(NOTEBOOKS) > 20


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook(notebook, shared_cache):
    environment = os.environ | {
        "ADD_NBS_CACHE": str(shared_cache),
        "ADD_NBS_PROFILE": "quick",
        "OMP_NUM_THREADS": "1",
    }
    command = [Path(sys.executable).with_name("nbdev-test"), notebook]
    run = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert run.returncode == 0 and "Success." in run.stdout, run.stdout + run.stderr
