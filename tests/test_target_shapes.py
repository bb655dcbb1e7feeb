"""The default likelihood, on targets that are not one bell: each has a known right answer."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from add_nbs import BNNRegressor, load
from add_nbs.cli import main
from add_nbs.errors import UserError
from add_nbs.tables.columns import DataWarning

rng = np.random.default_rng(5)
X, (NOISE, OTHER), U = rng.normal(size=(5000, 3)), rng.normal(size=(2, 5000)), rng.random(5000)
NEW = slice(3000, None)
sizes = pytest.mark.parametrize("n", [600, 3000])  # exact steps, and minibatches


def fitted(y, n=600, x=X, **changes):
    return BNNRegressor(**dict(members=2, random_state=0) | changes).fit(x[:n], y[:n])


def coverage(model, y):
    lower, upper = model.predict_interval(X[NEW])
    return np.mean((lower <= y[NEW]) & (y[NEW] <= upper))


@sizes
def test_two_peaks(n):
    y = X[:, 0] + np.where(U < 0.3, 3, -1) + 0.3 * NOISE
    truth = np.log(0.3 * stats.norm.pdf(y, X[:, 0] + 3, 0.3) + 0.7 * stats.norm.pdf(y, X[:, 0] - 1, 0.3))
    model = fitted(y, n)
    assert model.likelihood_ == "mixture" and model.bounds_ == (None, None)
    assert model.predict_dist(X[NEW]).log_prob(y[NEW]).mean() > truth[NEW].mean() - 0.15


@sizes
def test_exact_zeros(n):
    y = np.maximum(0, 10 * (X[:, 0] + 0.5 * NOISE - 0.3))
    dist = (model := fitted(y, n)).predict_dist(X[NEW])
    assert model.bounds_ == (0, None) and "at least 0" in model.summary()
    assert abs(dist.cdf(0) - stats.norm.cdf(0.3, X[NEW, 0], 0.5)).mean() < 0.03
    assert (draws := dist.sample(50)).min() == 0 and np.mean(draws == 0) == pytest.approx(
        dist.cdf(0).mean(), abs=0.01
    )
    assert_allclose(np.exp(dist.log_prob(0)), dist.cdf(0), atol=1e-12)
    assert dist.mean.min() >= 0 and dist.cdf(-1e-9).max() == 0 and dist.log_prob(-1).max() == -np.inf


def test_ratings_stay_on_their_grid(tmp_path):
    y = ((3 + X[:, 0] + 0.3 * NOISE) * 2).round().clip(2, 10) / 2
    model = load(fitted(y, bounds=(1, 5)).save(tmp_path / "model"))
    dist, cells = model.predict_dist(X[:200]), np.arange(1, 5.1, 0.5)
    chances = np.diff([dist.cdf(cell) for cell in [0, *cells]], axis=0)
    assert model.bounds == model.bounds_ == (1, 5) and {
        *np.ravel(dist.interval(0.9)),
        *dist.sample(5).ravel(),
    } <= {*cells}
    assert_allclose(cells @ chances, dist.mean, atol=0.01)
    assert_allclose(np.exp(dist.log_prob(3.0)) * 0.5, chances[4], atol=1e-9)
    assert 0.9 <= coverage(model, y) < 0.98


def test_shares_stay_within_given_bounds():
    y = stats.beta.ppf(U, 10 * (mean := stats.logistic.cdf(2 + X[:, 0])), 10 * (1 - mean))
    assert fitted(y).bounds_ == (0, None)  # no rows pile up on 1
    model = fitted(y, bounds=(0, 1))
    assert model.bounds_ == (0, 1) and np.max(model.predict_interval(3 * X[NEW], 0.99)) <= 1
    assert 0.85 < coverage(model, y) < 0.95


def test_a_guessed_bound_can_be_lifted_and_is_no_certainty():
    y = 10 + X[:, 0] + 0.1 * NOISE
    guessed, lifted = (fitted(y, 100, steps=3000, bounds=bounds) for bounds in ("auto", None))
    assert lifted.bounds_ == (None, None) and lifted.predict_dist(X[:5]).quantile(1e-300).max() < 0
    assert "bounds=None" in guessed.summary() and np.isfinite(guessed.predict_dist(X[:5]).log_prob(-1)).all()


@sizes
def test_the_mean_includes_rare_prizes(n):
    y = 50 + 5 * X[:, 0] + 3 * NOISE + (U < 0.015) * (4000 + 1000 * OTHER)
    dist = fitted(y, n).predict_dist(X[NEW])
    assert dist.mean.mean() == pytest.approx(y[:n].mean(), rel=0.2)
    assert np.median(abs(dist.quantile(0.5) - 50 - 5 * X[NEW, 0])) < 1.5


@pytest.mark.parametrize("likelihood", ["auto", "log-normal", "count"])
def test_no_prediction_grows_faster_than_linearly(likelihood):
    y = np.ceil(np.exp(3 + X[:, 0] + 0.3 * np.exp(X[:, 1] / 3) * NOISE))
    model, rays = fitted(y, steps=3000, likelihood=likelihood), np.r_[np.eye(3), -np.eye(3)]
    near, far = (model.predict(distance * rays).max() for distance in (30, 300))
    assert near < 300 * y.max() and far < 20 * max(near, y.max())


def test_a_code_in_the_target_is_refused_with_both_cures(tmp_path, capsys):
    y = np.where(U < 0.05, -999, 20 + 2 * X[:, 0] + NOISE)
    with pytest.raises(UserError, match=r"-999 in \d+ rows.*--missing=-999.*bounds=\(-999, None\)"):
        fitted(y)
    assert fitted(y, steps=500, bounds=(-999, None)).n_rows_ == 600
    pd.DataFrame(np.c_[X, y][:300], columns=[*"abcy"]).to_csv(tmp_path / "t.csv", index=False)
    words = ["fit", str(tmp_path / "t.csv"), "--target", "y", "--out", str(tmp_path / "m"), "--steps", "300"]
    assert main(words) == 1 and "--bounds=-999," in capsys.readouterr().err
    for cure, bounds in [("--missing=-999", (0, None)), ("--bounds=-999,", (-999, None))]:
        assert main([*words, cure]) == 0 and load(tmp_path / "m").bounds_ == bounds


def test_several_targets_have_bounds_of_their_own():
    model = fitted(np.c_[X[:, 0] + NOISE, np.exp(X[:, 1] + NOISE)], 100, steps=500)
    assert_array_equal(model.bounds_, [(None, None), (0, None)])


def test_a_lone_far_target_that_a_tail_could_give_is_kept_and_named():
    with pytest.warns(DataWarning, match="is 700 in row 3.*kept as real"):
        assert fitted(np.where(np.arange(len(X)) == 3, 700, X[:, 0] + NOISE), steps=300).n_rows_ == 600


@pytest.mark.parametrize(
    "y",
    [np.exp(X[:, 0] / 2 + NOISE / 2) * (U < 0.5), 1.0 * (X[:, 0] + NOISE > 0)],
    ids=["often zero", "yes or no"],
)
def test_the_mean_is_that_of_the_distribution_at_a_bound(y):
    dist = fitted(y, 300, steps=3000).predict_dist(X[-40:])
    assert (abs(dist.sample(20_000).mean(0) - dist.mean) < 0.05 * dist.std + 0.002).all()


def test_a_scale_of_ratings_is_found_and_float32_may_sit_on_a_bound():
    assert fitted((3 + X[:, 0] + NOISE / 2).round().clip(1, 5), steps=100).bounds_ == (1, 5)
    assert fitted(X[:, 0].clip(-0.1, 0.1).astype("f4"), steps=100, bounds=(-0.1, 0.1)).n_rows_ == 600


def test_the_command_names_the_files_own_row_of_a_target_out_of_bounds(tmp_path, capsys):
    table = pd.DataFrame({"a": X[:300, 0], "price": np.where(np.arange(300) == 200, -3, U[:300])})
    table.to_csv(tmp_path / "t.csv", index=False)
    assert (
        main(
            [
                "fit",
                str(tmp_path / "t.csv"),
                "--target",
                "price",
                "--bounds",
                "0,",
                "--out",
                str(tmp_path / "m"),
            ]
        )
        == 1
    )
    assert "is -3 in row 202." in capsys.readouterr().err  # the header is row 1
