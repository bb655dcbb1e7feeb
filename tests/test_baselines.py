"""Dropout's kernel against autograd and its search protocol; PBP against a plain rewrite of the method."""

import dataclasses
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from engine_checks import assert_engines_agree, assert_steps_on_meta, some_data
from numpy.testing import assert_allclose, assert_array_equal
from torch.testing import assert_close

from add_nbs.baselines import dropout
from add_nbs.baselines.dropout import DropoutNet, fit_dropout
from add_nbs.baselines.fused_dropout import FusedDropout
from add_nbs.baselines.pbp import PBP, fit_pbp, relu_moments
from add_nbs.data.metrics import split_scores
from add_nbs.data.splits import standard_split
from add_nbs.errors import UserError
from add_nbs.networks.base import draw_outputs, stack

SMALL = dict(rates=[0.01, 0.3], precisions=[0.01, 1, 100], search_epochs=100, epochs=150, width=16)


def some_split(rows=200, index=0):
    """A target with a spread near 7 and noise of precision 1."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 2))
    return standard_split(x, 50 + 5 * (x[:, 0] - x[:, 1]) + rng.normal(size=rows), index)


@pytest.mark.parametrize(
    "n_in, width, depth, batch, rate",
    [
        (1, 1, 1, 1, 0.1),
        (13, 50, 2, 32, 0.05),
        (16, 16, 2, 16, 0),
        (17, 33, 4, 48, 0.5),
        (40, 70, 1, 500, 0.2),
    ],
)
def test_dropout_engines_agree(n_in, width, depth, batch, rate):
    net = DropoutNet(n_in, width, depth, rate, variance=0.3, decay=2.0, seed=1)
    assert_engines_agree(net, some_data(n_in=n_in, weighted=batch == 48), batch)


def test_dropout_stays_on_its_device():
    assert_steps_on_meta([DropoutNet(5, 8, rate=rate) for rate in (0.1, 0.2)], some_data())


def test_stacked_networks_keep_their_own_settings():
    nets = [DropoutNet(3, 8, rate=p, variance=p, decay=p, seed=0) for p in (0.1, 0.6)]
    x, stacked = torch.linspace(-2, 2, 12).reshape(4, 3), stack(nets)

    def normal(like):
        return torch.linspace(-2, 2, like.shape[-1]).expand_as(like)

    assert_close(stacked(x.expand(2, 4, 3), normal), torch.stack([net(x, normal) for net in nets]))
    assert_close(stacked.kl(), torch.stack([net.kl() for net in nets]))


def test_the_kernel_leaves_a_subclass_to_torch():
    assert FusedDropout.supports(DropoutNet(2))
    assert not FusedDropout.supports(type("Custom", (DropoutNet,), {})(2))


def test_the_protocol_alone_brings_in_the_kernel():
    script = """
import numpy as np
from add_nbs.baselines.dropout import fit_dropout
from add_nbs.data.splits import standard_split
from add_nbs.training.torch_engine import TorchEngine
del TorchEngine.run
fit_dropout(standard_split(np.eye(20), np.arange(20), 0), 0, [0.1], [1.0], 1, 1)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_search_finds_the_noise_in_the_targets_units():
    for seed in range(2):
        net = fit_dropout(split := some_split(index=seed), seed, **SMALL)
        f = draw_outputs(net, torch.tensor(split.x_test, dtype=torch.float32), 200)
        variance = net.likelihood.variance(f).item()
        assert (net.rate.item(), variance * split.y_std**2) == pytest.approx((0.01, 1), rel=1e-5)
        assert split_scores(split, f[..., 0].numpy(), variance)["rmse"] < 1.5


def test_a_fit_depends_on_its_seed_and_not_on_its_test_rows():
    split = some_split()
    blind = dataclasses.replace(split, x_test=split.x_test * np.nan, y_test=split.y_test * np.nan)
    alone, same, other = (fit_dropout(*own, **SMALL) for own in [(blind, 5), (split, 5), (split, 4)])
    assert_close(alone.state_dict(), same.state_dict(), rtol=0, atol=0)
    assert not torch.equal(alone.layers()[0].weight, other.layers()[0].weight)


def test_the_grid_is_searched_on_four_fifths_of_the_rows(monkeypatch):
    calls = []
    monkeypatch.setattr(dropout, "train", lambda net, data, plan, seed: calls.append((len(data), plan.steps)))
    fit_dropout(some_split(), 0, **SMALL)
    assert calls == [(144, 100 * 5)] * 6 + [(180, 150 * 6)]


@pytest.mark.parametrize(
    "change, message",
    [
        (dict(rates=[1.0]), "rate"),
        (dict(rates=[math.nan]), "rate"),
        (dict(rates=[]), "one rate"),
        (dict(precisions=[0]), "precision"),
        (dict(seed=-1), "seed"),
        (dict(epochs=0), "epochs"),
        (dict(batch_size=0), "batch_size"),
        (dict(depth=0), "depth"),
    ],
)
def test_dropout_refuses(change, message):
    with pytest.raises(UserError, match=message):
        fit_dropout(some_split(), **{"seed": 0, **SMALL, **change})


def gaussian_log_z(r, variance):
    return -0.5 * (torch.log(variance) + r**2 / variance)


def plain_gamma(a, b, r, v):
    log_zs = torch.stack([gaussian_log_z(r, v + b / (a + k - 1)) for k in range(3)])
    z0, z1, z2 = log_zs.softmax(0).tolist()  # only their ratios matter
    new = 1 / (z0 * z2 / z1**2 * (a + 1) / a - 1), 1 / (z2 / z1 * (a + 1) / b - z1 / z0 * a / b)
    return new if new[0] > 1 else (a, b)


def plain_moments(layers, x):
    e, u = x, torch.zeros_like(x)
    for m, v in layers:
        e, u = torch.cat([e, torch.ones(1)]), torch.cat([u, torch.zeros(1)])
        mu, s2 = e @ m / math.sqrt(len(m)), (e**2 @ v + u @ m**2 + u @ v) / len(m)
        alpha = mu / s2.sqrt()
        on = torch.special.ndtr(alpha)
        ratio = torch.exp(-0.5 * alpha**2) / math.sqrt(2 * math.pi) / on
        if_on = mu + s2.sqrt() * ratio
        e, u = on * if_on, on * (1 - on) * if_on**2 + on * s2 * (1 - ratio * (ratio + alpha))
    return mu[0], s2[0]


def plain_pbp(start, x, y, orders):
    """The paper's equations with autograd. Also counts the updates that were skipped."""
    layers = [[torch.tensor(a, requires_grad=True) for a in layer] for layer in start.layers()]
    noise, prior, sites, skipped = (6.0, 6.0), np.array([6.0, 6.0]), {}, 0
    for order in orders:
        for row in order:
            mean, variance = plain_moments(layers, torch.tensor(x[row]))
            gaussian_log_z(y[row] - mean, variance + noise[1] / (noise[0] - 1)).backward()
            noise = plain_gamma(*noise, y[row] - mean, variance)
            for m, v in layers:
                new_m, new_v = m + v * m.grad, v - v**2 * (m.grad**2 - 2 * v.grad)
                m.data, v.data = new_m.where(new_v > 0, m).detach(), new_v.where(new_v > 0, v).detach()
                m.grad = v.grad = None
                skipped += int((new_v <= 0).sum())
        for k, (m, v) in enumerate((m.data, v.data) for m, v in layers):
            for j, i in np.ndindex(m.T.shape):
                whole = np.array([1 / v[i, j].item(), (m[i, j] / v[i, j]).item(), *prior])
                precision, shift, a, b = cavity = whole - sites.get((k, i, j), [5 / 6, 0, 0, 0])
                if precision > 0.05 and a > 1 and b > 0:
                    v[i, j] = 1 / (precision + (a - 1) / b)
                    m[i, j] = shift * v[i, j]
                    prior[:] = plain_gamma(a, b, shift / precision, torch.tensor(1 / precision))
                    sites[k, i, j] = np.array([precision + (a - 1) / b, shift, *prior]) - cavity
    return layers, noise, prior, skipped


@pytest.mark.parametrize("n_in, depth, width", [(1, 1, 1), (6, 2, 4), (2, 3, 5)])
def test_pbp_equals_a_plain_rewrite(n_in, depth, width):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(25, n_in))
    y = np.sin(2 * x[:, 0])
    y[3] = 20  # an outlier, to provoke negative variances
    shuffles = np.random.default_rng([3, 1])
    orders = [shuffles.permutation(25) for _ in range(3)]
    layers, noise, prior, skipped = plain_pbp(PBP(n_in, depth, width, seed=3), x, y, orders)
    model = fit_pbp(x, y, depth, width, passes=3, seed=3)
    assert skipped > 0 or depth == 1  # the deeper cases must reach the rule for skipping
    assert_allclose([model.noise, model.prior], [noise, prior], rtol=1e-6)
    for ours, theirs in zip(model.layers(), layers, strict=True):
        assert_allclose(ours, torch.stack(theirs).detach(), rtol=1e-6)
    mean, variance = (value.item() for value in plain_moments(layers, torch.tensor(x[0])))
    assert_allclose(np.ravel(model.predict(x[:1])), [mean, variance + noise[1] / (noise[0] - 1)], rtol=1e-6)


def test_relu_moments_hold_far_in_the_tails():
    assert relu_moments(1e6, 1e-6) == pytest.approx((1e6, 1e-6), rel=1e-12)
    for mu in (-8, -38, -1e6):
        assert all(0 <= moment < 1e-14 for moment in relu_moments(mu, 1.0))


def test_an_outlier_leaves_the_noise_a_proper_distribution():
    for outlier in (5.0, 20.0, 100.0, 1e3):
        a, b = fit_pbp([[1.0]], [outlier], passes=1).noise
        assert a > 1 and 0 < b < math.inf


def test_pbp_learns_repeats_itself_and_survives_a_constant_input():
    split = some_split()
    x, x_test = (np.c_[a, np.zeros(len(a))] for a in (split.x_train, split.x_test))
    first, again, other = (fit_pbp(x, split.y_train, width=10, seed=s).predict(x_test) for s in (0, 0, 1))
    assert_array_equal(first, again)
    assert not np.array_equal(first, other)
    assert split_scores(split, *first)["rmse"] < 1.5


def test_pbp_refuses():
    x, y = np.eye(4), np.arange(4.0)
    for name, value in dict(depth=0, width=1.5, passes=0, seed=-1).items():
        with pytest.raises(UserError, match=name):
            fit_pbp(x, y, **{name: value})
    for bad in (y[:3], y * np.nan):
        with pytest.raises(UserError):
            fit_pbp(x, bad)
    for bad in (x[0], x[:, :3], x * np.nan):
        with pytest.raises(UserError):
            PBP(4).predict(bad)
