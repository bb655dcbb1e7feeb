"""Other people's machines: their caches of machine code, their threads, files and environment variables."""

import os
import pickle
import shutil
import subprocess
import sys
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from add_nbs import load
from add_nbs.experiments.harness import runner
from add_nbs.experiments.harness.experiment import Fit, Outcome
from add_nbs.training.threads import one_torch_thread

HERE = Path(__file__).parent
KERNELS = """
from add_nbs.kernels.lanes import Records, kernel, part

def times(factor):
    @part
    def multiply(row):
        for _ in range(row.turns):  # long enough not to be pasted into its callers
            row.value = (row.value * factor + row.value // 7 + row.value % 13) % 1000003
        return row.value
    return multiply

twice, thrice = times(2), times(3)

def doubled(table):
    return twice(table[0])

def tripled(table):
    return thrice(table[0])

doubled.__module__ = tripled.__module__ = "add_nbs.errors"  # only the package's kernels are cached
doubled, tripled = kernel(doubled), kernel(tripled)
CALLS = [
    lambda: doubled(Records([dict(value=5, turns=1)]).table),
    lambda: tripled(Records([dict(value=5, turns=1)]).table),
    lambda: doubled(Records([dict(turns=1, spare=9, value=6)]).table),
]
"""
FORKS = """
import os, kernels
for call in kernels.CALLS:  # each is compiled in a process of its own, from the same counters
    if not (pid := os.fork()):
        call()
        os._exit(0)
    os.waitpid(pid, 0)
print(*[call() for call in kernels.CALLS], sum(kernels.doubled.stats.cache_hits.values()))
"""


def run_python(code, cwd=None, **variables):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | variables)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_closures_and_layouts_that_other_processes_cached_stay_apart(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNELS)
    run = run_python(FORKS, tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "cache"), NUMBA_OPT="1")
    assert run.stdout.split() == ["15", "20", "18", "2"], run.stderr


def test_without_compilation_a_fit_names_the_variable():
    code = "from add_nbs import BNNRegressor; BNNRegressor().fit([[i] for i in range(30)], range(30))"
    last = run_python(code, NUMBA_DISABLE_JIT="1").stderr.splitlines()[-1]
    assert "UserError" in last and "NUMBA_DISABLE_JIT" in last


def test_overlapping_holds_leave_every_other_thread_its_own_count():
    def in_a_new_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.get_num_threads).result()

    def hold(inside, leave):
        with one_torch_thread():
            held = torch.get_num_threads()
            inside.set()
            leave.wait()
        return held, torch.get_num_threads()

    torch.set_num_threads(3)
    events = [(threading.Event(), threading.Event()) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        try:
            holds = []
            for inside, leave in events:
                holds.append(pool.submit(hold, inside, leave))
                inside.wait()
            counts = [in_a_new_thread()]
            for own, (_, leave) in zip(holds, events, strict=True):  # the first in is the first out
                leave.set()
                counts += [own.result(), in_a_new_thread()]
        finally:
            [leave.set() for _, leave in events]
            torch.set_num_threads(1)
    assert counts == [3, (1, 3), 3, (1, 3), 3]


@pytest.mark.parametrize("version", range(1, 6))
def test_a_loaded_model_outlives_its_file(version, tmp_path):
    path = Path(shutil.copyfile(min(HERE.glob(f"format-{version}/*.safetensors")), tmp_path / "model"))
    model = load(path)
    before = pickle.dumps(model)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert pickle.dumps(model) == before


def test_no_safetensors_is_allowed_that_cannot_load_from_bytes():
    needs = map(
        Requirement, tomllib.loads((HERE.parent / "pyproject.toml").read_text())["project"]["dependencies"]
    )
    (allowed,) = (need.specifier for need in needs if need.name == "safetensors")
    assert "0.4.3" not in allowed and "0.4.4" in allowed


@pytest.mark.parametrize("library", ["scipy", "ngboost", "jax"])
def test_a_cached_fit_ends_with_its_libraries(library, monkeypatch, tmp_path):
    fit = Fit(runner.run_job, {}, {})
    runner.FitCache().save(fit, Outcome({"rmse": 1.0}, {}))
    assert runner.FitCache().load(fit) and runner.FitCache("cuda").load(
        fit
    )  # it runs on the cores either way
    (tmp_path / f"{library}-99.dist-info").mkdir()
    (tmp_path / f"{library}-99.dist-info" / "METADATA").write_text(f"Name: {library}\nVersion: 99\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert runner.FitCache().load(fit) is None
