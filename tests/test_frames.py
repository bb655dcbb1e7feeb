"""A DataFrame is read as its CSV file is, and a later row as the training rows were."""

import io
import json
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from add_nbs import BNNRegressor, load
from add_nbs.commands.fit_table import fit_table
from add_nbs.commands.predict_table import predict_table
from add_nbs.errors import UserError
from add_nbs.estimator.inputs.encoding import Encoder, Rule
from add_nbs.tables.columns import DataWarning, kind_of, values

TINY = {"depth": 1, "width": 6, "members": 1, "steps": 200, "noise": "constant", "random_state": 0}
N = np.arange(40)
DAYS = pd.date_range("2023-01-31", periods=len(N))
# Each column's kind, its cells as written, and the values that they stand for.
COLUMNS = {
    "area": ("number", N + 0.5, N + 0.5),
    "sold": ("date", DAYS.strftime("%d/%m/%Y"), N + 19_388),
    "listed": ("date", DAYS.strftime("%m/%d/%y 06:00 PM"), N + 19_388.75),
    "price": ("number", [f"{2345.5 + 100 * i:,.2f}" for i in N], 2345.5 + 100 * N),
    "rent": ("number", [f"${1000 + i:,}" for i in N], 1000 + N),
    "weight": ("number", [f"{i} kg" for i in N], N),
    "share": ("number", [f"{i}%" for i in N], N / 100),
    "garden": ("boolean", ["Yes", "no"] * 20, 1 - N % 2),
    "colour": ("category", ["blue", "red"] * 20, N % 2),
}


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """A file, what pandas reads of its inputs, and the models that the command and Python fit to them."""
    path = tmp_path_factory.mktemp("both") / "houses.csv"
    written = pd.DataFrame({name: cells for name, (_, cells, _) in COLUMNS.items()})
    written.assign(y=np.sin(N / 9)).to_csv(path, index=False)
    X = pd.read_csv(path, float_precision="round_trip")
    y = X.pop("y")
    fit_table(path, "y", path.with_name("command"), settings=TINY)
    BNNRegressor(**TINY).fit(X, y).save(path.with_name("python"))
    return path, X, load(path.with_name("command")), load(path.with_name("python"))


def test_a_frame_and_its_file_give_the_same_columns(both):
    _, X, command, python = both
    assert python.encoder_.rules == command.encoder_.rules
    features = pd.DataFrame(python.encoder_.transform(X), columns=python.encoder_.feature_names)
    for name, (kind, _, expected) in COLUMNS.items():
        assert python.encoder_.kinds[name] == kind
        assert_array_equal(features["colour=red" if kind == "category" else name], expected)
    assert_array_equal(python.predict(X), command.predict(X))


@pytest.mark.filterwarnings("error")
def test_a_single_row_is_read_as_in_training(both):
    _, X, command, python = both
    assert (X.sold[1], X.listed[1][:8], X.rent[1]) == ("01/02/2023", "02/01/23", "$1,001")
    for model in (command, python, pickle.loads(pickle.dumps(python))):
        assert_array_equal(model.encoder_.transform(X[1:2]), model.encoder_.transform(X)[1:2])


def test_the_command_predicts_with_a_model_from_python(both):
    path, X, _, python = both
    predict_table(path.with_name("python"), path, out := io.StringIO())
    assert_allclose(pd.read_csv(io.StringIO(out.getvalue()))["mean"], python.predict(X))


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ({"sold": "01/31/2023"}, "notation of the rest"),
        ({"price": "2.345,60"}, "notation of the rest"),
        ({"weight": "3 lb"}, "was in 'kg'"),
        ({"garden": "maybe"}, "not true or false"),
    ],
)
def test_a_row_in_another_notation_is_refused(both, cell, message):
    _, X, _, python = both
    with pytest.raises(UserError, match=message) as caught:
        python.predict(X[:1].assign(**cell))
    assert "--" not in str(caught.value)


def test_a_row_of_values_needs_no_notation(both):
    _, X, _, python = both
    typed = X[:1].assign(sold=DAYS[0], price=2345.5, weight=0, share=0.0, garden=True)
    assert_array_equal(python.predict(typed), python.predict(X[:1]))


@pytest.mark.parametrize(
    ("cells", "cure"), [(["1,234", "7"], "thousands="), (["01/02/2024", "03/04/2024"], "pd.to_datetime")]
)
def test_what_nothing_settles_is_refused(cells, cure):
    with pytest.raises(UserError, match=f"'x', row 0: .* two ways.*{cure}"):
        Encoder.fit(pd.DataFrame({"x": cells, "n": [1.0, 2.0]}))
    assert values(pd.Series(cells), kind_of(pd.Series(cells)))[1][0]


@pytest.mark.parametrize(("other", "first"), [([0.5, 2.0], 1234), (["0,5", "2"], 1.234)])
def test_another_column_settles_the_decimal_mark(other, first):
    frame = pd.DataFrame({"x": ["1,234", "7"], "other": other})
    assert Encoder.fit(frame).transform(frame[:1])[0, 0] == first


def test_a_guess_is_warned_of_once_and_kept():
    frame = pd.DataFrame({"x": ["01.02.1970", "03.02.1970"]})
    with pytest.warns(DataWarning, match="day first") as caught:
        assert Encoder.fit(frame).transform(frame[:1])[0, 0] == 31
    assert len(caught) == 1


def test_a_frame_is_left_as_it_was_whatever_its_index():
    frame = pd.DataFrame({"x": ["$1", "$2", "$3"], "c": list("aba"), "n": [1, -999, 2]}, index=[5, 5, 0])
    before, encoder = frame.copy(), Encoder.fit(frame)
    encoder.notation["missing"] = ["-999"]
    with pytest.warns(DataWarning, match="'n': filled 1"):
        assert_array_equal(encoder.transform(frame), [[1, 0, 1], [2, 1, 1], [3, 0, 2]])
    assert frame.equals(before)


def test_an_encoder_without_a_notation_reads_as_it_always_did():
    """Earlier releases stored none, and took such prices and dates for categories."""
    rules = [
        Rule("price", "category", [0.5, 0.5], ["$1,200", "$900"]),
        Rule("sold", "category", [0.5, 0.5], ["01/02/2023", "02/01/2023"]),
        Rule("x", "number", [0.0]),
        Rule("day", "date", [0.0]),
    ]
    pickled = Encoder(rules, [])
    del pickled.notation
    stored = json.loads(json.dumps({"rules": [*map(vars, rules)], "notes": []}))
    rows = pd.DataFrame(
        {"price": ["$900", "$1,200"], "sold": "01/02/2023", "x": [b"1.5", "1.234"], "day": "1970-01-03"}
    )
    for encoder in (pickle.loads(pickle.dumps(pickled)), Encoder.from_dict(stored)):
        assert_array_equal(encoder.transform(rows), [[1, 0, 1.5, 2], [0, 0, 1.234, 2]])


@pytest.mark.parametrize("key", ["settled", "units", "missing", "shown"])
@pytest.mark.parametrize("value", [None, 3, [None], {"x": 1}, {"x": ["dmy", 1]}])
def test_a_damaged_notation_is_refused(key, value):
    data = Encoder.fit(pd.DataFrame({"x": ["1,5", "2"]})).to_dict()
    data["notation"][key] = value
    with pytest.raises(UserError, match="damaged"):
        Encoder.from_dict(data)


@pytest.mark.filterwarnings("ignore::add_nbs.tables.columns.DataWarning")
def test_columns_copied_in_blocks_equal_those_taken_one_by_one():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(3000, 200))).add_prefix("x").astype({"x3": "f4", "x9": "Float64"})
    frame.insert(5, "kind", rng.choice(list("abc"), 3000))
    encoder = Encoder.fit(frame := frame.assign(x7=rng.integers(0, 9, 3000), x8=1.0))
    frame.loc[4, "x150"] = np.nan
    new = frame.iloc[:, ::-1].set_axis(np.arange(3000) // 2)
    found = encoder.transform(new)
    np.testing.assert_array_equal(found, encoder.transform(new.astype(object)))
    assert found.shape == (3000, 200) and np.isfinite(found).all()
