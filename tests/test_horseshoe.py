"""Horseshoe networks on both engines, and their cost."""

import numpy as np
import pytest
import torch
from engine_checks import assert_engines_agree, assert_steps_on_meta, some_data
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from add_nbs.errors import UserError
from add_nbs.networks.base import draw_outputs
from add_nbs.networks.horseshoe import FAMILIES, HorseshoeNet
from add_nbs.networks.likelihoods import Categorical, GammaNoise, InputDependentNoise, SeveralNoises
from add_nbs.networks.resnet import BayesResNet
from add_nbs.training.pruning import prune
from add_nbs.training.recipes import horseshoe_schedule
from add_nbs.training.schedules import Schedule, TrainingSet
from add_nbs.training.train import train

MODELS = [("gaussian", "factorised")]
MODELS += [(prior, family) for prior in ("horseshoe", "regularized-horseshoe") for family in FAMILIES]


def stirred(net):
    """Away from the start, where correlations are tiny and the cap is far off."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in net.named_parameters():
        shift = {"logvar": 3.0, "mean": 0.5}.get(name.rpartition(".")[2], 0.0)
        parameter.data += shift + 0.3 * torch.randn(parameter.shape, generator=generator)
    return net


@pytest.mark.parametrize("prior, family", MODELS)
def test_engines_agree_for_every_model(prior, family):
    assert_engines_agree(stirred(HorseshoeNet(5, 20, 2, prior, family, GammaNoise(70), seed=0)), some_data())


@pytest.mark.parametrize("family", ["factorised", "structured"])
@pytest.mark.parametrize(
    "n_in, width, depth, batch, ball", [(1, 1, 1, 1, True), (15, 15, 3, 16, False), (16, 500, 1, 128, True)]
)
def test_engines_agree_for_every_shape(family, n_in, width, depth, batch, ball):
    net = HorseshoeNet(n_in, width, depth, family=family, unit_ball=ball, seed=1)
    assert_engines_agree(net, some_data(n_in=n_in, weighted=True), batch)


@pytest.mark.parametrize("network", [HorseshoeNet, BayesResNet])
@pytest.mark.parametrize(
    "make", [lambda: GammaNoise(70), InputDependentNoise, lambda: Categorical(2), lambda: Categorical(5)]
)
def test_engines_agree_for_every_likelihood(network, make):
    likelihood, data = make(), some_data(weighted=True)
    if isinstance(likelihood, Categorical):
        data = TrainingSet(data.x, np.arange(len(data)) % likelihood.n_outputs, data.weights)
    assert_engines_agree(network(5, 12, 2, likelihood=likelihood, seed=0), data)
    assert_steps_on_meta([network(5, 12, 2, likelihood=make()) for _ in range(2)], data)


@pytest.mark.parametrize("prior, family", MODELS)
def test_torch_engine_on_the_meta_device(prior, family):
    assert_steps_on_meta(
        [HorseshoeNet(5, 8, 2, prior, family, GammaNoise(70)) for _ in range(2)], some_data()
    )


@pytest.mark.gpu
@pytest.mark.parametrize("prior, family", MODELS)
def test_cuda_learns(prior, family):
    data = some_data(500)
    nets = [HorseshoeNet(5, 50, 1, prior, family, GammaNoise(500), seed=seed) for seed in range(2)]
    train(nets, data, horseshoe_schedule(2000), device="cuda")
    for net in nets:
        assert (
            draw_outputs(prune(net, data), torch.tensor(data.x), 50).mean(0)[:, 0].numpy() - data.y
        ).std() < 0.35


def test_no_covariance_is_formed():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.size = max([self.size, *(t.numel() for t in tree_leaves(result) if torch.is_tensor(t))])
            return result

    net = HorseshoeNet(300, width=4)
    with Largest() as largest:
        (net(torch.ones(3, 300)).sum() + net.kl()).backward()
    assert largest.size == 301 * 4  # the means, and nothing of size 301 x 301


@pytest.mark.parametrize("family", FAMILIES)
def test_a_network_with_no_unit_left_still_trains_and_predicts(family):
    net = HorseshoeNet(5, 4, 2, family=family, seed=0)
    net.hidden[0].scales["tau"].mean.data.fill_(-20)
    small = prune(net, some_data())
    assert small.widths() == [0, 4]
    assert_engines_agree(small, some_data(), steps=3)
    assert draw_outputs(small, torch.zeros(2, 5), 3).isfinite().all()


def test_the_unit_ball_lets_no_variance_underflow():
    net = HorseshoeNet(5, 20, seed=0)
    net.hidden[0].weights.log_psi.data[0, 1] = -19.9999
    net.hidden[0].weights.log_psi.data[0, 2] = 3.0  # far outside the ball, so that all are pushed down
    net.hidden[0].weights.h.data[0, 1] = 0.5
    assert_engines_agree(net, some_data(), steps=3)
    net.constrain()
    assert net.hidden[0].weights.log_psi.min() == -20


@pytest.mark.parametrize("depth", [1, 2])
def test_engines_agree_on_several_targets(depth):
    x = some_data().x
    data = TrainingSet(x, np.sin(x[:, :3] * [1, 2, 3]), some_data(weighted=True).weights, n_targets=3)
    nets = [HorseshoeNet(5, 20, depth, likelihood=SeveralNoises(70, 3), seed=seed) for seed in (0, 1)]
    assert_engines_agree(stirred(nets[0]), data, batch_size=24)
    assert_steps_on_meta(nets, data)


def test_the_number_of_targets_must_match():
    x = some_data().x
    with pytest.raises(UserError, match="3 targets and one weight"):
        TrainingSet(x, x[:, :2], n_targets=3)
    with pytest.raises(UserError, match="but the data has 2"):
        train(HorseshoeNet(5), TrainingSet(x, x[:, :2], n_targets=2), Schedule(1))
    with pytest.raises(UserError, match="but the data has 1"):
        train(HorseshoeNet(5, likelihood=SeveralNoises(70, 2)), some_data(), Schedule(1))
