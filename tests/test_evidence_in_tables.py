"""A row or a column goes only on evidence in its values, and an ambiguous file stops with its cause."""

import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from add_nbs import BNNClassifier, BNNRegressor, DataError
from add_nbs.cli import main
from add_nbs.errors import UserError
from add_nbs.estimator.inputs.encoding import Encoder
from add_nbs.tables.columns import idle_columns
from add_nbs.tables.reading import read_table

pytestmark = pytest.mark.filterwarnings("ignore::add_nbs.tables.columns.DataWarning")
rng = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "town": ["Ayr", "Elgin"] * 15,
        "area": rng.integers(40, 200, 30),
        "y": rng.uniform(1e3, 9e3, 30).round(2),
    }
)


@pytest.fixture
def read(tmp_path):
    def run(text, **options):
        (tmp_path / "t.csv").write_text(text, encoding="utf-8")
        return read_table(tmp_path / "t.csv", **options).frame

    return run


def test_predict_writes_every_row_and_leaves_a_total_empty(tmp_path):
    BNNRegressor(steps=200, prune=False).fit(TABLE[["area"]], TABLE["y"]).save(tmp_path / "m")
    rows = [
        TABLE,
        pd.DataFrame([{"town": "Total", **TABLE[["area", "y"]].sum()}]),
        TABLE[:1].assign(town="Max"),
    ]
    pd.concat(rows).to_csv(tmp_path / "t.csv", index=False)
    for flags, empty in [("", [30]), ("--keep-rows 32", [])]:
        assert main(f"predict {tmp_path}/m {tmp_path}/t.csv --out {tmp_path}/out.csv {flags}".split()) == 0
        answers = pd.read_csv(tmp_path / "out.csv")
        assert len(answers) == 32 and [*answers.index[answers["mean"].isna()]] == empty


def test_a_column_goes_for_counting_the_rows_and_not_for_its_name():
    frame = pd.DataFrame(
        {"X": rng.permutation(50), "Index": np.sort(rng.choice(4000, 50, False)), "Nr": np.arange(50) + 1}
    )
    assert [*idle_columns(frame)] == ["Nr"] == [*idle_columns(frame.sample(40, random_state=0))]


def test_a_long_tail_of_categories_is_pooled():
    jobs = ["cook", "nurse"] * 10 + [f"rare {chr(65 + i // 20)}{chr(65 + i % 20)}" for i in range(60)]
    assert Encoder.fit(pd.DataFrame({"job": jobs})).rules[0].categories == ["cook", "nurse", "(60 rare ones)"]


def test_words_that_are_answers_are_no_gaps(read):
    frame = read("parcel,tracked,km\nMissing,Yes,1\nLate,None,missing\nLate,Yes,3\n")
    assert [*frame.parcel] == ["Missing", "Late", "Late"] and [*frame.tracked] == ["Yes", "None", "Yes"]
    assert frame.km.isna().tolist() == [False, True, False]


@pytest.mark.parametrize(("first", "year"), [("1940", 1955), ("2030", 2055)])
def test_two_digit_years_lie_near_the_training_years(first, year):
    encoder = Encoder.fit(
        pd.DataFrame({"day": pd.date_range(first, periods=40, freq="400D").strftime("%d/%m/%Y")})
    )
    short, whole = (encoder.transform(pd.DataFrame({"day": [f"13/07/{text}"]})) for text in (55, year))
    assert (short == whole).all()


def test_turkish_months_in_capitals(read):
    assert [*read("day\n3 N\u0130SAN 2024\n4 MAYIS 2024\n5 ARALIK 2024\n").day.dt.month] == [4, 5, 12]


def test_a_row_of_units_is_skipped_and_a_second_table_is_refused(read):
    text = TABLE.to_csv(index=False)
    assert read(text.replace("\n", "\n,m2,EUR\n", 1)).y.tolist() == TABLE.y.tolist()
    for below in (text, "shop,staff,sales\nA,1,2\n"):
        with pytest.raises(DataError, match="second table"):
            read(f"North,,\n{text},,\nSouth,,\n{below}")


def test_errors_of_formulas_are_named_and_a_stray_cell_is_refused(tmp_path):
    book = openpyxl.Workbook()
    for row in (["a", "b"], [1, 0.5], [2, "#DIV/0!"], [3, 0.25]):
        book.active.append(row)
    book.save(path := tmp_path / "t.xlsx")
    table = read_table(path)
    assert table.frame.b.isna().tolist() == [False, True, False] and "'b' ended in errors" in " ".join(
        table.notes
    )
    book.active["ZZ900000"] = "x"
    book.save(path)
    with pytest.raises(DataError, match="as far as row 900,000 and column 702"):
        read_table(path)


def test_a_merged_cell_in_ods_belongs_to_all_its_rows(tmp_path):
    def cell(text, spanned=1):
        kind = f'office:value-type="string" table:number-rows-spanned="{spanned}"'
        return f"<table:table-cell {kind}><text:p>{text}</text:p></table:table-cell>"

    rows = [
        cell("n") + cell("town"),
        cell(1) + cell("Ayr", 2),
        cell(2) + "<table:covered-table-cell/>",
        cell(3) + cell("Elgin"),
    ]
    names = "office", "table", "text", "manifest"
    spaces = " ".join(f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in names)
    sheet = '<table:table table:name="S">' + "".join(
        f"<table:table-row>{row}</table:table-row>" for row in rows
    )
    with zipfile.ZipFile(path := tmp_path / "t.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", f"<manifest:manifest {spaces}/>")
        body = f"<office:body><office:spreadsheet>{sheet}</table:table></office:spreadsheet></office:body>"
        book.writestr("content.xml", f"<office:document-content {spaces}>{body}</office:document-content>")
    assert [*read_table(path).frame.town] == ["Ayr", "Ayr", "Elgin"]


def test_too_many_classes_or_members_are_refused_at_once():
    x = rng.normal(size=(603, 2))
    with pytest.raises(UserError, match="201 classes, and the limit is 200"):
        BNNClassifier().fit(x, np.arange(603) % 201)
    with pytest.raises(UserError, match="members"):
        BNNRegressor(members=10**10, inference="variational").fit(x, x[:, 0])
