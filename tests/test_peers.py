"""The benchmarks' peers do the work that they are timed on. One that is not installed is reported as a skip."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from add_nbs.experiments.speed import peers
from add_nbs.experiments.speed.cases import Case
from add_nbs.experiments.speed.sampler_peer import jax_sweeps
from add_nbs.sampling.kernel import FusedSweeps
from add_nbs.sampling.model import Model, Network
from add_nbs.sampling.steps import Chains, Orders
from add_nbs.training.schedules import TrainingSet

TRIALS = {  # how to set each library up, and how many blocks of steps to take
    "jax": (partial(peers.prepare_jax, Case(models=2)), 10),
    "numpyro": (partial(peers.prepare_numpyro, Case(models=2)), 10),
    "pyro": (partial(peers.prepare_pyro, Case()), 5),
    "bayesian_torch": (partial(peers.prepare_bayesian_torch, Case()), 50),
    "torch": (
        partial(peers.prepare_compiled_torch, Case(models=2), compiled=False),
        30,
    ),  # compiling takes long
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("library", TRIALS)
def test_the_loss_falls(library):
    if library == "pyro" and not hasattr(torch.jit, "script"):
        pytest.skip("Pyro needs torch.jit.script, which this torch lacks")
    pytest.importorskip(library)
    prepare, blocks = TRIALS[library]
    trainer = prepare(rate=1e-2)
    before = trainer.run(1)
    assert trainer.run(blocks) < before


def test_the_sampler_in_jax_ends_where_the_kernel_does():
    pytest.importorskip("jax")
    rng, model = np.random.default_rng(0), Model(Network(3))
    data = TrainingSet(rng.normal(size=(50, 3)), rng.normal(size=50))
    d, start = model.network.size, model.groups.tree.start
    state = 0.2 * rng.normal(size=(1, d)), rng.normal(size=(1, d)), [start], np.full((1, d), 50)
    noise = 0.02 * rng.normal(size=(1, 3, d)), rng.gamma(5, size=(1, 3, len(start))), np.full((1, 3), 0.3)
    ours, orders = (
        Chains(*(np.array(a, "f4") for a in state)),
        Orders(*(a.astype("f4") for a in noise), 5, 50.0),
    )

    jax_sweeps(model, data, 5)(theirs := copy.deepcopy(ours), orders)
    assert not FusedSweeps(model, data)(ours, orders).undone.any()
    assert_allclose(ours.theta, theirs.theta, atol=1e-4)
    assert_allclose(ours.values, theirs.values, rtol=1e-3)
