"""`--scheduler`, against a real Dask cluster on this computer's loopback address."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import replace

import pandas as pd
import pytest
from test_reproduce import cached, numbers, tiny_settings

from add_nbs.cli import main
from add_nbs.data.uci import load_table
from add_nbs.errors import DivergenceError, UserError
from add_nbs.experiments.depth.fits import resnet_fits, train_resnets
from add_nbs.experiments.harness.cluster import Cluster
from add_nbs.experiments.harness.experiment import Fit, Job, Outcome
from add_nbs.experiments.harness.runner import FitCache, run_fits
from add_nbs.experiments.harness.settings import load_profile

distributed = pytest.importorskip("distributed")
SMALL = {"add.epochs": "10", "add.recipes": "as-written", "dropout.search_epochs": "2", "pbp.passes": "1"}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """Two workers of two threads, in a folder of their own, with no data and no GPU."""
    home, here = tmp_path_factory.mktemp("workers"), {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    environment = os.environ | {"ADD_NBS_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment |= dict.fromkeys(["ADD_NBS_DATA", "ADD_NBS_CACHE"], str(home / "absent"))
    with (
        distributed.LocalCluster(n_workers=0, scheduler_kwargs={"dashboard": False}, **here) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
        command += ["--nthreads", "2", "--no-nanny", "--no-dashboard", "--host", "127.0.0.1"]
        command += ["--dashboard-address", here["dashboard_address"]]
        workers = [subprocess.Popen(command, cwd=home, env=environment) for _ in range(2)]
        try:
            client.wait_for_workers(2, timeout=120)
            yield client
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    assert not (home / "absent").exists()


@pytest.fixture
def cluster(client):
    cluster = Cluster(client.scheduler.address)
    yield cluster
    cluster.close()


def test_a_cluster_gives_the_numbers_of_one_job(client, tmp_path, capsys, monkeypatch):
    command = ["reproduce", "add-table1", "--settings", tiny_settings(tmp_path, **SMALL), "--out"]
    assert main([*command, str(tmp_path / "here"), "--jobs", "1", "--device", "cpu"]) == 0
    for name in ("harness.results", "reproduce"):
        monkeypatch.setattr(f"add_nbs.experiments.{name}.hardware", lambda device: "the client's")
    remote = [*command, str(tmp_path / "there"), "--scheduler", client.scheduler.address]
    before = cached(tmp_path)
    assert main([*remote, "--fresh"]) == 0
    assert cached(tmp_path).keys() == before.keys() and not cached(tmp_path).items() & before.items()
    pd.testing.assert_frame_equal(numbers(tmp_path / "here"), numbers(tmp_path / "there"), check_exact=True)
    assert "--nthreads 1" in capsys.readouterr().err

    assert main([*command, str(tmp_path / "resumed"), "--device", "cpu"]) == 0  # the cache knows who trained
    own, *records = (
        json.loads((tmp_path / out / "results" / "add-table1.json").read_text())
        for out in ("here", "there", "resumed")
    )
    for record in records:
        assert record["workers"] == [{"hardware": own["hardware"], "versions": own["versions"]}]
        assert (record["hardware"], record["device"]) == (own["hardware"], "cpu")

    assert main([*remote, "--device", "cuda"]) == 1
    assert "has no CUDA GPU" in capsys.readouterr().err


def test_jobs_on_one_worker_take_turns_on_one_thread(cluster):
    def task(job):
        import time

        import torch

        start = time.monotonic()
        time.sleep(0.02)
        row = {
            "pid": os.getpid(),
            "start": start,
            "end": time.monotonic(),
            "threads": torch.get_num_threads(),
        }
        return [Outcome(row, {})]

    outcomes = run_fits([Fit(task, {"split": i}, {}) for i in range(8)], {}, FitCache(), elsewhere=cluster)
    rows = pd.DataFrame([outcome.row for outcome in outcomes]).sort_values("start")
    assert (rows["threads"] == 1).all() and not (rows["start"] < rows.groupby("pid")["end"].shift()).any()


def test_an_error_in_a_fit_comes_back_as_itself(cluster):
    def task(job):
        raise DivergenceError("diverged")

    with pytest.raises(DivergenceError, match="In the fit {'split': 3}: diverged"):
        list(cluster([Job([Fit(task, {"split": 3}, {})])]))


def test_workers_with_other_code_are_refused(client, cluster):
    def pretend(other):
        from add_nbs.experiments.harness import cluster
        from add_nbs.fingerprints import code_digest

        cluster.code_digest = (lambda module: "other") if other else code_digest

    client.run(pretend, True)
    try:
        with pytest.raises(UserError, match="other software: add-nbs code other there"):
            Cluster(client.scheduler.address)
        with pytest.raises(UserError, match="other software"):  # as for a worker that joins later
            list(cluster([Job(resnet_fits(load_profile("quick"), "diabetes", "add", "as-written")[:1])]))
    finally:
        client.run(pretend, False)


def test_a_worker_on_another_python_is_named_as_that(client):
    def pretend(other):
        import sys
        from types import SimpleNamespace

        from add_nbs.experiments.harness import cluster
        from add_nbs.fingerprints import code_digest

        cluster.sys = SimpleNamespace(version_info=SimpleNamespace(major=3, minor=99)) if other else sys
        cluster.code_digest = (lambda module: "other") if other else code_digest  # as its syntax trees differ

    client.run(pretend, True)
    try:
        with pytest.raises(
            UserError, match=r"runs Python 3\.99, and this computer runs Python 3\."
        ) as caught:
            Cluster(client.scheduler.address)
        assert "add-nbs code" not in str(caught.value)
    finally:
        client.run(pretend, False)


def test_a_worker_that_dies_mid_run_changes_no_number(client, cluster, tmp_path, monkeypatch):
    profile = load_profile("quick", tiny_settings(tmp_path, **SMALL, **{"add.splits": "8"}))
    fits, tables = resnet_fits(profile, "diabetes", "add", "as-written"), {"diabetes": load_table("diabetes")}
    died, submit, sent = tmp_path / "died", cluster.client.submit, []

    def task(job):
        if job.fits[0]["split"] == 3 and not died.exists():
            died.touch()
            os._exit(1)
        return train_resnets(job)

    monkeypatch.setattr(cluster.client, "submit", lambda *a, **k: sent.append(a) or submit(*a, **k))
    there = run_fits([replace(fit, task=task) for fit in fits], tables, FitCache(), elsewhere=cluster)
    assert died.exists() and len(client.nthreads()) == 1
    sizes = [len(part) for call in sent for part in call if isinstance(part, bytes)]
    assert sum(size >= tables["diabetes"][0].nbytes for size in sizes) == 1  # the table went once
    for ours, theirs in zip(run_fits(fits, tables, FitCache(), jobs=1), there, strict=True):
        assert all(theirs.row[name] == value for name, value in ours.row.items() if name != "seconds")
        assert (ours.arrays["moments"] == theirs.arrays["moments"]).all()


def test_an_unreachable_scheduler_is_one_message(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(Cluster, "CONNECT_SECONDS", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        assert main(["reproduce", "--scheduler", address, "--out", str(tmp_path / "out")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert f"No Dask scheduler answers at {address}" in line and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "words, message",
    [
        ([""], "looks like"),
        (["8786"], "looks like"),
        (["127.0.0.1:99999"], "looks like"),
        (["127.0.0.1:1", "--jobs", "2"], "drop --jobs"),
        (["127.0.0.1:1"], "needs Dask"),
    ],
)
def test_a_mistake_is_named_without_connecting(words, message, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert main(["reproduce", "--out", str(tmp_path), "--scheduler", *words]) == 1
    assert message in capsys.readouterr().err
