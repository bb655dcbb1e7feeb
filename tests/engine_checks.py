"""Checks that every kind of network must pass: the two engines agree, and a step stays on its device."""

import copy

import numpy as np
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from add_nbs.training.cuda_graphs import GraphEngine
from add_nbs.training.engines import FusedEngine
from add_nbs.training.fused.fit import kernel_noise
from add_nbs.training.schedules import Schedule, TrainingSet, plan
from add_nbs.training.torch_engine import TorchEngine

SEED = 11

SINGLE = 5e-6  # how far a compiled prediction may be from torch's doubles, for targets of about 1


def some_data(rows=70, n_in=5, weighted=False):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, n_in))
    weights = rng.integers(0, 4, rows) if weighted else None
    return TrainingSet(x, np.sin(x[:, 0]) + 0.1 * rng.normal(size=rows), weights)


def fused_and_torch(by_hand, by_autograd, data, batch_size):
    fused = FusedEngine([by_hand], [data], [SEED], batch_size)
    noise = kernel_noise(SEED, fused.fits[0].per_batch)
    return (
        fused,
        TorchEngine([by_autograd], [data], [SEED], torch.device("cpu"), noise),
        fused.fits[0].gradient,
    )


def assert_engines_agree(net, data, batch_size=32, steps=50, engines=fused_and_torch):
    """Given the same noise: the loss, gradients and state after one step, then after `steps`."""
    schedule = Schedule(
        steps, batch_size, learning_rate=1e-3, cosine=True, kl_weight=0.7, warmup=2 / max(steps, 2)
    )
    by_hand, by_autograd = copy.deepcopy(net), copy.deepcopy(net)
    kernel, plain, gradient = engines(by_hand, by_autograd, data, batch_size)
    for chunk in plan(schedule, len(data), [SEED], chunk_steps=1):
        assert_close(kernel.run(chunk), plain.run(chunk), rtol=2e-4, atol=2e-5)
        if chunk.first == 0:
            for ours, (name, theirs) in zip(by_hand.parameters(), plain.net.named_parameters(), strict=True):
                if theirs.requires_grad and theirs.numel():
                    atol = 1e-5 * float(theirs.grad.abs().max()) + 1e-9
                    assert_close(gradient(ours), theirs.grad[0], rtol=1e-4, atol=atol, msg=name)
        if chunk.first in (0, steps - 1):
            kernel.finish(), plain.finish()
            assert_close(by_hand.state_dict(), by_autograd.state_dict(), rtol=2e-4, atol=2e-5)
    assert any(not torch.equal(a, b) for a, b in zip(net.parameters(), by_hand.parameters(), strict=True))


class OneDevice(TorchDispatchMode):
    """Fails on an operation that mixes devices, even those that the meta device lets pass."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and t.dim()]
        assert len({t.device.type for t in tensors}) <= 1, f"{function} mixes devices"
        return function(*args, **(kwargs or {}))


def assert_steps_on_meta(nets, data):
    """The meta device holds no values, so a step that reads one, or uses a CPU tensor, fails."""
    seeds = list(range(len(nets)))
    arguments = nets, [data] * len(nets), seeds, torch.device("meta")
    plain, recorded = TorchEngine(*arguments), GraphEngine(*arguments, batch_size=32)
    with OneDevice():
        losses = plain.run(next(plan(Schedule(2), len(data), seeds, 2)))
    assert losses.device.type == "meta" and losses.shape == (len(nets), 2)
    tensors = [t for t in tree_leaves(recorded.graph.calls) if isinstance(t, torch.Tensor)]
    assert {t.device.type for t in tensors} == {"meta"}  # a graph would freeze even a single CPU number


def assert_replay_agrees(nets, data, device="cpu", steps=8):
    """The recorded step against the plain one, while the rows, the rate and the KL weight all change."""
    seeds = list(range(len(nets)))
    arguments = nets, [data] * len(nets), seeds, torch.device(device)
    plain, recorded = TorchEngine(*arguments), GraphEngine(*arguments, batch_size=32)

    def addresses():
        held = [t for part in (recorded, recorded.adam) for t in vars(part).values() if torch.is_tensor(t)]
        return [t.data_ptr() for t in (*recorded.state(), *held)]

    before = addresses()
    schedule = Schedule(steps, learning_rate=1e-3, cosine=True, kl_weight=0.7, warmup=1.0)
    for chunk in plan(schedule, len(data), seeds, chunk_steps=steps - 3):
        assert_close(recorded.run(chunk), plain.run(chunk), rtol=2e-4, atol=2e-5)
    assert_close(recorded.net.state_dict(), plain.net.state_dict(), rtol=2e-4, atol=2e-5)
    recorded.step(recorded.rows[0], 1e-3, 1.0)  # in Python, where a tensor could be swapped for another
    assert addresses() == before
