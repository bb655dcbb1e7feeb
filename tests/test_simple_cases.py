"""What a simple model gets right, the defaults get right too, and the left-out rows say so."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.metrics import root_mean_squared_error as rmse

from add_nbs import BNNClassifier, BNNRegressor, load
from add_nbs.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore::add_nbs.tables.columns.DataWarning")


@pytest.fixture
def rng():
    return np.random.default_rng(7)


def default(kind=BNNRegressor, **options):
    return kind(**dict(prune=False, random_state=7) | options)


def coverage(model, X, y, **options):
    lower, upper = model.predict_interval(X, 0.9, **options)
    return np.mean((lower <= y) & (y <= upper))


def test_a_trend_goes_on_past_a_round_number(rng):
    x, later = rng.uniform(0, 10, (500, 1)), rng.uniform(11, 14, (500, 1))
    y, truth = (49 + 5 * t[:, 0] + 0.3 * rng.normal(size=500) for t in (x, later))
    model = default().fit(x, y)
    assert y.max() < 100 and model.bounds_[1] is None
    assert rmse(truth, model.predict(later)) < 0.5 and coverage(model, later, truth) > 0.8
    assert f"carries {model.describe()['direct_share']:.0%} of the fit" in model.summary()


def test_thousands_of_small_groups_keep_their_effects(rng):
    effects, group = 3 * rng.normal(size=1500), np.arange(6000) % 1500
    X = rng.normal(size=(6000, 2))
    y = X[:, 0] + effects[group] + rng.normal(size=6000)
    model = default().fit(X[:4500], y[:4500], groups=group[:4500])
    known = dict(groups=group[4500:])
    assert rmse(y[4500:], model.predict(X[4500:], **known)) == pytest.approx(np.sqrt(4 / 3), rel=0.08)
    assert 0.85 < coverage(model, X[4500:], y[4500:], **known) < 0.95
    assert model.validation_["rmse"] > 2.5  # its rows are of new groups


def test_a_category_of_thousands_of_levels_is_looked_up_and_exported(rng, tmp_path):
    effects, level = rng.normal(size=2000), rng.permutation(20_000) % 2000
    X = pd.DataFrame({"x": rng.normal(size=20_000), "shop": [f"shop {i}" for i in level]})
    y = X["x"] + effects[level] + 0.5 * rng.normal(size=20_000)
    model = load(default().fit(X[:18_000], y[:18_000]).save(tmp_path / "model"))
    mean, x = model.predict(X[18_000:]), model.encoder_.transform(X[18_000:])
    assert x.shape[1] == 2 and rmse(y[18_000:], mean) < 1.1 * 0.5 * np.sqrt(1 + 1 / 9)
    assert_allclose(model.to_torch()(torch.tensor(x)), mean, atol=1e-4)
    session = onnxruntime.InferenceSession(model.to_onnx(tmp_path / "model.onnx"))
    assert_allclose(session.run(None, {"x": x})[0], mean, atol=1e-3)


def test_many_classes_are_near_logistic_regression(rng):
    centres, y = rng.normal(size=(40, 20)), np.arange(2600) % 40
    X = centres[y] + rng.normal(size=(2600, 20))
    ours, theirs = (
        log_loss(y[600:], model.fit(X[:600], y[:600]).predict_proba(X[600:]))
        for model in (default(BNNClassifier), LogisticRegression(max_iter=500))
    )
    assert ours < 1.5 * theirs


def test_a_wide_table_finds_its_few_columns(rng):
    X = rng.normal(size=(1060, 600))
    y = 2 * X[:, 10] - 2 * X[:, 300] + 0.5 * rng.normal(size=1060)
    model = default().fit(X[:60], y[:60])
    assert rmse(y[60:], model.predict(X[60:])) < 0.8
    assert set(np.argsort(-model.relevance_)[:2]) == {10, 300}


def test_a_fast_wave_is_not_noise(rng):
    x, new = rng.uniform(0, 1, (400, 1)), rng.uniform(0.02, 0.98, (500, 1))
    model = default().fit(x, np.sin(24 * np.pi * x[:, 0]) + 0.1 * rng.normal(size=400))
    assert rmse(np.sin(24 * np.pi * new[:, 0]), model.predict(new)) < 0.2


def test_one_common_row_does_not_weaken_the_others(rng):
    X = rng.uniform(1, 4, (3000, 3))
    y = 10 + 5 * np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + 0.5 * rng.normal(size=3000)
    model = default().fit(np.r_[X[:2000], np.zeros((1300, 3))], np.r_[y[:2000], np.zeros(1300)])
    assert rmse(y[2000:], model.predict(X[2000:])) < 0.6


def test_a_rare_class_on_discrete_inputs_keeps_its_low_risks(rng):
    X = rng.integers(0, 3, (40_000, 6)).astype(float)
    risk = expit(-9 + 1.6 * X[:, 0] + 1.6 * X[:, 1])
    model = default(BNNClassifier).fit(X, rng.random(40_000) < risk)
    low = risk < 0.001
    assert not model.no_signal_ and not any("not by chance" in doubt for doubt in model.doubts_)
    assert 0.4 < model.predict_proba(X[low])[:, 1].mean() / risk[low].mean() < 2.5


def test_an_idle_column_beyond_its_range_leaves_a_risk_alone(rng):
    X = np.c_[rng.normal(size=4000), rng.uniform(0, 1, 4000)]
    model = default(BNNClassifier).fit(X, rng.random(4000) < expit(X[:, 0] - 3))
    now, later = (model.predict_proba(np.c_[X[:, 0], np.full(4000, t)])[:, 1].mean() for t in (0.9, 1.45))
    assert later / now == pytest.approx(1, abs=0.25)


def test_rows_that_disprove_a_guessed_bound_lift_it(rng):
    X = rng.uniform(-1, 1, (1600, 2))
    y = np.where(np.arange(1600) < 400, 10, -2) + 3 * X[:, 0] + rng.normal(size=1600)
    model = default().fit(X[:400], y[:400])
    assert model.bounds_ == (0, None)
    model.calibrate(X[400:700], y[400:700])
    assert model.bounds_ == (None, None) and 0.85 < coverage(model, X[700:], y[700:]) < 0.95


def test_weighted_rates_of_few_cells_have_a_signal_and_noise_has_none(rng):
    X = np.indices((4, 4, 4)).reshape(3, -1).T
    holders = rng.integers(20, 2000, 64)
    rates = rng.poisson(holders * 0.1 * np.exp(0.25 * X[:, 0] - 0.2 * X[:, 1])) / holders
    assert not default().fit(X, rates, sample_weight=holders).no_signal_
    assert default().fit(rng.normal(size=(300, 3)), rng.normal(size=300)).no_signal_


@pytest.mark.parametrize("weights", [(1, 3), (0.25, 0.75)])
def test_weights_move_a_bounded_mean_and_no_widening_moves_it_back(weights):
    y = np.arange(200) % 2
    model = default(members=1).fit(np.zeros((200, 1)), y, sample_weight=np.take(weights, y))
    assert model.predict([[0]]) == pytest.approx(0.75, abs=0.03)


def test_the_compact_network_loses_what_it_claims_of_a_rare_class(rng):
    X = rng.normal(size=(9000, 30))
    y = rng.random(9000) < expit(-3 + 0.35 * X[:, :8].sum(1))
    model = default(BNNClassifier, prune=True).fit(X[:4000], y[:4000])
    p, q = model.predict_proba(X[4000:]), model.compact().predict_proba(X[4000:])
    lost, explained = ((p * np.log(p / other)).sum(1).mean() for other in (q, p.mean(0)))
    assert model.compact().within_tolerance_ and lost < 0.1 * explained


def test_validation_is_the_error_on_new_rows_and_none_for_too_few(rng):
    X = rng.normal(size=(4000, 3))
    y = np.sin(2 * X[:, 0]) + 0.5 * rng.normal(size=4000)
    model = default().fit(X[:2000], y[:2000])
    scores = model.validation_
    assert scores["rows"] == 400 and scores["constant_rmse"] == pytest.approx(y.std(), rel=0.1)
    assert scores["rmse"] == pytest.approx(rmse(y[2000:], model.predict(X[2000:])), rel=0.1)
    assert model.power_ == 1 and "tempered" not in model.summary()
    assert default(steps=500).fit(X[:30], y[:30]).validation_ is None


def test_a_given_power_is_kept_and_called_tempered(rng, tmp_path):
    X = rng.normal(size=(100, 2))
    model = load(default(power=3, steps=1000).fit(X, X[:, 0] + rng.normal(size=100)).save(tmp_path / "m"))
    assert model.power_ == 3 and "tempered posterior" in model.summary()
    for power in (0, -1, "hot", np.nan):
        with pytest.raises(UserError, match="power"):
            default(power=power).fit(X, X[:, 0])
