"""What users have stored opens whole. The samples beside this file were written once, and are never made again."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from add_nbs import load, nn

HERE = Path(__file__).parent
MODULES = json.loads((HERE / "converted-0.1" / "expected.json").read_text())


def plain_module(shape):
    t = torch.nn
    if shape == "dense":
        return t.Sequential(t.Linear(4, 6), t.ReLU(), t.Linear(6, 2))
    image = t.Conv2d(1, 3, 3), t.BatchNorm2d(3), t.ReLU(), t.Flatten(2)
    return t.Sequential(*image, t.Conv1d(3, 2, 2), t.Flatten(), t.Linear(6, 2))


@pytest.mark.parametrize("way", ["module", "state"])
@pytest.mark.parametrize("name", MODULES)
def test_a_converted_module_opens_and_computes_as_it_did(name, way):
    expected = MODULES[name]
    net = stored = torch.load(HERE / "converted-0.1" / f"{name}.{way}.pt", weights_only=way == "state")
    if way == "state":
        net = nn.bayesify(plain_module(expected["shape"]), **expected["arguments"]).eval()
        net.load_state_dict(stored)
    x = torch.tensor(expected["x"])
    with nn.posterior_mean(net):
        assert_allclose(net(x).detach(), expected["mean"], atol=1e-5)
    assert_allclose(nn.draws(net, x, 2, seed=0), expected["draws"], atol=1e-5)
    assert_allclose(nn.kl(net).item(), expected["kl"], rtol=1e-5)


@pytest.mark.parametrize("name", ["lstm", "transformer"])
def test_a_module_that_drew_its_weights_by_hooks_opens_and_computes_as_it_did(name):
    stored = torch.load(HERE / "converted-hooks" / f"{name}.pt", weights_only=False)
    net, x = stored["module"], stored["x"]
    first = (lambda outputs: outputs[0]) if name == "lstm" else (lambda outputs: outputs)
    with torch.no_grad():
        with nn.one_draw(net, 0):
            assert_allclose(first(net(x)), stored["draw"], atol=1e-5)
        with nn.posterior_mean(net):
            assert_allclose(first(net(x)), stored["mean"], atol=1e-5)
        plain = nn.to_plain(net)
        assert_allclose(first(plain(x)), stored["mean"], atol=1e-5)
    assert b"add_nbs" not in pickle.dumps(plain)


MODELS = sorted(HERE.glob("format-*/*.safetensors"))


def test_every_format_has_samples():
    assert {path.parent.name for path in MODELS} == {f"format-{n}" for n in range(1, 7)}


@pytest.mark.filterwarnings("ignore::add_nbs.tables.columns.DataWarning")
@pytest.mark.parametrize("path", MODELS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_model_file_opens_and_predicts_as_it_did(path, tmp_path):
    model, expected = load(path), json.loads(path.with_suffix(".json").read_text())
    rows, method = (
        pd.DataFrame(expected["rows"]),
        "predict_proba" if model.task == "classification" else "predict_interval",
    )
    predicted, unit = getattr(model, method)(rows), expected.get("target_sd", 1)
    # Classifiers of format 4 fell to even odds beyond the training rows, where each sample has its last row.
    same = slice(-1 if path.parent.name == "format-4" and model.task == "classification" else None)
    assert_allclose(predicted[same], expected["predicted"][same], atol=1e-5 * unit, rtol=1e-5)
    if "mean" in expected:
        dist = model.predict_dist(rows)
        for name in ("mean", "model_std", "noise_std"):
            assert_allclose(getattr(dist, name), expected[name], atol=1e-5 * unit, rtol=1e-4)
        for name in ("log_prob", "cdf"):
            assert_allclose(getattr(dist, name)(expected["at"]), expected[name], atol=1e-3)
        x = torch.tensor(model.encoder_.transform(rows))
        assert_allclose(model.to_torch()(x), expected["mean"], atol=1e-5 * unit, rtol=1e-4)
    if "exposure" in expected:
        assert_allclose(model.predict(rows, exposure=expected["exposure"]), expected["counts"], rtol=1e-4)
    if "compact" in expected:
        small = model.compact()
        assert_allclose(getattr(small, method.replace("_interval", ""))(rows), expected["compact"], atol=1e-6)
        assert_allclose(
            getattr(model, method)(rows, groups=expected["groups"]), expected["in_groups"], atol=1e-4
        )
    assert holds(model.describe(), expected["described"]) and model.summary()
    for again in (load(model.save(tmp_path / "again")), pickle.loads(pickle.dumps(model))):
        assert_array_equal(getattr(again, method)(rows), predicted)
        assert again.describe() == model.describe()
    assert np.isfinite(model.sample_functions(rows, 3)).all()


def holds(found, stored):
    """Whether all that was stored is still said. More may be."""
    return (
        all(holds(found[key], stored[key]) for key in stored) if isinstance(stored, dict) else found == stored
    )
