"""The UCI files, their download (from a local server), the standard splits and the scores."""

import hashlib
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import brentq
from scipy.stats import norm

from add_nbs.data import uci
from add_nbs.data.metrics import coverage, mae, mixture_log_likelihood, rmse, scores, split_scores
from add_nbs.data.splits import Split, standard_split, standard_splits
from add_nbs.data.uci import DATASETS, Dataset, MissingData, find_file, load_table, load_uci
from add_nbs.errors import DataError, UserError

TOY = b"1 2 3.25 9\n4 5 6.25 9\n7 8 9.25 9\n\n"  # two inputs, the target and an unused column


@pytest.fixture
def cached(monkeypatch, tmp_path):
    """Adds a table called "toy" and an empty cache, and gives the place of the table in that cache."""
    toy = Dataset("toy", "toy-folder", 3, 2, len(TOY), "made up", hashlib.sha256(TOY).hexdigest())
    monkeypatch.setitem(DATASETS, "toy", toy)
    monkeypatch.delenv("ADD_NBS_DATA", raising=False)
    monkeypatch.setattr(uci.platformdirs, "user_cache_path", lambda *_, **__: tmp_path / "cache")
    return tmp_path / "cache" / "uci" / "toy.txt"


@pytest.fixture
def server(cached, monkeypatch):
    """A local server in place of the download address, with downloads allowed."""
    state = SimpleNamespace(
        requests=[], status=200, body=TOY, length=None, silent=False, drops=0, midway=False
    )
    finished = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            if state.silent:
                finished.wait()
                return
            if (dropped := len(state.requests) <= state.drops) and not state.midway:
                return
            self.send_response(state.status)
            self.send_header("Content-Length", str(state.length or len(state.body)))
            self.end_headers()
            self.wfile.write(state.body[:10] if dropped else state.body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        thread = threading.Thread(target=http.serve_forever, args=(0.01,))
        thread.start()
        monkeypatch.setattr(uci, "BASE_URL", f"http://127.0.0.1:{http.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("ADD_NBS_OFFLINE")
        monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))
        yield state
        finished.set()
        http.shutdown()
        thread.join()


def test_a_table_is_downloaded_once_and_quietly(server, cached, capfd):
    assert find_file("toy") is None and not server.requests
    for _ in range(2):
        X, y = load_uci("toy")
        assert_array_equal(X, [[1, 2], [4, 5], [7, 8]])
        assert_array_equal(y, [3.25, 6.25, 9.25])
    assert server.requests == ["/toy-folder/data/data.txt"]
    assert find_file("toy") == cached and list(cached.parent.iterdir()) == [cached]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "reply, cause",
    [
        ({"status": 404}, "HTTP 404"),
        ({"status": 503}, "HTTP 503"),
        ({"body": TOY[:12]}, "truncated"),
        ({"body": TOY[:12], "length": len(TOY)}, "failed|truncated"),
        ({"body": b"<html>Please sign in to use this network</html>"}, "discarded"),
    ],
)
def test_a_bad_download_is_tried_three_times_and_leaves_nothing(server, cached, reply, cause):
    vars(server).update(reply)
    with pytest.raises(MissingData, match=rf"toy\.txt is missing.*({cause}).*ADD_NBS_DATA"):
        load_uci("toy")
    assert len(server.requests) == 3 and not list(cached.parent.glob("*"))


@pytest.mark.parametrize("midway", [False, True])
def test_a_dropped_connection_is_tried_again(server, cached, capfd, midway):
    server.drops, server.midway = 2, midway
    assert_array_equal(load_uci("toy")[1], [3.25, 6.25, 9.25])
    assert len(server.requests) == 3 and list(cached.parent.iterdir()) == [cached]
    assert capfd.readouterr() == ("", "") and not sys.modules["pooch"].get_logger().disabled


def test_a_silent_server_is_given_up(server, monkeypatch):
    server.silent = True
    monkeypatch.setattr(uci, "TIMEOUT", 0.05)
    with pytest.raises(MissingData, match="Timeout"):
        load_uci("toy")


def test_offline_means_no_request(server, monkeypatch):
    monkeypatch.setenv("ADD_NBS_OFFLINE", "1")
    with pytest.raises(MissingData, match=r"toy\.txt.*ADD_NBS_OFFLINE"):
        load_table("toy")
    assert not server.requests


def test_a_download_without_pooch_says_so(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "pooch", None)
    with pytest.raises(MissingData, match="pip install pooch"):
        load_uci("toy")


def test_a_cache_that_cannot_be_written(server, tmp_path):
    (tmp_path / "cache").write_text("a file in the way")
    with pytest.raises(MissingData, match="could not be saved"):
        load_uci("toy")


def test_a_named_folder_is_the_only_place_searched(server, cached, tmp_path, monkeypatch):
    cached.parent.mkdir(parents=True)
    cached.write_bytes(TOY)
    with pytest.raises(MissingData, match="typo is not a folder"):
        load_uci("toy", tmp_path / "typo")
    monkeypatch.setenv("ADD_NBS_DATA", str(tmp_path))
    with pytest.raises(MissingData, match=r"toy\.txt is missing\. Save"):
        load_uci("toy")
    assert find_file("toy") is None and not server.requests
    assert find_file("toy", str(cached.parent)) == cached
    monkeypatch.setenv("ADD_NBS_DATA", "")
    assert find_file("toy") == cached


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(
    "content, cause",
    [
        (b"", "truncated"),
        (TOY[:11], "truncated"),
        (TOY[:-4], "truncated"),
        (TOY.replace(b"6", b"7"), "altered"),
        (TOY.replace(b".25", b""), "altered"),
        (TOY + b"1 1 1 1\n", "altered"),
        (TOY.replace(b"\n", b"\r\n"), "line ends"),
        (TOY.replace(b"\n", b"\r"), "line ends"),
        (TOY.rstrip(), "line ends"),
    ],
)
def test_a_damaged_file_is_refused_and_left_alone(server, cached, named, content, cause):
    cached.parent.mkdir(parents=True)
    cached.write_bytes(content)
    cure = "Replace it" if named else "Delete it"
    with pytest.raises(DataError, match=rf"toy\.txt .*{cause}.*{cure}") as caught:
        load_uci("toy", cached.parent if named else None)
    assert not isinstance(caught.value, MissingData)
    assert cached.read_bytes() == content and not server.requests


@pytest.mark.parametrize("function", [find_file, load_uci, load_table])
def test_an_unknown_name_gets_the_list(function):
    with pytest.raises(UserError, match="'yatch'.*yacht, boston"):
        function("yatch")


def test_diabetes_needs_no_files(tmp_path):
    X, y = load_table("diabetes", tmp_path)
    assert (X.shape, y.shape, X.dtype, y.dtype) == ((442, 10), (442,), np.float64, np.float64)


def test_nine_tables_in_order_of_size():
    rows = [dataset.rows for dataset in DATASETS.values()]
    assert len(rows) == 9 and rows == sorted(rows)


def test_imports_are_light():
    code = "import sys, add_nbs.data.uci, add_nbs.data.metrics; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "pooch", "sklearn"} & set(loaded.split())


@pytest.mark.uci
@pytest.mark.parametrize("name", list(DATASETS))
def test_real_table(name):
    dataset, (X, y) = DATASETS[name], load_uci(name)
    assert (X.shape, y.shape) == ((dataset.rows, dataset.inputs), (dataset.rows,))
    assert X.dtype == y.dtype == np.float64 and find_file(name).stat().st_size == dataset.size
    split = standard_split(X, y, dataset.splits - 1)
    varies = split.x_train.any(axis=0)
    assert list(np.flatnonzero(~varies)) == ([8, 11] if name == "naval" else [])
    assert not split.x_test[:, ~varies].any()
    assert_allclose(split.x_train.std(axis=0), varies, atol=1e-9)


@pytest.mark.parametrize(
    "name, first",
    [
        ("yacht", [121, 115, 286, 216, 264]),
        ("boston", [431, 115, 470, 216, 264]),
        ("energy", [648, 166, 595, 719, 155]),
    ],
)
def test_published_test_rows(name, first):
    assert list(standard_splits(DATASETS[name].rows)[0][1][:5]) == first


@given(st.integers(6, 400))
def test_splits_follow_the_published_recipe(n):
    generator, splits = np.random.RandomState(1), standard_splits(n)
    assert len(splits) == 20
    for train, test in splits:
        assert_array_equal(np.r_[train, test], generator.choice(range(n), n, replace=False))
        assert len(train) == np.floor(0.9 * n + 0.5) < n


def test_only_rounding_counts_as_constant():
    steps = np.arange(100.0)
    rounding = np.where(steps % 2, 0.3, 0.1 + 0.2)
    X = np.column_stack([0 * steps, rounding, steps >= 90, 1e9 + 1e-3 * steps, 1e-30 * steps])
    split = Split.of(X, np.full(100, 0.998), np.arange(90), np.arange(90, 100))
    assert not split.x_train[:, :3].any() and not split.x_test[:, :3].any()
    assert_allclose(split.x_train[:, 3:].std(axis=0), 1)
    assert not split.y_train.any() and split.y_std == 1


TABLE, TARGET = np.arange(20.0).reshape(10, 2), np.arange(10.0)


@pytest.mark.parametrize(
    "function, arguments, message",
    [
        (standard_splits, (5,), "number of rows"),
        (standard_splits, (100, 0), "count"),
        (standard_split, (TABLE, TARGET, -1), "index"),
        (standard_split, (TABLE, TARGET[:, None], 0), "shape"),
        (standard_split, (TABLE, TARGET[1:], 0), "shape"),
        (standard_split, (np.where(TABLE == 7, np.nan, TABLE), TARGET, 0), "X .* row 3"),
        (Split.of, (TABLE, TARGET, [0, 1, 2], [2, 3]), "row 2 is in both"),
        (Split.of, (TABLE, TARGET, [0, 9], [-1]), "test must"),
        (Split.of, (TABLE, TARGET, [0, 1], [10]), "test must"),
        (Split.of, (TABLE, TARGET, [], [1]), "train must"),
        (Split.of, (TABLE, TARGET, TARGET < 5, TARGET >= 5), "train must"),
        (rmse, (TARGET[:, None], TARGET), "y must have shape"),
        (mae, (TARGET, TARGET[:, None]), "means must have shape"),
        (rmse, (TARGET, np.zeros((2, 3, 10))), "means must have shape"),
        (rmse, ([], []), "y must hold"),
        (rmse, (["a"], [1]), "y must be an array of numbers"),
        (scores, (TARGET, TABLE.T * np.nan, 1), "means must hold"),
        (scores, (TARGET, TABLE.T, np.ones(2)), "one per draw"),
        (scores, (TARGET, TARGET, np.ones((10, 1))), "one per draw"),
        (scores, (TARGET, np.eye(10), np.ones(10)), "one per draw"),
        (scores, (TARGET, TABLE.T, 0), "above zero"),
        (coverage, (TARGET, TABLE.T, 1, 90), "level"),
        (coverage, (TARGET, TABLE.T, 1, 0), "level"),
    ],
)
def test_bad_arguments_are_named(function, arguments, message):
    with pytest.raises(UserError, match=message):
        function(*arguments)


def test_the_log_likelihood_is_that_of_the_mixture():
    assert mixture_log_likelihood([0], [[0], [2]], 1) == pytest.approx(-1.485, abs=5e-4)


@pytest.mark.parametrize("shape", [(), (60,), (1, 60), (4, 1), (4, 60)])
def test_scores_against_a_loop_over_rows(shape):
    rng = np.random.default_rng(0)
    y, means, variances = rng.normal(0, 3, 60), rng.normal(0, 2, (4, 60)), rng.uniform(0.1, 2, shape)
    stds = np.sqrt(np.broadcast_to(variances, means.shape))

    def quantile(q, mean, std):
        return brentq(lambda t: norm.cdf(t, mean, std).mean() - q, -50, 50)

    rows = list(zip(y, means.T, stds.T, strict=True))
    expected = {
        "rmse": np.mean([(t - m.mean()) ** 2 for t, m, _ in rows]) ** 0.5,
        "mae": np.mean([abs(t - m.mean()) for t, m, _ in rows]),
        "ll": np.mean([np.log(norm.pdf(t, m, s).mean()) for t, m, s in rows]),
        "coverage90": np.mean([quantile(0.05, m, s) <= t <= quantile(0.95, m, s) for t, m, s in rows]),
    }
    result = scores(y, means, variances)
    assert result == pytest.approx(expected) and 0 < result["coverage90"] < 1
    assert all(type(value) is float for value in result.values())


def test_split_scores_are_in_the_targets_units():
    X, y = load_table("diabetes")
    split, rescaled = standard_split(X, y, 0), standard_split(X, 1000 * y + 1e9, 0)
    means = np.random.default_rng(0).normal(size=(5, len(split.y_test))).astype(np.float32)
    before, after = split_scores(split, means, 0.5), split_scores(rescaled, means, 0.5)
    changes = {"rmse": 1000 * before["rmse"], "mae": 1000 * before["mae"], "ll": before["ll"] - np.log(1000)}
    assert after == pytest.approx(before | changes, rel=1e-9)
