"""The estimators inside someone else's program: its arrays, settings, seeds, weights and tools. Fits are tiny."""

import io
import pickle
import sys
import threading
import tracemalloc
import warnings
from contextlib import contextmanager, nullcontext
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from sklearn.ensemble import AdaBoostClassifier
from sklearn.feature_selection import RFE, SelectFromModel, SequentialFeatureSelector

from add_nbs import BayesResNet, BNNClassifier, BNNRegressor, HorseshoeNet, load, nn
from add_nbs.errors import UserError
from add_nbs.estimator.fit import memory, variational_fit
from add_nbs.kernels.lanes import kernel
from add_nbs.tables.columns import DataWarning
from add_nbs.training import progress
from add_nbs.training.schedules import Schedule, TrainingSet
from add_nbs.training.train import train

pytestmark = pytest.mark.filterwarnings("ignore::add_nbs.DataWarning")
rng = np.random.default_rng(0)
X = rng.normal(size=(70, 3))
Y = X[:, 0] - X[:, 1] + 0.1 * rng.normal(size=70)
TRAINED = dict(
    inference="variational",
    depth=2,
    width=8,
    members=2,
    steps=300,
    learning_rate=0.02,
    noise="constant",
    random_state=0,
)
SAMPLED = dict(inference="sampled", depth=1, width=4, members=1, steps=400, noise="constant", random_state=0)
BOTH = pytest.mark.parametrize("settings", [TRAINED, SAMPLED], ids=["variational", "sampled"])
SHORT = TRAINED | dict(members=1, steps=8, prune=False)
KINDS = {
    "variational": (partial(BNNRegressor, **SHORT | dict(noise="input-dependent")), Y),
    "sampled": (partial(BNNRegressor, **SAMPLED), Y),
    "horseshoe": (partial(BNNRegressor, **SHORT, prior="regularized-horseshoe"), Y),
    "torch engine": (partial(BNNRegressor, **SHORT, engine="torch"), Y),
    "torch sampler": (partial(BNNRegressor, **SAMPLED | dict(steps=10), engine="torch"), Y),
    "counts": (partial(BNNRegressor, **SAMPLED, likelihood="count"), np.rint(abs(Y))),
    "variational classes": (partial(BNNClassifier, **SHORT | dict(members=2)), Y > 0),
    "sampled classes": (partial(BNNClassifier, **SAMPLED), Y > 0),
    "several targets": (partial(BNNRegressor, **SAMPLED), np.c_[Y, X[:, 2]]),
}


def answers(model, x):
    if model.task == "classification":
        return [model.predict_proba(x), model.predict(x), model.relevance_]
    dist = model.predict_dist(x)
    return [model.predict(x), dist.std, dist.sample(2), model.sample_functions(x, 2), model.relevance_]


@cache
def usual(kind):
    make, y = KINDS[kind]
    return answers(make().fit(X, y), X)


def read_only(a):
    (a := np.array(a)).flags.writeable = False
    return a


LAYOUTS = {
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "strided": lambda a: np.repeat(a, 2, 0)[::2],
    "fortran": np.asfortranarray,
    "read-only": read_only,
    "byte-swapped": lambda a: a.astype(a.dtype.newbyteorder()),
}


@pytest.mark.filterwarnings("error:.*not writable")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["variational", "horseshoe", "sampled classes", "several targets"])
def test_the_layout_of_an_array_changes_nothing(kind, layout):
    (make, y), lay = KINDS[kind], LAYOUTS[layout]
    model = make().fit(lay(X), lay(y), lay(np.ones(70)))
    assert_equal(answers(model, lay(X)), usual(kind))
    assert_equal(answers(model, lay(X)[:1]), answers(model, X[:1]))


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def default_device(device):
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)


HOSTS = {
    "float64": partial(default_dtype, torch.float64),
    "bfloat16": partial(default_dtype, torch.bfloat16),
    "another device": partial(default_device, "meta"),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": partial(torch.autocast, "cpu"),
    "numpy raises": partial(np.errstate, all="raise"),
}


def host_settings():
    made = torch.zeros(1)
    modes = torch.is_grad_enabled(), made.is_inference(), torch.is_autocast_enabled("cpu")
    return made.dtype, made.device, modes, np.geterr()


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("kind", KINDS)
def test_the_hosts_settings_change_nothing_and_are_kept(kind, host, tmp_path):
    make, y = KINDS[kind]
    with HOSTS[host]():
        before = host_settings()
        model = make().fit(X, y)
        found = answers(model, X), answers(load(model.save(tmp_path / "model")), X)
        module = model.to_torch()
        assert host_settings() == before
    assert_equal(found, (usual(kind), usual(kind)))
    module(x := torch.tensor(X, requires_grad=True)).square().sum().backward()
    assert x.grad.isfinite().all()


def test_the_hosts_other_threads_keep_their_default_type_during_a_fit(monkeypatch):
    seen = []

    def looking(*arguments, **options):
        (other := threading.Thread(target=lambda: seen.append(torch.zeros(1).dtype))).start()
        other.join()
        return train(*arguments, **options)

    monkeypatch.setattr(variational_fit, "train", looking)
    with default_dtype(torch.float64):
        BNNRegressor(**SHORT).fit(X, Y)
    assert set(seen) == {torch.float64}


NETWORKS = {
    "fused": (partial(BayesResNet, 3, 8, seed=0), "fused"),
    "torch": (partial(BayesResNet, 3, 8, seed=0), "torch"),
    "horseshoe": (partial(HorseshoeNet, 3, 8, seed=0), "torch"),
    "converted": (lambda: nn.Supervised(nn.bayesify(torch.nn.Linear(3, 1))), "auto"),
}


@pytest.mark.filterwarnings("error:.*not writable")
@pytest.mark.parametrize("network", NETWORKS)
def test_train_takes_any_layout_under_any_settings(network):
    (make, engine), schedule = NETWORKS[network], Schedule(3, learning_rate=0.01)
    start, x, y = pickle.dumps(make()), X.astype("f4"), Y.astype("f4")
    expected = train(pickle.loads(start), TrainingSet(x, y), schedule, engine=engine)
    cases = [(nullcontext, lay) for lay in LAYOUTS.values()] + [(host, np.array) for host in HOSTS.values()]
    for host, lay in cases:
        net = pickle.loads(start)
        with host():
            assert_array_equal(train(net, TrainingSet(lay(x), lay(y)), schedule, engine=engine), expected)
    for host in ("float64", "no_grad", "inference_mode"):  # in which the network is made, too
        with HOSTS[host]():
            net = make()
            before = [p.clone() for p in net.parameters()]
            train(net, TrainingSet(x, y), schedule, engine=engine)
            assert not all(map(torch.equal, before, net.parameters()))


def test_a_kernel_runs_where_it_cannot_be_cached():
    names = {"__name__": "add_nbs.errors"}
    exec("def twice(x): return 2 * x", names)  # numba finds no folder for it, as in a read-only installation
    assert kernel(names["twice"])(2) == 4


@pytest.fixture
def own_global_stream():
    before = np.random.get_state()
    yield
    np.random.set_state(before)


@pytest.mark.parametrize("seed", [np.random.default_rng, np.random.RandomState, np.random.seed, np.int64])
@pytest.mark.parametrize("kind", ["variational", "sampled classes", "several targets"])
def test_a_seed_of_any_kind_repeats_a_fit_and_its_draws(kind, seed, tmp_path, own_global_stream):
    make, y = KINDS[kind]
    first, again, other = (make(random_state=seed(n)).fit(X, y) for n in (1, 1, 2))
    assert_equal(answers(load(first.save(tmp_path / "model")), X), answers(again, X))
    assert not np.array_equal(answers(first, X)[0], answers(other, X)[0])
    if first.task == "regression":
        for draw in (partial(first.sample_functions, X), first.predict_dist(X).sample):
            assert_array_equal(draw(3, seed(1)), draw(3, seed(1)))
            assert not np.array_equal(draw(3, seed(1)), draw(3, seed(2)))


@pytest.mark.parametrize("stream", [None, np.random.default_rng(0), np.random.RandomState(0)])
def test_a_stream_moves_on(stream, own_global_stream):
    model = BNNRegressor(**SHORT | dict(random_state=stream))
    assert not np.array_equal(model.fit(X, Y).predict(X), model.fit(X, Y).predict(X))


@pytest.mark.parametrize("seed", [-1, 2**32, 0.5, "1", torch.Generator()])
def test_a_bad_seed_is_named(seed):
    with pytest.raises(UserError, match="random_state must be"):
        BNNRegressor(**SHORT | dict(random_state=seed)).fit(X, Y)


GAPS = pd.DataFrame(X, columns=["a", "b", "c"]).mask(np.arange(210).reshape(70, 3) % 31 == 0)


@pytest.mark.parametrize(
    "selector",
    [
        partial(SelectFromModel, threshold=0.2),
        partial(RFE, n_features_to_select=2),
        partial(SequentialFeatureSelector, n_features_to_select=2, cv=2, direction="backward"),
    ],
)
@pytest.mark.parametrize("kind, y", [(BNNRegressor, Y), (BNNClassifier, Y > 0)], ids=["numbers", "classes"])
def test_selectors_take_a_frame_with_gaps(selector, kind, y):
    fitted = selector(kind(**SAMPLED)).fit(GAPS, y)
    assert list(fitted.get_feature_names_out()) == ["a", "b"] and fitted.transform(GAPS).shape == (70, 2)


@pytest.mark.parametrize("kind", ["variational", "sampled classes", "several targets"])
def test_an_array_with_gaps_is_read_like_its_frame(kind, tmp_path):
    (make, y), x = KINDS[kind], GAPS.to_numpy()
    with pytest.warns(DataWarning, match="'x0'.*missing"):
        model = load(make().fit(x, y).save(tmp_path / "model"))
    assert_equal(answers(model, x), answers(make().fit(GAPS, y), GAPS))
    assert_equal(answers(model, GAPS), answers(model, x))
    complete = make().fit(X, y)
    with pytest.warns(DataWarning, match="'x0'.*3 missing cells.*mean"):
        assert_allclose(complete.predict(x), complete.predict(np.where(np.isnan(x), X.mean(0), x)), atol=1e-5)
    for each in (model, complete):
        with pytest.raises(UserError, match="inf"):
            each.predict([[np.nan, np.inf, 0]])


@pytest.mark.parametrize("kind", ["variational", "sampled", "several targets"])
def test_the_account_of_a_fit_outlives_new_arguments(kind, tmp_path):
    make, y = KINDS[kind]
    model = make(noise=0.1).fit(X, y)
    before = model.summary(), model.describe(), answers(model, X)
    model.set_params(prior="horseshoe", noise="auto", prune=False, inference="auto", likelihood="count")
    for each in (model, load(model.save(tmp_path / "model")), pickle.loads(pickle.dumps(model))):
        assert_equal((each.summary(), each.describe(), answers(each, X)), before)


@pytest.mark.parametrize("kind", ["variational", "sampled", "variational classes", "several targets"])
def test_relative_weights_have_no_scale(kind):
    (make, y), weights = KINDS[kind], np.random.default_rng(0).random(70) * (np.arange(70) > 3)
    assert_equal(answers(make().fit(X, y, np.full(70, 1 / 70)), X), usual(kind))
    first, *others = (answers(make().fit(X, y, scale * weights), X) for scale in (1e-9, 1e3, 1e30))
    assert_equal(others, [first, first])


@BOTH
def test_whole_weights_on_measured_rows_are_no_more_evidence(settings):
    once, often = (BNNRegressor(**settings).fit(X, Y, w) for w in (1, 10**6))
    assert_equal(often.predict_interval(X), once.predict_interval(X))


@BOTH
def test_boosting_learns(settings):
    assert (
        AdaBoostClassifier(BNNClassifier(**settings), n_estimators=3, random_state=0)
        .fit(X, Y > 0)
        .score(X, Y > 0)
        > 0.9
    )


@BOTH
@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_inverse_variances_give_intervals_for_a_typical_row(settings, unit):
    rng = np.random.default_rng(0)
    x, sd = rng.normal(size=(2400, 2)), unit * np.exp(rng.uniform(-3, 0, 2400))
    y = unit * x[:, 0] + sd * rng.normal(size=2400)
    model = BNNRegressor(**settings | dict(steps=2000), likelihood="gaussian").fit(
        x[:400], y[:400], sd[:400] ** -2
    )
    lower, upper = model.predict_interval(x[400:])
    assert 0.85 < np.mean((lower < y[400:]) & (y[400:] < upper)) < 0.95


class Terminal(io.StringIO):
    def isatty(self):
        return True


@BOTH
def test_a_log_file_gets_lines_and_a_terminal_a_bar(settings, monkeypatch):
    said = []
    monkeypatch.setattr(progress._Lines, "SECONDS", 1e9)
    for stream, verbose in [(io.StringIO(), True), (Terminal(), True), (Terminal(), False), (None, True)]:
        monkeypatch.setattr(sys, "stderr", stream)
        BNNRegressor(**settings, verbose=verbose).fit(X, Y)
        said.append(stream and stream.getvalue())
    assert said[0] in ("training: 0%\n", "sampling: 0 steps so far\n") and "\r" in said[1] and said[2] == ""


@pytest.mark.parametrize("settings", [TRAINED, SAMPLED, TRAINED | dict(prior="horseshoe")])
def test_a_network_too_large_for_the_memory_is_refused_at_once(settings, monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: 1e9)
    with pytest.raises(UserError, match=r"width 100,000 .* GB, and the limit here is 1.0 GB"):
        BNNRegressor(**settings | dict(width=100_000, depth=2)).check_arguments()
    wide = BNNClassifier(**settings | dict(width=12_000, depth=1))
    wide.check_arguments()
    with pytest.raises(MemoryError, match="on 3,000 inputs"):
        wide.fit(np.tile(X, 1000), Y > 0)


def towns(n_rows):
    rng = np.random.default_rng(0)
    codes = rng.permutation(np.arange(n_rows) % 50)
    return pd.DataFrame(
        {"town": [f"town {chr(0x4E00 + code)}" for code in codes], "area": rng.normal(size=n_rows)}
    )


@pytest.mark.parametrize("kind", ["variational", "sampled classes", "several targets"])
def test_new_and_missing_cells_are_each_reported_once(kind):
    (make, y), new = KINDS[kind], towns(200)
    model = make().fit(towns(700), np.resize(y, (700, *y.shape[1:])))
    new.loc[[3, 150, 199], "town"], new.loc[[70, 71], "area"] = "nowhere", np.nan
    assert all(np.isfinite(answer).all() for answer in answers(model, new))
    with warnings.catch_warnings(record=True, action="always") as said:
        model.predict(new)
    (warning,) = said
    assert [(part.topic, part.cells) for part in warning.message.parts] == [
        (("town", "unseen"), 3),
        (("area", "missing"), 2),
    ]


def test_a_prediction_never_holds_a_column_for_each_category():
    model, new = BNNRegressor(**SHORT).fit(towns(700), np.resize(Y, 700)), towns(120_000)
    model.predict(new[:1])
    tracemalloc.start()
    try:
        model.predict(new, return_std=True)
        assert tracemalloc.get_traced_memory()[1] < len(new) * 50 * 8 / 2
    finally:
        tracemalloc.stop()
