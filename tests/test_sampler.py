"""The sampler's two engines agree, and a chain that fails is never averaged in."""

import copy
import re
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from engine_checks import Tape, some_data
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from add_nbs import HalfCauchy
from add_nbs.errors import DivergenceError, UserError
from add_nbs.estimator.inputs import likelihood_choice
from add_nbs.sampling import chains
from add_nbs.sampling.chains import Plan, sample
from add_nbs.sampling.gibbs import add_at
from add_nbs.sampling.kernel import Fused
from add_nbs.sampling.likelihoods import Count, Gaussian, LogNormal, Softmax, StudentT, known_noise
from add_nbs.sampling.link import Link
from add_nbs.sampling.logistic import LogisticMixture
from add_nbs.sampling.minibatches import BatchSweepInputs, Tiling, batch_sweeps
from add_nbs.sampling.model import PRIORS, Model
from add_nbs.sampling.network import Network
from add_nbs.sampling.padding import coin_words
from add_nbs.sampling.runs import Stepping
from add_nbs.sampling.steps import Chains, Posterior, SweepInputs, full_batch_sweeps
from add_nbs.training import cuda_graphs
from add_nbs.training.schedules import TrainingSet

LIKELIHOODS = {  # each with a way to make its targets
    "constant": (Gaussian(), lambda y: y),
    "varying": (Gaussian(varies=True), lambda y: y),
    "known": (known_noise(0.2), lambda y: y),
    "classes": (Softmax(classes=3), lambda y: np.digitize(y, [-0.4, 0.4])),
    "many classes": (Softmax(classes=37), lambda y: np.arange(len(y)) % 37),
    "log-normal": (LogNormal(), np.exp),
    "student-t": (StudentT(), lambda y: y),
    "count": (Count(1.5), lambda y: np.floor(np.exp(3 * y + 1.5))),
    "mixture": (LogisticMixture(varies=True), lambda y: y),
    "bounded grid": (
        LogisticMixture(link=Link(low=0, high=1, step=0.25, cells=(0,))),
        lambda y: (4 * y).round().clip(0, 4) / 4,
    ),
}


def test_every_likelihood_of_a_regression_is_tested_here():
    assert {*likelihood_choice.LIKELIHOODS.values()} <= {type(own) for own, _ in LIKELIHOODS.values()}


PLAIN, BOTH = Model(Network(5, n_out=2)), [Plan(1000), Plan(200, 800)]


def problem(name, prior="ard-add", rows=70, n_in=5, width=6, depth=2, ramps=(3, 7), **more):
    (likelihood, target), data = LIKELIHOODS[name], some_data(rows, n_in, weighted=rows > 2)
    x = np.c_[data.x, np.random.default_rng(0).uniform(-0.1, 1.1, (rows, len(ramps))).clip(0, 1) * ramps]
    y = likelihood.targets(target(data.y.astype(float)))
    model = Model(Network(n_in, width, depth, likelihood.n_out, ramps), likelihood, prior, **more)
    return model, TrainingSet(x, y, data.weights, y.ndim)


def orders_for(model, data, size=0.1, limit=1e3):
    rng, d, start, tiling = (
        np.random.default_rng(0),
        model.network.size,
        model.prior_tree.tree.start,
        Tiling.of(len(data), 40),
    )
    theta = rng.normal(size=(2, d)) / np.sqrt(start[model.prior_tree.node] + 25)
    theta[:, d - model.likelihood.n_out + 1] += 4.5 * bool(model.likelihood.extras)  # the log scale
    state = Chains(*(np.array(a, "f4") for a in (theta, np.zeros((2, d)), [start] * 2, np.full((2, d), 100))))
    gammas, sizes = rng.gamma(5, size=(2, 3, len(start))).astype("f4"), np.full((2, 3), size, "f4")
    gammas[:, 0, ::2] = 0  # these nodes are held
    tiles = rng.integers(tiling.tiles, size=(2, 3, 4, tiling.picked), dtype="i4")
    coins = rng.integers(-(2**31), 2**31, (2, 3, 4, coin_words(model.network)), "i4")
    on_batches = BatchSweepInputs(tiles, coins, gammas, np.full(3, 0.005), np.r_[0, 0.5, 1], 20)
    return (
        state,
        tiling,
        on_batches,
        SweepInputs(rng.normal(size=(2, 3, d)).astype("f4"), gammas, sizes, 4, limit),
    )


def both_engines(model, data, device="cpu", **how):
    state, tiling, on_batches, on_all = orders_for(model, data, **how)
    fused, post = Fused(model, data), Posterior(model, data, device)
    ours, theirs, ours_on_all, theirs_on_all = (copy.deepcopy(state) for _ in range(4))
    fused.batch_sweeps(tiling, ours, on_batches), batch_sweeps(post, tiling, theirs, on_batches)
    seen, expected = (
        fused.full_batch_sweeps(ours_on_all, on_all),
        full_batch_sweeps(post, theirs_on_all, on_all),
    )
    assert_array_equal(seen.undone, expected.undone)
    assert_allclose(seen.grad_squares, expected.grad_squares, atol=2e-3 * expected.grad_squares.max())
    assert_allclose(seen.errors**0.5, expected.errors**0.5, atol=5e-3, rtol=0.02)
    for a, b in [(ours, theirs), (ours_on_all, theirs_on_all)]:
        assert_allclose([a.theta, a.velocity], [b.theta, b.velocity], atol=2e-4)
        assert_allclose(a.values, b.values, rtol=5e-3)
    assert abs(ours.theta - state.theta).max() > 0.002
    return seen, abs(ours_on_all.theta - state.theta).max()


@pytest.mark.parametrize(
    "name, prior", [*((name, "ard-add") for name in LIKELIHOODS), *(("mixture", p) for p in PRIORS[1:])]
)
def test_the_engines_agree_on_every_model(name, prior):
    seen, moved = both_engines(*problem(name, prior))
    assert not seen.undone.any() and moved > 0.003


@pytest.mark.parametrize(
    "rows, n_in, width, depth, ramps",
    [
        (1, 1, 1, 1, ()),
        (2, 40, 3, 0, (2,)),
        (64, 2, 17, 4, (24,)),
        (65, 7, 32, 3, ()),
        (300, 3, 50, 2, (1, 5)),
    ],
)
def test_the_engines_agree_at_awkward_sizes(rows, n_in, width, depth, ramps):
    both_engines(*problem("varying", "ard-add", rows, n_in, width, depth, ramps, hyperprior=HalfCauchy(0.5)))


def test_the_engines_agree_on_undoing():
    seen, moved = both_engines(*problem("constant"), size=1e4, limit=1.0)
    assert (seen.undone == 3).all() and moved < 1e-6


class Transfers(Posterior):
    """Notes each copy to the device as `<` and each copy back as `>`, and makes them within `allowed()`."""

    def __init__(self, model, data, device, allowed):
        self.copies, self.allowed = "", allowed
        super().__init__(model, data, device)

    def tensor(self, array):
        self.copies += "<"
        with self.allowed():
            return super().tensor(array)

    def array(self, tensor):
        self.copies += ">"
        with self.allowed():
            return np.zeros(tensor.shape, "f4") if tensor.is_meta else super().array(tensor)

    def log_likelihood(self, *arguments):
        self.copies += "."
        return super().log_likelihood(*arguments)


def assert_the_host_has_no_part(post, data, watching):
    state, tiling, on_batches, on_all = orders_for(post.model, data)
    with watching:
        batch_sweeps(post, tiling, state, on_batches)
        full_batch_sweeps(post, state, on_all)
    assert re.fullmatch(r"(<+\.+>+){2}", post.copies)


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_the_host_has_no_part_in_the_torch_steps(name):
    model, data = problem(name)
    assert_the_host_has_no_part(Transfers(model, data, "meta", _disable_current_modes), data, tape := Tape())
    assert {t.device.type for t in tree_leaves(tape.calls) if torch.is_tensor(t)} == {"meta"}
    assert not [op for op, *_ in tape.calls if "index_add" in str(op)]  # which races on CUDA


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_the_replayed_steps_are_the_plain_ones(name, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "record", Tape.record)
    model, data = problem(name)
    (state, tiling, on_batches, on_all), ends = orders_for(model, data), []
    for replays in (False, True):
        post, own = Posterior(model, data), copy.deepcopy(state)
        post.replays = replays
        batch_sweeps(post, tiling, own, on_batches)
        ends.append([*full_batch_sweeps(post, own, on_all), *vars(own).values()])
    assert [bool(step.graph.calls) for step in post._steps.values()] == [True] * 3
    np.testing.assert_equal(*ends)


def test_a_step_that_cannot_be_recorded_is_taken_as_it_is(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "record", Tape.record)
    step = cuda_graphs.Replayed(lambda a: (a * a.item(),))
    with pytest.warns(UserWarning, match="No CUDA graph"):
        assert [step(torch.tensor(a))[0] for a in (2.0, 3.0)] == [4, 9]


def test_sums_by_node_are_the_same_on_and_off_the_cpu():
    class OffTheCPU(torch.Tensor):
        is_cpu = False

    totals, nodes, terms = torch.ones(2, 4), torch.tensor([2, 0, 2, 2, 0]), torch.arange(10.0).view(2, 5)
    for own in (totals, totals.as_subclass(OffTheCPU)):
        assert add_at(own, nodes, terms).tolist() == [[6, 1, 6, 1], [16, 1, 21, 1]]


@contextmanager
def waits_are(mode):
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LIKELIHOODS)
def test_on_a_gpu_the_engines_agree_and_a_step_never_waits_for_the_host(name):
    model, data = problem(name)
    both_engines(model, data, "cuda")
    post = Transfers(model, data, "cuda", lambda: waits_are("default"))
    post.replays = False  # recording waits for the device
    assert_the_host_has_no_part(post, data, waits_are("error"))


@pytest.mark.gpu
def test_on_a_gpu_one_seed_gives_one_result():
    first, second = (
        sample(*problem("mixture"), Plan(200, 200, stepping=Stepping(device="cuda"))) for _ in range(2)
    )
    assert np.isfinite(first).all() and np.array_equal(first, second)


@pytest.mark.parametrize("plan", BOTH)
def test_a_chain_does_not_depend_on_threads_or_on_its_company(plan):
    three = sample(PLAIN, some_data(), plan, chains=3, threads=2)
    assert_array_equal(three[:2], sample(PLAIN, some_data(), plan, chains=2))
    assert not np.allclose(three[0], three[1])


def test_a_weight_of_two_is_the_row_twice():
    model, data, plan = Model(Network(5, 4, 1, 2)), some_data(20), Plan(10, 10, draws=1)
    weighted = sample(model, TrainingSet(data.x, data.y, np.full(20, 2)), plan)
    repeated = sample(model, TrainingSet(np.tile(data.x, (2, 1)), np.tile(data.y, 2)), plan)
    assert_allclose(weighted, repeated, atol=5e-3)


@pytest.mark.parametrize("plan", BOTH)
def test_a_chain_that_diverges_starts_again(plan):
    start = np.full((2, PLAIN.network.size), 0.1, "f4")
    start[1] = 1e30
    theta = sample(PLAIN, some_data(), plan, chains=2, start=start)
    assert len(theta) == 2 and abs(theta).max() < 1e3


def test_a_chain_that_diverges_twice_is_dropped(monkeypatch):
    healthy, advance = iter([True, False, True, False]), chains.advance
    spoiled = {}  # by run: the three first attempts, and then the second chain's retry

    def sometimes_nan(run, stage):
        if id(run) not in spoiled:
            spoiled[id(run)] = run, 1 if next(healthy) else np.nan
        return advance(run, stage) * spoiled[id(run)][1]

    monkeypatch.setattr(chains, "advance", sometimes_nan)
    with pytest.warns(ConvergenceWarning, match="1 of 3 chains"):
        assert len(sample(PLAIN, some_data(), Plan(200), chains=3)) == 2


def test_if_every_chain_diverges_there_is_no_result():
    with pytest.raises(DivergenceError, match="extreme values"):
        sample(Model(Network(1, n_out=2)), TrainingSet([[1e30], [-1e30]], [1e30, 0]), Plan(200))


def test_mistakes_are_named():
    for model, message in [
        (Model(Network(4, n_out=2)), "reads 4 inputs"),
        (Model(Network(4, n_out=2, ramps=(3,))), "A position"),
        (Model(Network(5, n_out=8), LogisticMixture()), "`targets`"),
        (Model(Network(5, n_out=2), Softmax()), "whole number from 0 to 1"),
    ]:
        with pytest.raises(UserError, match=message):
            sample(model, some_data(), Plan(10))
