"""Which engine a network gets, how training is stopped, and which code a cached fit depends on."""

import subprocess
import sys

import pytest
import torch
from engine_checks import some_data

from add_nbs import BayesResNet, BNNRegressor, fingerprints
from add_nbs.estimator import requests
from add_nbs.experiments.catalogue import CATALOGUE, find_experiment
from add_nbs.experiments.harness.settings import load_profile
from add_nbs.training import engines
from add_nbs.training import train as training
from add_nbs.training.cuda_graphs import GraphEngine
from add_nbs.training.gpu import engine as gpu_engine
from add_nbs.training.schedules import Schedule

CPU = torch.device("cpu")


def test_a_baseline_gets_its_kernel_whatever_was_imported():
    code = """
import sys, torch
from add_nbs.baselines.dropout import DropoutNet
from add_nbs.baselines.vmg import VMGNet
from add_nbs.training.engines import KERNELS, FusedEngine, engine_for
before = list(KERNELS)
assert "add_nbs.baselines.fused_vmg" not in sys.modules
assert engine_for("auto", [DropoutNet(3), VMGNet(3, 10)], torch.device("cpu")) is FusedEngine
assert KERNELS == before
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("prior", ["ard-add", "horseshoe"])
@pytest.mark.parametrize("has_triton", [True, False])
def test_on_a_gpu_every_stage_of_an_estimator_gets_the_kernel_or_else_a_graph(prior, has_triton, monkeypatch):
    chosen, data = [], some_data()
    monkeypatch.setattr(gpu_engine, "find_spec", lambda name: has_triton or None)

    def note_the_choice(nets, data, seeds, batch_size, engine, device):
        chosen.append(engines.engine_for(engine, nets, device))
        return engines.make_engine(nets, data, seeds, batch_size)

    monkeypatch.setattr(requests, "choose_device", torch.device)
    monkeypatch.setattr(training, "choose_device", torch.device)
    monkeypatch.setattr(training, "make_engine", note_the_choice)
    BNNRegressor(prior, depth=2, width=4, members=2, steps=50, inference="variational", device="cuda").fit(
        data.x, data.y
    )
    assert set(chosen) == {gpu_engine.TritonEngine if has_triton else GraphEngine}


def test_auto_keeps_the_sampler_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    asked = [dict(device="auto"), dict(device="cuda"), dict(device="auto", inference="variational")]
    assert [BNNRegressor(**own).check_arguments().device for own in asked] == ["cpu", "cuda", "cuda"]


def test_auto_says_once_why_it_is_slow(caplog):
    class Unusual(BayesResNet):
        pass

    for engine in ("torch", "auto", "auto"):
        training.train(Unusual(5, 4), some_data(), Schedule(1), engine=engine)
        assert len(caplog.messages) == (engine == "auto")
    assert "Unusual has no compiled kernel" in caplog.text


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_a_check_stops_training(engine):
    done = []

    def check():
        if len(done) == 2:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        training.train(BayesResNet(5, 4), some_data(), Schedule(50), 0, engine, "cpu", done.append, 5, check)
    assert done == [5, 10]


def modules_behind(module, monkeypatch):
    seen, tree, dump = set(), fingerprints._tree, fingerprints._dump
    monkeypatch.setattr(fingerprints, "_dump", lambda name: seen.add(name) or dump(name))
    fingerprints.code_digest.__wrapped__(module)
    monkeypatch.undo()
    assert all(tree(name).body for name in seen), "a module is imported by a path that has no file"
    return {name.removeprefix("add_nbs.") for name in seen}


def test_the_digest_of_a_fit_covers_the_code_that_it_runs(monkeypatch):
    profile = load_profile("quick")
    tasks = {fit.task.__module__ for id in CATALOGUE for fit in find_experiment(id).fits(profile)}
    behind = {task.removeprefix("add_nbs.experiments."): modules_behind(task, monkeypatch) for task in tasks}
    shared = {"training.fused.resnet", "kernels.lanes", "priors.scales", "networks.families", "mixture"}
    assert shared | {"baselines.fused_dropout", "baselines.pbp"} <= behind["depth.fits"]
    assert shared | {"baselines.fused_vmg", "training.fused.horseshoe"} <= behind["horseshoe.fits"]
    assert (
        shared | {"estimator.predict.draws", "sampling.kernel", "estimator.several_targets"}
        <= behind["accuracy.contenders"]
    )
