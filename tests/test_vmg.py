"""The matrix Gaussian baseline: its kernel against autograd, stacking, prediction and the fitting protocol."""

import copy
import dataclasses
import math

import numpy as np
import pytest
import torch
from engine_checks import assert_engines_agree, assert_steps_on_meta, some_data
from torch.testing import assert_close

from add_nbs.baselines import vmg
from add_nbs.baselines.fused_vmg import FusedVMG
from add_nbs.baselines.vmg import DECAY, VMGNet, fit_vmg
from add_nbs.data.splits import standard_split
from add_nbs.errors import UserError
from add_nbs.experiments.harness.scoring import score_networks
from add_nbs.networks.base import draw_outputs, stack
from add_nbs.networks.likelihoods import InputDependentNoise
from add_nbs.training.schedules import Schedule, TrainingSet
from add_nbs.training.train import train


def some_split(rows=200, index=0):
    """A target with a spread near 3 and noise of variance 1."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 3))
    return standard_split(x, 50 + 3 * np.abs(x[:, 0]) - 2 * x[:, 1] + rng.normal(size=rows), index)


@torch.no_grad()
def scrambled(net):
    """Away from the start, where U = V = 1 and the bound on the noise would hide mistakes."""
    generator = torch.Generator().manual_seed(0)
    for layer in net.layers():
        for parameter in (layer.mu, layer.pseudo_x, layer.pseudo_y):
            parameter.add_(0.3 * torch.randn(parameter.shape, generator=generator))
        for parameter in (layer.log_row_sd, layer.log_column_sd):
            parameter.uniform_(-1, 0, generator=generator)
        layer.log_alpha.sub_(torch.tensor([1.0, 0.5]))
    return net


@pytest.mark.parametrize(
    "n_in, width, depth, pseudo, batch",
    [(1, 1, 1, 10, 1), (5, 20, 2, 0, 32), (13, 500, 1, 10, 128), (15, 16, 2, 5, 16), (40, 33, 3, 17, 48)],
)
def test_engines_agree(n_in, width, depth, pseudo, batch):
    net = scrambled(VMGNet(n_in, 70, width, depth, pseudo, alpha_max=0.2, seed=1))
    assert_engines_agree(net, some_data(n_in=n_in, weighted=batch == 48), batch)


@pytest.mark.parametrize("n_in", [4, 13])
def test_engines_agree_from_the_start(n_in):
    assert_engines_agree(VMGNet(n_in, 70, 50, seed=1), some_data(n_in=n_in))


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_the_noise_goes_back_inside_its_bounds(engine):
    net = VMGNet(5, 70, 8, seed=0)
    net.layers()[0].log_alpha.data = torch.tensor([[-9.0, -1.0]])
    train(net, some_data(), Schedule(1), engine=engine)
    assert_close(net.layers()[0].log_alpha.data, torch.tensor([[-8.0, math.log(0.005)]]))


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_large_and_nearly_equal_pseudo_inputs_do_not_break_the_whitening(engine):
    net = VMGNet(5, 70, 8, seed=0)
    for layer in net.layers():
        layer.pseudo_x.data.fill_(100.0)
        layer.log_alpha.data.fill_(-40.0)
    assert np.isfinite(train(net, some_data(), Schedule(5), engine=engine)).all()


def test_the_kernel_declines_what_it_does_not_compute():
    frozen, other = VMGNet(5, 70), VMGNet(5, 70)
    assert FusedVMG.supports(frozen)
    frozen.layers()[0].pseudo_x.requires_grad_(False)
    other.likelihood = InputDependentNoise()
    assert not FusedVMG.supports(frozen) and not FusedVMG.supports(other)


@pytest.mark.parametrize("pseudo", [0, 3])
def test_a_step_stays_on_its_device(pseudo):
    assert_steps_on_meta([VMGNet(5, 70, 8, 2, pseudo, seed=seed) for seed in (0, 1)], some_data())


def test_a_stack_computes_what_its_networks_do():
    nets = [scrambled(VMGNet(3, 70, 8, 2, seed=seed)) for seed in (0, 1)]
    x, stacked = torch.linspace(-2, 2, 12).reshape(4, 3), stack(nets)

    def normal(like):
        return torch.arange(like.shape[-1]).sin().expand_as(like)

    assert_close(stacked(x.expand(2, 4, 3), normal), torch.stack([net(x, normal) for net in nets]))
    assert_close(stacked.kl(), torch.stack([net.kl() for net in nets]))
    with pytest.raises(UserError, match="stacked"):
        stack([VMGNet(3, 70, alpha_max=alpha) for alpha in (0.01, 0.1)])


def test_prediction_conditions_once_per_layer_and_keeps_nothing(monkeypatch):
    net, x = scrambled(VMGNet(3, 70, 500, seed=0)), torch.linspace(-2, 2, 90).reshape(30, 3)
    calls, whiten = [], vmg.whiten
    monkeypatch.setattr(vmg, "whiten", lambda *args: calls.append(None) or whiten(*args))
    drawn = draw_outputs(net, x, 100)
    assert len(calls) == 2 and not len(vmg._KEPT)
    monkeypatch.setattr(vmg, "_remembered", vmg.VMGLayer.given)
    assert torch.equal(drawn, draw_outputs(net, x, 100)) and len(calls) > 4


def test_changed_parameters_or_noise_are_not_served_from_memory():
    layer, x = scrambled(VMGNet(3, 70, 8, seed=0)).layers()[0], torch.ones(2, 3)
    noise = {n: torch.arange(n).sin()[None] for n in (12, 24, 8)}
    for changed in (layer.pseudo_x, layer.mu, noise[12], noise[24]):
        changed.data.add_(0.5)
        with torch.no_grad():
            remembered = layer(x, lambda like: noise[like.shape[-1]])
        assert_close(remembered, layer(x, lambda like: noise[like.shape[-1]]))


def test_a_fit_holds_the_average_of_its_path():
    split, path = some_split(), []
    net = VMGNet(3, len(split.y_train), 8, seed=4)
    data = TrainingSet(split.x_train, split.y_train)
    train(
        net,
        data,
        Schedule(120, 128),
        4,
        watch=lambda _: path.append(copy.deepcopy(net.state_dict())),
        every=1,
    )
    weights = DECAY ** torch.arange(119.0, -1, -1)
    shares = [part.sum() / weights.sum() for part in weights.split(50)]
    wanted = {
        name: sum(s * path[i][name] for s, i in zip(shares, (49, 99, 119), strict=True)) for name in path[0]
    }
    assert_close(dict(fit_vmg(split, 4, 8, 120).state_dict()), wanted)


def test_a_fit_does_not_depend_on_test_rows():
    split = some_split()
    blind = dataclasses.replace(split, x_test=split.x_test * np.nan, y_test=split.y_test * np.nan)
    assert_close(*(fit_vmg(own, 3, 8, 100).state_dict() for own in (split, blind)), rtol=0, atol=0)


def test_it_learns_what_a_straight_line_cannot():
    split = some_split(rows=1000)
    net = fit_vmg(split, 0, 50, 4000)
    assert score_networks([net], split, 100, 0)["rmse"] < 1.3  # the best straight line has about 2


@pytest.mark.parametrize(
    "name, value",
    [("width", 0), ("depth", 0), ("pseudo", -1), ("alpha_max", 0), ("alpha_max", 1e-5), ("alpha_max", 2)],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(UserError, match=name):
        VMGNet(3, 70, **{name: value})


def test_bad_calls_are_refused():
    with pytest.raises(UserError, match="3 inputs"):
        VMGNet(3, 70)(torch.zeros(2, 4))
    with pytest.raises(UserError, match="seed"):
        fit_vmg(some_split(), -1, 8, 10)
