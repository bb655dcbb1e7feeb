"""The estimators' contract under sampled inference, and what a surrogate needs under either kind."""

import json
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from engine_checks import SINGLE
from numpy.testing import assert_allclose, assert_array_equal

from add_nbs import BNNClassifier, BNNRegressor, load
from add_nbs.errors import UserError
from add_nbs.estimator.fit import sampled_fit, target_fit
from add_nbs.estimator.io.report import write_report
from add_nbs.experiments.accuracy.small_problems import small_problem
from add_nbs.sampling.model import PRIORS
from add_nbs.tables.columns import DataWarning

rng = np.random.default_rng(0)
X = rng.normal(size=(100, 3))
Y = X[:, 0] - X[:, 1] + 0.1 * rng.normal(size=100)


def short(kind=BNNRegressor, **changes):
    return kind(**dict(members=2, steps=2000, random_state=0) | changes)


@pytest.mark.parametrize(
    "rows, changes, expected",
    [
        (50, {}, "sampled"),
        (20_000, {}, "sampled"),
        (50, {"inference": "variational"}, "variational"),
        (50, {"hyperprior": "half-cauchy"}, "sampled"),
        (50, {"hyperprior": "log-uniform"}, "variational"),
        (50, {"batch_size": 8}, "sampled"),
        (50, {"learning_rate": 0.01}, "sampled"),
        (50, {"steps": 999}, "sampled"),
    ],
)
def test_which_inference_is_taken(rows, changes, expected):
    x = np.random.default_rng(0).normal(size=(rows, 2))
    model = short(**dict(members=1, steps=1000, depth=1, width=4, noise="constant") | changes).fit(x, x[:, 0])
    assert model.inference_ == model.describe()["inference"] == expected
    assert (model.rhat_ is None) == (expected == "variational")
    assert ("too narrow" in model.summary()) == (expected == "variational")


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"inference": "exact"}, "inference"),
        ({"inference": "sampled", "hyperprior": "log-uniform"}, "cannot be sampled"),
        ({"noise": -1}, "noise"),
        ({"noise": np.nan}, "noise"),
        ({"noise": True}, "noise"),
        ({"warm_start": "yes"}, "warm_start"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    with pytest.raises(UserError, match=message):
        short(**changes).check_arguments()


@pytest.mark.parametrize("prior", PRIORS)
def test_every_prior_fits_and_survives_a_file(prior, tmp_path):
    model = short(prior=prior, noise="input-dependent").fit(X, Y)
    assert model.inference_ == "sampled" and model.score(X, Y) > 0.98
    assert model.relevance_[2] < 0.1 < model.relevance_[:2].min() and model.rhat_ > 0.9 and model.ess_ > 1
    for other in (pickle.loads(pickle.dumps(model)), load(model.save(tmp_path / "model"))):
        assert_array_equal(other.predict_interval(X), model.predict_interval(X))
        assert other.describe() == json.loads(json.dumps(model.describe()))
    assert_allclose(model.to_torch()(torch.tensor(X)), model.predict(X), atol=SINGLE)


def test_jobs_and_other_rows_change_nothing():
    model = short().fit(X, Y)
    assert_array_equal(model.predict(X), short(n_jobs=2).fit(X, Y).predict(X))
    assert_allclose(np.array(model.predict_interval(X))[:, -1:], model.predict_interval(X[-1:]), rtol=1e-9)


def test_the_torch_engine_samples_too():
    assert short(inference="sampled", engine="torch", steps=400, noise="constant").fit(X, Y).score(X, Y) > 0.9


def test_degenerate_tables():
    flat = short().fit(X, np.full(100, 7.0))
    assert_allclose(flat.predict_interval(X), 7.0)
    assert np.isfinite(short().fit(X[:2], Y[:2]).predict_interval(X)).all()
    assert short().fit(np.ones((100, 2)), Y).relevance_.max() == 0
    assert short(inference="sampled", steps=1).fit(X, Y).rhat_ is None


def test_a_harder_function_needs_more_units():
    x = np.random.default_rng(0).uniform(-2, 2, (300, 3))
    targets = x[:, 0], np.sin(2 * x[:, 0] * x[:, 1]) + np.cos(3 * x[:, 2])
    line, waves = (short(steps=5000, noise=0.05).fit(x, y + 0.05 * rng.normal(size=300)) for y in targets)
    assert line.depth_ <= waves.depth_ and 2 * sum(line.widths_) < sum(waves.widths_)
    assert short(prune=False).fit(X, Y).widths_ == [16, 16, 16]


@pytest.mark.parametrize("inference", ["sampled", "variational"])
@pytest.mark.parametrize("prior", ["ard-add", "horseshoe"])
def test_functions_are_whole_and_have_the_models_spread(prior, inference):
    model, rows = short(prior=prior, inference=inference, depth=2).fit(X, Y), 2 * X[:20]
    functions, dist = model.sample_functions(rows, 500, random_state=1), model.predict_dist(rows)
    assert functions.shape == (500, 20) and (abs(functions.mean(0) - dist.mean) < 0.3 * dist.model_std).all()
    assert np.median(functions.std(0) / dist.model_std) == pytest.approx(1, abs=0.15)
    assert_allclose(model.sample_functions(np.r_[X, rows[::-1]], 500, 1)[:, :-21:-1], functions, atol=1e-9)
    assert abs(model.sample_functions(rows + 1e-6, 500, 1) - functions).max() < 1e-3
    assert not np.allclose(model.sample_functions(rows, 500, 2), functions)


@pytest.mark.parametrize("inference", ["sampled", "variational"])
def test_a_known_noise_is_kept(inference, tmp_path):
    model = load(short(noise=np.float32(25), inference=inference).fit(X, 100 * Y).save(tmp_path / "model"))
    assert_allclose(model.predict_dist(X).noise_std, 25, rtol=1e-5)
    assert model.noise == 25 and model.score(X, 100 * Y) > 0.95


def test_without_noise_the_functions_pass_through_the_rows():
    x = np.linspace(0, 6, 10)[:, None]
    model = BNNRegressor(noise=0, members=2, prune=False, random_state=0).fit(x, np.sin(x[:, 0]))
    assert abs(model.sample_functions(x, 20) - np.sin(x[:, 0])).max() < 0.02


def test_a_warm_start_goes_on_from_the_last_fit_in_fewer_steps(monkeypatch):
    calls, fit_sampled = [], target_fit.fit_sampled

    def watched(*arguments):
        found = fit_sampled(*arguments)
        calls.append((found.steps, arguments[5] is not None))
        return found

    monkeypatch.setattr(target_fit, "fit_sampled", watched)
    model = BNNRegressor(members=1, warm_start=True, random_state=0).fit(X[:20], Y[:20])
    assert model.fit(X[:30], Y[:30]).score(X, Y) > 0.95
    model.fit(X[:30, :2], Y[:30])  # other columns
    model.fit(1e6 * X[:30, :2], Y[:30])  # other units
    model.set_params(warm_start=False).fit(1e6 * X[:30, :2], Y[:30])
    assert [warm for _, warm in calls] == [False, True, False, False, False] and calls[1][0] < calls[0][0] / 2


def test_repeated_rows_are_warned_of_but_not_rows_that_repeat_by_chance():
    with pytest.warns(DataWarning, match="400 rows repeat"):
        assert "400 rows repeat" in short(steps=1000).fit(np.tile(X, (5, 1)), np.tile(Y, 5)).summary()
    with warnings.catch_warnings(action="error"):
        short(BNNClassifier, steps=1000).fit(X > 0, Y > 0)


def test_wild_values_and_a_handful_of_rows_are_doubted():
    frame, here = pd.DataFrame(X, columns=["a", "b", "c"]), np.arange(100) == 40
    with pytest.warns(DataWarning) as said:
        short().fit(
            frame.assign(b=frame["b"].mask(np.roll(here, 1), -999)),
            np.where(here, 50_000, Y),
            np.arange(100) > 5,
        )
    target, column = str(said.pop().message).split("\n")
    assert "the target is 50000 in row 40" in target and "'b' is -999 in row 41" in column and not said
    with warnings.catch_warnings(action="error"):
        assert (
            short().fit(X, np.where(here, 50_000, Y), ~here).doubts_
            == short(noise=0.1).fit(X[:8], Y[:8]).doubts_
            == []
        )
        assert "So few rows" in short().fit(X[:8], Y[:8]).summary()


def test_a_growing_table_finds_that_its_noise_varies():
    x = np.random.default_rng(0).uniform(0, 10, size=(300, 1))
    y = 10 * np.sin(x[:, 0]) + (0.2 + 0.5 * x[:, 0]) * np.random.default_rng(1).normal(size=300)
    model = short(steps=8000, warm_start=True)
    assert model.fit(x[:20], y[:20]).fit(x, y).describe()["noise"] == "input-dependent"


def test_rows_that_agree_leave_the_doubt_that_a_known_noise_implies():
    dist = short(noise=0.05).fit(X[:8], np.full(8, 5.0)).predict_dist(X)
    assert np.median(dist.model_std) > 0.05 / 8**0.5 / 2
    assert_allclose(dist.noise_std, 0.05)


@pytest.mark.parametrize("inference", ["sampled", "variational"])
def test_the_torch_module_takes_one_row_and_refuses_a_wrong_width(inference):
    model = short(inference=inference).fit(X, Y)
    assert_allclose(model.to_torch()(torch.tensor(X[0])), model.predict(X[:1]))
    with pytest.raises(UserError, match="takes 3 inputs"):
        model.to_torch()(torch.tensor(X[:, :1]))


def test_ratings_do_not_collapse_the_noise():
    x = np.random.default_rng(0).normal(size=(600, 4))
    y = np.rint(0.6 * x[:, 0] + 0.4 * np.random.default_rng(1).normal(size=600))
    for noise in ("auto", "input-dependent"):
        dist = short(noise=noise, steps=5000).fit(x[:300], y[:300]).predict_dist(x[300:])
        assert dist.log_prob(y[300:]).mean() > -1


def test_many_columns_are_covered_in_a_small_file(tmp_path):
    x, y, x_test, y_test = small_problem("wide-60", seed=7)
    model = BNNRegressor(random_state=0).fit(x, y)
    assert np.mean(abs(model.predict_dist(x_test).cdf(y_test) - 0.5) < 0.45) >= 0.8
    assert model.save(tmp_path / "model").stat().st_size < 5e6


@pytest.mark.parametrize("kind", [BNNRegressor, BNNClassifier])
def test_the_report_speaks_of_draws(kind, tmp_path):
    y = Y if kind is BNNRegressor else np.where(Y > 0, "up", "down")
    page = write_report(tmp_path / "report.html", model := short(kind).fit(X, y), X, y).read_text()
    assert f"{len(model.draws_)} draws" in page and "R-hat" in page and "ELBO" not in page


def test_a_classifier_gives_whole_functions():
    model = short(BNNClassifier).fit(X, np.digitize(Y, [-1, 1]))
    functions = model.sample_functions(X[:7], k := len(model.draws_))
    assert functions.shape == (k, 7, 3) and functions.std(0).max() > 0.01
    assert_allclose(functions.mean(0), model.predict_proba(X[:7]))


def test_a_warm_start_works_on_minibatches_and_as_ramps_are_added():
    x = np.random.default_rng(1).normal(size=(9000, 3))
    y = np.sin(2 * x[:, 0]) + x[:, 1] + 0.1 * np.random.default_rng(2).normal(size=9000)
    for rows in (200, 4000):
        model = short(warm_start=True, steps=4000, width=16).fit(x[:rows], y[:rows])
        warm, cold = (
            m.set_params(steps=100).fit(x[: 2 * rows], y[: 2 * rows]).score(x, y)
            for m in (model, short(width=16))
        )
        best = 1 - 0.1**2 / y.var()
        assert best - warm < (best - cold) / 3


def test_an_argument_does_one_thing(monkeypatch):
    calls, sampler = [], sampled_fit.Sampler
    monkeypatch.setattr(sampled_fit, "Sampler", lambda *a: calls.append(a) or sampler(*a))
    fitted = short(width=50, depth=4, steps=99, batch_size=8, learning_rate=0.003, members=5).fit(X, Y)
    [(model, _, stepping, chains, *_)] = calls
    assert (model.network.width, model.network.depth, chains) == (50, 4, 5)
    assert (fitted.describe()["steps"], stepping.batch_size, stepping.rate) == (99, 8, 0.003)
