"""Run notebooks for test_notebooks.py, each in a new process.

Importing torch and its friends takes longer than most notebooks do. So this process imports them once, and forks
for each notebook. It imports nothing of add_nbs, and runs no cell itself.

Each line of input is a JSON list of a notebook and a log file. The answer is a line with the exit status.
"""

import gc
import json
import os
import subprocess
import sys
from importlib import import_module

from nbdev.config import get_config
from nbdev.test import test_nb as run_cells

LIBRARIES = [
    "matplotlib.figure",
    "numba",
    "pandas",
    "pytest",
    "scipy.stats",
    "seaborn",
    "sklearn.model_selection",
    "torch",
    "torch._dynamo",  # which torch.optim imports on first use
    "torch.testing",
]


def run_and_exit(notebook):
    passed, _ = run_cells(notebook, skip_flags=get_config().tst_flags.split())
    if passed:
        print("Success.")
    sys.exit(0 if passed else 1)


def by_forking(notebook, log):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    os.dup2(1, 2)
    run_and_exit(notebook)


def from_scratch(notebook, log):
    with open(log, "ab") as file:
        command = [sys.executable, __file__, notebook]
        return subprocess.call(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)


def serve():
    forks = sys.platform == "linux"  # elsewhere, forking with these libraries loaded is unsafe or impossible
    for name in LIBRARIES if forks else []:
        import_module(name)
    assert "add_nbs" not in sys.modules
    gc.freeze()  # or each child would copy all that memory, just to look for garbage in it
    for line in sys.stdin:
        print((by_forking if forks else from_scratch)(*json.loads(line)), flush=True)


if __name__ == "__main__":
    run_and_exit(sys.argv[1]) if sys.argv[1:] else serve()
