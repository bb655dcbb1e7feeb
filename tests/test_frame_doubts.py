"""The estimators treat a doubtful DataFrame as the command treats its file."""

import numpy as np
import pandas as pd
import pytest

from add_nbs import BNNClassifier, BNNRegressor, load
from add_nbs.cli import main
from add_nbs.tables.columns import DataWarning

TINY = {"depth": 1, "width": 4, "members": 1, "steps": 50, "noise": "constant", "random_state": 0}
AREA = np.random.default_rng(0).normal(90, 20, 40).round(1)
HOUSES = pd.DataFrame({"city": ["Hull", "York"] * 20, "area": AREA, "y": 1500 * AREA})
TOTALLED = pd.concat([HOUSES, pd.DataFrame([{"city": "Total", **HOUSES[["area", "y"]].sum()}])])


def test_a_row_of_totals_is_not_fitted():
    X = TOTALLED[["city", "area"]]
    for estimator, y in [(BNNRegressor, TOTALLED.y), (BNNClassifier, [*"ab" * 20, None])]:
        with pytest.warns(DataWarning, match="Left out row 0 .'Total'"):
            assert estimator(**TINY).fit(X, y, np.ones(41)).n_rows_ == 40


def test_codes_and_counters_are_warned_of():
    X = pd.DataFrame({"rivi": range(40), "area": np.where(np.arange(40) % 10, AREA, -999)})
    with pytest.warns(DataWarning) as caught:
        BNNRegressor(**TINY).fit(X, np.sort(AREA))
    said = " ".join(str(warning.message) for warning in caught)
    assert "--missing=-999" in said and "'rivi' counts the rows" in said


def test_the_flags_that_the_messages_name(tmp_path):
    sheet = TOTALLED.assign(sold=pd.date_range("2024-01-01", periods=41).strftime("%y-%m-%d"), y=range(41))
    sheet.to_csv(tmp_path / "t.csv", index=False)
    flags = "--target y --depth 1 --width 4 --members 1 --steps 50 --jobs 1 --date-order ymd --keep-rows 42"
    assert main(["fit", str(tmp_path / "t.csv"), "--out", str(tmp_path / "m"), *flags.split()]) == 0
    assert load(tmp_path / "m").n_rows_ == 41
