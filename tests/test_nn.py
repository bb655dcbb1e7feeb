"""`add_nbs.nn` in a user's own model and loop, and `train` on networks that are not ours."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn as tn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from add_nbs import BayesResNet, nn
from add_nbs.converted.layers import LAYER_PRIORS
from add_nbs.errors import UserError
from add_nbs.networks.base import BayesianNetwork, draw_outputs, stack
from add_nbs.networks.likelihoods import Categorical, GaussianNoise
from add_nbs.networks.removal import remove_dead, silence_block
from add_nbs.networks.resnet import ACTIVATIONS, BayesLinear
from add_nbs.training.engines import FusedEngine, engine_for
from add_nbs.training.pruning import prune
from add_nbs.training.schedules import Schedule, TrainingSet
from add_nbs.training.torch_engine import TorchEngine
from add_nbs.training.train import train


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Block(tn.Module):
    def __init__(self, width):
        super().__init__()
        self.branch = tn.Sequential(tn.Linear(width, 6), tn.ReLU(), tn.Linear(6, width))

    def forward(self, h):
        return h + self.branch(h)


class Mixed(tn.Module):
    def __init__(self):
        super().__init__()
        self.image = tn.Conv2d(2, 4, (3, 2), stride=2, padding=1, groups=2, padding_mode="circular")
        self.line = tn.Conv1d(4, 4, 3, padding="same", dilation=2, groups=4, bias=False)
        self.norm, self.blocks, self.out = tn.LayerNorm(4), tn.Sequential(Block(4), Block(4)), tn.Linear(4, 3)

    def forward(self, x):
        return self.out(self.blocks(self.norm(self.line(self.image(x).flatten(2)).mean(-1))))


def images(dtype=torch.float32):
    return torch.randn(9, 2, 6, 6, generator=torch.Generator().manual_seed(1)).to(dtype)


def quiet(net, x):
    with nn.posterior_mean(net), torch.no_grad():
        return net(x)


def a_few_steps(net, x, forward=None):
    optimiser = torch.optim.SGD(net.parameters(), 1e-3)
    for _ in range(3):
        nn.em_step(net)
        optimiser.zero_grad()
        ((forward or net)(x).square().mean() + nn.kl(net) / 1000).backward()
        optimiser.step()
    return net


@pytest.mark.parametrize("prior", LAYER_PRIORS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_every_prior_keeps_the_function_and_trains_in_every_precision(prior, dtype):
    plain, x = Mixed().to(dtype), images(dtype)
    net = nn.bayesify(plain, prior, "blocks.*.branch")
    assert_close(quiet(net, x), plain(x))
    assert net(x).dtype == dtype and not torch.equal(net(x), net(x))
    a_few_steps(net, x)
    for name, p in net.named_parameters():
        own = torch.promote_types(dtype, torch.float32) if "logvar" in name or "scales" in name else dtype
        assert p.grad.isfinite().all() and p.dtype == own
    assert [len(v) for v in nn.scales(net).values()] == [2, 4, 4, 6, 4, 6, 4]
    assert all((v > 0).all() and v.isfinite().all() for v in nn.scales(net).values())


@pytest.mark.parametrize("prior", ["ard-add", "horseshoe"])
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_nothing_is_left_on_the_cpu(prior, device):
    net = a_few_steps(nn.bayesify(Mixed().to(device), prior, "blocks.*.branch"), x := images().to(device))
    assert {t.device.type for t in [*net.state_dict().values(), nn.draws(net, x, k=2)]} == {device}


@pytest.mark.parametrize("prior", ["ard-add", "regularized-horseshoe"])
def test_a_state_dict_a_copy_and_a_pickle_hold_everything(prior):
    plain, x = Mixed(), images()
    net, fresh = (nn.bayesify(m, prior, "blocks.*.branch") for m in (plain, Mixed()))
    assert set(plain.state_dict()) < set(net.state_dict())
    fresh.load_state_dict(a_few_steps(net, x).state_dict())
    before = copy.deepcopy(net.state_dict())
    others = [fresh, copy.deepcopy(net), pickle.loads(pickle.dumps(net))]
    for other in others:
        assert torch.equal(nn.draws(other, x, k=2), nn.draws(net, x, k=2)) and nn.kl(other) == nn.kl(net)
        torch.manual_seed(0)
        assert_close(nn.scales(a_few_steps(other, x)), nn.scales(others[0]))
    assert_close(net.state_dict(), before, rtol=0, atol=0)


def test_an_optimiser_can_choose_by_name():
    plain = Mixed()
    added = dict(nn.bayesify(plain, "horseshoe").named_parameters()).keys() - dict(plain.named_parameters())
    assert added and not [name for name in added if "weight" in name or "bias" in name]


@pytest.mark.parametrize("prior", ["ard-add", "horseshoe"])
def test_it_compiles_into_one_graph(prior):
    net, x = nn.bayesify(tn.Sequential(tn.Conv2d(2, 2, 3), tn.Linear(4, 1)), prior), images()
    compiled = torch.compile(net, backend="aot_eager", fullgraph=True)
    a_few_steps(compiled, x)
    assert not torch.equal(compiled(x), compiled(x))
    assert_close(quiet(compiled, x), quiet(net, x))


def test_a_branch_shares_one_variance_and_the_rest_has_ard():
    net = nn.bayesify(Mixed(), "add", ["blocks.0.branch", "blocks.1.branch"], base_variance=1.0)
    nn.em_step(net)
    found, (a, _, b) = nn.scales(net), net.blocks[0].branch
    moments = torch.cat([(layer.weight**2 + layer.logvar.exp()).flatten() for layer in (a, b)]).detach()
    shared = torch.cat([found["blocks.0.branch.0"], found["blocks.0.branch.2"]])
    assert_close(shared, (moments.sum() / (len(moments) + 2)).expand(10))
    assert found["blocks.1.branch.0"][0] != shared[0] and len(found["out"].unique()) == 4


def test_what_is_left_alone_is_named(caplog):
    class Doubled(tn.Linear):
        pass

    names = ["embed", "tied", "frozen", "own", "skipped", "twice"]
    parts = [tn.Embedding(3, 3), tn.Linear(3, 3), tn.Linear(3, 3), Doubled(3, 3), Block(3), tn.Linear(3, 3)]
    plain = tn.ModuleDict(zip(names, parts, strict=True))
    plain.tied.weight, plain.again = plain.embed.weight, plain.twice
    plain.frozen.requires_grad_(False)
    net = nn.bayesify(plain, skip="skipped")
    assert (
        list(nn.scales(net)) == ["own.posteriors.w", "twice"]
        and net.again is net.twice
        and net.tied.weight is net.embed.weight
    )
    assert list(nn.left_alone(net)) == [*names[:3], "skipped.branch.0", "skipped.branch.2"]
    assert all(name in caplog.text for name in nn.left_alone(net))
    assert nn.summary(net).prior.tolist() == ["left alone"] * 3 + ["ard"] + ["left alone"] * 2 + ["ard"]


def test_a_transformer_keeps_its_doubt_when_it_predicts():
    plain = tn.TransformerEncoder(tn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    net, x = nn.bayesify(plain), torch.randn(2, 3, 4)
    assert nn.draws(net, x, k=5).std(0).min() > 1e-4
    assert_close(quiet(net, x), plain(x))


@pytest.mark.parametrize("prior", ["ard", "horseshoe"])
def test_one_draw_is_one_function_and_leaves_no_trace(prior):
    net, x, state = nn.bayesify(Mixed(), prior), images(), torch.get_rng_state()
    with nn.one_draw(net, 3):
        whole, mean = net(x), quiet(net, x)
        assert_close(net(x[4:6]), whole[4:6])
    with pytest.raises(KeyError), nn.one_draw(net, 4):
        assert not torch.allclose(net(x), whole) and not torch.allclose(mean, whole)
        raise KeyError
    net.norm.eval()
    assert_close(nn.draws(net, x, k=3)[:, :2], nn.draws(net, x[:2], k=3))
    assert torch.equal(state, torch.get_rng_state()) and net.training and not net.norm.training
    assert not torch.equal(net(x), net(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.bayesify(Mixed(), "lasso"), "prior must be one of"),
        (lambda: nn.bayesify(Mixed), "takes a torch.nn.Module"),
        (lambda: nn.bayesify(tn.LayerNorm(2)), "nothing to convert"),
        (lambda: nn.bayesify(Mixed(), "add", "block.*"), "no module is named .* blocks.0"),
        (lambda: nn.bayesify(m := Mixed(), "add", [m.blocks]), "takes names"),
        (lambda: nn.bayesify(Mixed(), "add", "norm"), "holds no layer"),
        (lambda: nn.bayesify(Mixed(), "add", ["blocks", "blocks.0"]), "overlap"),
        (lambda: nn.bayesify(Mixed(), base_variance=0), "above zero"),
        (lambda: nn.kl(Mixed()), "returns a copy"),
        (lambda: nn.remove_dead(nn.bayesify(Mixed()), images()[:1]), "give it a batch"),
        (lambda: train(nn.bayesify(Mixed()), TrainingSet(images(), range(9)), Schedule(1)), "Supervised"),
        (
            lambda: train(nn.Supervised(nn.bayesify(Mixed())), TrainingSet(images(), range(9)), Schedule(1)),
            "rows, 1",
        ),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(UserError, match=message):
        call()


def test_ard_finds_five_of_twenty_inputs_in_a_plain_loop_and_the_network_shrinks():
    x = torch.randn(1000, 20)
    y = x[:, 3].sin() + x[:, 7] * x[:, 11] / 2 + x[:, 12].abs() - x[:, 19] / 2 + 0.1 * torch.randn(1000)
    net = nn.bayesify(tn.Sequential(tn.Linear(20, 32), tn.ReLU(), tn.Linear(32, 1)), "ard")
    optimiser, loader = torch.optim.Adam(net.parameters(), 0.01), DataLoader(TensorDataset(x, y), 250, True)
    for epoch in range(200):
        for rows, targets in loader:
            nn.em_step(net)
            nll = (net(rows)[:, 0] - targets).square().mean() / (2 * 0.2**2)
            optimiser.zero_grad()
            (nll + nn.kl_weight(epoch, 200) * nn.kl(net) / len(x)).backward()
            optimiser.step()
    relevant = {3, 7, 11, 12, 19}
    assert set(nn.scales(net)["0"].topk(5).indices.tolist()) == relevant
    assert set(nn.summary(net).off["0"]) == set(range(20)) - relevant
    small = nn.remove_dead(net, x)
    assert small[0].out_features == nn.summary(net).on["2"] < 32
    assert (quiet(small, x) - quiet(net, x)).std() < 0.05 * y.std()


@pytest.mark.parametrize("prior", ["ard", "horseshoe"])
def test_units_go_with_their_batch_norm_and_their_mean_stays(prior):
    plain = tn.Sequential(tn.Conv1d(2, 5, 3), tn.BatchNorm1d(5), tn.Sigmoid(), tn.Conv1d(5, 2, 2))
    net, x = nn.bayesify(plain, prior), torch.randn(20, 2, 6)
    net(x)
    net[0].weight.data[[1, 4]], net[3].weight.data[:, [1, 4]] = 0, 0.02  # constant, and faintly read
    small = nn.remove_dead(net, x)
    assert small[1].running_mean.shape == (3,) and small[3].in_channels == 3 and net[3].in_channels == 5
    assert_close(quiet(small.eval(), x), quiet(net.eval(), x))
    assert nn.kl(a_few_steps(small.train(), x)).isfinite()


def test_a_removal_that_would_change_the_outputs_is_refused(caplog):
    plain, x = tn.Sequential(tn.Linear(3, 4), Block(4), tn.Linear(4, 1)), torch.randn(30, 3)
    plain[1].branch[0].weight.data /= 100
    plain[1].branch[2].weight.data *= 1000
    net = nn.remove_dead(nn.bayesify(plain, "add", "1.branch"), x)
    assert "Kept the layer '1.branch.0', though off. The outputs would change" in caplog.text
    assert (quiet(net, x) - plain(x)).std() < 0.05 * plain(x).std()


def test_a_norm_on_another_axis_keeps_its_units(caplog):
    net = nn.bayesify(tn.Sequential(tn.Linear(4, 8), tn.BatchNorm1d(5), tn.Linear(8, 1)))
    net[2].weight.data[:, :3] = 0
    assert nn.remove_dead(net, torch.randn(50, 5, 4))[2].in_features == 8 and "Kept" in caplog.text


class Own(BayesianNetwork):
    def __init__(self):
        super().__init__()
        self.n_in, self.likelihood = 2, GaussianNoise()
        self.first, self.norm, self.last = BayesLinear(2, 8, "ard"), tn.LayerNorm(8), tn.Linear(8, 1)

    def forward(self, x, normal=torch.randn_like):
        return self.last(self.norm(self.first(x, normal)).relu())


def test_train_takes_torchs_layers_and_a_fit_ignores_its_neighbours():
    x = np.random.default_rng(0).normal(size=(100, 2))
    data, schedule = TrainingSet(x, x[:, 0]), Schedule(200, learning_rate=0.02, warmup=0.5)
    nets = [Own(), Own()]
    alone, state = copy.deepcopy(nets[1]), torch.get_rng_state()
    losses = train(nets, data, schedule, seeds=[0, 1])
    assert np.array_equal(train(alone, data, schedule, seeds=1, every=7)[0], losses[1])
    assert torch.equal(state, torch.get_rng_state()) and alone.first.lam[0] > 10 * alone.first.lam[1]
    assert np.corrcoef(draw_outputs(alone, torch.tensor(data.x), 20).mean(0)[:, 0], x[:, 0])[0, 1] > 0.9


def test_train_takes_images():
    y, x = torch.arange(90) % 3, 0.3 * torch.randn(90, 1, 3, 3)
    x[range(90), 0, y] += 1  # the label is the bright row
    plain = tn.Sequential(tn.Conv2d(1, 3, 2), tn.BatchNorm2d(3), tn.ReLU(), tn.Flatten(), tn.Linear(12, 3))
    net = nn.bayesify(plain)
    train(nn.Supervised(net, Categorical(3)), TrainingSet(x, y), Schedule(100, learning_rate=0.02, warmup=1))
    assert (nn.draws(net, x, k=10).softmax(-1).mean(0).argmax(1) == y).float().mean() > 0.95


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_reaches_every_path(activation):
    net, x = BayesResNet(2, 4, 3, seed=0, activation=activation), torch.randn(40, 2)
    f, (first, a, b, last) = getattr(tn.functional, activation), net.layers()
    net.start(logvar=-60.0)
    silence_block(b, torch.tensor([-1.0, -0.5, 0.5, 1.0]))
    h = f(x @ first.mu + first.bias)
    expected = (h + f(h @ a.mu + a.bias) + f(b.bias)) @ last.mu + last.bias
    for function in (net, net.sample_function(), remove_dead(net)):
        assert_close(function(x), expected)
    assert engine_for("auto", [net], torch.device("cpu")) is (
        FusedEngine if activation == "relu" else TorchEngine
    )
    assert prune(net, TrainingSet(x, x[:, 0])).activation == activation


def test_unlike_activations_do_not_stack():
    with pytest.raises(UserError, match="train these apart"):
        stack([BayesResNet(2), BayesResNet(2, activation="tanh")])


def test_the_manuals_example_finds_its_one_input():
    page = (Path(__file__).parents[1] / "docs" / "your-own-model.md").read_text(encoding="utf-8")
    exec(page.split("```")[1].removeprefix("python"), names := {})
    assert nn.summary(names["net"]).off["0"] == list(range(1, 10))


def test_a_copy_made_while_the_noise_is_held_is_random_again():
    net, x = nn.bayesify(tn.Linear(3, 2), "ard"), torch.ones(4, 3)
    with nn.posterior_mean(net):
        copies = [copy.deepcopy(net), pickle.loads(pickle.dumps(net))]
        assert torch.equal(net(x), net(x))
    assert not any(torch.equal(each(x), each(x)) for each in copies)


def test_draws_of_a_module_with_two_outputs_name_the_cure():
    net = nn.bayesify(tn.Sequential(tn.Linear(3, 2), tn.GRU(2, 2)), "ard")
    with pytest.raises(UserError, match="one_draw"):
        nn.draws(net, torch.ones(4, 3))


@pytest.mark.parametrize("prior", ["ard", "horseshoe"])
@pytest.mark.parametrize("cast_first", [True, False])
def test_the_variances_learn_in_half_precision(prior, cast_first):
    layer, x = torch.nn.Linear(4, 2), torch.ones(8, 4, dtype=torch.bfloat16)
    net = nn.bayesify(layer.bfloat16(), prior) if cast_first else nn.bayesify(layer, prior).bfloat16()
    before, optimiser = net.logvar.detach().clone(), torch.optim.Adam(net.parameters())
    (net(x).float().square().mean() + nn.kl(net)).backward()
    optimiser.step()
    assert net(x).dtype == torch.bfloat16 and (net.logvar != before).all()


def test_a_compiled_module_loses_its_dead_units():
    net = nn.bayesify(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1)))
    net[2].weight.data[:] = (torch.arange(8) < 3).float()
    assert len(nn.remove_dead(torch.compile(net, backend="eager"), torch.randn(32, 4))[0].weight) == 3
