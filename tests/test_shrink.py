"""`nn.shrink`, and the layouts that it and `remove_dead` must see through."""

import copy
import io
import itertools

import pytest
import torch
from torch import nn as tn
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils import parametrizations
from torch.testing import assert_close

from add_nbs import nn
from add_nbs.converted.census import n_parameters
from add_nbs.errors import DivergenceError, UserError
from add_nbs.experiments.depth.image_nets import Attention, Transformer, resnet


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp(wrap=lambda layer: layer):
    return tn.Sequential(wrap(tn.Linear(4, 16)), tn.ReLU(), tn.Linear(16, 1))


def pairs(n=3):
    return [(x, x[:, :1].abs()) for x in torch.randn(n, 32, 4)]


class Joined(tn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.last = tn.Linear(4, 8), tn.Linear(4, 8), tn.Linear(16, 1)

    def forward(self, x):
        return self.last(torch.cat([self.left(x).relu(), self.right(x).tanh()], 1))


class Chunked(tn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.last = tn.Linear(4, 32), tn.Linear(16, 1)

    def forward(self, x):
        value, gate = self.both(x).chunk(2, -1)
        return self.last(value * gate.sigmoid())


LAYOUTS = {  # the network, the layer that reads the hidden units, and the shape of a batch
    "glu": (lambda: tn.Sequential(tn.Linear(4, 32), tn.GLU(), tn.Linear(16, 1)), "2", (60, 4)),
    "chunk": (Chunked, "last", (60, 4)),
    "concatenation": (Joined, "last", (60, 4)),
    "reshape": (
        lambda: tn.Sequential(tn.Conv1d(1, 8, 3), tn.ReLU(), tn.Flatten(), tn.Linear(16, 1)),
        "3",
        (60, 1, 4),
    ),
    "fused attention": (lambda: Attention(16, head_dim=4), "proj", (20, 5, 16)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_dead_units_go_in_every_layout(layout, mode):
    build, reader, shape = LAYOUTS[layout]
    net, x = nn.bayesify(build(), "ard").eval(), torch.randn(shape)
    weight = net.get_submodule(reader).weight.data
    weight.normal_(0, 0.5)[:, 4:12] = 0
    with mode():
        small = nn.remove_dead(net, x)
    small = nn.to_plain(small).eval()
    assert small.get_submodule(reader).in_features == 8
    assert_close(small(x), nn.to_plain(net)(x), atol=1e-4, rtol=0)


def test_units_behind_an_rms_norm_go():
    net = tn.Sequential(tn.Linear(4, 32), tn.RMSNorm(32), tn.ReLU(), tn.Linear(32, 1))
    small = nn.shrink(net, pairs(), mse_loss, keep=0.5, steps=30, verbose=False)
    assert small[1].normalized_shape == (small[0].out_features,) and 12 < small[0].out_features < 16


@pytest.mark.parametrize("build", [lambda: resnet((8, 16), 2), lambda: Transformer(16, 3)])
def test_the_result_is_plain_fills_its_budget_and_the_original_is_untouched(build, capsys):
    net, batches = build(), [(torch.randn(16, 1, 28, 28), torch.randint(10, (16,)))]
    before, state = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    small = nn.shrink(net, batches, cross_entropy, keep=0.4, steps=40)
    assert 0.32 <= n_parameters(small) / n_parameters(net) <= 0.4
    assert_close(net.state_dict(), before, atol=0, rtol=0)
    assert net.training and not small.training and state.equal(torch.get_rng_state())
    torch.save(small, file := io.BytesIO())
    assert b"add_nbs.converted" not in file.getvalue()
    assert f"Kept {n_parameters(small):,} of {n_parameters(net):,}" in capsys.readouterr().err


class SplitAttention(tn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.proj = tn.Linear(4, 12), tn.Linear(4, 4)

    def forward(self, x):
        q, k, v = self.qkv(x).split(4, -1)
        return self.proj(tn.functional.scaled_dot_product_attention(q, k, v))


def test_an_attention_that_splits_by_its_width_can_go_whole():
    block = Residual(SplitAttention())
    block.f, x = block.f[0], torch.randn(9, 4)
    small = nn.without_branch(nn.bayesify(tn.Sequential(block, tn.Linear(4, 1)), "add"), "0.f", x)
    assert n_parameters(nn.to_plain(small)) == 4 + 5


def test_the_account_counts_the_outputs_of_a_transposed_convolution(capsys):
    net = tn.Sequential(tn.ConvTranspose1d(3, 20, 2), tn.ReLU(), tn.Conv1d(20, 1, 1))
    small = nn.shrink(net, [(torch.randn(8, 3, 4), torch.randn(8, 1, 5))], mse_loss, keep=0.5, steps=10)
    assert f"Outputs: 0 20 to {small[0].out_channels}." in capsys.readouterr().err


def test_a_seed_fixes_the_result():
    net, batches = mlp(), pairs()
    one, same, other = (nn.shrink(net, batches, mse_loss, 0.5, 20, seed, verbose=False) for seed in (0, 0, 1))
    assert one[0].weight.equal(same[0].weight) and not one[0].weight.equal(other[0].weight)


@pytest.mark.parametrize(
    "change, error, message",
    [
        (dict(keep=0.01), UserError, "cannot be met: at least 8%"),
        (dict(keep=25), UserError, "between 0 and 1"),
        (dict(batches=iter(pairs())), UserError, "ran out"),
        (dict(learning_rate=-0.01), UserError, "learning_rate"),
        (dict(batches=[(torch.full((8, 4), torch.nan), torch.ones(8, 1))]), DivergenceError, "NaN"),
        (dict(loss=lambda a, b: mse_loss(a, b).detach()), UserError, "no gradient"),
        (dict(batches=[]), UserError, "is empty"),
        (dict(batches=[torch.ones(3, 4)]), UserError, "must be a pair"),
        (dict(loss=lambda a, b: (a - b).square()), UserError, r"one number.*shape \(32, 1\)"),
        (dict(loss=lambda a, b: mse_loss(a, b).item()), UserError, "It gave a float"),
        (dict(loss=lambda a, b: mse_loss(a, b) * torch.nan), DivergenceError, "NaN"),
    ],
)
def test_a_mistake_is_named(change, error, message):
    with pytest.raises(error, match=message):
        nn.shrink(mlp(), **dict(batches=pairs(), loss=mse_loss, keep=0.5, steps=20, verbose=False) | change)


@pytest.mark.parametrize("calls", [0, 8, 19])  # before, during and after the steering
def test_ctrl_c_leaves_the_module_whole(calls):
    net, count = mlp(), itertools.count()
    before = copy.deepcopy(net.state_dict())

    def loss(outputs, targets):
        if next(count) == calls:
            raise KeyboardInterrupt
        return mse_loss(outputs, targets)

    with pytest.raises(KeyboardInterrupt):
        nn.shrink(net, pairs(), loss, keep=0.5, steps=20, verbose=False)
    assert_close(net.state_dict(), before, atol=0, rtol=0)
    assert all(p.grad is None and p.requires_grad for p in net.parameters())


def test_ctrl_c_within_a_layer_that_draws_its_weights_loses_none(monkeypatch):
    net = nn.bayesify(tn.LSTM(3, 4))
    before = list(net.parameters())

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(net, "check_forward_args", interrupt)
    with pytest.raises(KeyboardInterrupt):
        net(torch.randn(5, 2, 3))
    assert all(a is b for a, b in zip(before, net.parameters(), strict=True))


@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, tn.utils.spectral_norm])
def test_a_folded_weight_is_learned_saved_and_loaded(wrap):
    plain = mlp(wrap)
    with torch.no_grad():
        net = nn.bayesify(plain)
    assert dict(net.named_parameters())["0.weight"].requires_grad
    net.load_state_dict(net.state_dict())
    torch.save(nn.to_plain(net), io.BytesIO())


class Residual(tn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.f = tn.Sequential(*layers)
        self.register_buffer("average", torch.zeros(4))

    def forward(self, x):
        self.average = 0.9 * self.average + 0.1 * x.mean(0).detach()
        return x + self.f(x)


def test_tracing_leaves_a_buffer_as_it_was():
    net = nn.bayesify(tn.Sequential(Residual(tn.Linear(4, 4)), tn.Linear(4, 1)), "add")
    assert net[0].average.equal(torch.zeros(4))


def test_a_branch_that_computes_a_constant_goes():
    block = Residual(tn.Linear(4, 16), tn.GELU(), tn.Linear(16, 4))
    net, x = nn.bayesify(tn.Sequential(block, tn.Linear(4, 1)), "ard-add"), torch.randn(50, 4)
    net[0].f[0].weight.data.zero_()
    net[0].f[0].logvar.data.fill_(-30)
    net[0].f[2].weight.data.normal_()
    small = nn.to_plain(nn.remove_dead(net, x))
    assert not any(p.dim() > 1 for p in small[0].parameters())
    assert_close(small(x), nn.to_plain(net)(x), atol=1e-4, rtol=0)


def test_the_gate_of_a_branch_survives_a_change_to_sync_batch_norm():
    plain = tn.Sequential(Residual(tn.Linear(4, 4), tn.BatchNorm1d(4)), tn.Linear(4, 1))
    net = nn.bayesify(tn.SyncBatchNorm.convert_sync_batchnorm(plain), "add")
    net(torch.randn(9, 4)).square().sum().backward()
    assert net[0].f[1].posteriors["w"].logvar.grad.abs().min() > 0


def test_a_plain_transformer_without_an_attention_can_be_copied():
    layer = tn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
    net, x = nn.bayesify(tn.TransformerEncoder(layer, 2), "add"), torch.randn(20, 5, 8)
    plain = nn.to_plain(nn.without_branch(net, "layers.0.self_attn", x)).eval()
    assert_close(copy.deepcopy(plain)(x), plain(x))
