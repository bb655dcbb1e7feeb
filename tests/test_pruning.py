"""Removing what is exactly dead changes no prediction, whatever is dead."""

import numpy as np
import pytest
import torch
from engine_checks import assert_engines_agree, assert_steps_on_meta, some_data
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from add_nbs.networks.base import draw_outputs
from add_nbs.networks.removal import remove_dead, silence_block, silence_rows, widths
from add_nbs.networks.resnet import BayesResNet
from add_nbs.training.pruning import Judge, prune
from add_nbs.training.schedules import Schedule, TrainingSet
from add_nbs.training.train import train


def silence_at_random(net, share, generator):
    for layer in net.layers():
        layer.bias.data.normal_(0.5, 1.0, generator=generator)
        silence_rows(layer, torch.rand(len(layer.reads), generator=generator) < share)
    for block in net.blocks:
        if torch.rand(1, generator=generator) < share:
            silence_block(block)
    return net


@given(st.integers(0, 10**6), st.integers(1, 5), st.sampled_from([0.0, 0.2, 0.5, 0.8, 1.0]))
def test_removal_changes_no_prediction(seed, depth, share):
    generator, net = torch.Generator().manual_seed(seed), BayesResNet(4, 6, depth, seed=seed).double()
    net.start(logvar=-3.0, seed=seed)
    x = torch.randn(10, 4, generator=generator).double()
    for _ in range(2):  # the second round starts from a network with gaps and offsets
        small = remove_dead(silence_at_random(net, share, generator))
        for noise in (torch.zeros_like, torch.ones_like):
            assert_close(small(x, noise), net(x, noise), atol=1e-6, rtol=0)
        assert small.kl().isfinite()
        net = small


def test_a_unit_goes_only_when_no_later_layer_reads_it():
    net = BayesResNet(3, 4, 3, seed=0)
    silence_rows(net.last, torch.arange(4) == 0)
    silence_rows(net.blocks[1], torch.arange(4) == 0)
    assert widths(remove_dead(net)) == [4, 3, 3]
    silence_rows(net.blocks[0], torch.arange(4) == 0)
    assert widths(remove_dead(net)) == [3, 3, 3]


@pytest.mark.parametrize("share", [0.3, 0.6, 1.0])
def test_a_pruned_network_trains_on_both_engines(share):
    small = remove_dead(
        silence_at_random(BayesResNet(5, 20, 5, seed=0), share, torch.Generator().manual_seed(0))
    )
    assert_engines_agree(small, some_data())
    assert_steps_on_meta([small, small], some_data())


@pytest.mark.parametrize("prior", ["ard", "add", "ard-add"])
def test_pruning_shrinks_the_network_and_keeps_the_elbo(prior):
    data, net = some_data(600), BayesResNet(5, 30, 4, prior, seed=0)
    train(net, data, Schedule(10_000, learning_rate=0.01, cosine=True, warmup=0.3))
    size, small, judge = net.n_parameters(), prune(net, data), Judge(data, size=60_000)
    assert net.n_parameters() == size > 3 * small.n_parameters()
    assert judge.elbo(small) > judge.elbo(net)
    assert 0 in small.first.reads
    for kept in small.first.reads:  # by the rule, an input stays only if it earns its place
        without = remove_dead(small)
        silence_rows(without.first, without.first.reads == kept)
        assert judge.elbo(without) < judge.elbo(small)


def test_pure_noise_prunes_to_a_constant():
    rng = np.random.default_rng(0)
    data, net = TrainingSet(rng.normal(size=(300, 3)), rng.normal(size=300)), BayesResNet(3, 10, 3, seed=0)
    train(net, data, Schedule(10_000, learning_rate=0.01, cosine=True))
    small = prune(net, data)
    assert small.depth == 1 and draw_outputs(small, torch.tensor(data.x), 5).std() < 1e-3


@pytest.mark.parametrize(
    "rows, columns, sampled", [(64, 1024, 4096), (64, 2048, 2048), (64, 8192, 1024), (1500, 4096, 1500)]
)
def test_a_wide_table_is_repeated_less_often_and_loses_no_row(rows, columns, sampled):
    judge = Judge(TrainingSet(np.zeros((rows, columns), np.float32), np.arange(rows, dtype=np.float32)))
    assert len(judge.x) == sampled and len(judge.y.unique()) == rows
    assert float(judge.weights.sum()) == pytest.approx(rows)
