"""Large tables: no needless copy, a fit that stops when asked, and a manual that matches the stored run."""

import signal
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from threadpoolctl import threadpool_limits

from add_nbs import BNNRegressor
from add_nbs.estimator.fit import sampled_fit, variational_fit
from add_nbs.estimator.inputs import scaling
from add_nbs.estimator.inputs.scaling import mean_and_scale
from add_nbs.experiments.speed import large_tables
from add_nbs.experiments.speed.large_tables import Case
from add_nbs.sampling import chains, runs
from add_nbs.training import threads
from add_nbs.training.threads import side_by_side

TOP = Path(__file__).parents[1]
TINY = dict(depth=2, width=8, members=2, steps=200, random_state=0)
X, Y, _ = large_tables.friedman(200, 5, seed=0)
PATIENCE = 120  # seconds, so that a broken test fails and does not hang


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux")
def test_each_case_is_stored_as_it_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(large_tables, "_in_a_new_process", lambda function, *arguments: function(*arguments))
    (page := tmp_path / "docs/large-tables.md").parent.mkdir()
    page.write_text("above\n<!-- measured -->\nstale\n<!-- end of measured -->\nbelow")
    with pytest.raises(ValueError, match="members"):
        large_tables.measure(
            [Case(234, 6, 3, {"members": 1, "steps": 50}), Case(99, 6, 0, {"members": 0})], top=tmp_path
        )
    [case] = large_tables.LARGE_TABLES.stored(tmp_path)["cases"]
    assert case["rmse"] > case["noise"] > 0.8 and case["fit"]["peak_mb"] >= case["fit"]["before_mb"] > 0
    text = page.read_text()
    assert "| 234 | 6 | 3 | 1 |" in text and "stale" not in text and text.endswith("below")


def test_scaling_in_pieces_is_scaling(monkeypatch):
    monkeypatch.setattr(scaling, "CELLS_PER_PIECE", 42)
    x = np.c_[X, np.full(200, 3.0)]
    before, weights = x.copy(), np.linspace(1, 2, len(x))
    mean, scale = mean_and_scale(x, weights)
    assert_allclose(mean, np.average(x, 0, weights))
    assert_allclose(scale, [*np.sqrt(np.average((x - mean) ** 2, 0, weights))[:5], np.inf])
    assert_array_equal(x, before)


def test_a_fit_makes_one_copy_of_the_table_and_a_prediction_none(monkeypatch):
    monkeypatch.setattr(scaling, "CELLS_PER_PIECE", 100_000)
    x, y, _ = large_tables.friedman(100_000, 100, seed=0)
    x, model = x.astype("f4"), BNNRegressor(**TINY | {"depth": 1, "width": 2, "steps": 4}, noise="constant")
    model.fit(X, Y)  # the kernel's compilation is not to be counted
    tracemalloc.start()
    try:
        model.fit(x, y)
        assert tracemalloc.get_traced_memory()[1] < 1.75 * x.nbytes
        tracemalloc.reset_peak()
        model.predict(x[:20_000], return_std=True)
        assert tracemalloc.get_traced_memory()[1] < 0.5 * x[:20_000].nbytes
    finally:
        tracemalloc.stop()


@pytest.fixture
def ctrl_c():
    """Sends the main thread a real SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_does_not_wait_for_a_worker_that_cannot_check(ctrl_c):
    release, ended = threading.Event(), threading.Event()
    with pytest.raises(KeyboardInterrupt):
        side_by_side([lambda check: (ctrl_c(), release.wait(PATIENCE), ended.set())])
    assert not ended.is_set()
    release.set()
    assert ended.wait(PATIENCE)


def test_an_error_in_one_task_is_raised_and_no_other_starts():
    started = []
    with pytest.raises(ZeroDivisionError):
        side_by_side([lambda check: 1 / 0, started.append])
    assert not started


def test_the_scaling_does_not_depend_on_the_threads_of_the_linear_algebra():
    """One bit of difference here is enough to end in another network."""
    rng, found = np.random.default_rng(0), []
    x = rng.random((100_000, 10))
    for n in (1, 2):
        with threadpool_limits(n):
            scalings = [mean_and_scale(values, np.ones(len(x))) for values in (x, x[:, 0])]
        found.append(np.hstack([number for pair in scalings for number in pair]))
    assert np.array_equal(*found)


def test_the_work_between_checks_is_bounded(monkeypatch):
    monkeypatch.setattr(runs, "_WORK_BETWEEN_CHECKS", 2**22)
    heard = []
    monkeypatch.setattr(sampled_fit, "Sampler", lambda *a: chains.Sampler(*a[:-1], heard.append))
    model = BNNRegressor(**TINY | dict(steps=20_000, members=1)).fit(X, Y)
    assert sum(heard) > 17_000 and max(heard) * model.draws_.network.size * 128 <= 2**22


@pytest.mark.parametrize("jobs", [1, 2])
@pytest.mark.parametrize("inference", ["sampled", "variational"])
def test_ctrl_c_ends_every_worker_and_leaves_no_model(inference, jobs, ctrl_c, monkeypatch):
    model, first, outcomes = BNNRegressor(**TINY, inference=inference, n_jobs=jobs), threading.Lock(), []
    module, name = (chains.Sampler, "_take") if inference == "sampled" else (variational_fit, "_train")
    original, ticks = getattr(module, name), threading.Event()

    def interrupted(*arguments):
        if first.acquire(blocking=False):
            ctrl_c()
        with pytest.raises(InterruptedError):  # wait until the flag is up
            for _ in range(100 * PATIENCE):
                ticks.wait(0.01), arguments[-1]()
        with pytest.raises(InterruptedError):
            original(*arguments)
        outcomes.append(threading.current_thread())

    monkeypatch.setattr(module, name, interrupted)
    monkeypatch.setattr(threads, "GRACE", PATIENCE)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y)
    assert 1 <= len(outcomes) <= jobs and not any(worker.is_alive() for worker in outcomes)
    with pytest.raises(NotFittedError):
        model.predict(X)
