"""Files that are written, overwritten and unreadable, and what the command says when the system refuses."""

import errno
import os
import stat
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from test_hosts import KINDS, X, Y

from add_nbs import BNNRegressor, load
from add_nbs.cli import main
from add_nbs.errors import DataError
from add_nbs.estimator.fit import memory
from add_nbs.files import open_atomically, write_atomically

POSIX = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def system_error(number, *name):
    return OSError(number, os.strerror(number), *name)


@POSIX
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_an_overwritten_file_keeps_its_mode_and_its_link(mode, tmp_path):
    (plain := tmp_path / "plain").touch()
    path, link = write_atomically(tmp_path / "out", "old"), tmp_path / "link"
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(mode), link.symlink_to(path)
    with open_atomically(link) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == mode  # before there is anything to read
        file.write(b"new")
    assert (stat.S_IMODE(path.stat().st_mode), path.read_text(), link.is_symlink()) == (mode, "new", True)


@POSIX
def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert write_atomically(pipe, "through").is_fifo() and reader.read() == b"through"


@pytest.mark.parametrize(
    "call, cause", [("fsync", errno.ENOSPC), ("fsync", errno.EIO), ("open", errno.EROFS)]
)
def test_a_failed_write_names_its_cause_and_the_file(call, cause, tmp_path, monkeypatch):
    path = write_atomically(tmp_path / "out", "old")
    with monkeypatch.context() as patch, pytest.raises(OSError) as caught:
        patch.setattr(os, call, raising(system_error(cause, *["temporary"] * (call == "open"))))
        write_atomically(path, "new")
    assert (caught.value.errno, caught.value.filename) == (cause, str(path))
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_only_its_own_errors_are_blamed_on_the_file(tmp_path):
    for cause, name in [(errno.ENOSPC, str(tmp_path / "out")), (errno.EIO, None)]:
        with pytest.raises(OSError) as caught, open_atomically(tmp_path / "out"):
            raise system_error(cause)
        assert caught.value.filename == name
    for path in (tmp_path, write_atomically(tmp_path / "file", "") / "below"):
        with pytest.raises(OSError) as caught:
            write_atomically(path, "new")
        assert caught.value.filename == str(path)


@pytest.mark.parametrize("kind", ["variational", "horseshoe", "sampled classes", "several targets"])
def test_one_model_is_always_the_same_bytes(kind, tmp_path):
    (make, y), path = KINDS[kind], tmp_path / "model"
    model, twin = (make().fit(pd.DataFrame(X, columns=["é", "b", "c"]), y) for _ in range(2))
    assert len({each.save(path).read_bytes() for each in [model] * 8 + [twin, load(model.save(path))]}) == 1


def test_an_unreadable_model_names_its_cause_and_the_file(tmp_path, monkeypatch):
    with pytest.raises(DataError, match="is a folder"):
        load(tmp_path)
    path = write_atomically(tmp_path / "secret.safetensors", "")
    for call in ("open", "stat"):  # of the file, and then of its folder; no mode would stop the superuser
        with (
            monkeypatch.context() as patch,
            pytest.raises(DataError, match=r"secret\S+ cannot be read: Permission"),
        ):
            patch.setattr(Path, call, raising(system_error(errno.EACCES)))
            load(path)


@pytest.fixture
def fit(tmp_path, capsys):
    """A function that runs a tiny `add-nbs fit`, and returns its status and the lines of standard error."""
    pd.DataFrame(np.c_[X, Y], columns=[*"abcy"]).to_csv(tmp_path / "table.csv", index=False)
    words = ["fit", str(tmp_path / "table.csv"), "--target", "y", "--out", str(tmp_path / "model")]
    words += ["--members", "1", "--steps", "8", "--depth", "2", "--jobs", "1"]
    return lambda *more: (main([*words, *more]), capsys.readouterr().err.splitlines())


def test_a_log_stays_short_and_quiet_leaves_it_empty(fit, tmp_path, capsys):
    status, lines = fit()
    assert status == 0 and 0 < len(lines) < 8 and all(lines)
    assert fit("--quiet") == (0, [])
    (tmp_path / "new.csv").write_text("a,b,c\n0,,0\n")
    files = [str(tmp_path / name) for name in ("model", "new.csv", "out.csv")]
    assert main(["predict", *files[:2], "--out", files[2], "--quiet"]) == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert "missing cell" in line


def test_a_full_disk_is_one_message(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", raising(system_error(errno.ENOSPC)))
    assert fit("--quiet") == (1, [f"add-nbs: {tmp_path.resolve() / 'model'}: {os.strerror(errno.ENOSPC)}"])


def test_a_width_that_cannot_fit_is_one_message_before_the_work(fit, monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: 64e9)
    monkeypatch.setattr(BNNRegressor, "fit", lambda *_: pytest.fail("training started"))
    status, (line,) = fit("--width", "100000")
    assert status == 1 and "Not enough memory" in line and "Lower the width" in line


@pytest.mark.parametrize(
    "allocate", [lambda: np.empty(2**60, "i1"), lambda: torch.empty(2**58), lambda: [0] * 2**59]
)
def test_running_out_of_memory_is_one_message(allocate, fit, monkeypatch):
    monkeypatch.setattr(BNNRegressor, "fit", lambda *_, **__: allocate())
    status, (line,) = fit("--quiet")
    assert status == 1 and "not enough memory" in line


def test_a_fault_of_ours_keeps_its_traceback(fit, monkeypatch):
    monkeypatch.setattr(BNNRegressor, "fit", raising(RuntimeError("ours")))
    with pytest.raises(RuntimeError, match="ours"):
        fit()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows states no limit")
def test_a_containers_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CONTAINER_LIMITS", [limit := tmp_path / "memory.max"])
    whole = memory.memory_limit()
    for text, expected in [("max\n", whole), ("1000000\n", 1e6)]:
        limit.write_text(text)
        assert memory.memory_limit() == expected
