"""The benchmarks' peers do the work that they are timed on. One that is not installed is reported as a skip."""

from functools import partial

import pytest
from numpy.testing import assert_allclose

from add_nbs.experiments.speed import peers
from add_nbs.experiments.speed.cases import Case
from add_nbs.experiments.speed.sampler import prepared

TRIALS = {  # how to set each library up, and how many blocks of steps to take
    "jax": (partial(peers.prepare_jax, Case(models=2)), 10),
    "numpyro": (partial(peers.prepare_numpyro, Case(models=2)), 10),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("library", TRIALS)
def test_the_loss_falls(library):
    pytest.importorskip(library)
    prepare, blocks = TRIALS[library]
    trainer = prepare(rate=1e-2)
    before = trainer.run(1)
    assert trainer.run(blocks) < before


@pytest.mark.parametrize("step", ["full-batch", "minibatch"])
def test_the_sampler_in_jax_ends_where_the_kernel_does(step):
    pytest.importorskip("jax")
    ends = []
    for engine in ("fused", "jax"):
        carry_out, chains, orders = prepared(engine, step, 256, 5, sweeps=2)
        start = chains.theta.copy()
        carry_out(chains, orders)
        ends.append(chains)
    assert abs(ends[0].theta - ends[1].theta).max() < 0.02 * abs(chains.theta - start).max()
    assert_allclose(ends[0].values, ends[1].values, rtol=3e-3)
