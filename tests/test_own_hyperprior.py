"""A reader's hyper-prior, given by its density alone."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from scipy.optimize import brentq

from add_nbs import BayesResNet, BNNRegressor, HyperPrior, load, nn


class LogNormal(HyperPrior):
    def __init__(self, centre):
        self.centre = centre

    def log_density(self, variance):
        return -((variance.log() - self.centre) ** 2) / 2 - variance.log()


def root(M, D, centre):
    return np.exp(brentq(lambda t: -D / 2 + M / 2 * np.exp(-t) - (t - centre) - 1, -40, 20))


@pytest.mark.parametrize(("M", "D"), [(1e-6, 3), (0.5, 10), (400.0, 2500)])
def test_its_update_is_the_root_of_the_slope(M, D):
    assert LogNormal(-3).update(M, D) == pytest.approx(root(M, D, -3), rel=1e-5)


def test_a_converted_layer_learns_its_variances_by_it():
    layer = nn.bayesify(torch.nn.Linear(3, 7), "ard", hyperprior=LogNormal(-3))
    nn.em_step(layer)
    moments = (layer.weight**2 + layer.logvar.exp()).sum(0).detach() / (base := 2 / 3)
    assert layer.scales.variance().tolist() == pytest.approx(
        [base * root(M, 7, -3) for M in moments.tolist()], rel=1e-3
    )


def test_the_papers_network_takes_it():
    net = BayesResNet(3, hyperprior=LogNormal(-3))
    before = net.kl().item()
    net.em_step()
    assert np.isfinite(after := net.kl().item()) and after != before


def test_a_model_that_used_it_is_saved_and_predicts_the_same(tmp_path):
    X = np.random.default_rng(0).normal(size=(80, 2))
    model = BNNRegressor(
        hyperprior=LogNormal(-3), inference="variational", steps=200, members=1, random_state=0
    )
    assert model.fit(X, X[:, 0]).score(X, X[:, 0]) > 0.8
    assert_array_equal(load(model.save(tmp_path / "model")).predict(X), model.predict(X))
