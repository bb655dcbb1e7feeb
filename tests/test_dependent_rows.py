"""Groups, copies, weights and drift: intervals hold where the model is going to be used."""

import json
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from add_nbs import BNNClassifier, BNNRegressor, DataWarning, load
from add_nbs.cli import main
from add_nbs.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore::add_nbs.tables.columns.DataWarning")


def short(kind=BNNRegressor, **options):
    return kind(**dict(steps=6000, prune=False, random_state=0) | options)


def coverage(model, X, y, level=0.9, **options):
    lower, upper = model.predict_interval(X, level, **options)
    return np.mean((lower <= y) & (y <= upper))


def sites(seed=0):
    """600 rows to train on, 600 more from the same 40 sites, and 1,000 from new ones."""
    rng = np.random.default_rng(seed)
    site = np.r_[np.arange(1200) % 40, np.arange(40, 1040)]
    effects = rng.normal(size=1040)
    effects[:40] = (effects[:40] - effects[:40].mean()) / effects[:40].std()
    X = pd.DataFrame({"x": rng.normal(size=2200), "altitude": rng.normal(size=1040)[site]})
    return X, 2 * X["x"] + 3 * effects[site] + rng.normal(size=2200), pd.Series(site).map("site {}".format)


@pytest.mark.parametrize("as_column", [False, True])
def test_intervals_hold_at_known_sites_and_at_new_ones(as_column, tmp_path):
    X, y, site = sites()
    X, given = (X.assign(site=site), lambda _: {}) if as_column else (X, lambda at: {"groups": site[at]})
    train, known, new = slice(600), slice(600, 1200), slice(1200, None)
    model = short(prune=True).fit(X[train], y[train], **given(train))
    model = load(model.save(tmp_path / "model"))
    assert 0.85 < coverage(model, X[known], y[known], **given(known)) < 0.95
    assert 0.83 < coverage(model, X[new], y[new], **given(new)) < 0.97
    assert model.predict_dist(X[known], **given(known)).std.mean() < 1.3
    mean, std = model.predict(X[new], return_std=True)
    assert_array_equal(mean, model.predict(X[new], **given(new)))
    if as_column:
        assert_array_equal(mean, model.predict(X[new].assign(site=None)))
    else:
        assert_array_equal(*(model.predict(X[known], groups=g[known]) for g in (site, site.str.upper())))
    assert np.mean(abs(model.compact().predict(X[new]) - mean)) < 0.7
    session = onnxruntime.InferenceSession(model.to_onnx(tmp_path / "model.onnx"))
    assert_allclose(session.run(None, {"x": model.encoder_.transform(X[new])}), [mean, std], atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"inference": "variational", "members": 1}])
def test_groups_reach_classes_and_several_targets(options):
    X, y, site = (part[:1200] for part in sites())
    classifier = short(BNNClassifier, steps=3000, **options).fit(X[:600], y[:600] > 0, groups=site[:600])
    right = [np.mean(classifier.predict(X[600:], groups) == (y[600:] > 0)) for groups in (site[600:], None)]
    assert right[0] > 0.82 > right[1]
    both = short(steps=2000, **options).fit(X[:600], np.c_[y, -y][:600], groups=site[:600])
    assert (np.std(both.predict(X[600:], groups=site[600:]) - np.c_[y, -y][600:], axis=0) < 1.5).all()


def test_bad_groups_are_refused():
    X, y, site = (part[:80] for part in sites())
    for groups, message in [
        (site[:5], "each of the 80"),
        (site.mask(site.index == 7), "row 7"),
        ([1] * 80, "one label"),
        (range(80), "No two rows"),
    ]:
        with pytest.raises(UserError, match=message):
            short().fit(X, y, groups=groups)
    with pytest.raises(UserError, match="fitted without groups"):
        short(steps=100).fit(X, y).predict(X, groups=site)


def test_copies_and_their_weights_give_the_model_of_the_original_rows():
    X, y, _ = (part[:60] for part in sites())
    expected, rows = short(steps=500).fit(X, y).predict_interval(X), np.tile(np.arange(60), 4)
    with pytest.warns(DataWarning, match="180 rows repeat"):
        assert_array_equal(short(steps=500).fit(X.iloc[rows], y[rows]).predict_interval(X), expected)
    assert_array_equal(short(steps=500).fit(X, y, np.full(60, 4)).predict_interval(X), expected)


def test_real_repeats_are_evidence():
    rng, doses, doubts = np.random.default_rng(0), np.linspace(-2, 2, 8)[:, None], []
    for n in (5, 100):
        x = doses.repeat(n, 0)
        model = short(BNNClassifier).fit(x, rng.random(len(x)) < expit(x[:, 0]))
        doubts.append(model.sample_functions(doses, 64)[..., 1].std(0).mean())
    assert (
        doubts[1] < doubts[0] / 2 and abs(model.predict_proba(doses)[:, 1] - expit(doses[:, 0])).max() < 0.1
    )


def test_class_weights_move_the_boundary_as_in_logistic_regression():
    rng = np.random.default_rng(3)
    X = rng.normal(size=(20_000, 5))
    y = rng.random(20_000) < expit(1.5 * X[:, 0] - X[:, 1] - 4)
    weights, positives = np.where(y[:1200], 20, 1), X[1200:][y[1200:]]
    ours, theirs = (
        model.fit(X[:1200], y[:1200], weights).predict(positives).mean()
        for model in (short(BNNClassifier), LogisticRegression())
    )
    assert theirs > 0.6 and abs(ours - theirs) < 0.12


@pytest.mark.parametrize("likelihood", ["auto", "gaussian", "student-t", "log-normal"])
def test_calibration_mends_a_drift_at_every_level_and_is_kept(likelihood, tmp_path):
    rng = np.random.default_rng(0)
    X, late = rng.normal(size=(2800, 2)), np.arange(2800) >= 400
    y = 30 + 2 * X[:, 0] + np.where(late, 3 + 2 * rng.exponential(size=2800), rng.normal(size=2800))
    model = short(likelihood=likelihood, steps=2000, prune=True).fit(X[:400], y[:400])
    assert coverage(model, X[800:], y[800:]) < 0.1
    assert model.calibrate(X[400:430], y[400:430] + 9).calibrate(X[400:800], y[400:800]) is model
    for level in (0.5, 0.9):
        assert abs(coverage(model, X[800:], y[800:], level) - level) < 0.06
    assert abs(coverage(model, X[800:], model.predict_dist(X[800:]).sample()[0]) - 0.9) < 0.03
    for each in (model, model.compact()):
        assert abs(np.mean(y[800:] - each.predict(X[800:]))) < 0.4
    for again in (load(model.save(tmp_path / "model")), pickle.loads(pickle.dumps(model))):
        assert_array_equal(again.predict_interval(X[:9]), model.predict_interval(X[:9]))
    assert (
        "calibrated" in model.summary()
        and "calibrated" not in model.set_params(steps=100).fit(X, y).summary()
    )


def test_calibration_keeps_a_grid_and_its_bound_for_several_targets():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 1))
    y = rng.poisson(np.exp(X / 2) * np.where(np.arange(2000) < 300, 1, 2.5)[:, None], (2000, 2))
    model = short(steps=2000).fit(X[:300], y[:300]).calibrate(X[300:600], y[300:600])
    draws = model.predict_dist(X[600:]).sample(2)
    assert draws.min() == 0 and not (draws % 1).any() and 0.88 < coverage(model, X[600:], y[600:]) < 0.97


def test_calibration_follows_a_change_in_the_classes_and_refuses_what_it_must():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 2))
    truth = expit(X[:, 0] + 2 * (np.arange(1500) >= 500))
    y = np.where(rng.random(1500) < truth, "yes", "no")
    model = short(BNNClassifier, steps=2000, prune=True).fit(X[:500], y[:500]).calibrate(X[500:], y[500:])
    for each in (model, model.compact()):
        assert abs(each.predict_proba(X[500:])[:, 1] - truth[500:]).mean() < 0.04
    with pytest.raises(UserError, match="at least 19 rows, and got 18"):
        model.calibrate(X[:18], y[:18])
    with pytest.raises(UserError, match="'maybe'"):
        model.calibrate(X[:30], ["maybe"] * 30)


@pytest.mark.parametrize("name", ["variational-gaussian", "sampled-gaussian"])
def test_an_old_model_can_be_calibrated_and_saved(name, tmp_path):
    path = Path(__file__).parent / "format-3" / f"{name}.json"
    model, rows = load(path.with_suffix(".safetensors")), pd.DataFrame(json.loads(path.read_text())["rows"])
    X = rows.sample(300, replace=True, random_state=0)
    dist = model.predict_dist(X)
    y = dist.sample()[0] + 4 * dist.std.mean()
    assert 0.87 < coverage(load(model.calibrate(X, y).save(tmp_path / "model")), X, y) < 0.93


def test_predict_warns_far_outside_the_training_range():
    X, y, _ = (part[:80] for part in sites())
    model = short(steps=300).fit(X, y)
    with pytest.warns(DataWarning, match="'x'.*far outside.*1 such cell .first in row 11"):
        model.predict(X[10:13].assign(x=[0, 50, 0]))


@pytest.fixture
def fit(tmp_path, capsys):
    def run(table, flags):
        table.to_csv(tmp_path / "t.csv", index=False)
        words = f"fit {tmp_path}/t.csv --target y --out {tmp_path}/m --steps 3000 --jobs 1 --json {flags}"
        return json.loads(capsys.readouterr().out) if main(words.split()) == 0 else capsys.readouterr().err

    return run


def test_the_command_holds_out_whole_groups_and_predicts_with_them(fit, tmp_path):
    X, y, site = (part[:600] for part in sites())
    scores = fit(table := X.assign(site=site, y=y), "--group Site")["held_out"]
    assert scores["rows"] == 120 and scores["rmse"] > 2
    for rows, least, most in [(table, 0.8, 1.4), (table.drop(columns="site"), 2.5, 4.5)]:
        rows.to_csv(tmp_path / "new.csv", index=False)
        assert main(f"predict {tmp_path}/m {tmp_path}/new.csv --out {tmp_path}/out.csv".split()) == 0
        assert least < pd.read_csv(tmp_path / "out.csv")["std"].mean() < most
    assert "cannot name the target" in fit(table, "--group y") and "holds neither" in fit(
        table, "--time site"
    )


def test_the_command_scores_on_the_latest_rows_and_calibrates_to_them(fit, tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=700), "x": rng.normal(size=700)})
    table["y"] = table["x"] + table.index / 100 + rng.normal(size=700) * np.where(table.index < 400, 0.3, 1.2)
    past, future = table[:500].sample(frac=1, random_state=0), table[500:]
    found = fit(past, "")
    assert (
        found["latest"]["rows"] == 100
        and found["latest"]["coverage90"] < found["held_out"]["coverage90"] - 0.1
    )
    timed = fit(past, "--time day")
    assert timed["held_out"] == found["latest"] and timed["calibrated"] and timed["rows"] == 500
    assert 0.85 < coverage(load(tmp_path / "m"), future[:100], future["y"][:100]) < 0.99


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
def test_a_terminated_command_leaves_no_half_written_file(tmp_path):
    code = """
import os, pathlib, signal
from add_nbs import cli, files
def write(args):
    with files.open_atomically(pathlib.Path("out.csv")):
        os.kill(os.getpid(), signal.SIGTERM)
cli._summary = write
cli.main(["summary", "m"])
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 128 + signal.SIGTERM
    assert not [*tmp_path.iterdir()]


def test_a_group_with_no_weight_is_a_new_group():
    rng, groups = np.random.default_rng(0), np.arange(120) % 6
    x = rng.normal(size=(120, 1))
    model = short(steps=500).fit(x, x[:, 0] + groups, groups=groups, sample_weight=groups > 0)
    assert_array_equal(model.predict_interval(x, groups=0 * groups), model.predict_interval(x))
    assert not np.allclose(model.predict(x, groups=0 * groups + 1), model.predict(x))
