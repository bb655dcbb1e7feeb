"""Merged cells, footnotes, joined files and blocks of statistics: the rows that remain are the data."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from openpyxl import load_workbook
from test_summary_rows import houses, summary

from add_nbs import BNNClassifier
from add_nbs.errors import UserError
from add_nbs.estimator.inputs.data_checks import without_summary_rows
from add_nbs.tables.reading import read_table

pytestmark = pytest.mark.filterwarnings("ignore::add_nbs.tables.columns.DataWarning")
H = houses()
CSV = H.to_csv(index=False)


@pytest.fixture
def read(tmp_path):
    def read(text, expect=("y",)):
        (tmp_path / "t.csv").write_text(
            text if isinstance(text, str) else text.to_csv(index=False), newline=""
        )
        return read_table(tmp_path / "t.csv", expect=expect)

    return read


@pytest.mark.parametrize("corner", [0, 2])
def test_a_merged_cell_belongs_to_each_of_its_rows(tmp_path, corner):
    rows = H.assign(floor=np.arange(120) // 7, area=H.area.mask(H.index == 5))
    rows.set_index(["city", "floor"]).to_excel(tmp_path / "t.xlsx", startrow=corner, startcol=corner)
    table = read_table(tmp_path / "t.xlsx")
    for name in rows:
        assert_array_equal(np.asarray(table.frame[name]), rows[name].to_numpy())
    assert "merged" in " ".join(table.notes)


def test_a_header_two_rows_high_is_read_once(tmp_path):
    H.to_excel(path := tmp_path / "t.xlsx", index=False)
    (book := load_workbook(path)).active.insert_rows(2)
    for column in "ABC":
        book.active.merge_cells(f"{column}1:{column}2")
    book.save(path)
    assert_array_equal(read_table(path).frame.y, H.y)


@pytest.mark.parametrize("below", ["\nSource: Land Registry\n", "(120 rows)\n", "* in pounds\nSee page 2\n"])
def test_footnotes_are_skipped_and_quoted(read, below):
    table = read(CSV + below)
    assert_array_equal(table.frame.y, H.y)
    assert below.strip().splitlines()[0] in " ".join(table.notes)
    with pytest.raises(UserError, match="has 1 cell"):
        read(CSV + below + "York,90,1000\n")


def test_joined_files(read):
    table = read(CSV * 3)
    assert_array_equal(table.frame.y, np.tile(H.y, 3))
    assert sum("row 122" in note for note in table.notes) == 1


def test_years_can_name_columns(read):
    table = read(H.assign(z=H.y + 1).set_axis(["name", 2019, 2020, 2021], axis=1), ["2021"])
    assert_array_equal(table.frame["2020"], H.y)


def test_a_web_page_is_named(read):
    with pytest.raises(UserError, match="web page"):
        read(H.to_html())


@pytest.mark.parametrize(
    "name, years", [("Total", range(2005, 2020)), ("All regions", ["wet", "dry", "cold"])]
)
def test_a_total_for_each_year(read, name, years):
    rng = np.random.default_rng(0)
    rows = pd.MultiIndex.from_product([list("ABCDEFGH"), years], names=["region", "year"]).to_frame(False)
    rows = rows.assign(x=rng.integers(100, 900, len(rows)), y=rng.integers(1000, 9000, len(rows)))
    totals = rows.groupby("year", as_index=False)[["x", "y"]].sum().assign(region=name)
    assert_array_equal(read(pd.concat([rows, totals])).frame.y, rows.y)
    assert len(read(rows.replace({"region": {"H": name}})).frame) == len(rows)  # a region of that name


def test_a_block_of_statistics_goes_whole(read):
    names = {"Mean": "mean", "Std Dev": "std", "Variance": "var", "Min": "min", "Max": "max", "N": "count"}
    described = H.describe().rename_axis("city").reset_index()
    for footer in ([summary(H, name, how) for name, how in names.items()], [described]):
        assert_array_equal(read(pd.concat([H, *footer])).frame.y, H.y)


def test_subtotals_that_no_longer_add_up_stop_the_reading(read):
    parts = [part for city, rows in H.groupby("city") for part in (rows[1:], summary(rows, f"{city} Total"))]
    sheet = pd.concat(parts, ignore_index=True)
    with pytest.raises(UserError, match="row 41 .'Hull Total'.*--skip-rows 41,81,121"):
        read(sheet)
    with pytest.raises(UserError, match="row 39 .*Hull Total"):
        without_summary_rows(sheet[["city", "area"]], sheet.y, None)


def test_intervals_as_classes_get_a_cure():
    with pytest.raises(UserError, match=r"astype\(str\)"):
        BNNClassifier().fit(H[["area"]], pd.cut(H.y, 3))


def test_a_blank_merged_cell_borrows_nothing_from_above(tmp_path):
    H.to_excel(path := tmp_path / "t.xlsx", index=False)
    (book := load_workbook(path)).active.insert_rows(10)
    book.active.merge_cells("B10:B12")
    book.save(path)
    assert_array_equal(read_table(path).frame.area, H.area.mask(H.index.isin([8, 9])))


@pytest.mark.parametrize("rule", ["|---|---|", "| ---: | :---: |", "+-----+-----+"])
def test_a_ruled_line_is_no_row(tmp_path, rule):
    (path := tmp_path / "t.md").write_text(f"| a | y |\n{rule}\n| 1 | -2 |\n| - | 5 |\n| 4 | 3 |\n")
    assert read_table(path).frame.y.tolist() == [-2, 5, 3]


def test_nested_json_keys_become_columns_and_never_overwrite_one(tmp_path):
    rows = {f"k{i}": {"a": {"b": i * i}, "y": 5 - i} for i in range(3)}
    (path := tmp_path / "t.json").write_text(json.dumps(rows))
    assert read_table(path, expect=["y"]).frame.to_dict("list") == {"a.b": [0, 1, 4], "y": [5, 4, 3]}
    path.write_text(json.dumps([row | {"a.b": 7} for row in rows.values()]))
    with pytest.raises(UserError, match=r"'a\.b' twice"):
        read_table(path)
