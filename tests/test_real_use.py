"""Other libraries' frames, later dates, new gaps, and what a model file or a held-out score may give away."""

import io
import warnings
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from add_nbs import BNNClassifier, BNNRegressor, DataError
from add_nbs.commands.held_out import held_out_rows
from add_nbs.estimator.inputs.encoding import Encoder
from add_nbs.tables.reading import read_table

pytestmark = pytest.mark.filterwarnings("ignore::add_nbs.tables.columns.DataWarning")
rng = np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(1600, 8)), columns=list("abcdefgh")).assign(
    town=rng.choice(["x", "y", "z"], 1600)
)
Y = 2 * X["a"] + X["b"] + (X["town"] == "x") + 0.3 * rng.normal(size=1600)


def short(kind=BNNRegressor, **options):
    return kind(**dict(effort="fast", prune=False, random_state=0) | options)


@pytest.fixture(scope="module")
def model():
    return short().fit(X[:800], Y[:800])


FORMS = {
    "polars": lambda frame: pl.from_pandas(frame).with_columns(pl.col("town").cast(pl.Categorical)),
    "pyarrow": pa.table,
    "backed by Arrow": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "dict": lambda frame: frame.to_dict("list"),
    "records": lambda frame: frame.to_dict("records"),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_any_frame_is_read_by_name(model, form):
    assert_array_equal(model.predict(form(X[:20].iloc[:, ::-1])), model.predict(X[:20]))
    fits = [short(steps=200, members=1).fit(rows, Y[:60]) for rows in (form(X[:60]), X[:60])]
    assert_array_equal(*(fit.predict(X[:20]) for fit in fits))


def test_one_record_and_labels_of_any_length(model):
    assert_array_equal(model.predict(X.iloc[0].to_dict()), model.predict(X[:1]))
    labels = np.array(X["town"][:60].tolist(), np.dtypes.StringDType())
    assert short(BNNClassifier, steps=200).fit(X[:60], labels).classes_.tolist() == ["x", "y", "z"]


def test_one_call_gives_one_warning(model):
    rows = X[:3].assign(town="new") * 1
    rows.iloc[0, :8], rows.iloc[1, :8] = np.nan, 1e3
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.predict_interval(rows)
    assert len(caught) == 1 and "more such remarks" in str(caught[0].message)


@pytest.mark.parametrize(("column", "hidden"), [("a", 2.0), ("b", 1.0), ("h", 0.0)])
def test_a_new_gap_widens_the_interval_by_as_much_as_its_column_matters(model, column, hidden):
    rows = X[800:].assign(**{column: np.nan})
    mean, std = model.predict(rows, return_std=True)
    assert std.mean() == pytest.approx(np.hypot(0.3, hidden), rel=0.2)
    assert_array_equal(mean, model.predict(rows))
    lower, upper = model.predict_interval(rows)
    assert 0.84 < np.mean((lower <= Y[800:]) & (upper >= Y[800:])) < 0.96


@pytest.mark.parametrize(
    ("spacing", "cycles"), [("MS", ["year"]), ("QS", ["year"]), ("5D", ["year"]), ("3D", ["week", "year"])]
)
def test_a_date_gets_the_cycles_that_its_spacing_can_show(spacing, cycles):
    dates = pd.DataFrame({"date": pd.date_range("2010", "2016", freq=spacing)})
    assert Encoder.fit(dates).rules[0].cycles == cycles


def test_the_band_of_an_effect_is_that_of_the_average(model):
    ax = model.plot_effects(X[:200]).axes[0]
    corners = ax.collections[0].get_paths()[0].vertices
    drawn = corners[corners[:, 0] == corners[:, 0].min(), 1]
    averages = model.sample_functions(X[:200].assign(a=corners[:, 0].min()), len(model.draws_)).mean(1)
    assert_allclose([drawn.min(), drawn.max()], np.quantile(averages, [0.05, 0.95]), atol=1e-4)


def test_the_report_shows_predictions_over_time(tmp_path):
    days = pd.DataFrame({"day": pd.date_range("2020", periods=200)})
    y = np.arange(200) / 20 + rng.normal(size=200)
    assert "Over time" in short().fit(days, y).report(tmp_path / "report.html", days, y).read_text()


def test_a_model_file_holds_no_identifier(tmp_path):
    names = [f"person{i}@example.org" for i in range(100)]
    rows = X[:100].assign(dropped=names, pooled=["declined"] * 5 + names[5:])
    assert b"example.org" not in short(steps=200).fit(rows, Y[:100]).save(tmp_path / "model").read_bytes()


def test_held_out_rows_share_no_copy_with_the_others():
    rows, y = (pd.concat([own[:100]] * 3, ignore_index=True) for own in (X, Y))
    held = held_out_rows(y, "regression", 0, rows)
    assert held.sum() == 60 and not np.isin(y[held], y[~held]).any()
    few = pd.DataFrame({"dose": rng.integers(2, size=200)})  # where equal rows are separate observations
    assert held_out_rows(pd.Series(rng.integers(2, size=200), name="y"), "classification", 0, few).sum() == 40


@pytest.mark.parametrize("code", [-200, -73.5, 4000])
def test_any_far_pile_in_the_target_is_refused_by_its_value(code):
    y = (5 + Y[:300].abs()).mask(np.arange(300) < 12, code)
    with pytest.raises(ValueError, match=f"The target is {code} in 12 rows"):
        BNNRegressor().fit(X[:300], y)


def read(tmp_path, text, name="table.csv", **options):
    (tmp_path / name).write_text(text)
    return read_table(tmp_path / name, **options).frame


def test_only_numbers_that_count_are_identifiers():
    bores = rng.choice(np.arange(2000, 9000), 50, replace=False)
    kinds = [
        Encoder.fit(pd.DataFrame({"ID": own, "a": X["a"][:50]})).kinds["ID"]
        for own in (bores, np.sort(bores), bores.argsort())
    ]
    assert kinds == ["number", "dropped", "dropped"]


def test_a_row_that_ties_with_the_least_values_is_no_statistic(tmp_path):
    rows = [f"t{i},{1300 + 37 * i},{95 + 7 * i},{9000 + 311 * i}" for i in range(25)]
    assert (
        len(read(tmp_path, "\n".join(["trim,cc,hp,price", "base,1197,82,8500", *rows, "STD,1197,82,8100"])))
        == 27
    )


def test_thousands_beside_millions_are_refused(tmp_path):
    cells = [f"{50 * i}k" if i < 20 else f"{i / 20:g}M" for i in range(1, 40)]
    with pytest.raises(DataError, match="followers"):
        read(tmp_path, "followers,y\n" + "\n".join(f"{cell},{i % 7}" for i, cell in enumerate(cells)))


def test_iso_durations_with_fractions(tmp_path):
    found = read(tmp_path, "time,y\nPT1.5H,1\nPT1.5M,5\nPT120M,2\nP1DT2S,7\n")
    assert found["time"].tolist() == [5400, 90, 7200, 86_402]


def test_files_that_only_look_unusual(tmp_path):
    head = "@relation r\n@attribute use {car,'used, car'}\n@attribute y numeric\n@data\n"
    assert (
        read(tmp_path, head + "car,1\n'used, car',?\ncar,4\n", "table.arff")["use"].tolist()[1] == "used, car"
    )
    assert read(tmp_path, "PAR1,y\n1,5\n3,2\n8,4\n").shape == (3, 2)
    lined_up = "".join(f'{i * 7 % 13}.5   {i * 5 % 11}.0\t"van {i}"\n' for i in range(12))
    assert read(tmp_path, lined_up, header_row=0).iloc[1].tolist() == [7.5, 5, "van 1"]


def test_a_stray_cell_matters_only_with_a_value_on_the_sheet_that_is_read(tmp_path):
    book = openpyxl.Workbook()
    for row in [("a", "b"), *((i * 7 % 13, i * 5 % 11) for i in range(12))]:
        book.active.append(row)
    book.create_sheet("notes")["Z1048576"] = "x"
    book.save(saved := io.BytesIO())

    def with_cell(cell):
        with zipfile.ZipFile(saved) as old, zipfile.ZipFile(tmp_path / "book.xlsx", "w") as new:
            for name in old.namelist():
                row = b'<row r="1000000">%s</row></sheetData>' % cell if "sheet1" in name else b"</sheetData>"
                new.writestr(name, old.read(name).replace(b"</sheetData>", row))
        return tmp_path / "book.xlsx"

    assert len(read_table(with_cell(b'<c r="Z1000000" s="0"></c>'), sheet="Sheet").frame) == 12
    with pytest.raises(DataError, match="stray cells"):
        read_table(with_cell(b'<c t="n" r="Z1000000"><v>1</v></c>'), sheet="Sheet")
