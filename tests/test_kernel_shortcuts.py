"""The kernel's two shortcuts, against autograd: products in pieces, and units that are switched off."""

import pytest
import torch
from engine_checks import assert_engines_agree, some_data

from add_nbs.networks.resnet import BayesResNet


def switched_off(net, shares):
    """Shut a share of each hidden layer's units, chosen at random, by a bias that nothing overcomes."""
    generator = torch.Generator().manual_seed(0)
    for layer, share in zip(net.layers(), shares, strict=False):
        layer.bias.data[torch.rand(layer.bias.shape, generator=generator) < share] = -100.0
    return net


@pytest.mark.parametrize("shares", [(0.5, 0.5, 0.5), (0, 1, 0), (1, 0, 0.9), (1, 1, 1)], ids=str)
def test_engines_agree_when_units_are_off(shares):
    assert_engines_agree(switched_off(BayesResNet(5, 37, 3, seed=0), shares), some_data(), steps=5)


@pytest.mark.parametrize("share", [0, 0.1])
def test_engines_agree_when_products_go_in_pieces(share):
    net = switched_off(BayesResNet(5, 300, 2, seed=0), (share, share))
    assert_engines_agree(net, some_data(rows=150), batch_size=144, steps=1)
