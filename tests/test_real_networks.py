"""`add_nbs.nn` on the networks that people have: ResNets, transformers, recurrent and reparametrised layers."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn as tn
from torch.nn import utils
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from add_nbs import nn
from add_nbs.experiments.depth.image_nets import resnet


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def first(output):
    return output[0] if isinstance(output, tuple) else output


def quiet(net, *x):
    with nn.posterior_mean(net), torch.no_grad():
        return first(net.eval()(*x))


def weights(net):
    return sum(p.numel() for p in nn.to_plain(net).parameters())


def without_our_classes(net):
    torch.save(nn.to_plain(net), file := io.BytesIO())
    assert b"add_nbs.converted" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False).eval()


class Named(tn.Linear):
    def name(self):
        return "mine"


LAYERS = {
    "conv3d": (lambda: tn.Conv3d(2, 4, 2), [(3, 2, 3, 3, 3)]),
    "transposed1d": (lambda: tn.ConvTranspose1d(4, 6, 3, 2, groups=2), [(3, 4, 5)]),
    "transposed3d": (lambda: tn.ConvTranspose3d(2, 3, 2), [(3, 2, 2, 2, 2)]),
    "lstm": (lambda: tn.LSTM(3, 4, 2, bidirectional=True, proj_size=2), [(5, 2, 3)]),
    "gru": (lambda: tn.GRU(3, 4), [(5, 2, 3)]),
    "attention": (lambda: tn.MultiheadAttention(4, 2, kdim=3, vdim=5), [(6, 2, 4), (7, 2, 3), (7, 2, 5)]),
    "decoder": (lambda: tn.TransformerDecoderLayer(4, 2, 8, 0.0), [(6, 2, 4), (7, 2, 4)]),
    "embedding": (lambda: tn.Embedding(7, 3), None),
    "subclass": (lambda: Named(3, 2), [(4, 3)]),
}


@pytest.mark.parametrize("prior", ["ard-add", "horseshoe"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_keeps_its_mean_and_class_and_learns_its_variances(name, prior):
    make, shapes = LAYERS[name]
    plain, x = make(), [torch.randn(shape) for shape in shapes] if shapes else [torch.arange(7)]
    net, expected = nn.bayesify(plain, prior), first(plain(*x))
    assert isinstance(net, type(plain)) and set(nn.left_alone(net).values()) <= {"LayerNorm"}
    assert not torch.equal(first(net(*x)), first(net(*x)))
    nn.em_step(net)
    first(net(*x)).sin().sum().backward()
    assert (
        all(p.grad.any() for n, p in net.named_parameters() if n.endswith("logvar")) and nn.kl(net).isfinite()
    )
    for each in (net, copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert_close(quiet(each, *x), expected)
    assert_close(first(nn.to_plain(net)(*x)), expected)
    assert nn.to_plain(net).state_dict().keys() == plain.state_dict().keys()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [utils.weight_norm, utils.spectral_norm, parametrizations.weight_norm, parametrizations.spectral_norm],
)
def test_a_computed_weight_is_folded_and_the_original_still_works(wrap):
    plain, x = tn.Sequential(wrap(tn.Linear(3, 4)), tn.Linear(4, 1)), torch.randn(5, 3)
    plain(x).sum().backward()
    expected, net = plain.eval()(x), nn.bayesify(plain)
    assert list(nn.scales(net)) == ["0", "1"]
    assert_close([quiet(net, x), plain(x)], [expected, expected])


def test_pruned_weights_stay_zero():
    net = nn.bayesify(prune.l1_unstructured(tn.Linear(6, 5), "weight", 10))
    optimiser = torch.optim.SGD(net.parameters(), 0.1)
    (net(torch.randn(8, 6)).square().mean() + nn.kl(net) / 100).backward()
    optimiser.step()
    assert (nn.to_plain(net).weight == 0).sum() == 10


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_under_autocast_large_inputs_are_finite_and_small_ones_reach_the_variances(dtype):
    net = nn.bayesify(tn.Sequential(tn.Conv1d(2, 4, 3), tn.Flatten(), tn.Linear(8, 1)))
    for size in (300, 0.01):
        net.zero_grad()
        with torch.autocast("cpu", dtype):
            output = net(size * torch.randn(16, 2, 4))
        output.float().abs().mean().backward()
        assert output.dtype == dtype and all(p.grad.isfinite().all() for p in net.parameters())
        assert net[0].logvar.grad.all() and net[2].logvar.grad.all()


def test_a_resnet_gets_its_prior_on_the_norms_and_loses_silent_blocks_and_dead_channels():
    net, x = nn.bayesify(resnet((4, 8), 2).eval(), "add"), torch.randn(16, 1, 28, 28)
    found = nn.summary(net)
    assert [name for name in found.index if found.prior[name] == "add"] == [
        f"blocks.{i}.bn2.posteriors.w" for i in range(4)
    ]
    for i in (1, 2):  # the second of these has a stride and a shortcut
        net.blocks[i].bn2.weight.data.zero_()
    net.blocks[3].conv2.weight.data[:, :5] = 0
    for reader in (net.blocks[3].conv1, net.head):
        reader.weight.data[:, 6:] = 0
    small = nn.remove_dead(net, x)
    assert isinstance(small.blocks[1], tn.Identity) and not [
        name for name in nn.scales(small) if "2.conv" in name
    ]
    assert small.blocks[3].conv2.weight.shape[0] == small.blocks[2].shortcut[1].num_features <= 6
    assert small.blocks[3].conv2.weight.shape[1] <= 3
    assert_close(without_our_classes(small)(x), quiet(net, x), atol=1e-4, rtol=0)
    nn.em_step(small)
    (small.train()(x).sum() + nn.kl(small)).backward()
    assert all(p.grad is not None for p in small.parameters())


class Encoder(tn.Module):
    def __init__(self, layers=4):
        super().__init__()
        self.embed, self.head = tn.Embedding(8, 16), tn.Linear(16, 1)
        layer = tn.TransformerEncoderLayer(16, 4, 32, 0.0, batch_first=True)
        self.body = tn.TransformerEncoder(layer, layers)

    def forward(self, tokens, mask=None):
        h = self.body(self.embed(tokens), src_key_padding_mask=mask)
        return self.head(h[:, 0])[:, 0], {"pooled": h.mean(1)}


def test_heads_and_whole_attentions_go_with_several_inputs_and_outputs():
    net, x = nn.bayesify(Encoder(2), "add"), (torch.randint(8, (20, 5)), torch.arange(5).expand(20, 5) > 3)
    net.body.layers[0].self_attn.out_proj.weight.data.zero_()
    net.body.layers[1].self_attn.out_proj.weight.data[:, 4:12] = 0
    small = nn.remove_dead(net, x)
    assert small.body.layers[1].self_attn.in_proj_weight.shape == (24, 16)
    assert [p.shape for p in small.body.layers[0].self_attn.parameters()] == [(16,)]
    with torch.no_grad():
        assert_close([quiet(small, *x), without_our_classes(small)(*x)[0]], [quiet(net, *x)] * 2)
    nn.em_step(small)
    assert nn.kl(small).isfinite()


def test_a_transformer_of_four_layers_loses_two_layers_worth_on_a_task_for_one():
    class Scores(Encoder):
        def forward(self, tokens):
            return super().forward(tokens)[0]

    def trained(net, steps, kl):
        groups = [[p for n, p in net.named_parameters() if ("logvar" in n) == own] for own in (False, True)]
        optimiser = torch.optim.Adam([{"params": group} for group in groups], fused=True)
        rates = torch.optim.lr_scheduler.OneCycleLR(optimiser, [0.01, 0.05], steps, pct_start=0.1)
        for step in range(steps):
            rows = torch.randint(2500, (64,))
            loss = tn.functional.binary_cross_entropy_with_logits(net(tokens[rows]), y[rows])
            if kl:
                nn.em_step(net)
                loss = loss + nn.kl_weight(step, steps, 0.3) * nn.kl(net) / 2500
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            rates.step()
        return net

    tokens = torch.randint(8, (3000, 6))
    y = (tokens[:, 1:] == tokens[:, :1]).any(1).float()  # does the first token come again?
    net = trained(nn.bayesify(trained(Scores(), 400, kl=False), "ard-add"), 1200, kl=True)
    small, layer = (
        nn.remove_dead(net, tokens[:300]),
        sum(p.numel() for p in Encoder().body.layers[0].parameters()),
    )
    accuracy = ((quiet(small, tokens[2500:]) > 0) == y[2500:]).float().mean()
    print(f"lost {(weights(net) - weights(small)) / layer:.2f} layers, with an accuracy of {accuracy:.3f}")
    assert weights(net) - weights(small) >= 2 * layer and accuracy > 0.97


def test_it_says_so_when_nothing_is_off(caplog):
    net = nn.bayesify(tn.Sequential(tn.Linear(3, 20), tn.Tanh(), tn.Linear(20, 30)))
    assert (
        weights(nn.remove_dead(net, torch.randn(9, 3))) == weights(net)
        and "Nothing was removed" in caplog.text
    )


def test_a_state_dict_from_before_attention_had_a_posterior_gives_the_same_draws():
    plain, x = tn.TransformerEncoderLayer(4, 2, 8, 0.0), torch.randn(3, 2, 4)
    old, new = nn.bayesify(plain, skip="self_attn"), nn.bayesify(tn.TransformerEncoderLayer(4, 2, 8, 0.0))
    new.load_state_dict(old.state_dict())
    assert_close(nn.draws(new, x, 3), nn.draws(old, x, 3))


class Fused(tn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = tn.Linear(8, 24), tn.Linear(8, 8)

    def forward(self, h):
        q, k, v = (t.view(len(h), -1, 2, 4).transpose(1, 2) for t in self.qkv(h).split(8, 2))
        return self.out(tn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class OwnBlock(tn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.mlp = (
            Fused(),
            tn.Sequential(tn.Linear(8, 12), tn.ReLU(inplace=True), tn.Linear(12, 8)),
        )

    def forward(self, h):
        h = h + self.attention(h)
        return h + self.mlp(h)


def test_fused_attention_and_an_inplace_activation_do_not_stop_a_removal():
    net, x = nn.bayesify(tn.Sequential(OwnBlock(), OwnBlock(), tn.Linear(8, 1)), "add"), torch.randn(9, 5, 8)
    for dead in (net[0].attention.out.weight, net[0].mlp[2].weight, net[1].mlp[2].weight[:, :5]):
        dead.detach().zero_()
    small = nn.remove_dead(net, x)
    assert (
        not [name for name in nn.scales(small) if name.startswith("0.")] and small[1].mlp[0].out_features <= 7
    )
    assert_close(quiet(small, x), quiet(net, x))


def test_padding_has_no_noise():
    assert not nn.bayesify(tn.Embedding(5, 3, padding_idx=0))(torch.tensor([0])).any()
