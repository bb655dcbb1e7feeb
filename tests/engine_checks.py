"""Checks that every kind of network must pass: the two engines agree, and a step stays on its device."""

import copy
from itertools import count

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from add_nbs.baselines.vmg import VMGNet
from add_nbs.kernels.lanes import aligned, kernel
from add_nbs.kernels.maths import draw_normals
from add_nbs.networks.horseshoe import HorseshoeNet
from add_nbs.training import cuda_graphs
from add_nbs.training.engines import FusedEngine
from add_nbs.training.schedules import Schedule, TrainingSet, plan
from add_nbs.training.torch_engine import TorchEngine

SEED = 11

SINGLE = 5e-6  # how far a compiled prediction may be from torch's doubles, for targets of about 1


def some_data(rows=70, n_in=5, weighted=False):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, n_in))
    weights = rng.integers(0, 4, rows) if weighted else None
    return TrainingSet(x, np.sin(x[:, 0]) + 0.1 * rng.normal(size=rows), weights)


@kernel
def _draw_normals(out, n, seed, draw):
    draw_normals(out, n, seed, draw)


def normals(seed, draw, *shape):
    """The noise that a kernel uses for an array of this shape, whose last axis it pads."""
    out = aligned(*shape)
    _draw_normals(out.ctypes.data, out.size, seed, draw)
    return out[..., : shape[-1]]


def kernel_noise(net):
    """The noise that the network's kernel draws, as a source for a torch engine with one fit."""
    draws, per_batch = count(), [False]  # for each draw of a step, whether the whole batch shares it
    if isinstance(net, HorseshoeNet):
        per_batch = [shared for layer in net.layers() for shared in [True] * len(layer.scales) + [False]]
    elif isinstance(net, VMGNet):
        per_batch = [True, True, False]

    def normal(like):
        (rows, units), draw = like.shape[-2:], next(draws)
        shared = per_batch[draw % len(per_batch)]
        values = normals(SEED, draw, units) if shared else normals(SEED, draw, units, rows).T
        return torch.tensor(values).to(like).expand_as(like)

    return normal


def fused_and_torch(by_hand, by_autograd, data, batch_size):
    given = [data], [SEED], torch.device("cpu")
    fused = FusedEngine([by_hand], *given, batch_size=batch_size)

    def gradient(parameter):
        (fit,) = fused.fits
        array = fit.parameters.gradient[parameter][..., : fit._view(parameter).shape[-1]]
        return torch.tensor(array.T if id(parameter) in fit.flipped else array)

    return fused, TorchEngine([by_autograd], *given, kernel_noise(by_hand)), gradient


def assert_engines_agree(net, data, batch_size=32, steps=50, engines=fused_and_torch):
    """Given the same noise: the loss, gradients and state after one step, then after `steps`."""
    schedule = Schedule(
        steps, batch_size, learning_rate=1e-3, cosine=True, kl_weight=0.7, warmup=2 / max(steps, 2)
    )
    by_hand, by_autograd = copy.deepcopy(net), copy.deepcopy(net)
    fast, plain, gradient = engines(by_hand, by_autograd, data, batch_size)
    for chunk in plan(schedule, len(data), [SEED], chunk_steps=1):
        assert_close(fast.run(chunk), plain.run(chunk), rtol=2e-4, atol=2e-5)
        if chunk.first == 0:
            for ours, (name, theirs) in zip(by_hand.parameters(), plain.net.named_parameters(), strict=True):
                if theirs.requires_grad and theirs.numel():
                    atol = 1e-5 * float(theirs.grad.abs().max()) + 1e-9
                    assert_close(gradient(ours), theirs.grad[0], rtol=1e-4, atol=atol, msg=name)
        if chunk.first in (0, steps - 1):
            fast.finish(), plain.finish()
            assert_close(by_hand.state_dict(), by_autograd.state_dict(), rtol=2e-4, atol=2e-5)
    assert any(not torch.equal(a, b) for a, b in zip(net.parameters(), by_hand.parameters(), strict=True))


def _involves_the_host(op, args):
    if op in (torch.ops.aten.index.Tensor, torch.ops.aten.index_put_.default):  # a mask must be counted first
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return op is torch.ops.aten.lift_fresh.default or bool(reads & set(op.tags))


class Tape(TorchDispatchMode):
    """A stand-in for a CUDA graph, on any device. Record in a `with` block, which also runs the operations."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if _involves_the_host(op, args):
            raise RuntimeError(f"{op} passes a value to or from the host, which a graph cannot do")
        result = op(*args, **(kwargs or {}))
        if not (op.is_view or torch.Tag.inplace_view in op.tags):  # a view computes nothing
            self.calls.append(
                (op, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result)))
            )
        return result

    @torch.no_grad()
    def replay(self):
        """Run the operations again, and leave each result where it was the first time."""
        for op, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    @classmethod
    def record(cls, step, generators, device):
        """In the place of `cuda_graphs.record`."""
        with cls() as tape:
            step()
        return tape


def recorded_engine(nets, data, seeds, device):
    """A graph engine, which off the GPU records a tape."""
    with pytest.MonkeyPatch.context() as patch:
        if device.type != "cuda":
            patch.setattr(cuda_graphs, "record", Tape.record)
        return cuda_graphs.GraphEngine(nets, data, seeds, device)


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
    plain, recorded = TorchEngine(*arguments), recorded_engine(*arguments)
    with OneDevice():
        losses = plain.run(next(plan(Schedule(2), len(data), seeds, 2)))
    assert losses.device.type == "meta" and losses.shape == (len(nets), 2)
    tensors = [t for t in tree_leaves(recorded.graph.calls) if isinstance(t, torch.Tensor)]
    assert {t.device.type for t in tensors} == {"meta"}  # a graph would freeze even a single CPU number


def assert_replay_agrees(nets, data, device="cpu", steps=8):
    """The recorded step against the plain one, while the rows, the rate and the KL weight all change."""
    seeds = list(range(len(nets)))
    arguments = nets, [data] * len(nets), seeds, torch.device(device)
    plain, recorded = TorchEngine(*arguments), recorded_engine(*arguments)

    def addresses():
        held = [
            t for part in (recorded, recorded.optimiser) for t in vars(part).values() if torch.is_tensor(t)
        ]
        return [t.data_ptr() for t in (*recorded.state(), *held)]

    before = addresses()
    schedule = Schedule(steps, learning_rate=1e-3, cosine=True, kl_weight=0.7, warmup=1.0)
    for chunk in plan(schedule, len(data), seeds, chunk_steps=steps - 3):
        assert_close(recorded.run(chunk), plain.run(chunk), rtol=2e-4, atol=2e-5)
    assert_close(recorded.net.state_dict(), plain.net.state_dict(), rtol=2e-4, atol=2e-5)
    recorded.step(recorded.rows[0], 1e-3, 1.0)  # in Python, where a tensor could be swapped for another
    assert addresses() == before
