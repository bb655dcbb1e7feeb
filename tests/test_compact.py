"""The compact network: its size, its contract, and the pictures that come with it."""

import json
import pickle
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from add_nbs import BNNClassifier, BNNRegressor, load
from add_nbs.cli import main
from add_nbs.compact import search
from add_nbs.errors import UserError
from add_nbs.style import render
from add_nbs.tables.columns import DataWarning

rng = np.random.default_rng(0)
X = pd.DataFrame(rng.uniform(-1, 1, (1500, 4)), columns=["a", "cost in $ or $^", "c", "d"])
X["shop"] = rng.choice(["north", "south", "east"], len(X))
Y = pd.DataFrame({"kink": 3 * X["a"].clip(0) + (X["shop"] == "east"), "line": X.iloc[:, 1] - X["c"]})
Y += 0.2 * rng.normal(size=Y.shape)
LABELS = pd.Series(np.select([Y["kink"] > 1.5, Y["line"] > 0], ["high", "$up$"], "down"))
OLD, NEW = slice(500), slice(500, None)


def fitted(y, kind=BNNRegressor, **options):
    return kind(**dict(steps=6000, members=2, random_state=0) | options).fit(X[OLD], y[OLD])


@pytest.fixture(scope="module")
def models():
    return {"one": fitted(Y["kink"]), "several": fitted(Y), "classes": fitted(LABELS, BNNClassifier)}


def answer(model, rows):
    return model.predict_proba(rows) if hasattr(model, "classes_") else model.predict(rows)


def test_it_has_the_inputs_and_units_of_the_truth_and_the_models_error(models):
    model, small = models["several"], models["several"].compact()
    assert small.inputs_ == [*X.columns.drop("d")] and small.within_tolerance_ == [True, True]
    assert model.depth_ == small.depth_ == [1, 0] and model.widths_ == small.widths_
    assert small.widths_[0][0] <= 3
    ours, theirs = ((each.predict(X[NEW]) - Y[NEW]).std() for each in (small, model))
    assert (ours < 1.06 * theirs).all()
    assert "a linear model, on 2 columns, with 3 weights" in model.summary()


@pytest.mark.parametrize("name", ["one", "several", "classes"])
def test_torch_onnx_files_and_pickles_all_give_the_same_network(models, name, tmp_path):
    model, small = models[name], models[name].compact()
    expected, x = answer(small, X[NEW]), model.encoder_.transform(X[NEW])
    assert expected.shape == answer(model, X[NEW]).shape
    assert np.mean(abs(expected - answer(model, X[NEW]))) < 0.06
    module, path = small.to_torch(), small.to_onnx(tmp_path / "small.onnx")
    assert sum(
        p.numel() for p in module.parameters()
    ) == small.n_parameters_ and path.stat().st_size < 6000 * np.size(small.depth_)
    assert_allclose(module(torch.tensor(x)), expected)
    assert_allclose(onnxruntime.InferenceSession(path).run(None, {"x": x})[0], expected, atol=1e-9)
    for again in (
        load(model.save(tmp_path / "model.safetensors")).compact(),
        pickle.loads(pickle.dumps(small)),
    ):
        assert_array_equal(answer(again, X[NEW][X.columns[::-1]]), expected)
    assert len(pickle.dumps(small)) < 40_000 and json.dumps(model.describe())


@pytest.mark.parametrize("name", ["one", "several", "classes"])
def test_the_pictures_draw_names_as_text(models, name, tmp_path):
    effects, units = models[name].plot_effects(X), models[name].compact().plot()
    assert {"a", "shop"} <= {ax.get_xlabel() for ax in effects.axes}
    drawn = {text.get_text() for text in units.axes[0].texts}
    assert "shop=east" in drawn or {"shop=north", "shop=south"} <= drawn  # which say the same
    assert render(effects, dpi=20) and render(units, dpi=20)
    y = {"one": Y["kink"], "several": Y, "classes": LABELS}[name]
    assert "The compact network: " in models[name].report(tmp_path / "a.html", X[NEW], y[NEW]).read_text()


@pytest.mark.parametrize("kind", [BNNRegressor, BNNClassifier])
def test_pure_noise_gives_a_network_with_no_inputs(kind, tmp_path):
    y = np.random.default_rng(1).normal(5, 1, len(X))
    with pytest.warns(DataWarning):
        model = fitted(y if kind is BNNRegressor else y > 5.5, kind)
    small, x = model.compact(), model.encoder_.transform(X)
    assert small.inputs_ == [] == model.widths_ and "has no inputs" in model.summary()
    assert_allclose(answer(small, X) - (5 if kind is BNNRegressor else np.array([0.69, 0.31])), 0, atol=0.1)
    session = onnxruntime.InferenceSession(small.to_onnx(tmp_path / "small.onnx"))
    assert_allclose(session.run(None, {"x": x})[0], answer(small, X))
    assert render(small.plot(), dpi=20)


def test_a_smaller_tolerance_gives_a_nearer_and_larger_network(models):
    loose, tight = (models["one"].compact(X[OLD], tolerance) for tolerance in (0.5, 0.005))
    gaps = [np.std(each.predict(X[NEW]) - models["one"].predict(X[NEW])) for each in (loose, tight)]
    assert gaps[1] < gaps[0] and tight.n_parameters_ > loose.n_parameters_
    error = np.sqrt(np.mean(models["one"].predict_dist(X[NEW]).std ** 2))
    assert_allclose(np.hypot(1, gaps[1] / error) - 1, tight.distance_, rtol=0.5)


def test_no_size_is_claimed_when_no_network_is_near_enough(monkeypatch):
    monkeypatch.setattr(search, "STARTS", search.STARTS[:1])
    model = fitted(Y["kink"])
    assert not model.compact().within_tolerance_ and model.compact().distance_ > 0.5
    assert "no size is claimed" in model.summary() and "linear" not in model.summary()


def test_bad_requests_name_their_cure(models):
    skipped = fitted(Y["line"], prune=False, steps=1000)
    assert skipped.widths_ == [16] * 4 and skipped.compact(X).inputs_ == [X.columns[1], "c"]
    for call, message in [
        (skipped.compact, "holds no compact network"),
        (lambda: models["one"].compact(tolerance=0.01), r"compact\(X\)"),
        (lambda: models["one"].compact(X, tolerance=0), "tolerance"),
        (lambda: models["one"].compact(X[:3]), "at least 10 rows"),
        (lambda: models["one"].compact().predict_proba(X), "no probabilities"),
    ]:
        with pytest.raises(UserError, match=message):
            call()


def test_it_keeps_within_the_bounds():
    small = fitted(Y["line"] + 3, bounds=(0, 6)).compact()
    assert small.depth_ == 0 and small.predict(X[:2].assign(c=[50.0, -50.0])).tolist() == [0, 6]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_an_old_model_keeps_its_size_and_can_be_compacted(version):
    model = load(min((Path(__file__).parent / f"format-{version}").glob("*.safetensors")))
    before = model.widths_
    x = pd.DataFrame(
        {
            rule.name: rng.choice(rule.categories, 300)
            if rule.categories
            else rng.normal(size=300) + sum(rule.fill)
            for rule in model.encoder_.rules
        }
    )
    for name in (rule.name for rule in model.encoder_.rules if rule.kind in ("date", "boolean")):
        x[name] = pd.to_datetime(x[name], unit="D") if model.encoder_.kinds[name] == "date" else x[name] > 0.5
    small = model.compact(x)
    assert np.std(answer(small, x) - answer(model, x)) < 0.3 * np.std(answer(model, x))
    assert model.widths_ == before and "The size that was stored" in model.summary()


def test_the_command_reports_and_writes_it(tmp_path, capsys):
    X.assign(y=Y["line"])[OLD].to_csv(tmp_path / "t.csv", index=False)
    fit = f"fit {tmp_path}/t.csv --target y --out {tmp_path}/m.safetensors --steps 2000 --members 2 --compact"
    assert main([*fit.split(), str(tmp_path / "t.csv")]) == 1 and "overwrite" in capsys.readouterr().err
    assert main([*fit.split(), str(tmp_path / "s.onnx")]) == 0
    assert "The compact network: a linear model" in capsys.readouterr().out
    model = load(tmp_path / "m.safetensors")
    [mean] = onnxruntime.InferenceSession(tmp_path / "s.onnx").run(None, {"x": model.encoder_.transform(X)})
    assert_allclose(mean, model.compact().predict(X))
