"""ONNX Runtime gives what the model gives. An export takes seconds, so one file holds all kinds of regression."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from numpy.testing import assert_allclose

import add_nbs
from add_nbs import BNNClassifier, BNNRegressor
from add_nbs.errors import UserError
from add_nbs.estimator.io import onnx_files
from add_nbs.estimator.io.onnx_files import WithSpread, write_onnx
from add_nbs.estimator.several_targets import SideBySide

rng = np.random.default_rng(0)
Z = rng.normal(size=(400, 3))
X = Z * [20, 1, 1] + [1.7e9, 0, 0]  # timestamps within a minute or two, which float32 cannot tell apart
y = Z[:, 0] + np.sin(Z[:, 1]) + 0.2 * np.exp(Z[:, 1] / 2) * rng.normal(size=400)
SMALL = dict(members=1, depth=2, width=6, steps=1000, random_state=0)
TRAINED = SMALL | dict(inference="variational")


def opened(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path.read_bytes(), options)
    return session, {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}


def test_every_kind_of_regression_is_a_column_of_one_file(tmp_path):
    def fitted(target=y, **arguments):
        return BNNRegressor(**arguments).fit(X[:150], target[:150]).to_torch()

    predictors = {
        "sampled": fitted(**SMALL, inference="sampled", noise="input-dependent"),
        "counts on a grid": fitted(np.exp(y).round(), **SMALL),
        "log-normal": fitted(np.exp(y), **SMALL, likelihood="log-normal"),
        "variational": fitted(**TRAINED, noise="input-dependent"),
        "horseshoe, in tiny units": fitted(
            1e-9 * (y + 3), **TRAINED | dict(depth=1), prior="regularized-horseshoe", noise="constant"
        ),
    }
    module = WithSpread(SideBySide(list(predictors.values())))
    path = write_onnx(tmp_path / "model.onnx", module, ["x0", "x1", "x2"], targets=list(predictors))
    session, names = opened(path)
    assert names == {"feature_names": ["x0", "x1", "x2"], "target_names": list(predictors)}
    for rows in (1, 7, 400):
        mean, std = session.run(["mean", "std"], {"x": X[:rows]})
        assert mean.shape == std.shape == (rows, len(predictors))
        for column, (name, predictor) in enumerate(predictors.items()):
            f, variances = (part.numpy() for part in predictor.moments(torch.tensor(X[:rows])))
            spread = np.sqrt(f.var(0) + variances.mean(0))
            assert_allclose((mean[:, column] - f.mean(0)) / spread, 0, atol=1e-6, err_msg=name)
            assert_allclose(std[:, column], spread, rtol=1e-6, err_msg=name)
    assert np.corrcoef(mean.T, Z[:, 0])[-1].min() > 0.3  # each does depend on the timestamp
    assert b"Sigmoid" not in path.read_bytes()  # older runtimes fuse it into an operator that has no float64
    assert (
        list(tmp_path.iterdir()) == [path]
        and str(Path(add_nbs.__file__).parent).encode() not in path.read_bytes()
    )


@pytest.fixture(scope="module")
def classifier():
    labels = np.array(["low", "middling", "high"])[np.digitize(y, [-0.5, 0.5])]
    return BNNClassifier(**SMALL).fit(X[:150], labels[:150])


def test_a_classifier_gives_its_probabilities(classifier, tmp_path):
    path = write_onnx(tmp_path / "model.onnx", classifier.draws_, ["time", "a", "b"], classifier.classes_)
    session, names = opened(path)
    assert names == {"feature_names": ["time", "a", "b"], "classes": ["high", "low", "middling"]}
    for rows in (1, 7, 400):
        [found] = session.run(["probabilities"], {"x": X[:rows]})
        assert_allclose(found, classifier.predict_proba(X[:rows]), atol=1e-5)
    assert classifier.draws_.training  # the export worked on a copy


def test_a_refusal_names_its_cause_and_writes_nothing(classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_files, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"add-nbs\[onnx\]"):
        classifier.to_onnx(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
