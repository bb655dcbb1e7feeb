"""The estimators' contract: scikit-learn's checks, inputs of every kind, copies and files. Fits are tiny."""

import copy
import json
import pickle
import subprocess
import sys
import tracemalloc

import joblib
import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from engine_checks import SINGLE
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.ensemble import BaggingRegressor
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from add_nbs import BNNClassifier, BNNRegressor, HalfCauchy, load
from add_nbs.errors import DataError, UserError
from add_nbs.estimator import requests
from add_nbs.estimator.fit import variational_fit
from add_nbs.sampling.model import PRIORS
from add_nbs.tables.columns import DataWarning
from add_nbs.training import depth_search
from add_nbs.training.train import train

TINY = dict(depth=2, width=8, members=1, steps=600, learning_rate=0.02, random_state=0)
rng = np.random.default_rng(0)
X = rng.normal(size=(100, 3))
Y = X[:, 0] - X[:, 1] + 0.1 * rng.normal(size=100)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])


def tiny(kind=BNNRegressor, **changes):
    return kind(**TINY | changes)


@parametrize_with_checks(
    [tiny(), tiny(BNNClassifier), tiny(inference="variational")],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": "batches of weighted and of repeated rows differ"
    },
)
def test_scikit_learn(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.DataConversionWarning")
def test_a_target_of_any_shape_gives_the_same_fit():
    flat, *others = (tiny().fit(X, y).predict(X) for y in (Y, Y[:, None], pd.DataFrame({"y": Y})))
    assert flat.shape == (100,)
    assert_array_equal(others, [flat, flat])
    for y in (Y, Y[:, None]):
        assert BaggingRegressor(tiny(), n_estimators=2, random_state=0).fit(X, y).score(X, Y) > 0.8


def test_every_number_type_gives_the_same_fit():
    x, y = np.rint(3 * X), np.rint(3 * Y)
    expected = tiny().fit(x, y).predict(x)
    for inputs in (x.astype("f4"), x.astype("i8"), x.tolist(), pd.DataFrame(x)):
        before, targets = copy.deepcopy(inputs), y.astype("i8")
        predicted = tiny().fit(inputs, targets).predict(inputs)
        assert predicted.dtype == np.float64
        assert_allclose(predicted, expected, atol=1e-9)
        assert_array_equal(inputs, before), assert_array_equal(targets, y)


def test_columns_are_matched_by_name():
    model = tiny().fit(FRAME, Y)
    assert_array_equal(model.predict(FRAME[["c", "a", "b"]]), model.predict(FRAME))
    with pytest.raises(UserError, match=r"\bc\b"):
        model.predict(FRAME[["a", "b"]])


def test_a_text_column_is_encoded():
    frame = FRAME.assign(colour=np.resize(["red", "green", "blue"], 100))
    model = tiny(steps=3000).fit(frame, Y + 5 * (frame["colour"] == "red"))
    assert model.relevance_.argmax() == 3 and len(model.relevance_) == 4
    with pytest.warns(DataWarning, match="colour"):
        model.predict(frame[:1].assign(colour="pink"))


def test_missing_cells_are_named_or_counted():
    x = X.copy()
    x[2, 0], x[7, 1] = np.nan, np.inf
    with pytest.raises(UserError, match="inf in row 7, column 1"):
        tiny().fit(x, Y)
    with pytest.raises(UserError, match="y is missing.*row 3"):
        tiny().fit(FRAME, pd.Series(Y, dtype="Float64").mask(np.arange(100) == 3))
    gaps = FRAME.astype("Float64")
    gaps.loc[4, "b"] = pd.NA
    with pytest.warns(DataWarning, match=r"\bb\b"):
        assert np.isfinite(tiny().fit(gaps, Y).predict(gaps)).all()


@pytest.mark.parametrize("inference", ["sampled", "variational"])
@pytest.mark.parametrize("prior", PRIORS)
def test_copies_and_files_predict_like_the_original(prior, inference, tmp_path):
    model = tiny(prior=prior, inference=inference, noise="input-dependent", hyperprior=HalfCauchy(0.5)).fit(
        FRAME, Y
    )
    joblib.dump(model, tmp_path / "model.joblib")
    copies = [pickle.loads(pickle.dumps(model)), joblib.load(tmp_path / "model.joblib"), copy.deepcopy(model)]
    for other in [*copies, load(model.save(tmp_path / "model.safetensors"))]:
        assert_array_equal(other.predict_interval(FRAME), model.predict_interval(FRAME))
        assert other.describe() == model.describe() and other.get_params() == model.get_params()
    assert_allclose(model.to_torch()(torch.tensor(X)), model.predict(FRAME), atol=SINGLE)
    assert clone(model).get_params() == model.get_params()
    with pytest.raises(NotFittedError):
        clone(model).predict(FRAME)


def test_pipelines_searches_and_parallel_validation():
    search = GridSearchCV(make_pipeline(StandardScaler(), tiny()), {"bnnregressor__steps": [2, 600]}, cv=2)
    assert search.fit(X, Y).best_params_ == {"bnnregressor__steps": 600}
    for prior in PRIORS:
        assert cross_val_score(tiny(prior=prior, steps=2000), X, Y, cv=2, n_jobs=2).min() > 0.8, prior


@pytest.mark.parametrize(
    "labels", [["no", "yes"], [False, True], [-3, 7, 9], np.array(["a", "b", "c"], object)]
)
@pytest.mark.parametrize("prior", ["ard-add", "regularized-horseshoe"])
def test_labels_of_any_kind(labels, prior, tmp_path):
    y = np.asarray(labels)[pd.qcut(Y, len(labels), labels=False)]
    model = load(tiny(BNNClassifier, prior=prior, steps=2000).fit(X, y).save(tmp_path / "model"))
    assert model.predict(X).dtype == y.dtype and model.score(X, y) > 0.8
    assert_allclose(model.predict_proba(X).sum(-1), 1)
    json.dumps(model.describe())


def test_the_torch_engine_fits_too():
    assert tiny(engine="torch", steps=200, noise="input-dependent").fit(X, Y).score(X, Y) > 0.8


def test_predictions_are_repeatable_and_independent_of_other_rows():
    model = tiny(members=2).fit(X, Y)
    many = np.tile(X, (30, 1))
    assert_allclose(model.predict_interval(many)[0][-1], model.predict_interval(X[-1:])[0][0], rtol=1e-9)
    assert_array_equal(model.predict(X), tiny(members=2, n_jobs=2).fit(X, Y).predict(X))
    assert_array_equal(model.predict_dist(X).sample(3), model.predict_dist(X).sample(3))
    assert model.predict_dist(X).sample(3).shape == (3, 100)


def test_memory_does_not_grow_with_rows_times_draws():
    model, many = tiny(members=3, steps=6000).fit(X, Y), np.tile(X, (500, 1))
    tracemalloc.start()
    model.predict_dist(many).log_prob(0.0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(model.draws_) * len(many) * 8 / 2  # half of one (draws, rows) array


def test_no_global_state_changes():
    torch.set_num_threads(2)
    try:
        before = torch.get_rng_state(), np.random.get_state()[1:3]
        for prior in ("ard-add", "horseshoe"):
            tiny(prior=prior, members=2, n_jobs=2).fit(X, Y).predict_dist(X).sample(2)
        assert torch.equal(before[0], torch.get_rng_state()) and torch.get_num_threads() == 2
        np.testing.assert_equal(before[1], np.random.get_state()[1:3])
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_units_do_not_matter(scale):
    assert tiny().fit(X * scale + scale, Y * scale).score(X * scale + scale, Y * scale) > 0.9


def test_a_constant_target_and_a_constant_column():
    assert_allclose(tiny().fit(X, np.full(100, 7.0)).predict(X), 7.0)
    model = tiny().fit(np.c_[X, np.ones(100)], Y)
    assert_array_equal(model.predict(np.c_[X, np.full(100, 1e6)]), model.predict(np.c_[X, np.ones(100)]))


@pytest.mark.parametrize(
    "argument",
    [
        {"prior": "flat"},
        {"hyperprior": "flat"},
        {"depth": 0},
        {"members": 1.5},
        {"steps": "many"},
        {"noise": "loud"},
        {"learning_rate": -1},
        {"batch_size": 0},
        {"engine": "fast"},
        {"device": "tpu"},
        {"bounds": 0},
        {"bounds": (1, 0)},
        {"bounds": ("a", None)},
        {"bounds": (0, None), "noise": 0.1},
    ],
)
def test_a_bad_argument_is_named(argument):
    with pytest.raises(UserError, match=next(iter(argument))):
        tiny(**argument).fit(X, Y)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a computer without a GPU")
def test_an_absent_gpu_gets_a_plain_message():
    with pytest.raises(UserError, match="No CUDA GPU"):
        tiny(device="cuda").fit(X, Y)


@pytest.mark.gpu
@pytest.mark.parametrize("prior", PRIORS)
def test_a_model_fitted_on_a_gpu_opens_without_one(prior, tmp_path, monkeypatch):
    model = tiny(prior=prior, steps=1500, device="cuda").fit(X, Y)
    assert model.score(X, Y) > 0.8
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert_allclose(
        in_a_new_process(model.save(tmp_path / "m"), "m.predict([[1, 2, 3]]).tolist()"),
        model.predict([[1, 2, 3]]),
    )


def in_a_new_process(path, expression):
    code = (
        f"import json, sys, add_nbs, pandas; m = add_nbs.load(sys.argv[1]); print(json.dumps({expression}))"
    )
    return json.loads(subprocess.check_output([sys.executable, "-c", code, path]))


def test_a_file_opens_in_a_new_process(tmp_path):
    model, row = tiny().fit(FRAME, Y), {"a": [1.0], "b": [2.0], "c": [0.0]}
    expression = f"[m.describe(), [float(end[0]) for end in m.predict_interval(pandas.DataFrame({row}))]]"
    described, interval = in_a_new_process(model.save(tmp_path / "model"), expression)
    assert described == model.describe()
    assert_allclose(interval, np.ravel(model.predict_interval(pd.DataFrame(row))), rtol=1e-12)


def test_bad_files_get_clear_errors(tmp_path):
    content = tiny().fit(X, Y).save(tmp_path / "model").read_bytes()
    cases = {
        "cut short": content[: len(content) // 2],
        "not an add-nbs model, or": pickle.dumps("hello"),
        "but not an add-nbs model": safetensors.torch.save({"w": torch.ones(1)}),
        "Upgrade add-nbs": content.replace(b'"version":"6"', b'"version":"7"'),
        "checksum": content.replace(b"regression", b"regrassion"),
        "damaged": b"",
    }
    for message, damaged in cases.items():
        (tmp_path / "bad").write_bytes(damaged)
        with pytest.raises(DataError, match=message):
            load(tmp_path / "bad")
    with pytest.raises(DataError, match="no model file"):
        load(tmp_path / "absent")


def test_relevance_is_the_change_on_shuffling_through_the_whole_network():
    frame = pd.concat([FRAME] * 2).assign(colour=np.resize(["red", "green", "blue"], 200))
    model = tiny(members=1).fit(frame, np.tile(Y, 2) + (frame["colour"] == "red"))
    draws, x = model.draws_, torch.tensor(model.encoder_.transform(frame))
    z, other = x[np.random.default_rng(0).choice(200, (2, 400), p=np.full(200, 1 / 200))]

    def mean(rows):
        return draws.likelihood.centre_of(draws.outputs(rows)[:: -(-len(draws) // 32)]).mean(0)

    shuffled = [torch.where(torch.tensor(model.encoder_.groups == j), other, z) for j in range(4)]
    change = np.array([(mean(rows) - mean(z)).norm() for rows in shuffled])
    assert draws.network.ramps
    assert_allclose(model.relevance_, change / change.max(), atol=1e-4)


@pytest.mark.parametrize("prior", ["ard-add", "horseshoe"])
def test_on_a_gpu_variational_members_train_as_one_stack(prior, monkeypatch):
    calls = []

    def on_the_cpu(nets, *arguments, **options):
        calls.append((options["device"], len(nets)))
        return train(nets, *arguments, **options | {"device": "cpu", "engine": "torch"})  # which stacks them

    monkeypatch.setattr(requests, "choose_device", torch.device)
    monkeypatch.setattr(variational_fit, "train", on_the_cpu)
    monkeypatch.setattr(depth_search, "train", on_the_cpu)
    model = tiny(prior=prior, members=3, steps=150, inference="variational", device="cuda").fit(X, Y)
    assert calls[0] == ("cuda", 3) and len({member["elbo"] for member in model.members_}) == 3
    assert model.score(X, Y) > 0.8


class Own(HalfCauchy):
    pass


def test_a_pickle_holds_the_model_file_and_none_of_our_inner_classes():
    model = tiny(BNNClassifier, hyperprior=Own(0.5)).fit(FRAME, Y > 0)
    model.metadata_["since"], model.note = pd.Timestamp(0), "mine"
    content = pickle.dumps(model)
    assert b"safetensors" not in content and b'"format":"add-nbs"' in content
    assert b"torch" not in content and content.count(b"add_nbs.") == 1
    again = pickle.loads(content)
    assert (again.hyperprior, again.metadata_, again.note) == (model.hyperprior, model.metadata_, "mine")
    assert_array_equal(again.predict_proba(FRAME), model.predict_proba(FRAME))


def test_a_refit_with_a_bad_argument_keeps_the_earlier_fit():
    x = np.random.default_rng(0).normal(size=(30, 2))
    model = BNNRegressor(steps=20, prune=False, random_state=0).fit(x, x[:, 0])
    before = model.predict(x)
    with pytest.raises(ValueError, match="steps"):
        model.set_params(steps=-1).fit(x, x[:, 0])
    assert np.array_equal(model.predict(x), before)
