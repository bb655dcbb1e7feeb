"""What users have stored opens whole. The samples beside this file were written once, and are never made again."""

import json
from pathlib import Path

import pytest
import torch
from numpy.testing import assert_allclose

from add_nbs import nn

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
