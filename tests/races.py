"""Watches Triton's interpreter for races. `nbs/training/gpu/09_races.ipynb` explains the rule."""

import inspect
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pytest


def _sorted(arrays: list[np.ndarray]) -> np.ndarray:
    return np.sort(np.concatenate([np.empty(0, np.uint64), *arrays]))


def _among(addresses: np.ndarray, others: np.ndarray) -> bool:
    return len(others) > 0 and bool(
        (others.take(others.searchsorted(addresses), mode="clip") == addresses).any()
    )


class Watcher:
    """The barriers after a stretch with a race, how often each barrier was `needed`, and the addresses `touched`."""

    def __init__(self) -> None:
        self.races, self.needed, self.touched = list[str](), Counter[str](), list[np.ndarray]()
        self.reads, self.writes = list[np.ndarray](), list[np.ndarray]()
        self.before: Any = None

    def barrier(self, where: str) -> None:
        """End a stretch."""
        read, written = _sorted(self.reads), _sorted(self.writes)
        if (np.diff(written) == 0).any() or _among(written, read):
            self.races.append(where)
        if self.before:
            between, was_read, was_written = self.before
            self.needed[between] += _among(written, was_read) or _among(was_written, read)
        self.touched += [read, written]
        self.before, self.reads, self.writes = (where, read, written), [], []


def _caller() -> str:
    frame: Any = inspect.currentframe().f_back.f_back
    while frame.f_globals["__name__"].startswith("triton"):
        frame = frame.f_back
    return f"{frame.f_code.co_name}:{frame.f_lineno}"


@contextmanager
def watched() -> Iterator[Watcher]:
    """Within this context, a `Watcher` sees what Triton's interpreter does. Launch one program at a time."""
    from triton.runtime.interpreter import InterpreterBuilder as Builder

    watcher, load, store = Watcher(), Builder.create_masked_load, Builder.create_masked_store

    def note_load(self: Any, pointers: Any, mask: Any, *more: Any) -> Any:
        watcher.reads.append(_addresses(pointers, mask))
        return load(self, pointers, mask, *more)

    def note_store(self: Any, pointers: Any, value: Any, mask: Any, *more: Any) -> Any:
        watcher.writes.append(_addresses(pointers, mask))
        return store(self, pointers, value, mask, *more)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Builder, "create_masked_load", note_load)
        patch.setattr(Builder, "create_masked_store", note_store)
        patch.setattr(Builder, "create_barrier", lambda self: watcher.barrier(_caller()))
        yield watcher
    watcher.barrier("the end")


def _addresses(pointers: Any, mask: Any) -> np.ndarray:
    return pointers.data[np.broadcast_to(mask.data, pointers.data.shape)].astype(np.uint64)
