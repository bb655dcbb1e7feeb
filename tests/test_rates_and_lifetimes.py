"""Exposures, censored targets and class weights, through the estimators, their files and the command."""

import copy
import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import sklearn
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import cross_validate

from add_nbs import BNNClassifier, BNNRegressor, load
from add_nbs.cli import main
from add_nbs.errors import UserError
from add_nbs.estimator.inputs.follow_up import concordance
from add_nbs.estimator.predict.calibration import Calibration

rng = np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(4000, 3)), columns=list("abc"))
OLD, NEW = slice(2000), slice(2000, None)
RATE, YEARS = 0.2 * np.exp(0.7 * X["a"].to_numpy()), np.exp(rng.uniform(-4, 3, len(X)))
COUNTS = rng.poisson(RATE * YEARS)
LIFE = 5 * np.exp(0.8 * X["a"].to_numpy()) * rng.weibull(1.5, len(X))
END = rng.exponential(8.5, len(X))
TIMES, ALIVE = np.minimum(LIFE, END), END < LIFE


def short(kind=BNNRegressor, **options):
    return kind(**dict(effort="fast", prune=False, random_state=0) | options)


@pytest.fixture(scope="module")
def rates():
    return short(prune=True).fit(X[OLD], COUNTS[OLD], exposure=YEARS[OLD])


@pytest.fixture(scope="module")
def lifetimes():
    return short(effort="default").fit(X[OLD], TIMES[OLD], censored=ALIVE[OLD])


def test_an_exposure_gives_the_rate_and_means_in_proportion(rates):
    rate = rates.predict(X[NEW])
    assert np.median(abs(np.log(rate / RATE[NEW]))) < 0.1
    assert_allclose(rates.predict(X[NEW], exposure=1e4), 1e4 * rate)
    assert_allclose(rates.sample_functions(X[:5], 3, exposure=2.0), 2 * rates.sample_functions(X[:5], 3))
    dist = rates.predict_dist(X[NEW], exposure=YEARS[NEW])
    assert_allclose(dist.sample(200).mean(), dist.mean.mean(), rtol=0.02)
    assert np.mean((COUNTS[NEW] - dist.mean) ** 2 / dist.std**2) == pytest.approx(1, abs=0.25)
    lower, upper = dist.interval(0.9)
    assert np.mean((lower <= COUNTS[NEW]) & (upper >= COUNTS[NEW])) > 0.9
    assert rates.compact().predict(X[NEW], exposure=YEARS[NEW]).sum() == pytest.approx(
        COUNTS[NEW].sum(), rel=0.1
    )


def test_both_engines_sample_a_rate():
    few = dict(steps=600, members=1)
    for engine in ("fused", "torch"):
        model = short(engine=engine, **few).fit(X[:300], 1.0 * COUNTS[:300], exposure=YEARS[:300])
        assert model.predict(X[:300], exposure=YEARS[:300]).sum() == pytest.approx(
            COUNTS[:300].sum(), rel=0.25
        )


def test_a_rate_weighted_by_its_exposure_gives_right_totals():
    model = short().fit(X[OLD], (COUNTS / YEARS)[OLD], sample_weight=YEARS[OLD])
    assert model.predict(X[NEW]) @ YEARS[NEW] == pytest.approx(COUNTS[NEW].sum(), rel=0.1)
    assert model.score(X[NEW], (COUNTS / YEARS)[NEW], YEARS[NEW]) > 0


def test_the_exposure_is_saved_and_exported(rates, tmp_path):
    mean, std = load(rates.save(tmp_path / "model")).predict(X[:9], return_std=True, exposure=YEARS[:9])
    assert_array_equal(mean, rates.predict(X[:9], exposure=YEARS[:9]))
    x = X[:9].to_numpy()
    assert_allclose(rates.to_torch()(torch.tensor(x), torch.tensor(YEARS[:9])), mean, rtol=1e-4)
    session = onnxruntime.InferenceSession(rates.to_onnx(tmp_path / "model.onnx"))
    assert_allclose(session.run(None, {"x": x, "exposure": YEARS[:9]}), [mean, std], rtol=1e-4)
    assert_allclose(session.run(None, {"x": x})[0], rates.predict(X[:9]), rtol=1e-4)


def test_intervals_hold_the_true_lifetimes(lifetimes, tmp_path):
    assert 0.37 < ALIVE.mean() < 0.43
    model = load(lifetimes.save(tmp_path / "model"))
    lower, upper = model.predict_interval(X[NEW])
    assert 0.85 < np.mean((lower <= LIFE[NEW]) & (upper >= LIFE[NEW])) < 0.95
    best = concordance(TIMES[NEW], ALIVE[NEW], X["a"].to_numpy()[NEW])
    assert model.score(X[NEW], TIMES[NEW], censored=ALIVE[NEW]) > best - 0.005
    page = model.report(tmp_path / "report.html", X[NEW], TIMES[NEW], censored=ALIVE[NEW]).read_text()
    assert "concordance" in page and "root mean squared" not in page


def test_the_end_of_a_study_is_no_bound_on_a_lifetime():
    model = short(effort="default").fit(X[OLD], LIFE[OLD].clip(max=3), censored=LIFE[OLD] > 3)
    lower, upper = model.predict_interval(X[NEW])
    assert model.bounds_ == (0, None) and np.mean((lower <= LIFE[NEW]) & (upper >= LIFE[NEW])) > 0.85


def test_calibration_takes_the_same_follow_up(rates, lifetimes, tmp_path):
    model = load(rates.save(tmp_path / "model"))
    more = np.random.default_rng(1).poisson(2 * RATE * YEARS)[NEW]
    assert model.calibrate(X[NEW], more, exposure=YEARS[NEW]).predict(X).mean() == pytest.approx(
        2 * RATE.mean(), rel=0.1
    )
    model = load(lifetimes.save(tmp_path / "model")).calibrate(X[NEW], 2 * TIMES[NEW], censored=ALIVE[NEW])
    ratio = model.predict_dist(X[:200]).quantile(0.5) / lifetimes.predict_dist(X[:200]).quantile(0.5)
    assert np.median(ratio) == pytest.approx(2, rel=0.15)


@pytest.mark.parametrize(
    ("kind", "given", "message"),
    [
        (BNNRegressor, {"exposure": np.r_[0, np.ones(59)]}, "above 0, but it is 0 in row 0"),
        (BNNRegressor, {"exposure": -1}, "above 0"),
        (BNNRegressor, {"censored": [True, False]}, "each of the 60 rows"),
        (BNNRegressor, {"censored": np.arange(60)}, "true or false"),
        (BNNRegressor, {"censored": np.ones(60, bool)}, "Every target is censored"),
        (BNNRegressor, {"censored": ALIVE[:60], "exposure": 1}, "not both"),
        (BNNClassifier, {"censored": ALIVE[:60]}, "classifier cannot take censored"),
    ],
)
def test_mistakes_are_named(kind, given, message):
    with pytest.raises(ValueError, match=message):
        kind().fit(X[:60], np.arange(60) % 3, **given)


@pytest.mark.parametrize("asked", [{"likelihood": "mixture"}, {"noise": "input-dependent"}])
def test_an_exposure_never_overrules_an_argument(asked):
    counts, years = np.arange(60) % 3, np.linspace(0.3, 2.1, 60)
    model = BNNRegressor(steps=20, prune=False, random_state=0, **asked)
    with pytest.raises(ValueError, match="exposure needs the sampled count likelihood"):
        model.fit(X[:60], counts, exposure=years)
    assert model.fit(X[:60], counts / years, sample_weight=years).likelihood_ == "mixture"


def test_a_score_without_the_follow_up_is_refused_and_routing_gives_them(rates, lifetimes):
    for model, name in [(rates, "exposure"), (lifetimes, "censored")]:
        with pytest.raises(ValueError, match=f"give {name} for these rows too"):
            model.score(X[NEW], COUNTS[NEW])
    with pytest.raises(ValueError, match="fitted without an exposure"):
        lifetimes.predict(X[NEW], exposure=2)
    with sklearn.config_context(enable_metadata_routing=True):
        model = short().set_fit_request(censored=True).set_score_request(censored=True)
        found = cross_validate(model, X[:400], TIMES[:400], cv=2, params={"censored": ALIVE[:400]})
    assert found["test_score"].min() > 0.68


def test_class_weights_multiply_the_odds_and_are_saved(tmp_path):
    y = (COUNTS[OLD] > 3) * 1
    plain, weighted, balanced = (
        short(BNNClassifier, class_weight=w).fit(X[OLD], y) for w in (None, {1: 5}, "balanced")
    )
    odds = [np.divide(*m.sample_functions(X[:50])[0].T[::-1]) for m in (plain, weighted, balanced)]
    assert_allclose(odds[1] / odds[0], 5, rtol=1e-3)
    assert_allclose(odds[2] / odds[0], (1 - y.mean()) / y.mean(), rtol=1e-3)
    assert load(weighted.save(tmp_path / "model")).class_weight == {1: 5}
    page = plain.report(tmp_path / "report.html", X[NEW], (COUNTS[NEW] > 3) * 1).read_text()
    assert "AUC" in page and "Precision and recall" in page
    with pytest.raises(ValueError, match="class_weight is for BNNClassifier"):
        BNNRegressor(class_weight="balanced").fit(X, LIFE)


def test_the_command_takes_both(tmp_path, capsys):
    def run(*words):
        assert not main([*map(str, words), "--quiet"])
        return capsys.readouterr().out

    table, model = tmp_path / "table.csv", tmp_path / "model.safetensors"
    fit = "fit", table, "--out", model, "--effort", "fast", "--json", "--report", tmp_path / "report.html"
    X.assign(time=TIMES, alive=ALIVE)[:1000].to_csv(table, index=False)
    found = json.loads(run(*fit, "--target", "time", "--censored", "alive"))
    assert found["held_out"]["concordance"] > 0.68 and "alive" not in found["relevance"]
    X.assign(deaths=COUNTS, years=YEARS)[:1000].to_csv(table, index=False)
    found = json.loads(run(*fit, "--target", "deaths", "--exposure", "years"))
    assert found["held_out"]["rmse"] < found["held_out"]["constant_rmse"] and found["exposure"]
    run("predict", model, table, "--out", tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv")["mean"].sum() == pytest.approx(COUNTS[:1000].sum(), rel=0.1)


def test_a_calibrated_rates_compact_network_follows_it(rates):
    model = copy.deepcopy(rates).calibrate(X[OLD], 2 * COUNTS[OLD], exposure=YEARS[OLD])
    assert model.predict(X[OLD]).mean() == pytest.approx(2 * rates.predict(X[OLD]).mean(), rel=0.1)
    assert model.compact().predict(X[OLD]).mean() == pytest.approx(model.predict(X[OLD]).mean(), rel=0.1)


def test_a_duration_is_no_exposure_until_it_has_a_unit(rates):
    with pytest.raises(UserError, match="divide by pd.Timedelta"):
        rates.predict(X[:2], exposure=pd.to_timedelta([1, 2], unit="D"))


def test_a_calibration_that_is_handed_on_never_narrows():
    found = Calibration([0.0], -0.3, [0, 0.2, 0.5, 0.99, 1], [0, 0.05, 0.5, 0.95, 1]).never_narrower()
    assert (found.log_factor, found.asked) == (0, [0, 0.05, 0.5, 0.99, 1])
