"""The triton engine: under the interpreter, or under the mark `gpu` on the real thing."""

import copy
import json
import subprocess
import sys
from contextlib import nullcontext
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from engine_checks import SEED, assert_engines_agree, some_data
from races import watched
from test_cuda import pruned
from test_horseshoe import MODELS, stirred
from torch.testing import assert_close

from add_nbs import BayesResNet, BNNRegressor, HalfCauchy, HorseshoeNet, InverseGamma, LogUniform
from add_nbs.baselines.dropout import DropoutNet
from add_nbs.errors import DivergenceError, UserError
from add_nbs.experiments.speed.gpu import GPU, as_table, gpu_timings
from add_nbs.networks import likelihoods
from add_nbs.networks.removal import remove_dead, silence_rows
from add_nbs.training.gpu import admission, launcher, self_test
from add_nbs.training.gpu.engine import TritonEngine
from add_nbs.training.gpu.packing import Layout
from add_nbs.training.gpu.self_test import TorchTwin
from add_nbs.training.schedules import Schedule, TrainingSet, plan
from add_nbs.training.train import train

pytest.importorskip("triton")
ON_GPU = torch.cuda.is_available()
DEVICE, CPU = torch.device("cuda" if ON_GPU else "cpu"), torch.device("cpu")
pytestmark = [pytest.mark.gpu] if ON_GPU else []


@pytest.fixture(autouse=True)
def _quicker_interpreter(monkeypatch):
    """A launch prepares Triton's language for the interpreter, and so would every call within it."""
    if not ON_GPU:
        from triton.runtime import interpreter

        def call(self, *args, **kwargs):
            if self.fn.__module__.startswith("triton") and self.fn not in prepared:
                interpreter._patch_lang(self.fn)
                prepared.add(self.fn)
            return self.rewrite()(*args, **kwargs)

        def run(self, *args, **kwargs):
            prepared.clear()
            return launch(self, *args, **kwargs)

        prepared, launch = set(), interpreter.InterpretedFunction.run
        monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)
        monkeypatch.setattr(interpreter.InterpretedFunction, "run", run)


class Watched(TritonEngine):
    """Under the interpreter it fails on a race, or on an address that is not the fit's own."""

    def run(self, chunk):
        with nullcontext() if ON_GPU else watched() as watcher:
            losses = super().run(chunk)
        if watcher:
            own = [
                *self.resident.blocks,
                *self.resident.records,
                *self.resident.tables[self.packs[0].data].values(),
            ]
            ends, touched = (
                np.sort([t.data_ptr() + n for t in own for n in (0, t.nbytes)]),
                np.hstack(watcher.touched),
            )
            outside = touched[ends.astype(np.uint64).searchsorted(touched, "right") % 2 == 0]
            assert not watcher.races and len(set(outside)) == 5 + 3 + 1  # its order, its plan and its loss
        return losses


def triton_and_torch(by_hand, by_autograd, data, batch_size):
    kernel = Watched([by_hand], [data], [SEED], DEVICE, batch_size=batch_size)

    def gradient(parameter):
        (state,), length = kernel.resident.states(), kernel.packs[0].records[0]["length"]
        return kernel.layouts[0].unpack(np.roll(state, -length))[parameter]  # it lies so far after its value

    return kernel, TorchTwin(by_autograd, kernel), gradient


def agrees(net, data=None, batch_size=32, steps=2):
    assert_engines_agree(
        net, data or some_data(40, weighted=True), batch_size, 20 if ON_GPU else steps, triton_and_torch
    )


@pytest.mark.parametrize(
    "prior, hyperprior",
    [
        ("fixed", LogUniform()),
        *product(["ard", "add", "ard-add"], [LogUniform(), HalfCauchy(0.3), InverseGamma(2.0, 0.1)]),
    ],
)
def test_every_prior(prior, hyperprior):
    net = BayesResNet(5, 20, 2, prior, hyperprior, base_variance=0.5, seed=0)
    net.start(logvar=-5.0, seed=0)
    agrees(net)


@pytest.mark.parametrize("n_in, width, depth, batch", [(1, 1, 1, 1), (17, 64, 4, 23), (40, 128, 2, 128)])
def test_every_shape(n_in, width, depth, batch):
    agrees(BayesResNet(n_in, width, depth, seed=1), some_data(150, n_in), batch)


def test_pruned_layers():
    scattered = BayesResNet(5, 70, 3, seed=0)
    for i, layer in enumerate(scattered.layers()):
        silence_rows(layer, layer.reads % 4 == i)
        layer.offset += 0.1
    agrees(remove_dead(scattered))
    agrees(pruned(0, inputs=0))


LIKELIHOODS = {
    "known noise": (likelihoods.GaussianNoise(0.3, learn=False), lambda y: y),
    "gamma": (likelihoods.GammaNoise(40), lambda y: y),
    "several": (likelihoods.SeveralNoises(40, 2), lambda y: np.c_[y, y**2]),
    "input-dependent": (likelihoods.InputDependentNoise(), lambda y: y),
    "student": (likelihoods.StudentNoise(0.3), lambda y: 1 / y),
    "counts": (likelihoods.CountNoise(0.5, offset=1.0), lambda y: np.floor(np.exp(y + 1))),
    "large counts": (likelihoods.CountNoise(1e-3, offset=5.0), lambda y: np.floor(np.exp(y + 5))),
    "20 classes": (likelihoods.Categorical(20), lambda y: np.arange(40) % 20),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_every_likelihood(name):
    (likelihood, targets), data = LIKELIHOODS[name], some_data(40, weighted=True)
    data = TrainingSet(data.x, targets(data.y), data.weights, likelihood.n_targets)
    agrees(BayesResNet(5, 12, 1, likelihood=likelihood, seed=0), data)


@pytest.mark.parametrize("prior, family", MODELS)
def test_every_horseshoe(prior, family):
    agrees(stirred(HorseshoeNet(5, 20, 1, prior, family, likelihoods.GammaNoise(40), seed=0)))


@pytest.mark.parametrize("n_in, width, depth, batch", [(15, 63, 2, 40), (3, 1000, 1, 8)])
def test_deep_and_wide_horseshoes(n_in, width, depth, batch):
    agrees(stirred(HorseshoeNet(n_in, width, depth, seed=0)), some_data(40, n_in), batch, steps=1)


def test_a_horseshoe_with_no_unit_left():
    net = HorseshoeNet(5, 8, seed=0).pruned(delta=1e3)
    assert net.widths() == [0]
    agrees(net)


def trained(nets, seeds, steps=3, **options):
    nets = [copy.deepcopy(net) for net in nets]
    train(nets, some_data(40), Schedule(steps), seeds, "triton", DEVICE, **options)
    return [net.state_dict() for net in nets]


def test_a_fit_depends_on_its_seed_and_not_on_its_neighbours_or_its_chunks():
    net = BayesResNet(5, 8, 1, seed=0)
    (alone,), (_, other_seed, among) = (
        trained([net], [5]),
        trained([HorseshoeNet(5, 4), net, net], [1, 2, 5], every=2),
    )
    assert_close(alone, among, rtol=0, atol=0)
    assert not torch.equal(alone["first.mu"], other_seed["first.mu"])


def test_a_fit_that_diverges_does_not_stop_its_neighbour():
    good, bad = BayesResNet(5, 8, 1, seed=0), BayesResNet(5, 8, 1, seed=0)
    bad.first.logvar.data.fill_(200.0)
    (alone,) = trained([good], [1], steps=2)
    with pytest.raises(DivergenceError):
        train([bad, good], some_data(40), Schedule(2), [0, 1], "triton", DEVICE, every=1)
    assert_close(good.state_dict(), alone, rtol=0, atol=0)


def test_what_it_cannot_train_is_refused(monkeypatch):
    for net in (DropoutNet(5), BayesResNet(5, activation="tanh"), BayesResNet(5, 1000)):
        with pytest.raises(UserError, match="Use engine='auto'"):
            train(net, some_data(), Schedule(1), engine="triton", device=DEVICE)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(UserError, match="TRITON_INTERPRET=1"):
        train(BayesResNet(5), some_data(), Schedule(1), engine="triton")


def test_launches_take_the_longest_first_in_slices_and_can_be_stopped(monkeypatch):
    data, launches, shared = some_data(), [], launcher.Launcher(CPU)
    monkeypatch.setattr(launcher, "launch", lambda kernel, orders, device: launches.append(orders))
    fits = launcher.Resident(
        [Layout(BayesResNet(5, 8, depth), data, 32, 0).packed for depth in (1, 6, 2)], CPU
    )
    shared.room, chunk = 2, next(plan(Schedule(1000), 70, [], 1000))
    shared.run(fits, chunk)
    addresses = [records.data_ptr() for records in fits.records]
    assert [order[0] for order in launches[0]] == addresses[1:] and max(map(len, launches)) == 2
    for address in addresses:
        firsts, steps = np.array(
            [order[1:3] for orders in launches for order in orders if order[0] == address]
        ).T
        assert list(firsts) == [0, *np.cumsum(steps)[:-1]] and steps.sum() == 1000

    def check():
        if launches:
            raise InterruptedError

    launches.clear()
    with pytest.raises(InterruptedError):
        launcher.Launcher(CPU).run(fits, chunk, check)
    assert len(launches) == 1


@pytest.mark.parametrize("fault", [None, "differs from the torch engine", "from run to run"])
def test_the_self_test_notices_a_wrong_launch(fault, monkeypatch):
    real, trials, launches = launcher.launch, self_test.trial_fits("resnet")[3:4], []

    def launch(kernel, orders, device):
        launches.append(kernel)
        wrong = len(launches) == {"differs from the torch engine": 1, "from run to run": 3}.get(fault)
        real(kernel, [[records, first + wrong, *rest] for records, first, *rest in orders], device)

    monkeypatch.setattr(launcher, "launch", launch)
    monkeypatch.setattr(self_test, "trial_fits", lambda kernel: trials)
    found = list(self_test.faults("resnet", str(DEVICE)))
    assert fault in found[0] if fault else not found


SHARED_MEMORY = {75: 64 * 1024, 80: 163 * 1024, 90: 227 * 1024}  # the most that one block may have


@pytest.mark.parametrize("kernel, capability", list(product(launcher.GPU_KERNELS, SHARED_MEMORY)))
def test_it_compiles_for_a_t4_an_a100_and_an_h100(kernel, capability):
    command = [sys.executable, Path(__file__).with_name("compile_for_gpus.py"), kernel, str(capability)]
    found = json.loads(subprocess.check_output(command))
    assert 0 < found["shared"] <= SHARED_MEMORY[capability] and not found["early_loads"]
    assert not found["wgmma"], "Triton's code for this instruction leaves its shared memory on an H100"


def test_the_benchmark_runs_and_writes_the_manual(tmp_path):
    records = [
        r | {"hardware": "a device"} for e in ("triton", "torch") for r in gpu_timings(e, [1], DEVICE.type, 0)
    ]
    (page := tmp_path / "docs" / "scaling.md").parent.mkdir()
    page.write_text("before\n<!-- measured -->\nold\n<!-- end of measured -->\nafter")
    stored, _ = GPU.publish(records, tmp_path)
    assert json.loads(stored.read_text()) == records and "CUDA graphs" in as_table(records)
    assert as_table(records) in page.read_text() and "old" not in page.read_text()


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", launcher.GPU_KERNELS)
def test_on_a_gpu_each_kernel_passes_its_test(kernel):
    assert admission.why_no_kernels(DEVICE, [kernel]) is None


@pytest.mark.gpu
@pytest.mark.parametrize("prior", ["ard-add", "regularized-horseshoe"])
def test_on_a_gpu_an_estimator_learns_through_the_kernel(prior):
    data, log = some_data(600), launcher.launcher_of(DEVICE).log
    log.clear()
    model = BNNRegressor(prior, depth=2, inference="variational", device="cuda", random_state=0)
    assert model.fit(data.x[:500], data.y[:500]).score(data.x[500:], data.y[500:]) > 0.9 and log
