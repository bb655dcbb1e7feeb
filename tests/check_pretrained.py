"""Pretrained networks convert, train and shrink. Run it by hand.

It downloads two models, and needs timm and transformers.
"""

import pydoc_data.topics

import timm
import torch
from transformers import AutoModel, AutoTokenizer

from add_nbs import nn


def size(net):
    return sum(p.numel() for p in nn.to_plain(net).parameters())


def check(name, plain, x, run, silence):
    net = nn.bayesify(plain.eval(), "ard-add")
    with torch.no_grad(), nn.posterior_mean(net):
        gap = (run(net) - run(plain)).abs().max().item()
    branches = nn.summary(net).branch.loc[lambda names: names != ""].nunique()
    optimiser = torch.optim.SGD(net.parameters(), 1e-6)
    nn.em_step(net)
    (loss := run(net).square().mean() + nn.kl(net) / 1e7).backward()
    optimiser.step()
    with torch.no_grad():
        block, expected = silence(net)
    small = nn.remove_dead(net, x)
    left = sum(
        p.numel()
        for p in nn.to_plain(small).get_submodule(block).parameters()
        if p.dim() == 2 or p.dim() == 4
    )
    print(
        f"{name}: mean within {gap:.1e}, {branches} branches, from {size(net):,} weights to {size(small):,}"
    )
    assert gap < 1e-4 and loss.isfinite() and branches == expected and left == 0


def silence_a_basic_block(net):
    net.layer4[1].bn2.weight.zero_()
    return "layer4.1", 8


def silence_an_encoder_layer(net):
    for end in (net.encoder.layer[3].attention.output, net.encoder.layer[3].output):
        end.dense.weight.zero_()
    return "encoder.layer.3", 12


def halve_the_layers(encoder, name):
    """In one call, on sentences of Python's manual. On others it must beat an encoder of every second layer."""
    sentences = sorted({*" ".join(" ".join(pydoc_data.topics.topics.values()).split()).split(". ")})
    words = AutoTokenizer.from_pretrained(name)(sentences, padding=True, truncation=True, max_length=16)
    parts = torch.randperm(len(sentences)).split(16)
    inputs = [
        {key: torch.tensor([rows[i] for i in part]) for key, rows in words.items()} for part in parts[:104]
    ]
    with torch.no_grad():
        batches = [(x, encoder(**x).last_hidden_state) for x in inputs]

    def loss(outputs, targets):
        return 1 - torch.cosine_similarity(outputs.last_hidden_state, targets, -1).mean()

    whole, layers = size(encoder), size(encoder.encoder)
    small = nn.shrink(encoder, batches[4:], loss, keep=1 - layers / 2 / whole, steps=600)
    encoder.encoder.layer = encoder.encoder.layer[::2]
    with torch.no_grad():
        ours, rival = (1 - sum(loss(net(**x), y) for x, y in batches[:4]) / 4 for net in (small, encoder))
    print(
        f"{size(small.encoder) / layers:.0%} of the layers' weights stay, at a cosine of {ours:.2f} against {rival:.2f}"
    )
    assert 0.4 <= size(small.encoder) / layers <= 0.5 and ours > rival


if __name__ == "__main__":
    torch.manual_seed(0)
    images, words = torch.randn(8, 3, 64, 64), {"input_ids": torch.randint(1000, 20_000, (8, 12))}
    resnet = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True)
    check("resnet18", resnet, images, lambda net: net(images), silence_a_basic_block)
    encoder = AutoModel.from_pretrained(name := "sentence-transformers/all-MiniLM-L6-v2")
    check("MiniLM", encoder, words, lambda net: net(**words).last_hidden_state, silence_an_encoder_layer)
    halve_the_layers(encoder, name)
