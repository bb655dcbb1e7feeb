"""`reproduce` through the batching runner, the dry run, and what is left running after a run is stopped."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from engine_checks import some_data
from joblib.externals.loky import get_reusable_executor
from test_cuda import tiny_profile

from add_nbs import BayesResNet, BNNRegressor
from add_nbs.cli import main
from add_nbs.errors import DivergenceError
from add_nbs.experiments.catalogue import CATALOGUE, find_experiment
from add_nbs.experiments.harness.batching import batching
from add_nbs.experiments.harness.experiment import Fit, Job, Outcome, Results
from add_nbs.experiments.harness.runner import FitCache, identity, run_fits
from add_nbs.experiments.harness.settings import load_profile
from add_nbs.experiments.reproduce import Run, reproduce, stored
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

    log.clear()
    list(reproduce(ids, Run(smallest_profile(), DEVICE, engine="triton"), tmp_path))
    assert not log


def test_the_longest_fits_start_first_and_only_the_documents_own_networks_get_the_gpu(monkeypatch, tmp_path):
    def note_the_jobs(work):
        started.extend(job.fits[0] for job in work)
        raise InterruptedError

    started, ids = [], ["hs-vmg", "add-table1", "hs-rl"]
    monkeypatch.setattr("add_nbs.experiments.reproduce.batching", lambda cores: note_the_jobs)
    monkeypatch.setattr(Run, "load_data", lambda *_: None)
    with pytest.raises(InterruptedError):
        list(reproduce(ids, Run(load_profile("paper"), DEVICE, engine="triton"), tmp_path))
    seconds = {}
    for id in reversed(ids):
        fits = find_experiment(id).fits(load_profile("paper"))
        seconds |= dict(zip(map(identity, fits), stored(id).rows["seconds"], strict=True))
    assert [seconds[identity(fit)] for fit in started] == sorted(seconds.values(), reverse=True)
    on_cores = {fit["method"] for fit in started if not fit.gpu and "task" not in fit.labels}
    assert on_cores == {"dropout", "pbp", "vmg"} and not any(f.gpu for f in started if "task" in f.labels)


def test_a_fit_gets_what_it_gets_alone_even_beside_one_that_diverges():
    def task(job):
        net, x = BayesResNet(1, 4, 1, seed=0), np.linspace(-1, 1, 8)[:, None]
        net.first.logvar.data.fill_(job.fits[0]["logvar"])
        losses = train(net, TrainingSet(x, x), Schedule(2), engine="triton", device=job.device)
        return [Outcome({}, {"losses": losses, "mu": net.first.mu.numpy(force=True)})]

    jobs, ended = [Job([Fit(task, {"logvar": v}, {}, gpu=True)], None, DEVICE) for v in (-5.0, 200.0)], []
    with pytest.raises(DivergenceError, match="All but 1 of the jobs are finished"):
        ended.extend(batching(2)(jobs))
    ((number, (outcome,)),) = ended
    assert number == 0
    np.testing.assert_equal(outcome.arrays, task(jobs[0])[0].arrays)


def test_each_step_that_a_task_asks_for_is_launched_once_and_its_waiting_is_not_timed(monkeypatch):
    def task(job):
        for steps in (2, 3):
            train([BayesResNet(1, 4, 1)] * 2, TrainingSet([[1]], [1]), Schedule(steps), device=job.device)
        return [Outcome({}, {})]

    def slow_queue(*arguments):
        time.sleep(0.5)
        return *launcher.train_packed(*arguments)[:2], 100.0

    launched = []
    monkeypatch.setattr(launcher, "launch", lambda kernel, orders, device: launched.extend(orders))
    monkeypatch.setattr("add_nbs.experiments.harness.batching.train_packed", slow_queue)
    jobs = [Job([Fit(task, {}, {}, gpu=True)], None, DEVICE)] * 3
    seconds = sorted(outcome.row["seconds"] for _, (outcome,) in batching(2)(jobs))
    assert sum(order[2] for order in launched) == 3 * 2 * (2 + 3) and 200 < seconds[0] < 201


def test_an_estimator_sends_its_members_from_their_threads(monkeypatch):
    def task(job):
        BNNRegressor(depth=2, width=4, members=2, steps=50, n_jobs=2, inference="variational").fit(x, y)
        return [Outcome({}, {})]

    def train_packed(packs, chunk, device, check):
        seeds.add(packs[0].records[0]["seed"])
        return [pack.state for pack in packs], np.zeros((len(packs), len(chunk.rates)), np.float32), 100.0

    seeds, x, y = set(), some_data().x, some_data().y
    monkeypatch.setattr("add_nbs.experiments.harness.batching.train_packed", train_packed)
    ((_, (outcome,)),) = batching(2)([Job([Fit(task, {}, {}, gpu=True)], None, DEVICE)])
    assert len(seeds) >= 2 and outcome.row["seconds"] > 200


def test_the_dry_run_says_what_stays_on_the_cpu_and_writes_nothing(tmp_path, capsys, monkeypatch):
    def a_minute_each(id, folder):
        counts[id] = len(find_experiment(id).fits(profile := load_profile("quick")))
        return Results(pd.DataFrame({"seconds": [60.0] * counts[id]}), {}, {"settings": profile.used})

    counts = {}
    monkeypatch.setattr("add_nbs.experiments.reproduce.load", a_minute_each)
    assert main(["reproduce", "hs-width", "hs-rl", "--dry-run", "--out", str(tmp_path / "out")]) == 0
    said, total, left = capsys.readouterr().out, sum(counts.values()), counts["hs-rl"]
    assert f"{total} fits are not in the cache, and {left} of them would stay" in said
    assert f"{left}.0 of the stored run's {total}.0 processor minutes" in said
    assert "in the kernels" in said and "cores, meanwhile" in said and not list(tmp_path.iterdir())


def test_documents_stands_for_all_but_our_own_studies(tmp_path, capsys, monkeypatch):
    theirs, asked = [id for id, (_, title) in CATALOGUE.items() if not title.startswith("Ours")], []
    assert {"add-table1", "hs-rl"} <= set(theirs) and not {"add-depth", "leaderboard"} & set(theirs)
    assert main(["reproduce", "documents", "size", "add-fig1", "--list"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == [*theirs, "size"]
    for name, words in {"reproduce": [], "redraw": ["--from-results"], "rehearsal": ["--dry-run"]}.items():
        monkeypatch.setattr(f"add_nbs.experiments.reproduce.{name}", lambda ids, *_: asked.append(ids) or [])
        assert main(["reproduce", "documents", "--device", "cpu", *words]) == 0 and asked.pop() == theirs


def test_a_worker_that_grows_loses_no_job_and_gives_no_warning(recwarn):
    def task(job):
        if hasattr(sys, "has_worked") and not hasattr(sys, "ballast"):
            sys.ballast = np.ones(350 * 10**6, "u1")  # as when a later job imports a library
        sys.has_worked = True
        time.sleep(1.1)  # joblib looks once a second
        return [Outcome({"job": job.fits[0]["n"]}, {})]

    try:
        outcomes = run_fits([Fit(task, {"n": n}, {}) for n in range(7)], {}, FitCache(), jobs=2)
    finally:
        get_reusable_executor(reuse=True).shutdown()
    assert [outcome.row["job"] for outcome in outcomes] == list(range(7))
    assert not [warning for warning in recwarn if "A worker stopped" in str(warning.message)]


ENDLESS = """
import os, signal, sys, time, numpy as np
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits an ignored one
from add_nbs.experiments.harness.experiment import Fit
from add_nbs.experiments.harness.runner import FitCache, run_fits
from add_nbs.experiments.harness.batching import batching
from add_nbs import BayesResNet
from add_nbs.training.schedules import Schedule, TrainingSet
from add_nbs.training.train import train

def task(job):
    os.write(1, b"%d\\n" % os.getpid())
    if job.fits[0].gpu:
        train(BayesResNet(1, 4, 1), TrainingSet([[1]], [1]), Schedule(10**9), device=job.device)
    time.sleep(1000)

device, batches = sys.argv[1], sys.argv[2] == "True"
fits = [Fit(task, {"n": 0}, {}, gpu=batches), Fit(task, {"n": 1}, {})]
run_fits(fits, {}, FitCache(), device, 2, elsewhere=batching(2) if batches else None)
"""


def alive(pid):
    state = subprocess.run(
        ["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True
    ).stdout.strip()
    return bool(state) and not state.startswith("Z")


@pytest.mark.parametrize("batches, stop", [(True, "SIGINT"), (True, "SIGKILL"), (False, "SIGKILL")])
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
