"""A pretended GPU, whose self-test runs in a real child process that passes, crashes, hangs or differs."""

import re
import sys
import sysconfig
from functools import partial
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from engine_checks import Tape, some_data
from test_cuda import tiny_profile

from add_nbs import BayesResNet
from add_nbs.errors import UserError
from add_nbs.experiments.catalogue import find_experiment
from add_nbs.experiments.reproduce import Run
from add_nbs.training import cuda_graphs, engines
from add_nbs.training.gpu import admission
from add_nbs.training.schedules import Schedule
from add_nbs.training.torch_engine import TorchEngine
from add_nbs.training.train import train

triton = pytest.importorskip("triton")
CUDA = torch.device("cuda", 0)
CHILDREN = """
import ctypes, time
def passes(*_): return []
def crashes(*_): ctypes.string_at(0)
def hangs(*_): time.sleep(1000)
def differs(*_): yield "It differs from the torch engine."
def raises(*_): raise RuntimeError("CUDA error: an illegal memory access was encountered")
def is_full(*_): raise RuntimeError("CUDA error: out of memory")
"""
FAULTS = {"crashes": "signal 11", "hangs": "no answer within 2 s", "differs": "differs", "raises": "illegal"}


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """A function that chooses the self-test's child, and returns the list of the children that get started."""
    (tmp_path / "children.py").write_text(CHILDREN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(admission.platformdirs, "user_cache_path", lambda name: tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a GPU")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(admission, "launcher_of", lambda device: MagicMock(device=CUDA))
    monkeypatch.setattr(admission, "PATIENCE", 2.0)
    started, real = [], admission.isolated

    def choose(child):
        def isolated(function, *arguments, **how):
            started.append(child)
            return real(f"children:{child}", *arguments, **how)

        monkeypatch.setattr(admission, "isolated", isolated)
        admission.fault_of.cache_clear()  # as in a new process
        engines._say_once.cache_clear()
        return started

    yield choose
    admission.fault_of.cache_clear()


@pytest.mark.parametrize("child", FAULTS)
def test_a_failed_self_test_ends_in_one_message_and_a_reproduction_on_the_cores(child, gpu):
    started, remarks, experiment = gpu(child), [], find_experiment("hs-width")
    results = Run(tiny_profile(), "auto", jobs=1, say=remarks.append)(experiment)
    (remark,) = remarks
    assert re.search(f"all fits run on the CPU: the resnet kernel failed .*{FAULTS[child]}.* delete ", remark)
    assert results.provenance["device"] == "cpu" and np.isfinite(results.rows["rmse"]).all()
    gpu(child)
    with pytest.raises(UserError, match=f"--engine triton cannot .*{FAULTS[child]}"):
        Run(tiny_profile(), "cuda", engine="triton")
    assert started == [child]


@pytest.mark.parametrize("child", FAULTS)
def test_a_failed_self_test_ends_in_one_message_and_a_fit_by_graphs(child, gpu, monkeypatch, caplog):
    def start_on_the_cpu(self, real=TorchEngine.__post_init__):
        self.device = torch.device("cpu")
        real(self)

    gpu(child)
    monkeypatch.setattr(cuda_graphs, "record", Tape.record)
    monkeypatch.setattr(TorchEngine, "__post_init__", start_on_the_cpu)
    fit = partial(
        train, BayesResNet(5, 4, seed=0), some_data(), Schedule(20, learning_rate=0.02), device="cuda"
    )
    assert fit().mean() > fit().mean()
    (remark,) = caplog.messages
    assert re.search(f"trains with CUDA graphs: .*{FAULTS[child]}", remark)
    with pytest.raises(UserError, match=FAULTS[child]):
        fit(engine="triton")


def test_a_verdict_is_kept_until_the_device_triton_or_the_code_changes(gpu, monkeypatch):
    changes = [
        (torch.cuda, "get_device_name", lambda device: "another GPU"),
        (triton, "__version__", "9.9"),
        (admission, "code_digest", lambda module: "other code"),
    ]
    for tests, change in enumerate([None, *changes], 1):
        if change:
            monkeypatch.setattr(*change)
        for _ in range(2):
            started = gpu("passes")
            assert admission.why_no_kernels(CUDA, ["resnet"]) is None and len(started) == tests
    remarks = []
    assert Run(tiny_profile(), "cuda", say=remarks.append).batches and "with the Triton kernels" in remarks[0]


def test_a_full_device_and_a_deleted_verdict_are_tested_again(gpu):
    gpu("is_full")
    assert "out of memory" in admission.why_no_kernels(CUDA)
    gpu("differs")
    assert str(path := admission.verdict_file("resnet", CUDA)) in admission.why_no_kernels(CUDA)
    path.unlink()
    gpu("passes")
    assert admission.why_no_kernels(CUDA) is None


@pytest.mark.parametrize("missing", ["a C compiler", "Python.h", "capability 7.5"])
def test_what_the_kernels_lack_is_named_without_a_test(missing, gpu, monkeypatch, tmp_path):
    started = gpu("passes")
    monkeypatch.setenv("CC", str(tmp_path / "absent") if missing == "a C compiler" else sys.executable)
    monkeypatch.setattr(sysconfig, "get_path", lambda *arguments: str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5 * ("7.5" not in missing)))
    assert missing in admission.why_no_kernels(CUDA) and not started
