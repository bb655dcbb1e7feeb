"""What programs and pickles of earlier releases rely on. The files in released/ are never made again."""

import json
import pickle
import subprocess
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest
import torch
from engine_checks import SINGLE, in_double_precision, some_data
from numpy.testing import assert_allclose

from add_nbs.training.schedules import Schedule, TrainingSet
from add_nbs.training.train import train

FOLDER = Path(__file__).parent / "released"
NAMES = json.loads((FOLDER / "names-0.1.json").read_text())
EXPECTED = json.loads((FOLDER / "pickles-0.1.json").read_text())


def unpickled():
    return pickle.loads((FOLDER / "pickles-0.1.pkl").read_bytes())


@pytest.mark.parametrize("module", NAMES)
def test_every_released_name_is_at_its_old_path(module):
    starred = {}
    exec(f"from {module} import *", starred)
    assert set(NAMES[module].split()) <= set(starred)
    for value in (starred[name] for name in NAMES[module].split()):
        if isinstance(value, type) and value.__module__.startswith("add_nbs."):
            assert value is getattr(import_module(value.__module__), value.__name__)


def test_an_old_path_works_as_the_first_import():
    code = (
        "import add_nbs.tabular.columns; from add_nbs.tabular import columns; import add_nbs.tables.columns as new;"
        "assert add_nbs.tabular.columns is columns is new and new.__spec__.name == 'add_nbs.tables.columns'"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_path_that_never_existed_is_not_found():
    with pytest.raises(ModuleNotFoundError):
        import_module("add_nbs.tabular.nothing")


@pytest.mark.parametrize("name", EXPECTED["models"])
def test_a_pickled_estimator_predicts_as_it_did(name, tmp_path):
    model, X = unpickled()["models"][name], pd.DataFrame(EXPECTED["rows"])
    for each in (model, import_module("add_nbs").load(model.save(tmp_path / "model.safetensors"))):
        predict = each.predict_proba if name == "classifier" else partial(each.predict, return_std=True)
        assert_allclose(predict(X), EXPECTED["models"][name], atol=SINGLE)
        with in_double_precision():
            assert_allclose(predict(X), EXPECTED["models"][name], rtol=1e-9)
        assert "80 rows" in each.summary()


def test_an_estimator_that_was_pickled_unfitted_can_be_fitted():
    data = some_data()
    model = unpickled()["unfitted"].set_params(steps=200, members=1, width=4).fit(data.x, data.y)
    assert model.predict(data.x).shape == data.y.shape


@pytest.mark.parametrize("name", EXPECTED["networks"])
def test_a_pickled_network_computes_as_it_did_and_trains_on(name):
    net, x = unpickled()["networks"][name], torch.tensor(EXPECTED["x"])
    assert_allclose(
        net(x, torch.ones_like).detach(), EXPECTED["networks"][name]["outputs"], rtol=1e-4, atol=1e-6
    )
    assert_allclose(net.kl().item(), EXPECTED["networks"][name]["kl"], rtol=1e-5)
    losses = train(net, TrainingSet(x, x[:, 0]), Schedule(30, learning_rate=0.01), engine="torch")
    assert losses[0, -1] < losses[0, 0]
