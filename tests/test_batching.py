"""`reproduce` through the batching runner, the dry run, and what is left running after a run is stopped."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from engine_checks import some_data
from test_cuda import tiny_profile

from add_nbs import BayesResNet, BNNRegressor
from add_nbs.cli import main
from add_nbs.errors import DivergenceError
from add_nbs.experiments.catalogue import find_experiment
from add_nbs.experiments.harness import batching as batching_module
from add_nbs.experiments.harness.batching import batching
from add_nbs.experiments.harness.dry_run import rehearse
from add_nbs.experiments.harness.experiment import Fit, Job, Outcome
from add_nbs.experiments.harness.settings import load_profile
from add_nbs.experiments.reproduce import Run, reproduce
from add_nbs.training.gpu import launcher
from add_nbs.training.schedules import Schedule, TrainingSet
from add_nbs.training.train import train

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []


def smallest_profile():
    profile = tiny_profile()
    sizes = {key: "1" for key in profile.text if key.endswith(("steps", "splits", "seeds", "members"))}
    sizes |= {"add.recipes": "tuned", "hs.resnet_depth": "2", "hs.draws": "5"}
    return replace(profile, text=profile.text | sizes)


def test_experiments_share_their_launches_and_a_second_run_trains_nothing(tmp_path):
    ids, log = ["add-table1", "hs-pruning"], launcher.launcher_of(torch.device(DEVICE)).log
    run = Run(smallest_profile(), DEVICE, jobs=2, engine="triton")
    assert run.batches and run.outcomes([], "") == []  # on a GPU, this also tests the kernels
    log.clear()
    written = list(reproduce(ids, run, tmp_path))
    assert {tmp_path / f"{id}.png" for id in ids} <= set(written)
    rows = pd.concat(pd.read_csv(tmp_path / "results" / f"{id}.csv") for id in ids)
    assert {"pbp", "dropout", "ard-add", "regularized-horseshoe"} <= set(rows["method"])
    assert np.isfinite(rows["rmse"]).all() and (rows["seconds"] > 0).all()
    assert {kernel for kernel, _, _ in log} == {"resnet", "horseshoe"}
    assert (
        DEVICE == "cuda" or max(fits for _, fits, _ in log) > 1
    )  # a GPU ends one step before the next fit comes

    fits = [fit for fit in run.all_fits([*map(find_experiment, ids)]) if fit.kernel]
    calls = [call for fit in fits for call in rehearse(Job([fit], run.tables["diabetes"]))[0]]
    assert sum(steps for _, _, steps in log) == sum(call.nets * call.steps for call in calls)
    log.clear()
    list(reproduce(ids, Run(smallest_profile(), DEVICE, engine="triton"), tmp_path))
    assert not log


def test_a_fit_gets_what_it_gets_alone_even_beside_one_that_diverges():
    def task(job):
        net, x = BayesResNet(1, 4, 1, seed=0), np.linspace(-1, 1, 8)[:, None]
        net.first.logvar.data.fill_(job.fits[0]["logvar"])
        losses = train(net, TrainingSet(x, x), Schedule(2), engine="triton", device=job.device)
        return [Outcome({}, {"losses": losses, "mu": net.first.mu.numpy(force=True)})]

    jobs, ended = [Job([Fit(task, {"logvar": v}, {}, kernel=True)], None, DEVICE) for v in (-5.0, 200.0)], []
    with pytest.raises(DivergenceError, match="All but 1 of the jobs are finished"):
        ended.extend(batching(DEVICE, 2)(jobs))
    ((number, (outcome,)),) = ended
    assert number == 0
    np.testing.assert_equal(outcome.arrays, task(jobs[0])[0].arrays)


def test_an_estimator_sends_its_members_from_their_threads_and_gives_its_core_back(monkeypatch):
    def ask(address, kind, packs, chunk):
        threads.add(threading.current_thread())
        return [pack.state for pack in packs], np.zeros((len(packs), len(chunk.rates)), np.float32), 100.0

    threads, core, data = set(), threading.Lock(), some_data()
    monkeypatch.setattr(batching_module, "_ask", ask)
    turn = batching_module._Turn("", core)
    with turn:
        context = copy_context()
        context.run(launcher.ELSEWHERE.set, turn.train)
        context.run(
            BNNRegressor(depth=2, width=4, members=2, steps=50, n_jobs=2, inference="variational").fit,
            data.x,
            data.y,
        )
        assert core.locked()
    assert not core.locked() and len(threads) >= 2 and turn.seconds > 200


def test_the_dry_run_counts_and_writes_nothing(tmp_path, capsys):
    assert main(["reproduce", "hs-width", "--dry-run", "--jobs", "1", "--out", str(tmp_path / "out")]) == 0
    said, fits = capsys.readouterr().out, len(find_experiment("hs-width").fits(load_profile("quick")))
    assert (
        f"take {fits * 4000:,} training steps: 100.0% to the kernels" in said
        and "Processor time left" in said
    )
    assert not list(tmp_path.iterdir())


ENDLESS = """
import os, sys, time, numpy as np
from add_nbs.experiments.harness.experiment import Fit
from add_nbs.experiments.harness.runner import FitCache, run_fits
from add_nbs.experiments.harness.batching import batching
from add_nbs import BayesResNet
from add_nbs.training.schedules import Schedule, TrainingSet
from add_nbs.training.train import train

def task(job):
    os.write(1, b"%d\\n" % os.getpid())
    if job.fits[0].kernel:
        train(BayesResNet(1, 4, 1), TrainingSet([[1]], [1]), Schedule(10**9), device=job.device)
    time.sleep(1000)

device, batches = sys.argv[1], sys.argv[2] == "True"
fits = [Fit(task, {"n": 0}, {}, gpu=batches, kernel=batches), Fit(task, {"n": 1}, {}, gpu=False)]
run_fits(fits, {}, FitCache(), device, 2, elsewhere=batching(device, 2) if batches else None)
"""


def alive(pid):
    state = subprocess.run(
        ["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True
    ).stdout.strip()
    return bool(state) and not state.startswith("Z")


@pytest.mark.parametrize("batches, stop", [(True, "SIGINT"), (False, "SIGKILL")])
def test_the_workers_end_with_the_run(batches, stop):
    command, pipe = [sys.executable, "-c", ENDLESS, DEVICE, str(batches)], subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True) as run:
        try:
            workers = [int(run.stdout.readline()) for _ in range(2)]
            assert all(map(alive, workers))
            run.send_signal(getattr(signal, stop))
            assert run.wait(60) != 0
            for _ in range(300):
                time.sleep(0.1 * any(map(alive, workers)))
            assert not any(map(alive, workers))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)
