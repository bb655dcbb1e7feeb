"""Tables that can be read as written, but probably were not meant so."""

import pytest

from add_nbs import load
from add_nbs.commands.fit_table import fit_table, split_table
from add_nbs.errors import DataError, UserError
from add_nbs.tables.reading import read_table

pytestmark = pytest.mark.filterwarnings("ignore::add_nbs.tables.columns.DataWarning")


def split(tmp_path, lines):
    (tmp_path / "t.csv").write_text("\n".join(lines))
    *parts, notes = split_table(table := read_table(tmp_path / "t.csv"), "y", None)
    return *parts, table.notes + notes


@pytest.mark.parametrize("footer", [[], ["Rest,1,19"]])
def test_a_row_of_totals_is_skipped_or_if_coarsely_rounded_refused(tmp_path, footer):
    lines = ["name,x,y", *(f"n{i},{i % 3},{1000 + 100 * i + i % 2}" for i in range(20))]
    assert len(split(tmp_path, [*lines, "large,1,50000"])[1]) == 21
    assert len(split(tmp_path, [*lines, "Shops,1,39010", *footer])[1]) == 20 + len(footer)
    with pytest.raises(DataError, match="--skip-rows 22.*--keep-rows 22"):
        split(tmp_path, [*lines, "Shops,1,39000", *footer])


def test_spellings_and_codes_are_remarked_on(tmp_path):
    lines = ["code,plan,y", *["04109,Basic,cat", "50667,Plus,dog"] * 10]
    assert not any("apart" in note or "one row" in note for note in split(tmp_path, lines)[3])
    notes = " ".join(split(tmp_path, [*lines, "80331,basic,Cat"])[3])
    for remark in ("--text 'code'", "apart in 'plan'", "apart in 'y'", "Only one row has the class 'Cat'"):
        assert remark in notes


def test_a_table_is_taken_for_neither_a_report_nor_a_model(tmp_path):
    (keep := tmp_path / "keep.csv").write_text("x,y\n1,2\n")
    with pytest.raises(UserError, match="keep.html"):
        fit_table(tmp_path / "t.csv", "y", tmp_path / "m.safetensors", report=keep)
    with pytest.raises(DataError, match="model first"):
        load(keep)
