"""The matrix-normal network, and the fairness of its comparison with the factorised one."""

from dataclasses import replace

import pytest
import torch
from engine_checks import assert_replay_agrees, assert_steps_on_meta, some_data
from torch.testing import assert_close

from add_nbs.data.uci import load_table
from add_nbs.errors import UserError
from add_nbs.experiments.depth import add_structured
from add_nbs.experiments.harness.experiment import Job
from add_nbs.experiments.harness.runner import group
from add_nbs.experiments.harness.settings import load_profile
from add_nbs.networks.removal import remove_dead, silence_block, silence_rows
from add_nbs.networks.resnet import BayesResNet
from add_nbs.networks.structured import MatrixNormalResNet, correlations, row_squares
from add_nbs.priors.scales import PRIORS
from add_nbs.training.engines import engine_for
from add_nbs.training.pruning import Judge, prune
from add_nbs.training.schedules import Schedule
from add_nbs.training.train import train

X = torch.tensor(some_data().x)


def test_the_kernel_never_gets_it():
    plain, cpu = BayesResNet(5, 4), torch.device("cpu")
    net = MatrixNormalResNet(plain)
    assert [engine_for("auto", [each], cpu).__name__ for each in (plain, net)] == [
        "FusedEngine",
        "TorchEngine",
    ]
    with pytest.raises(UserError, match="engine='torch'"):
        train(net, some_data(), Schedule(1), engine="fused")


def test_its_step_can_be_recorded_for_a_gpu():
    nets = [MatrixNormalResNet(BayesResNet(5, 4, seed=seed)) for seed in range(2)]
    assert_steps_on_meta(nets, some_data())
    assert_replay_agrees(nets, some_data(), "cpu")


@pytest.mark.parametrize("prior", PRIORS)
def test_a_pruned_network_and_its_uncorrelated_copy_are_one_model(prior):
    plain = BayesResNet(5, 8, 3, prior, "half-cauchy", base_variance=0.5, seed=0, activation="tanh")
    silence_block(plain.blocks[0], torch.ones(8))
    for layer, kept in zip(plain.layers(), [3, 0, 5, 4], strict=True):
        silence_rows(layer, layer.reads >= kept)
    plain = remove_dead(plain)
    net = MatrixNormalResNet(plain, correlation=0)
    for each in (plain, net):
        each.em_step()
    assert_close(net.kl(), plain.kl())
    assert_close(net(X, torch.ones_like), plain(X, torch.ones_like))


def test_whole_functions_have_the_spread_of_the_forward_pass():
    plain, n = BayesResNet(5, 3, 1, seed=0), 1000
    plain.start(logvar=-2.0, seed=0)
    net, generator = MatrixNormalResNet(plain, correlation=0.9), torch.Generator().manual_seed(0)
    whole = torch.cat([net.sample_function(generator)(X[:1]) for _ in range(n)])
    local = net(X[:1].expand(50 * n, -1), lambda like: torch.randn(like.shape, generator=generator))
    for power in (1, 2):
        assert abs((whole**power).mean() - (local**power).mean()) < 4 * (whole**power).std() / n**0.5


def test_a_row_of_zeros_has_finite_gradients():
    net = MatrixNormalResNet(BayesResNet(5, 4))
    net(torch.zeros(1, 5)).sum().backward()
    assert all(p.grad.isfinite().all() for p in net.first.parameters())


def test_bad_input_is_refused():
    plain = BayesResNet(5, 4)
    for correlation in (-0.1, 1, float("nan")):
        with pytest.raises(UserError, match="correlation must be"):
            MatrixNormalResNet(plain, correlation)
    with pytest.raises(UserError, match="Make a BayesResNet"):
        MatrixNormalResNet(5)
    with pytest.raises(UserError, match="no pruning rule"):
        prune(MatrixNormalResNet(plain), some_data())
    silence_block(plain.blocks[0])
    with pytest.raises(UserError, match="silenced"):
        MatrixNormalResNet(plain)


def fits_of_one_case():
    return [fit for fit in add_structured.fits(load_profile("quick")) if fit["method"] == "add"]


def test_the_three_posteriors_start_alike():
    plain, control, full = (add_structured.network(f, 5) for f in fits_of_one_case() if f["split"] == 1)
    for net, size in [(control, 0.0), (full, 0.01)]:
        for ours, theirs in zip(net.layers(), plain.layers(), strict=True):
            assert torch.equal(ours.weights.mu, theirs.mu)
            assert_close(row_squares(ours.weights), theirs.second_moments().sum(-1))
            assert correlations(ours.weights).abs().max().item() == pytest.approx(size, rel=1e-4)


def test_only_the_matrix_normals_stack_on_the_cpu_and_each_gets_what_it_gets_alone():
    small = {"steps": 5, "width": 4, "draws": 5}
    fits, table = (
        [replace(f, settings=f.settings | small) for f in fits_of_one_case()],
        load_table("diabetes"),
    )
    assert group(fits) == [[0], [1], [2, 3, 4, 5]]
    together = add_structured.fit_posteriors(Job(fits[2:], table))
    for i in (0, 3):
        (alone,) = add_structured.fit_posteriors(Job([fits[2 + i]], table))
        assert together[i].row == pytest.approx(alone.row, rel=1e-4)


def test_a_block_is_kept_only_if_the_data_need_it():
    plain, data = BayesResNet(5, 8, 3, "add", seed=0), some_data()
    with torch.no_grad():
        plain.blocks[0].mu.mul_(20)
        plain.blocks[1].mu.zero_()
        data.y = plain(X, torch.zeros_like)[:, 0].numpy()
        plain.likelihood.log_variance.fill_(-5)
    for net in (plain, MatrixNormalResNet(plain)):
        net.em_step()
        assert add_structured.blocks_kept(net, Judge(data, size=256)) == 1
