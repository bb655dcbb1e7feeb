"""ADD's layers and the horseshoe's share one interface, and layers and likelihoods refuse mistakes."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from add_nbs import BayesResNet, HorseshoeNet
from add_nbs.errors import UserError
from add_nbs.networks.base import BayesianNetwork, Layer
from add_nbs.networks.horseshoe import HorseshoeLayer
from add_nbs.networks.likelihoods import Categorical, GammaNoise, GaussianNoise, InputDependentNoise
from add_nbs.networks.removal import remove_dead, silence_rows
from add_nbs.networks.resnet import BayesLinear
from add_nbs.training.schedules import Schedule, TrainingSet
from add_nbs.training.train import train

LAYERS = {
    "add": lambda: BayesLinear(10, 4),
    "horseshoe": lambda: HorseshoeLayer(10, 4, "horseshoe", "structured", hidden=True),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_a_drawn_matrix_has_the_mean_of_the_forward_pass(kind):
    torch.manual_seed(0)
    layer, h, n = LAYERS[kind]().requires_grad_(False), torch.randn(1, 10), 2000
    assert isinstance(layer, Layer) and layer.group_prior and layer.weights.mu.shape[-1] == 4
    drawn = torch.cat([torch.nn.functional.pad(h, (0, 1), value=1) @ layer.sample() for _ in range(n)])
    direct = layer(h, lambda like: torch.randn(n, 1, like.shape[-1]))[:, 0]
    assert ((drawn.mean(0) - direct.mean(0)).abs() < 6 * direct.std(0) / n**0.5).all()


@pytest.mark.parametrize("kind", LAYERS)
def test_keeping_units_keeps_their_outputs(kind):
    layer, h, units = LAYERS[kind](), torch.randn(3, 10), torch.tensor([True, False, False, True])
    before = layer(h, torch.zeros_like)
    layer.keep(torch.ones(10, dtype=torch.bool), units)
    assert_close(layer(h, torch.zeros_like), before[:, units])


def test_a_network_of_both_kinds_needs_only_a_forward_pass():
    class Both(BayesianNetwork):
        def __init__(self):
            super().__init__()
            self.n_in, self.likelihood = 10, GaussianNoise()
            self.first, self.last = LAYERS["horseshoe"](), BayesLinear(4, 1, "ard")

        def forward(self, x, normal=torch.randn_like):
            return self.last(self.first(x, normal).relu(), normal)

    net = Both()
    net.em_step()
    assert_close(net.kl(), net.first.kl() + net.last.kl())
    assert (net.last.lam != 1).all()


@pytest.mark.parametrize("columns", [9, 12])
@pytest.mark.parametrize("make", [*LAYERS.values(), lambda: BayesResNet(10), lambda: HorseshoeNet(10)])
def test_another_number_of_inputs_is_refused(make, columns):
    with pytest.raises(UserError, match="takes 10 inputs"):
        make()(torch.zeros(5, columns))


def test_a_pruned_layer_takes_the_whole_stream_and_nothing_else():
    net = BayesResNet(3, width=6, seed=0)
    silence_rows(net.last, torch.arange(6) < 2)
    last = remove_dead(net).last
    assert len(last.reads) == 4 and last(torch.zeros(5, 6)).shape == (5, 1) and len(last.sample()) == 7
    with pytest.raises(UserError, match="takes 6 inputs"):
        last(torch.zeros(5, 4))


@pytest.mark.parametrize("names", [("regularised-horseshoe", "structured"), ("horseshoe", "factorized")])
def test_a_misspelt_horseshoe_is_refused(names):
    with pytest.raises(UserError, match="must be one of"):
        HorseshoeLayer(3, 4, *names, hidden=True)


@pytest.mark.parametrize(
    "likelihood", [GaussianNoise(), GammaNoise(64), InputDependentNoise(), Categorical(3)]
)
def test_shapes_that_would_broadcast_are_refused(likelihood):
    f, y = torch.zeros(64, likelihood.n_outputs), torch.zeros(64)
    assert likelihood.log_prob(f.expand(7, -1, -1), y).shape == (7, 64)
    for wrong in [(f, y[:, None]), (f[:, 0], y), (f, y[:10])]:
        with pytest.raises(UserError, match="rows"):
            likelihood.log_prob(*wrong)


@pytest.mark.parametrize("label", [7, 3, -1, 0.5])
def test_a_label_that_is_no_class_is_refused(label):
    with pytest.raises(UserError, match="from 0 to 2"):
        Categorical(3).log_prob(torch.zeros(2, 3), torch.tensor([1, label]))
    with pytest.raises(UserError, match="from 0 to 2"):
        train(
            BayesResNet(1, likelihood=Categorical(3)), TrainingSet(np.ones((2, 1)), [1, label]), Schedule(1)
        )
