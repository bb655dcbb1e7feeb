"""The fused engine against the torch engine, and what `train` promises."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from engine_checks import assert_engines_agree, assert_steps_on_meta, some_data
from torch.testing import assert_close

from add_nbs import HalfCauchy, InverseGamma, LogUniform
from add_nbs.errors import DivergenceError, UserError
from add_nbs.networks.base import draw_outputs
from add_nbs.networks.horseshoe import HorseshoeNet
from add_nbs.networks.likelihoods import CountNoise, StudentNoise
from add_nbs.networks.resnet import BayesResNet
from add_nbs.priors.scales import PRIORS
from add_nbs.training.engines import engine_for
from add_nbs.training.recipes import RECIPES
from add_nbs.training.schedules import Schedule, TrainingSet
from add_nbs.training.train import train

HYPERPRIORS = [LogUniform(), HalfCauchy(0.3), InverseGamma(2.0, 0.1)]
ENGINES = ["fused", "torch"]


@pytest.mark.parametrize("hyperprior", HYPERPRIORS, ids=lambda h: h.name)
@pytest.mark.parametrize("prior", PRIORS)
def test_engines_agree_for_every_prior(prior, hyperprior):
    net = BayesResNet(5, 20, 3, prior, hyperprior, base_variance=0.5, seed=0)
    net.start(logvar=-5.0, seed=0)
    assert_engines_agree(net, some_data())


@pytest.mark.parametrize(
    "n_in, width, depth, batch",
    [(1, 1, 1, 1), (13, 50, 2, 32), (16, 16, 2, 16), (17, 33, 4, 48), (3, 4, 6, 23), (40, 70, 2, 500)],
)
def test_engines_agree_for_every_shape(n_in, width, depth, batch):
    assert_engines_agree(BayesResNet(n_in, width, depth, seed=1), some_data(n_in=n_in), batch)


@pytest.mark.parametrize("recipe", RECIPES)
def test_engines_agree_for_every_recipe_and_with_row_weights(recipe):
    assert_engines_agree(RECIPES[recipe].network(5, seed=0, width=12), some_data(weighted=True))


@pytest.mark.parametrize("kind", [BayesResNet, HorseshoeNet])
@pytest.mark.parametrize(
    "likelihood", [StudentNoise(0.3), CountNoise(0.5, offset=1.0), CountNoise(1e-3, offset=5.0)]
)
def test_engines_agree_for_heavy_tails_and_counts(kind, likelihood):
    data = some_data(weighted=True)
    y = np.floor(np.exp(data.y + likelihood.offset)) if isinstance(likelihood, CountNoise) else 1 / data.y
    nets = [kind(5, 12, 2, likelihood=copy.deepcopy(likelihood), seed=seed) for seed in (0, 1)]
    assert_engines_agree(nets[0], TrainingSet(data.x, y, data.weights), batch_size=24)
    assert_steps_on_meta(nets, TrainingSet(data.x, y))


def test_the_comparison_notices_a_wrong_kernel(monkeypatch):
    monkeypatch.setattr(LogUniform, "_maximiser", lambda self, M, D: M / (D + 1))
    with pytest.raises(AssertionError):
        assert_engines_agree(BayesResNet(5, 20, seed=0), some_data())


@pytest.mark.parametrize("hyperprior", HYPERPRIORS, ids=lambda h: h.name)
@pytest.mark.parametrize("prior", PRIORS)
def test_torch_engine_on_the_meta_device(prior, hyperprior):
    assert_steps_on_meta([BayesResNet(5, 8, 3, prior, hyperprior) for _ in range(2)], some_data())


def test_the_meta_check_notices_a_tensor_left_on_the_cpu():
    class Forgetful(BayesResNet):
        def forward(self, x, normal):
            return super().forward(x @ torch.eye(5), normal)

    with pytest.raises((AssertionError, RuntimeError), match="device"):
        assert_steps_on_meta([Forgetful(5)], some_data())


@pytest.mark.gpu
@pytest.mark.parametrize("prior", PRIORS)
def test_cuda_learns_as_well_as_the_cpu(prior):
    schedule, final = Schedule(1500, learning_rate=0.01, cosine=True), {}
    for device in ("cpu", "cuda"):
        nets = [BayesResNet(5, 20, prior=prior, seed=seed) for seed in range(8)]
        final[device] = train(nets, some_data(300), schedule, device=device)[:, -200:].mean(1)
    error = np.sqrt(sum(losses.var(ddof=1) / 8 for losses in final.values()))
    assert abs(final["cpu"].mean() - final["cuda"].mean()) < 5 * error


@pytest.mark.parametrize("engine", ENGINES)
def test_divergence_is_an_error(engine):
    with pytest.raises(DivergenceError, match="diverged.*learning rate"):
        train(BayesResNet(5, depth=8, seed=0), some_data(), Schedule(200, learning_rate=1e4), engine=engine)


@pytest.mark.parametrize("hyperprior", HYPERPRIORS, ids=lambda h: h.name)
@pytest.mark.parametrize("prior", PRIORS)
def test_pure_noise_stays_finite_as_the_scales_collapse(prior, hyperprior):
    rng = np.random.default_rng(0)
    data = TrainingSet(np.c_[rng.normal(size=(100, 2)), np.zeros(100)], rng.normal(size=100))
    net = BayesResNet(3, 16, 8, prior, hyperprior, seed=0)
    assert np.isfinite(train(net, data, Schedule(5000, learning_rate=0.01))).all()
    assert draw_outputs(net, torch.tensor(data.x), 10).isfinite().all()


@pytest.mark.parametrize("engine", ENGINES)
def test_results_depend_on_the_seed_alone(engine):
    def weights(seed, **options):
        net = BayesResNet(5, 8, seed=0)
        train(net, some_data(), Schedule(30), seed, engine, **options)
        return net.first.mu

    state = torch.get_rng_state()
    assert torch.equal(weights(1), weights(1, watch=lambda step: None, every=7))
    assert not torch.equal(weights(1), weights(2))
    assert torch.equal(state, torch.get_rng_state())


def test_weights_count_as_frequencies():
    data, schedule = some_data(20), Schedule(1, batch_size=100)
    twice = TrainingSet(np.r_[data.x, data.x[:5]], np.r_[data.y, data.y[:5]])
    weighted = TrainingSet(data.x, data.y, [2] * 5 + [1] * 15)
    nets = [BayesResNet(5, 8, seed=0) for _ in range(2)]
    for net in nets:
        net.start(logvar=-40.0, seed=0)
    assert_close(train(nets[0], twice, schedule), train(nets[1], weighted, schedule))


def test_a_hyperprior_of_ones_own_goes_to_the_torch_engine():
    class Halved(LogUniform):
        def _maximiser(self, M, D):
            return M / (2 * D)

    net = BayesResNet(5, hyperprior=Halved())
    assert engine_for("auto", [net], torch.device("cpu")).__name__ == "TorchEngine"
    with pytest.raises(UserError, match="engine='torch'"):
        train(net, some_data(), Schedule(1), engine="fused")


@pytest.mark.parametrize(
    "options, message",
    [
        ({"data": some_data(n_in=4)}, "takes 5 inputs"),
        ({"engine": "fast"}, "engine must be"),
        ({"device": "tpu"}, "device must be"),
        ({"seeds": [1, 2]}, "one seed for each"),
        ({"seeds": -1}, "seed must be"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(UserError, match=message):
        train(**{"nets": BayesResNet(5), "data": some_data(), "schedule": Schedule(1), **options})


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a computer without a GPU")
def test_an_absent_gpu_gets_a_plain_message():
    with pytest.raises(UserError, match="No CUDA GPU"):
        train(BayesResNet(5), some_data(), Schedule(1), device="cuda")


def run_python(code, **environment):
    folder, environment = os.path.dirname(__file__), os.environ | environment
    subprocess.run([sys.executable, "-c", code], cwd=folder, env=environment, check=True)


AGREE = """
from engine_checks import *
from add_nbs.networks.resnet import BayesResNet
assert_engines_agree(BayesResNet(5, 20, seed=0), some_data())
"""


def test_compilation_is_cached_between_runs():
    train(BayesResNet(5), some_data(), Schedule(1))
    run_python(AGREE + "from add_nbs.training.fused.resnet import _run; assert not _run.stats.cache_misses")


OTHER_TILES = """
from numba.core import codegen, config
from numba.core.registry import cpu_target
cpu_target.target_context  # fixes the instructions first, so that the pretence below changes only the tiles
has_avx512 = "+avx512f" in codegen.get_host_cpu_features()
config.CPU_FEATURES = "" if has_avx512 else "+avx512f"
from add_nbs.kernels.arrays import WIDE
config.CPU_FEATURES = ""
assert WIDE == (16 if has_avx512 else 32)
"""


def test_the_kernel_is_right_without_wide_vectors_and_with_the_tiles_of_another_processor(tmp_path):
    wide = "assert_engines_agree(BayesResNet(5, 110, seed=0), some_data(rows=90), batch_size=80, steps=1)"
    run_python(OTHER_TILES + AGREE + wide, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path))
