"""The kernel's shortcuts, against autograd: units that are switched off, and the zeros in wide layers."""

import numpy as np
import pytest
import torch
from engine_checks import assert_engines_agree, some_data

from add_nbs.networks.resnet import BayesResNet
from add_nbs.training.fused.resnet import FusedResNet
from add_nbs.training.schedules import Schedule, plan


def switched_off(net, shares):
    """Shut a share of each hidden layer's units, chosen at random, by a bias that nothing overcomes."""
    generator = torch.Generator().manual_seed(0)
    for layer, share in zip(net.layers(), shares, strict=False):
        layer.bias.data[torch.rand(layer.bias.shape, generator=generator) < share] = -100.0
    return net


@pytest.mark.parametrize("shares", [(0.5, 0.5, 0.5), (0, 1, 0), (1, 0, 0.9), (1, 1, 1)], ids=str)
def test_engines_agree_when_units_are_off(shares):
    assert_engines_agree(switched_off(BayesResNet(5, 37, 3, seed=0), shares), some_data(), steps=5)


@pytest.mark.parametrize("open_units", [[], [0], [20], [3, 20]], ids=str)
def test_engines_agree_when_a_block_has_hardly_any_open_unit(open_units):
    net = BayesResNet(5, 21, 2, seed=0)
    net.start(logvar=-4.0, seed=0)
    net.blocks[0].bias.data[:] = -100.0
    net.blocks[0].bias.data[..., open_units] = 0.5
    assert_engines_agree(net, some_data(), steps=3)


@pytest.mark.parametrize(
    "n_in, width, depth, batch, shares",
    [
        (5, 300, 2, 144, (0, 0)),
        (5, 300, 2, 144, (0.1, 0.1)),
        (200, 97, 2, 20, (0, 0)),
        (5, 131, 3, 40, (0.5, 0, 0.5)),  # the dense product forward, and the sparse one back
    ],
    ids=str,
)
def test_engines_agree_in_wide_layers(n_in, width, depth, batch, shares):
    net = BayesResNet(n_in, width, depth, seed=0)
    net.start(logvar=-7.0, seed=0)
    assert_engines_agree(switched_off(net, shares), some_data(150, n_in), batch, steps=2)


def test_the_kernel_reads_no_scratch_space_that_it_has_not_written():
    data, chunk, losses = some_data(), next(plan(Schedule(5), 70, [0], 5)), []
    for junk in (0, np.nan):
        fit = FusedResNet(switched_off(BayesResNet(5, 131, 3, seed=0), (0.1, 0.5, 0)), data, 32, seed=0)
        for layer in fit.layers.rows[1:]:
            for name in ("room", "scratch", "m", "s2", "eps"):
                layer[name][:] = junk
        losses.append(fit.run(chunk, 0))
    assert np.isfinite(losses).all() and np.array_equal(*losses)
