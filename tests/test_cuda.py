"""The CUDA path: all that the CPU can test of it, and under the mark `gpu` the real thing."""

import copy
from dataclasses import replace
from functools import partial
from itertools import product
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from engine_checks import Tape, assert_replay_agrees, assert_steps_on_meta, some_data
from torch.testing import assert_close

from add_nbs import HalfCauchy, InverseGamma, LogUniform
from add_nbs.baselines.dropout import DropoutNet
from add_nbs.baselines.vmg import VMGNet
from add_nbs.cli import main
from add_nbs.data.uci import load_table
from add_nbs.experiments.catalogue import CATALOGUE, find_experiment
from add_nbs.experiments.harness import runner
from add_nbs.experiments.harness.experiment import Job
from add_nbs.experiments.harness.settings import load_profile
from add_nbs.experiments.reproduce import Run
from add_nbs.networks.horseshoe import FAMILIES, HorseshoeNet
from add_nbs.networks.likelihoods import Categorical, GammaNoise, GaussianNoise, InputDependentNoise
from add_nbs.networks.removal import remove_dead, silence_rows
from add_nbs.networks.resnet import BayesResNet
from add_nbs.training import cuda_graphs
from add_nbs.training.cuda_graphs import GraphEngine, capturable
from add_nbs.training.engines import make_engine
from add_nbs.training.schedules import Schedule, TrainingSet, plan
from add_nbs.training.torch_engine import TorchEngine
from add_nbs.training.train import train

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def pruned(seed, inputs=2):
    net = BayesResNet(5, 8, 3, seed=seed)
    for layer, kept in zip(net.layers(), [inputs, 6, 5, 3], strict=True):
        silence_rows(layer, layer.reads >= kept)
    return remove_dead(net)


def with_likelihood(make):
    return lambda seed: BayesResNet(5, 8, likelihood=make(), seed=seed)


NETWORKS = {
    **{prior: partial(BayesResNet, 5, 8, 3, prior) for prior in ("fixed", "ard", "add", "ard-add")},
    **{h.name: partial(BayesResNet, 5, 8, hyperprior=h) for h in (HalfCauchy(0.3), InverseGamma(2.0, 0.1))},
    "no block": partial(BayesResNet, 5, 8, 1),
    "pruned": pruned,
    "pruned to no input": partial(pruned, inputs=0),
    "fixed noise": with_likelihood(partial(GaussianNoise, learn=False)),
    "gamma noise": with_likelihood(partial(GammaNoise, 70)),
    "input-dependent noise": with_likelihood(InputDependentNoise),
    "classes": with_likelihood(partial(Categorical, 3)),
    "gaussian": partial(HorseshoeNet, 5, 8, 2, "gaussian"),
    **{
        f"{prior} {family}": partial(HorseshoeNet, 5, 8, 1, prior, family)
        for prior, family in product(["horseshoe", "regularized-horseshoe"], FAMILIES)
    },
    "dropout": partial(DropoutNet, 5, 8, decay=0.01),
    "vmg": partial(VMGNet, 5, 70, 8, pseudo=3),
    "vmg without pseudo-data": partial(VMGNet, 5, 70, 8, pseudo=0),
}


def stack_of(name):
    data = some_data(weighted=True)
    if name == "classes":
        data = TrainingSet(data.x, np.arange(len(data)) % 3, data.weights)
    return [NETWORKS[name](seed=seed) for seed in range(2)], data


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NETWORKS)
def test_the_replayed_step_is_the_plain_one(name, device):
    nets, data = stack_of(name)
    assert capturable(nets[0])
    assert_replay_agrees(nets, data, device)


@pytest.mark.parametrize("name", NETWORKS)
def test_the_host_has_no_part_in_a_step(name):
    assert_steps_on_meta(*stack_of(name))


@pytest.mark.parametrize("device", DEVICES)
def test_a_chunk_may_be_longer_than_the_tables(device, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "TABLE_STEPS", 4)
    assert_replay_agrees(*stack_of("ard-add"), device, steps=13)


class Counting(BayesResNet):
    calls = 0

    def kl(self):
        self.calls += 1
        return super().kl() * self.calls


class Swapping(BayesResNet):
    def em_step(self):
        super().em_step()
        self.last.lam = self.last.lam.clone()


class Reading(BayesResNet):
    def kl(self):
        return super().kl() if self.first.mu.isfinite().all() else 0


class Copying(BayesResNet):
    def kl(self):
        return super().kl() * torch.tensor(1.0, device=self.first.mu.device)


class Masking(BayesResNet):
    def kl(self):
        return super().kl() + self.first.mu[self.first.mu > 0].sum()


@pytest.mark.parametrize("network", [Counting, Swapping, Reading, Copying, Masking])
def test_the_comparison_notices_a_broken_rule(network):
    error, words = (AssertionError, None) if network in (Counting, Swapping) else (RuntimeError, "host")
    with pytest.raises(error, match=words):
        assert_replay_agrees([network(5, 8, seed=0)], some_data())


@pytest.fixture
def gpu_engine(monkeypatch):
    """What `make_engine` gives a network on a GPU, with a tape for the graph."""
    supports = GraphEngine.supports
    monkeypatch.setattr(GraphEngine, "supports", lambda net, device: supports(net, torch.device("cuda")))
    monkeypatch.setattr(cuda_graphs, "record", Tape.record)
    return lambda net: make_engine([net], [some_data()], [0], 32, "torch")


def test_only_known_parts_are_recorded(gpu_engine):
    hooked, vouched = BayesResNet(5), Counting(5)
    hooked.first.register_forward_hook(lambda *_: None)
    vouched.capturable = True
    own_prior = BayesResNet(5, hyperprior=type("Own", (LogUniform,), {"__module__": "mine"})())
    own_noise = BayesResNet(5, likelihood=type("Own", (GaussianNoise,), {"__module__": "mine"})())
    assert not any(map(capturable, [Counting(5), hooked, own_prior, own_noise]))
    for net, kind in [(BayesResNet(5), GraphEngine), (vouched, GraphEngine), (Counting(5), TorchEngine)]:
        assert type(gpu_engine(net)) is kind


def test_a_failed_recording_falls_back_to_the_plain_engine(gpu_engine):
    net, chunk = Reading(5, 8, seed=0), next(plan(Schedule(3), 70, [0], 3))
    net.capturable = True
    expected = TorchEngine([net], [some_data()], [0], CPU).run(chunk)
    with pytest.warns(UserWarning, match="No CUDA graph"):
        assert torch.equal(gpu_engine(net).run(chunk), expected)


@pytest.mark.parametrize(
    "version, told", [("2.11.0+cu128", 1), ("2.13.1", 1), ("2.14.0+cu130", 0), ("3.0.0", 0)]
)
def test_a_graph_is_told_of_its_generator_only_where_torch_needs_that(version, told, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    monkeypatch.setattr(cuda_graphs, "_side_stream", MagicMock())
    for name in ("CUDAGraph", "current_device", "current_stream", "device", "graph", "stream"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    graph = cuda_graphs.record(lambda: None, ["a generator"], torch.device("cuda"))
    assert graph.register_generator_state.call_count == told


@pytest.mark.parametrize("device", DEVICES)
def test_a_separate_fit_leaves_the_global_generators_as_they_were(device, monkeypatch):
    net, reseeded = BayesResNet(5, 4, seed=0), []
    net.unused = torch.nn.LayerNorm(1)
    monkeypatch.setattr(torch.cuda, "manual_seed_all", reseeded.append)  # which torch.manual_seed calls
    before = [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]
    a, b, other = (train(copy.deepcopy(net), some_data(), Schedule(3), s, device=device) for s in (1, 1, 2))
    assert_close([torch.get_rng_state(), *torch.cuda.get_rng_state_all()], before)
    assert not reseeded and np.array_equal(a, b) and not np.array_equal(a, other)


def test_a_graph_is_recorded_in_full_precision_whatever_the_host_chose(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_side_stream", MagicMock())
    for name in ("CUDAGraph", "current_device", "current_stream", "device", "graph", "stream"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    products, seen = torch.backends.cuda.matmul, set()
    before, products.fp32_precision = products.fp32_precision, "tf32"
    try:
        cuda_graphs.record(lambda: seen.add(products.fp32_precision), [], torch.device("cuda"))
        assert seen == {"ieee"} and products.fp32_precision == "tf32"
    finally:
        products.fp32_precision = before


def test_a_pruned_layer_names_no_unit_twice():
    """So `index_add` on its units, and the gradient of `index_select`, are deterministic on CUDA too."""
    scattered = BayesResNet(5, 20, 4, seed=0)
    for i, layer in enumerate(scattered.layers()):
        silence_rows(layer, layer.reads % 3 != i % 3)
    for layer in [*remove_dead(scattered).layers(), *pruned(0).layers()]:
        assert (layer.reads.diff() > 0).all() and (layer.writes.diff() > 0).all()


def tiny_profile():
    profile = load_profile("quick")
    sizes = {key: "20" for key in profile.text if key.endswith("steps")}
    sizes |= {"add.epochs": "2", "dropout.search_epochs": "1", "pbp.passes": "1", "depth.seeds": "2"}
    sizes |= {
        "depth.blocks": "1",
        "depth.grid": "0, 1",
        "depth.sizes": "60",
        "depth.targets": "linear, radial",
    }
    sizes |= {"add.width": "8", "toy.widths": "8", "toy.width": "8", "hs.wide_width": "8", "add.draws": "20"}
    return replace(profile, text=profile.text | sizes, stand_in=True)


@pytest.mark.parametrize(
    "id, method, size",
    [
        ("add-fig4", "fixed", 2),
        ("add-depth", "em", 2),
        ("add-depth", "search", 2),
        ("add-depth", "cross-validation", 2),
        ("hs-width", "gaussian", 2),
        ("hs-uncertainty", "gaussian", 2),
    ],
)
def test_a_job_for_a_clusters_gpu_gives_each_fit_what_it_gets_alone(id, method, size):
    fits = [fit for fit in find_experiment(id).fits(tiny_profile()) if fit["method"] == method]
    fits = [replace(fit, stacks_over=("split",)) for fit in fits]
    fits, table = [fits[i] for i in runner.group(fits)[-1]], load_table("diabetes")
    assert len(fits) == size
    for fit, together in zip(fits, fits[0].task(Job(fits, table)), strict=True):
        (alone,) = fit.task(Job([fit], table))
        assert together.row == pytest.approx(alone.row, rel=1e-5)
        assert_close(together.arrays, alone.arrays)


def test_the_command_without_a_gpu_gives_a_plain_message(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["reproduce", "--device", "cuda", "--out", str(tmp_path / "out")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "No CUDA GPU" in line and not (tmp_path / "out").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("name", NETWORKS)
def test_on_a_gpu_a_step_never_waits_for_the_host(name):
    nets, data = stack_of(name)
    engine = GraphEngine(nets, [data] * 2, [0, 1], torch.device("cuda"))
    assert isinstance(engine.graph, torch.cuda.CUDAGraph)
    torch.cuda.set_sync_debug_mode("error")
    try:
        engine.graph.replay()
        engine.step(engine.rows[0], engine.rates[0], engine.kl_weights[0])
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize("network", [BayesResNet, Reading, Masking])
def test_on_a_gpu_any_network_trains_and_follows_its_seed(network):
    start, state = network(5, 8, seed=0), torch.cuda.get_rng_state()
    schedule = Schedule(300, learning_rate=0.01)
    a, b, other = (train(copy.deepcopy(start), some_data(), schedule, s, device="cuda")[0] for s in (1, 1, 2))
    assert_close(a[:20], b[:20])
    assert a[0] != other[0] and a[-20:].mean() < a[:20].mean()
    assert torch.equal(state, torch.cuda.get_rng_state())


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:No CUDA graph")
@pytest.mark.parametrize("id", CATALOGUE)
def test_on_a_gpu_every_experiment_runs(id):
    results = Run(tiny_profile(), "cuda", jobs=2, engine="triton")(find_experiment(id))
    launched = any(fit.gpu for fit in find_experiment(id).fits(tiny_profile()))
    assert (results.provenance["hardware"] == torch.cuda.get_device_name()) == launched
    assert "rmse" not in results.rows or np.isfinite(results.rows["rmse"].dropna()).all()
