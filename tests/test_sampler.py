"""The sampler's two engines agree, and a chain that fails is never averaged in."""

import copy
from dataclasses import replace

import numpy as np
import pytest
from engine_checks import some_data
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning

from add_nbs import HalfCauchy
from add_nbs.errors import DivergenceError, UserError
from add_nbs.sampling import chains
from add_nbs.sampling.chains import Plan, sample
from add_nbs.sampling.gibbs import Ladder
from add_nbs.sampling.kernel import FusedSweeps
from add_nbs.sampling.model import PRIORS, Model, Network
from add_nbs.sampling.steps import Chains, Orders, TorchSweeps
from add_nbs.training.schedules import TrainingSet

OUTPUTS = {"constant": 1, "input-dependent": 2, "classes": 3, "student-t": 1, "count": 1}


def both_engines(model, data, device="cpu", size=0.2, limit=1e3):
    rng, d, start = np.random.default_rng(0), model.network.size, model.groups.tree.start
    state = 0.2 * rng.normal(size=(2, d)), rng.normal(size=(2, d)), [start] * 2, np.full((2, d), 100)
    noise = 0.02 * rng.normal(size=(2, 3, d)), rng.gamma(5, size=(2, 3, len(start))), np.full((2, 3), size)
    ours, orders = (
        Chains(*(np.array(a, "f4") for a in state)),
        Orders(*(a.astype("f4") for a in noise), 4, limit),
    )
    theirs = copy.deepcopy(ours)
    seen, expected = FusedSweeps(model, data)(ours, orders), TorchSweeps(model, data, device)(theirs, orders)
    assert_array_equal(seen.undone, expected.undone)
    assert_allclose(seen.pulls, expected.pulls, atol=2e-3 * expected.pulls.max())
    assert_allclose([ours.theta, ours.velocity], [theirs.theta, theirs.velocity], atol=2e-4)
    assert_allclose(ours.values, theirs.values, rtol=3e-3)
    return seen, abs(ours.theta - state[0]).max()


@pytest.mark.parametrize("likelihood", OUTPUTS)
@pytest.mark.parametrize("prior", PRIORS)
def test_the_engines_agree_on_every_model(prior, likelihood):
    data = some_data(weighted=True)
    if likelihood == "classes":
        data = TrainingSet(data.x, np.digitize(data.y, [-0.4, 0.4]), data.weights)
    model = Model(Network(5, 6, 2, OUTPUTS[likelihood]), likelihood, prior)
    if likelihood == "count":
        data, model = (
            TrainingSet(data.x, np.floor(np.exp(data.y + 1.5)), data.weights),
            replace(model, offset=1.5),
        )
    seen, moved = both_engines(model, data)
    assert not seen.undone.any() and moved > 0.005


@pytest.mark.parametrize(
    "rows, n_in, width, depth",
    [(1, 1, 1, 1), (2, 40, 3, 0), (224, 2, 17, 4), (225, 7, 16, 3), (700, 3, 5, 2)],
)
def test_the_engines_agree_at_awkward_sizes(rows, n_in, width, depth):
    both_engines(
        Model(Network(n_in, width, depth), hyperprior=HalfCauchy(0.5)), some_data(rows, n_in), size=0.1
    )


def test_the_engines_agree_on_known_noise_and_on_undoing():
    model = Model(Network(5), noise=Ladder(25.0))
    assert not both_engines(model, some_data())[0].undone.any()
    seen, moved = both_engines(model, some_data(), size=1e4, limit=1.0)
    assert (seen.undone == 3).all() and moved < 1e-6


@pytest.mark.gpu
def test_the_engines_agree_on_a_gpu():
    both_engines(Model(Network(5)), some_data(), "cuda")
    assert sample(Model(Network(5)), some_data(), Plan(400, device="cuda")).precision.mean() > 1


def test_a_chain_does_not_depend_on_threads_or_on_its_company():
    model, data = Model(Network(5)), some_data()
    three = sample(model, data, Plan(1000), chains=3, threads=2)
    assert_array_equal(three.theta[:2], sample(model, data, Plan(1000), chains=2).theta)
    assert not np.allclose(three.theta[0], three.theta[1])


def test_a_weight_of_two_is_the_row_twice():
    model, data, plan = Model(Network(5, 4, 1)), some_data(20), Plan(20, draws=1)
    weighted = sample(model, TrainingSet(data.x, data.y, np.full(20, 2)), plan)
    repeated = sample(model, TrainingSet(np.tile(data.x, (2, 1)), np.tile(data.y, 2)), plan)
    assert_allclose(weighted.theta, repeated.theta, atol=5e-3)


def test_a_chain_that_diverges_starts_again():
    model, start = Model(Network(5)), np.full((2, Network(5).size), 0.1, "f4")
    start[1] = 1e30
    draws = sample(model, some_data(), Plan(2000), chains=2, start=start)
    assert len(draws.theta) == 2 and abs(draws.theta).max() < 1e3 and draws.precision.min() > 5


def test_a_chain_that_diverges_twice_is_dropped(monkeypatch):
    verdicts = iter([True, False, True, False])
    monkeypatch.setattr(chains, "_is_sound", lambda chain: next(verdicts))
    with pytest.warns(ConvergenceWarning, match="1 of 3 chains"):
        assert len(sample(Model(Network(5)), some_data(), Plan(200), chains=3).theta) == 2


def test_if_every_chain_diverges_there_is_no_result():
    with pytest.raises(DivergenceError, match="extreme values"):
        sample(Model(Network(1)), TrainingSet([[1e30], [-1e30]], [1e30, 0]), Plan(200))


def test_mistakes_are_named():
    with pytest.raises(UserError, match="reads 4 inputs"):
        sample(Model(Network(4)), some_data(), Plan(10))
    with pytest.raises(UserError, match="whole number from 0 to 1"):
        sample(Model(Network(5, n_out=2), "classes"), some_data(), Plan(10))
