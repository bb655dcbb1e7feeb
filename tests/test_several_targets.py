"""Several targets in one regressor and one command, and what `add-nbs fit` says of a useless model."""

import html
import io
import json
import pickle
import re
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from engine_checks import SINGLE
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import log_loss, r2_score

from add_nbs import BNNClassifier, BNNRegressor, load
from add_nbs.cli import main
from add_nbs.commands.held_out import held_out_rows, score
from add_nbs.errors import UserError
from add_nbs.estimator import estimators
from add_nbs.estimator.fit import target_fit
from add_nbs.estimator.io import report
from add_nbs.tables.columns import DataWarning

TINY = dict(depth=1, width=6, members=1, steps=300, learning_rate=0.03, noise="constant", random_state=0)
SAMPLED = TINY | dict(inference="sampled", learning_rate="auto", steps=200, prune=False)
FLAGS = ["--depth", 1, "--width", 6, "--members", 1, "--steps", 300, "--jobs", 1]
rng = np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(60, 3)), columns=["a", "b", "c"])
Y = pd.DataFrame({"cost": 1000 * X.a, "wear": X.b / 1000}) + rng.normal(0, [100, 1e-4], (60, 2))
TABLE = X.join(Y).assign(
    luck=rng.normal(size=60), grade=np.resize(["x", "y"], 60), stars=np.resize([1, 2, 3], 60)
)


@pytest.fixture(
    scope="module", params=[TINY | dict(inference="variational"), SAMPLED], ids=["variational", "sampled"]
)
def model(request):
    return BNNRegressor(**request.param).fit(X, Y)


def test_each_target_is_a_fit_of_its_own():
    weights = np.resize([0, 1, 2], 60)
    model = BNNRegressor(**TINY).fit(X, Y.to_numpy().tolist(), weights)
    alone = [clone(part).fit(X, Y[name], weights) for part, name in zip(model.estimators_, Y, strict=True)]
    assert_allclose(model.predict(X).T, [part.predict(X) for part in alone], rtol=1e-12)
    assert alone[0].random_state != alone[1].random_state
    assert model.target_names_ == ["y0", "y1"] and model.n_rows_ == 40
    assert_array_equal(clone(model).fit(X, Y, weights).predict(X), model.predict(X))


def test_every_prediction_has_a_last_axis_of_targets(model):
    dist, each = model.predict_dist(X), [part.predict_dist(X) for part in model.estimators_]
    for i, (name, one) in enumerate(zip(Y, each, strict=True)):
        for moment in ("mean", "std", "model_std", "noise_std"):
            assert_array_equal(getattr(dist, moment)[:, i], getattr(one, moment))
        assert_array_equal(dist.log_prob(Y[["wear", "cost"]])[:, i], one.log_prob(Y[name]))
        assert_array_equal(dist.cdf([5, 0])[:, i], one.cdf([5, 0][i]))
        assert_array_equal(dist.quantile([0.1, 0.5, 0.7])[..., i], one.quantile([0.1, 0.5, 0.7]))
        assert_array_equal(np.array(model.predict_interval(X, 0.5))[..., i], one.interval(0.5))
    assert_allclose(model.predict(X, return_std=True), [model.predict(X), dist.std])
    assert_allclose(
        (model.to_torch()(torch.tensor(X.to_numpy())).numpy() - model.predict(X)) / Y.std().to_numpy(),
        0,
        atol=SINGLE,
    )
    assert model.score(X, Y[["wear", "cost"]]) == r2_score(Y, model.predict(X)) > 0.8
    with pytest.raises(UserError, match=r"\(60, 2\); got shape \(60,\)"):
        dist.cdf(Y.cost)


def test_draws_are_repeatable_and_independent_between_targets(model):
    dist = model.predict_dist(X)
    z = ((dist.sample(50) - dist.mean) / dist.std).reshape(3000, 2)
    assert abs(np.corrcoef(z.T)[0, 1]) < 4 / 3000**0.5 and abs(z.std(0) - 1).max() < 0.1
    assert_array_equal(dist.sample(2), dist.sample(2))
    functions = model.sample_functions(X, 5)
    assert functions.shape == (5, 60, 2) and r2_score(Y, functions.mean(0)) > 0.7
    assert_allclose(model.sample_functions(X[7:9], 5), functions[:, 7:9], rtol=1e-6)


def test_findings_cover_every_target(model):
    assert model.relevance_.round().tolist() == [1, 1, 0] and model.relevance_.max() == 1
    for name in ("inference_", "depth_", "widths_", "rhat_", "ess_", "members_"):
        assert getattr(model, name) == [getattr(part, name) for part in model.estimators_]
    assert model.no_signal_ == ""
    found = json.loads(json.dumps(model.describe()))
    assert found["targets"] == ["cost", "wear"] and found["by_target"]["wear"]["relevance"]["b"] == 1
    assert re.findall("Regression of (\\w+)", model.summary()) == ["cost", "wear"]


def test_one_file_or_a_pickle_holds_the_whole_model(model, tmp_path):
    for other in (load(model.save(tmp_path / "model")), pickle.loads(pickle.dumps(model))):
        assert_array_equal(other.predict_interval(X[["c", "b", "a"]]), model.predict_interval(X))
        assert_array_equal(other.estimators_[1].predict(X[["c", "b", "a"]]), model.estimators_[1].predict(X))
        assert other.describe() == model.describe() and other.get_params() == model.get_params()
        assert vars(other).keys() == vars(model).keys()
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_warm_start_follows_the_names_and_a_refit_forgets(monkeypatch):
    model, carried, carry = BNNRegressor(**SAMPLED, warm_start=True).fit(X, Y), [], target_fit.carried_over
    cost, wear = (part.draws_ for part in model.estimators_)
    monkeypatch.setattr(
        target_fit, "carried_over", lambda old, *rest: carried.append(old) or carry(old, *rest)
    )
    assert model.fit(X, Y[["wear", "cost"]]).target_names_ == ["wear", "cost"]
    assert [old.likelihood for old in carried] == [wear.likelihood, cost.likelihood]
    carried.clear()
    assert model.fit(X, Y.cost).predict(X).shape == (60,) and model.inference_ == "sampled"
    assert not hasattr(model, "estimators_") and not hasattr(model, "target_names_") and carried == [None]


def test_a_warning_comes_once_and_names_its_target_if_it_has_one():
    gaps, wild = X.assign(c=X.c.mask(X.index == 4)), Y.assign(wear=Y.wear.mask(Y.index == 9, 50))
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = BNNRegressor(**TINY | {"steps": 20, "inference": "variational"}).fit(
            pd.concat([gaps, gaps[40:]]), pd.concat([wild, wild[40:]])
        )
        model.predict_interval(gaps)
    said = [str(warning.message) for warning in caught]
    assert [sum(words in text for text in said) for words in ("missing cell", "repeat an earlier row")] == [
        2,
        1,
    ]
    [far] = [warning.message for warning in caught if "Far from" in str(warning.message)]
    assert isinstance(far, DataWarning) and (line := re.search("^Target 'wear': .* row 9.*", str(far), re.M))
    assert {warning.filename for warning in caught if warning.message is far} == {__file__}
    assert line[0] in model.doubts_ and model.summary().count("often too narrow") == 1


def test_fits_in_two_threads_name_their_own_targets_and_leave_the_warnings_machinery_alone(monkeypatch):
    both, shown, fit_target = threading.Barrier(2, timeout=60), [], estimators.fit_target

    def in_step(*arguments):
        both.wait()
        shown.append(warnings.showwarning)
        return fit_target(*arguments)

    def fit(prefix):
        wild = Y.assign(wear=Y.wear.mask(Y.index == 9, 50)).add_prefix(prefix)
        BNNRegressor(**SAMPLED | {"steps": 20}).fit(X, wild)

    monkeypatch.setattr(estimators, "fit_target", in_step)
    with warnings.catch_warnings(record=True, action="always") as caught, ThreadPoolExecutor(2) as pool:
        list(pool.map(fit, ["my ", "your "]))
        assert set(shown) == {warnings.showwarning}
    lines = [line for warning in caught for line in str(warning.message).splitlines()]
    far = sorted(line.split(":")[0] for line in lines if "Far from" in line)
    assert far == ["Target 'my wear'", "Target 'your wear'"]


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (Y.astype("Float64").assign(wear=lambda y: y.wear.mask(y.index == 3)), "missing.* row 3.*'wear'"),
        (np.where(np.arange(120).reshape(60, 2) == 15, np.inf, 1), "inf in row 7.*'y1'"),
        (TABLE[["cost", "grade"]], "not a number in row 0.*'grade'.*BNNClassifier"),
        (Y[["cost", "cost"]], "named 'cost'"),
        (Y.T, r"\(rows, targets\)"),
        ([[1, 2]] * 59 + [[1]], "same number of targets"),
    ],
)
def test_a_bad_target_is_named_before_any_training(y, message, monkeypatch):
    monkeypatch.setattr(estimators, "fit_target", lambda *_: pytest.fail("training started"))
    with pytest.raises(UserError, match=message):
        BNNRegressor(**TINY).fit(X, y)


def test_a_fit_that_fails_names_its_target_and_leaves_no_model(monkeypatch):
    model = BNNRegressor(**TINY | {"steps": 20, "inference": "variational"}).fit(X, Y)
    fit_target = estimators.fit_target

    def fail_on_wear(*arguments):
        if (fit := fit_target(*arguments)).name == "wear":
            raise UserError("it went wrong")
        return fit

    monkeypatch.setattr(estimators, "fit_target", fail_on_wear)
    with pytest.raises(UserError, match="^Target 'wear': it went wrong"):
        model.fit(X, Y)
    with pytest.raises(NotFittedError):
        model.predict(X)
    with pytest.raises(UserError, match="^sample_weight"):
        model.fit(X, Y, [1, 2])


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(report, "render", lambda figure, dpi: b"")  # the pictures have tests of their own

    def run(*words, status=0):
        assert main([*map(str, words)]) == status, capsys.readouterr().err
        return capsys.readouterr()

    return run


@pytest.fixture
def fit(run):
    def fit(frame, targets, *words, status=0):
        frame.to_csv("table.csv", index=False)
        named = [word for target in targets for word in ("--target", target)]
        return run("fit", "table.csv", *named, "--out", "model", *FLAGS, *words, status=status)

    return fit


def first_paragraph(page):
    return html.unescape(re.search("<p.*?>(.*?)</p>", page, re.S)[1])


def test_the_commands_take_several_targets_and_say_first_which_is_useless(fit, run, tmp_path):
    luck = "=<i>luck</i>"
    frame = X.join(TABLE[["cost", "luck"]]).rename(columns={"luck": luck})
    frame.loc[5, "cost"] = np.nan
    out, err = fit(frame, ["COST", luck], "--report", "page.html", "--quiet")
    assert not err and out == run("summary", "model").out
    assert (
        out.startswith(f"The model predicts {luck!r} no better") and out.count("no better than always") == 1
    )
    assert "Dropped 1 row with a gap in 'cost' (first: row 7)" in out and out.count("for a linear model") == 2
    facts = json.loads(run("summary", "model", "--json").out)
    assert facts["alerts"] == out.split("\n")[:1] and list(facts["relevance"]) == ["a", "b", "c"]

    page = (tmp_path / "page.html").read_text("utf-8")
    assert first_paragraph(page) == facts["alerts"][0] and "<i>luck" not in page
    for name, section in zip(["cost", luck], page.split("<section")[1:], strict=True):
        assert f"<h2><bdi>{html.escape(name)}</bdi></h2>" in section
        assert f"<b>{facts['held_out'][name]['rmse']:.4g}</b>" in section

    answers, model = pd.read_csv(io.StringIO(run("predict", "model", "table.csv").out)), load("model")
    added = [f"{name}_{what}" for name in ("cost", f"'{luck}") for what in ("mean", "std", "lower", "upper")]
    assert list(answers.columns[5:]) == added
    expected = np.stack([*model.predict(X, return_std=True), *model.predict_interval(X)], -1)
    assert_allclose(answers[added], expected.reshape(60, 8))


@pytest.mark.parametrize(
    ("targets", "words", "message"),
    [
        ("cost grade", "", "'grade' holds 2 labels: fit it with a command of its own$"),
        ("cost grade", "--task regression", "'grade' holds 2 labels"),
        ("stars cost", "", "'stars' holds only the codes 1 to 3.*--task regression"),
        ("cost wear", "--task classification", "takes one --target"),
        ("cost wear cost", "", "'cost' more than once"),
        ("cost Cost", "", "'cost' more than once"),
        ("cost price", "", "missing column 'price'"),
        ("stars", "--task classification --likelihood count", "--likelihood is for regression"),
    ],
)
def test_a_mistake_in_the_targets_is_one_message(fit, monkeypatch, targets, words, message):
    monkeypatch.setattr(BNNRegressor, "fit", lambda *_: pytest.fail("training started"))
    out, err = fit(TABLE, targets.split(), *words.split(), status=1)
    assert not out and len(err.splitlines()) == 1 and re.search(message, err)


def test_likelihood_and_effort_reach_the_model_and_the_report(fit, tmp_path):
    fit(X.join(TABLE.stars), ["stars"], "--likelihood", "count", "--effort", "fast", "--report", "page.html")
    model = load("model")
    assert (model.task, model.likelihood_, model.effort) == ("regression", "count", "fast")
    assert "The likelihood is count." in (tmp_path / "page.html").read_text("utf-8")


def test_a_classifier_is_compared_with_the_shares_of_the_classes(fit):
    labels = pd.Series(np.where(X.a > 0.3, "high", "low"), dtype=object, name="level")
    held = held_out_rows(labels, "classification", 0)
    model = BNNClassifier(**TINY).fit(X[~held], labels[~held])
    scores, high = score(model, X, labels, held), np.mean(labels[~held] == "high")
    constant, own = [[high, 1 - high]] * held.sum(), model.predict_proba(X[held])
    gains = [
        log_loss([y], [p], labels=model.classes_) - log_loss([y], [q], labels=model.classes_)
        for y, p, q in zip(labels[held], constant, own, strict=True)
    ]
    assert_allclose(scores["gain"], np.mean(gains))
    assert_allclose(scores["gain_standard_error"], np.std(gains, ddof=1) / len(gains) ** 0.5)
    assert fit(X.join(labels), ["level"]).out.startswith("Read 60 rows")
    each_way = pd.concat([X.assign(grade="x"), X.assign(grade="y")])
    assert fit(each_way, ["grade"]).out.startswith("The model predicts 'grade' no better")


def test_without_a_score_the_fits_own_warning_comes_first(fit, monkeypatch, tmp_path):
    fit_target = estimators.fit_target
    monkeypatch.setattr(
        estimators, "fit_target", lambda *a: replace(fit_target(*a), no_signal="It found <nothing>.")
    )
    out = fit(X.join(Y)[:5], ["cost"], "--report", "page.html").out
    assert out.startswith("It found <nothing>.\n") and "no score" in out
    assert first_paragraph((tmp_path / "page.html").read_text("utf-8")) == "It found <nothing>."
    assert fit(X.join(Y)[:5], ["cost", "wear"]).out.startswith("Target 'cost': It found <nothing>.\n")
    assert fit(X.join(Y), ["cost"]).out.startswith("Read 60 rows")


def test_a_known_target_in_the_wrong_place_is_refused():
    x = np.random.default_rng(0).normal(size=(40, 2))
    model = BNNRegressor(**TINY, prune=False).fit(x, pd.DataFrame(x, columns=["u", "v"]))
    for use in (model.calibrate, model.score):
        with pytest.raises(UserError, match="Rename them"):
            use(x, pd.DataFrame(x[:, ::-1], columns=["v", "U"]))
