"""Skips for what a computer may lack, and a cache of fits that belongs to the test run."""

import os

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton


def uci_files_present():
    from add_nbs.data.uci import DATASETS, find_file

    return all(find_file(name) for name in DATASETS)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        reason = "no CUDA device"
        pytest.fail(reason) if os.environ.get("ADD_NBS_REQUIRE_GPU") == "1" else pytest.skip(reason)
    if item.get_closest_marker("uci") and not uci_files_present():
        reason = "the UCI files are absent: set ADD_NBS_DATA to their folder"
        pytest.fail(reason) if os.environ.get("ADD_NBS_REQUIRE_DATA") else pytest.skip(reason)


@pytest.fixture(autouse=True)
def _offline_with_own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("ADD_NBS_OFFLINE", "1")
    monkeypatch.setenv("ADD_NBS_CACHE", str(tmp_path / "fits"))


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    """One cache of fits for the whole test run, across its worker processes."""
    base = tmp_path_factory.getbasetemp()
    return (base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base) / "shared-fits"
