"""Wild values, other likelihoods, and tables with no signal."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.feature_selection import SelectFromModel

from add_nbs import BNNClassifier, BNNRegressor, load
from add_nbs.errors import UserError
from add_nbs.estimator.io import report
from add_nbs.tables.columns import DataWarning

both = pytest.mark.parametrize("inference", ["sampled", "variational"])
rng = np.random.default_rng(0)
X = rng.normal(size=(2500, 4))
SIGNAL, NOISE = 2 * X[:, 0] + X[:, 1], rng.normal(size=2500)
Y = SIGNAL + 0.2 * NOISE
TARGETS = {
    "gaussian": Y,
    "student-t": SIGNAL + 0.3 * rng.standard_t(2, 2500),
    "log-normal": np.exp(SIGNAL / 3 + 0.5 * NOISE),
    "count": rng.negative_binomial(2, 2 / (2 + np.exp(SIGNAL / 3 + 1))),
}
SEEN, NEW = slice(500), slice(500, None)


def fast(inference, kind=BNNRegressor, **changes):
    return kind(**dict(inference=inference, effort="fast", members=2, random_state=0) | changes)


@both
def test_a_wild_input_is_named_and_does_no_harm(inference):
    x = pd.DataFrame(X, columns=list("abcd"), copy=True)
    x.loc[7, "a"] = 99999
    with pytest.warns(DataWarning, match="'a' is 99999 in row 7"):
        model = fast(inference).fit(x[SEEN], Y[SEEN])
    assert model.score(x[NEW], Y[NEW]) > 0.97 and model.relevance_.argmax() == 0


@both
def test_a_wild_target_is_named_and_left_out(inference):
    with pytest.warns(DataWarning, match="target is 99999 in row 7.*left out"):
        model = fast(inference).fit(X[SEEN], np.where(np.arange(500) == 7, 99999, Y[SEEN]))
    assert model.score(X[NEW], Y[NEW]) > 0.97 and model.n_rows_ == 499


@both
def test_a_code_among_counts_is_named_and_left_out(inference):
    rate = np.exp(0.5 + 0.6 * X[:, 0])
    y = np.where(np.arange(len(X)) == 7, 999, np.random.default_rng(0).poisson(rate))
    with pytest.warns(DataWarning, match="target is 999 in row 7.*left out"):
        model = fast(inference).fit(X[SEEN], y[SEEN])
    assert model.score(X[NEW], rate[NEW]) > 0.8


def test_rare_large_targets_that_an_input_explains_are_kept():
    rare = np.arange(1000) % 125 == 0
    x, y = np.c_[X[:1000], rare], Y[:1000] + 1000 * rare
    assert fast("sampled").fit(x, y).predict(x[rare]).min() > 900


@both
@pytest.mark.parametrize("follows", ["the logarithm", "the value"])
def test_long_tailed_inputs(inference, follows):
    x = np.exp(2 * X)
    y = Y if follows == "the logarithm" else 2 * x[:, 0] + x[:, 1] + NOISE
    ours, trees = (
        m.fit(x[SEEN], y[SEEN]).score(x[NEW], y[NEW])
        for m in (fast(inference), HistGradientBoostingRegressor())
    )
    assert ours > trees


@both
@pytest.mark.parametrize("likelihood", TARGETS)
def test_a_named_likelihood_covers_and_its_distribution_is_exact(inference, likelihood, tmp_path):
    y = TARGETS[likelihood]
    model = fast(inference, likelihood=likelihood, steps=8000).fit(X[SEEN], y[SEEN])
    assert model.likelihood_ == likelihood and likelihood in model.summary()
    lower, upper = model.predict_interval(X[NEW])
    assert 0.85 < np.mean((lower <= y[NEW]) & (y[NEW] <= upper)) < 0.96
    assert likelihood in ("gaussian", "student-t") or lower.min() >= 0

    dist = model.predict_dist(X[:3])
    draws = dist.sample(20_000)
    assert (abs(draws.mean(0) - dist.mean) < 4 * dist.std / np.sqrt(20_000)).all()
    assert_allclose(draws.std(0), dist.std, rtol=0.1)
    assert_allclose((draws <= dist.quantile(0.7)).mean(0), dist.cdf(dist.quantile(0.7)), atol=0.015)
    assert_allclose(model.predict(X[:3]), dist.mean)
    assert (abs(model.sample_functions(X[:3], 100).mean(0) - dist.mean) < 2 * dist.model_std).all()
    for other in (load(model.save(tmp_path / "model")), pickle.loads(pickle.dumps(model))):
        assert_array_equal(other.predict_dist(X[:3]).log_prob(y[:3]), dist.log_prob(y[:3]))


@pytest.mark.parametrize(
    "changes, y, message",
    [
        (dict(likelihood="count"), np.r_[1, 2, 2.5, 4], "whole numbers.*2.5 in row 2"),
        (dict(likelihood="log-normal"), np.r_[1, 0, 2, 4], "above 0.*0 in row 1"),
        (dict(likelihood="count", noise=0.1), np.r_[1, 2, 3, 4], "cannot have noise"),
        (dict(likelihood="poisson"), np.r_[1, 2, 3, 4], "likelihood must be"),
        (dict(bounds=(0, 3)), np.r_[1, 2, 3, 4], "bounds are 0 and 3.*4 in row 3"),
        (dict(effort="huge"), np.r_[1, 2, 3, 4], "effort must be"),
    ],
)
def test_mistakes_are_named(changes, y, message):
    with pytest.raises(UserError, match=message):
        fast("auto", **changes).fit(X[:4], y)


@both
@pytest.mark.parametrize("kind", [BNNRegressor, BNNClassifier])
def test_a_fit_that_finds_nothing_says_so_first(inference, kind, tmp_path):
    nothing, something = (y > 0 if kind is BNNClassifier else y for y in (NOISE, SIGNAL + 2 * NOISE))
    with pytest.warns(DataWarning, match="no better than a constant"):
        model = fast(inference, kind).fit(X[SEEN], nothing[SEEN])
    assert "no better than a constant" in load(model.save(tmp_path / "model")).summary().split("\n")[0]
    with warnings.catch_warnings(action="error", category=DataWarning):
        assert "no better" not in model.fit(X[SEEN], something[SEEN]).summary()


def test_the_variational_horseshoe_keeps_few_units_for_one_curve():
    x = X[:300, :1]
    model = BNNRegressor(
        "regularized-horseshoe", width=500, members=1, inference="variational", random_state=0
    )
    model.fit(x, np.sin(2 * x[:, 0]) + 0.1 * NOISE[:300])
    assert model.depth_ == 1 and model.widths_[0] <= 25
    assert model.score(X[NEW, :1], np.sin(2 * X[NEW, 0])) > 0.95


@both
def test_a_row_gets_the_same_answer_alone_in_threads_and_from_torch(inference):
    model = fast(inference, likelihood="gaussian", noise="input-dependent").fit(X[SEEN], Y[SEEN])
    x = np.r_[np.tile(X, (4, 1)), [[30, 0, 0, 0]]]
    one, two = (np.array(model.set_params(n_jobs=n).predict(x, return_std=True)) for n in (1, 2))
    assert_array_equal(one, two)
    assert_allclose(np.ravel(model.predict(x[77:78], return_std=True)), one[:, 77], rtol=1e-13)
    assert_allclose(model.to_torch()(torch.tensor(x[-50:])), one[0, -50:], atol=1e-5 * Y.std(), rtol=1e-5)


def test_the_report_finds_a_model_of_counts_calibrated(monkeypatch):
    y, drawn = np.random.default_rng(1).poisson(np.exp(X[:, 0] / 2 - 1)), []
    model = fast("sampled", likelihood="count").fit(X[SEEN], y[SEEN])
    draw = report.draw_calibration
    monkeypatch.setattr(report, "draw_calibration", lambda *a, **k: drawn.append(a) or draw(*a, **k))
    scores = report.regression_checks(model, X[NEW], y[NEW])["scores"]
    assert_allclose(drawn[0][1], drawn[0][0], atol=0.05)
    assert float(scores["inside the 90% interval"][:-1]) >= 90


def test_ramps_find_a_staircase():
    y = np.floor(2 * X[:, 0]).clip(-3, 3) % 2 + 0.05 * NOISE
    model = fast("sampled").fit(X, y)
    assert model.score(X, y) > 0.85 and model.relevance_[1:].max() < 0.1
    assert SelectFromModel(model, prefit=True).get_support().tolist() == [True, False, False, False]
