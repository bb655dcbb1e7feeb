"""What a user should get from the default settings: the faults that tools of this kind tend to have."""

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.datasets import load_breast_cancer, load_digits, load_wine, make_moons
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from add_nbs import BayesResNet, BNNClassifier, BNNRegressor
from add_nbs.errors import DivergenceError
from add_nbs.sampling.model import PRIORS
from add_nbs.training.schedules import Batches, TrainingSet
from add_nbs.training.torch_engine import TorchEngine

KINDS = ["auto", "variational"]


def rmse(a, b):
    return np.sqrt(np.mean((a - b) ** 2))


def line(rng, n, slope, sd):
    x = rng.normal(size=(n, 1))
    return x, slope * x[:, 0] + sd * rng.normal(size=n)


def test_the_batch_size_does_not_change_the_objective():
    data = TrainingSet(*line(np.random.default_rng(0), 500, 1, 0.5))
    engine = TorchEngine([BayesResNet(1, seed=0)], [data], [0], torch.device("cpu"), torch.ones_like)

    def loss(rows):
        return engine.step(torch.tensor(rows[None]).long(), rate=0.0, kl_weight=1.0).item()

    in_batches = sum((rows >= 0).sum() / 500 * loss(rows) for rows in Batches(500, 32, seed=0).take(16))
    assert in_batches == pytest.approx(loss(np.arange(500)), rel=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_the_prior_does_not_flatten_a_wave(seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-3, 3, size=(800, 1))
    y = np.cos(2 * x[:, 0]) + 0.1 * rng.normal(size=800)
    assert (
        rmse(
            BNNRegressor(inference=KINDS[seed % 2], random_state=seed).fit(x[:300], y[:300]).predict(x[300:]),
            y[300:],
        )
        < 0.2
    )


def test_intervals_are_calibrated_and_the_two_spreads_are_apart():
    rng = np.random.default_rng(0)
    (x_seen, y_seen), (x, y) = line(rng, 500, 2, 1), line(rng, 2000, 2, 1)
    model = BNNRegressor(random_state=0).fit(x_seen, y_seen)
    lower, upper = model.predict_interval(x, level=0.9)
    assert 0.86 <= np.mean((lower < y) & (y < upper)) <= 0.94
    assert np.mean(upper - lower) == pytest.approx(3.3, rel=0.1)
    assert model.describe()["noise"] == "constant"

    grid, small = np.linspace(-2, 2, 50)[:, None], BNNRegressor(random_state=0).fit(*line(rng, 50, 2, 1))
    few, many = small.predict_dist(grid), model.predict_dist(grid)
    np.testing.assert_allclose(few.model_std**2 + few.noise_std**2, few.std**2)
    assert many.model_std.mean() < few.model_std.mean()
    named = BNNRegressor(likelihood="gaussian", random_state=0).fit(x_seen, y_seen).predict_dist(grid)
    assert named.noise_std.mean() == pytest.approx(noise := np.std(y_seen - 2 * x_seen[:, 0]), rel=0.02)
    logistic = stats.logistic(
        *stats.logistic.fit(y_seen - 2 * x_seen[:, 0])
    ).std()  # its tails are a little longer
    assert noise < logistic and many.noise_std.mean() == pytest.approx(logistic, rel=0.02)


@pytest.mark.parametrize("inference", KINDS)
def test_noise_that_grows_is_found(inference):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, size=(1000, 1))
    noise = "auto" if inference == "auto" else "input-dependent"
    model = BNNRegressor(inference=inference, noise=noise, random_state=0).fit(
        x, x[:, 0] + (0.05 + x[:, 0]) * rng.normal(size=1000)
    )
    assert model.predict_dist([[0.15], [0.85]]).noise_std == pytest.approx([0.2, 0.9], rel=0.2)


@pytest.mark.parametrize("prior", PRIORS)
def test_extreme_scales_never_give_nan(prior):
    rng = np.random.default_rng(0)
    x, y = np.c_[rng.normal(size=(100, 2)), np.ones(100)], rng.normal(size=100)
    model = BNNRegressor(prior, depth=8, steps=5000, members=1, random_state=0)
    assert np.isfinite(model.fit(x, y).predict(x, return_std=True)).all()
    try:
        assert np.isfinite(model.set_params(learning_rate=10).fit(x, y).predict(x, return_std=True)).all()
    except DivergenceError as error:
        assert "diverged" in str(error)


def test_pruning_really_removes(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2500, 4))
    y = x[:, 0] - x[:, 1] + 0.1 * rng.normal(size=2500)
    whole, small = (
        BNNRegressor(depth=7, width=64, members=2, prune=p, inference="variational", random_state=0).fit(
            x[:500], y[:500]
        )
        for p in (False, True)
    )
    assert whole.depth_ == 7 and all(len(m["shapes"]) < 8 and m["shapes"][0][1] < 64 for m in small.members_)
    assert small.n_parameters_ < whole.n_parameters_ / 2
    assert small.save(tmp_path / "small").stat().st_size < whole.save(tmp_path / "whole").stat().st_size / 2
    assert rmse(small.predict(x[500:]), y[500:]) < 1.05 * rmse(whole.predict(x[500:]), y[500:])


@pytest.mark.parametrize("seed", range(5))
def test_relevance_is_steady(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(500, 10))
    y = 3 * x[:, 0] + np.sin(2 * x[:, 1]) + 0.1 * rng.normal(size=500)
    relevance = BNNRegressor(inference=KINDS[seed % 2], random_state=seed).fit(x, y).relevance_
    assert relevance.max() == 1 and relevance[:2].min() > 10 * relevance[2:].max()


def test_rows_of_weight_zero_are_ignored():
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(400, 1)), rng.permutation(np.arange(400) % 2)
    model = BNNRegressor(members=1, batch_size=32, random_state=0).fit(
        x, x[:, 0] + 10 * (1 - weights), weights
    )
    assert abs(model.predict(x) - x[:, 0]).max() < 0.2


def test_weights_count_as_rows():
    x, y = np.zeros((200, 1)), np.arange(200) % 2
    model = BNNRegressor(members=1, random_state=0).fit(x, y, sample_weight=1 + 2 * y)
    assert model.predict(x[:1]) == pytest.approx(0.75, abs=0.02)


def test_the_model_is_less_sure_far_from_the_data():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, size=(100, 1))
    model = BNNRegressor(random_state=0).fit(x, np.sin(3 * x[:, 0]) + 0.1 * rng.normal(size=100))
    near, far = model.predict_dist([[0.0], [6.0]]).model_std
    assert far > 3 * near


CAUTIOUS = pytest.mark.xfail(reason="on nearly separable classes the posterior is too cautious", strict=True)


@pytest.mark.parametrize("table", [load_breast_cancer, pytest.param(load_wine, marks=CAUTIOUS), load_digits])
def test_the_classifier_keeps_up_with_logistic_regression(table):
    (x, y), folds = table(return_X_y=True), StratifiedKFold(3, shuffle=True, random_state=0)
    models = (
        BNNClassifier(prune=False, random_state=0),
        make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)),
    )
    ours, theirs = (
        -cross_val_score(model, x, y, cv=folds, scoring="neg_log_loss").mean() for model in models
    )
    print(f"log loss {ours:.4f} against {theirs:.4f}")
    assert ours <= 1.1 * theirs


def test_the_classifier_untangles_two_spirals():
    rng = np.random.default_rng(0)
    angle, y = 4 * np.pi * np.sqrt(rng.uniform(0.01, 1, 2000)), rng.integers(0, 2, 2000)
    x = (angle * (2 * y - 1))[:, None] * np.c_[np.cos(angle), np.sin(angle)] + 0.3 * rng.normal(
        size=(2000, 2)
    )
    assert BNNClassifier(prune=False, random_state=0).fit(x[:600], y[:600]).score(x[600:], y[600:]) > 0.95


@pytest.mark.parametrize("n", [1500, 5000])
def test_intervals_widen_in_a_hole_whatever_the_number_of_rows(n):
    rng = np.random.default_rng(n)
    x = np.r_[rng.uniform(1, 3, n) * rng.choice([-1, 1], n), rng.uniform(-1, 1, 1000)]
    y = np.sin(1.7 * x + 0.5) - 0.2 * x + 0.1 * rng.normal(size=len(x))
    lower, upper = BNNRegressor(random_state=0).fit(x[:n, None], y[:n]).predict_interval(x[:, None])
    inside = (lower <= y) & (y <= upper)
    assert 0.87 < inside[:n].mean() < 0.93 and inside[n:].mean() > 0.8


def test_far_from_its_rows_a_classifier_is_unsure():
    x, y = make_moons(2500, noise=0.2, random_state=1)
    model, angle = BNNClassifier(effort="fast", random_state=0).fit(x, y), np.linspace(0, 2 * np.pi, 200)
    assert np.mean(model.predict_proba(7 * np.c_[np.cos(angle), np.sin(angle)]).max(1) > 0.99) < 0.1
    assert model.score(*make_moons(1000, noise=0.2, random_state=2)) > 0.95
