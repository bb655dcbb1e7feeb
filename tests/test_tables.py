"""Tables as people save them give the clean file's values, or a message that names the cure."""

import datetime
import gzip
import json
import warnings
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from add_nbs.errors import UserError
from add_nbs.estimator.inputs.encoding import Encoder
from add_nbs.tables import layout
from add_nbs.tables.columns import DataWarning
from add_nbs.tables.reading import read_table

pytestmark = pytest.mark.filterwarnings("ignore::add_nbs.tables.columns.DataWarning")

CLEAN = pd.DataFrame(
    {
        "area": [50.5, 61.25, np.nan, 80.0],
        "colour": ["grün", "dark, red", "grün", None],
        "garden": [True, False, True, True],
        "sold": pd.to_datetime(["2024-01-31", "2024-02-01", "2023-12-05", "2024-03-13"]),
        "price": [1234.5, -2000.75, 1250000.0, 980.0],
    }
)
TEXT = CLEAN.to_csv(index=False, lineterminator="\n")


def csv_of(frame=CLEAN, **style):
    return frame.to_csv(**{"index": False, "lineterminator": "\n", **style})


def priced(write):
    return CLEAN.assign(price=[write(f"{price:,.2f}") for price in CLEAN.price])


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, **options)

    return read


def assert_clean(frame):
    assert len(frame.columns) == 5
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        ours, clean = Encoder.fit(frame), Encoder.fit(CLEAN)
        assert list(ours.kinds.values()) == ["number", "category", "boolean", "date", "number"]
        assert_array_equal(ours.transform(frame), clean.transform(CLEAN))
        assert_array_equal(clean.transform(frame), clean.transform(CLEAN))


SAVED = {
    "clean": TEXT,
    **{
        name: TEXT.encode(name)
        for name in ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be", "cp1252"]
    },
    **{
        f"ends {end!r}": TEXT.replace("\n", end)
        for end in ["\r\n", "\r", "\n\n", ",\n", "\n,,,,\n", "\n  \n"]
    },
    **{f"separator {sep!r}": csv_of(sep=sep) for sep in ";\t|"},
    **{f"gap {word}": csv_of(na_rep=word) for word in ["NA", "n/a", "NaN", "null", "#N/A", "?", "-", " "]},
    **{
        f"date {f}": csv_of(date_format=f)
        for f in ["%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%Y/%m/%d", "%B %d, %Y"]
    },
    "no last line end": TEXT.strip(),
    "all quoted": csv_of(quoting=1),
    "spaces after commas": csv_of(quoting=1).replace('","', '", "'),
    "separate accents": TEXT.replace("ü", "u\u0308"),
    "decimal comma": csv_of(sep=";", decimal=","),
    "quoted decimal comma": csv_of(decimal=","),
    "thousands commas": csv_of(priced(str)),
    "thousands points": csv_of(
        priced(lambda p: p.translate(str.maketrans(",.", ".,"))), sep=";", decimal=","
    ),
    "thousands spaces": csv_of(
        priced(lambda p: p.replace(",", "\xa0").replace(".", ",")), sep=";", decimal=","
    ),
    "thousands apostrophes": csv_of(priced(lambda p: p.replace(",", "'"))),
    "accountant": csv_of(priced(lambda p: f"(${p[1:]})" if p[0] == "-" else f"${p}")),
    "unit": csv_of(priced(lambda p: p.replace("-", "\u2212") + " EUR")),
    "plus signs": csv_of(CLEAN.assign(price=[f"{price:+}" for price in CLEAN.price])),
    "title": "Sales, by house\n\n" + TEXT,
    "padded title": "price,,,,\nExported by,Ann,,,\n" + TEXT,
    "separator line": "sep=;\n" + csv_of(sep=";"),
    "totals": TEXT + "Total,,,,1250213.75\n",
    "loud header": csv_of(CLEAN.rename(columns=lambda name: f" {name.upper()} ")),
    "yes and no": TEXT.replace("True", "Yes").replace("False", "no"),
}


@pytest.mark.parametrize("expect", [(), ["price"]])
@pytest.mark.parametrize("name", SAVED)
def test_a_saved_file_reads_like_the_clean_one(read, name, expect):
    assert_clean(read(SAVED[name], expect=expect).frame)


def test_parquet_reads_like_the_clean_file(tmp_path):
    typed = CLEAN.assign(price=[Decimal(str(p)) for p in CLEAN.price], sold=CLEAN.sold.dt.date)
    for frame in (CLEAN, typed, CLEAN.convert_dtypes(), CLEAN.set_axis([7, 3, 9, 1])):
        frame.to_parquet(tmp_path / "table.parquet")
        assert_clean(read_table(tmp_path / "table.parquet").frame)


def test_a_workbook_with_notes_a_title_and_numbers_as_text(tmp_path):
    path = tmp_path / "book.XLSX"
    with pd.ExcelWriter(path, engine="openpyxl") as book:
        pd.DataFrame({"who": ["Ann"], "when": ["May"]}).to_excel(book, sheet_name="Notes")
        mixed = CLEAN.assign(price=[1234.5, "-2.000,75", "1.250.000", 980])
        mixed.to_excel(book, sheet_name="Sales", index=False, startrow=2, startcol=1)
        book.sheets["Sales"]["A1"] = "Houses"
    assert_clean(read_table(path, expect=["price"]).frame)
    assert list(read_table(path, sheet="sales").frame.index) == [4, 5, 6, 7]
    with pytest.raises(UserError, match="'Notes', 'Sales'.*--sheet"):
        read_table(path)
    with pytest.raises(UserError, match="no sheet 'May'"):
        read_table(path, sheet="May")


def test_a_workbook_number_keeps_its_value_whatever_the_decimal_flag(tmp_path):
    book = openpyxl.Workbook()
    for row in (["x"], [1.234], [1e-7], ["1.234"]):
        book.active.append(row)
    book.save(tmp_path / "book.xlsx")
    assert read_table(tmp_path / "book.xlsx", decimal="comma").frame.x.tolist() == [1.234, 1e-7, 1234]


@pytest.mark.parametrize(
    ("text", "message", "options", "x"),
    [
        ('x,y\n"1,234",1\n7,2\n', "row 2.*--decimal", {"decimal": "point"}, [1234, 7]),
        ('x,y\n"1,234",1\n7,2\n', "row 2.*--decimal", {"decimal": "comma"}, [1.234, 7]),
        ("x;y\n7;1\n1.234;2\n", "row 3.*--decimal", {"decimal": "comma"}, [7, 1234]),
        ("x,y\n01/02/2024,1\n", "--date-order", {"date_order": "mdy"}, [pd.Timestamp("2024-01-02")]),
        ("x,y\n1,1\nabc,2\n3,3\n", "'x', row 3: 'abc'.*--missing", {"missing": ["ABC"]}, [1, np.nan, 3]),
        ("x,y\n1,1\n2,2\n3+,3\n", "--text 'x'", {"text": ["X"]}, ["1", "2", "3+"]),
        ("x,y\n1,1\nu,v\n2,2\n", "second table.*--skip-rows 3", {"skip_rows": [3]}, [1, 2]),
        ("x,y\n1,1\n2,5,2\n", "row 3 has 3 cells", {"skip_rows": [3]}, [1]),
        ("x,y\n1,1\n2,2\n3\n", "row 4 has 1 cell", {"skip_rows": [4]}, [1, 2]),
        ("x\n1,5\n2,5\n", "--separator", {"separator": ";"}, [1.5, 2.5]),
        ("x,2020,2021\n1,2,3\n", "--header-row", {"header_row": 1}, [1]),
    ],
)
def test_a_flag_settles_what_the_file_does_not(read, text, message, options, x):
    with pytest.raises(UserError, match=message):
        read(text)
    assert_array_equal(read(text, **options).frame.x.tolist(), x)


@pytest.mark.parametrize("stray", ["abc", "about 7", "7kg", "7%", "<0.01", "inf", "1e999", "2,5", "1_0"])
@pytest.mark.parametrize("row", [2, 150])
def test_one_stray_is_reported_with_its_row(read, stray, row):
    lines = ["x,y", *(f"{1 + i / 7:.3f},{i}" for i in range(200))]
    lines[row - 1] = f'"{stray}",0'
    with pytest.raises(UserError, match=f"'x', row {row}:"):
        read("\n".join(lines))


def test_many_bounds_or_a_second_currency_do_not_make_text(read):
    for cells in (
        [f"<0.{i}" if i % 2 else f"{i}" for i in range(20)],
        [f"{'$$€'[i % 3]}{i}" for i in range(30)],
    ):
        with pytest.raises(UserError, match="'x', row"):
            read("\n".join(["x", *cells]))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["50%", "12.5 %", "0"], [0.5, 0.125, 0]),
        (["1,23,456", "7"], [123456, 7]),
        (["5-", "(2)", "1"], [-5, -2, 1]),
        (["1", "None", "2"], [1, np.nan, 2]),
        (["1st", "3rd", "3rd"], ["1st", "3rd", "3rd"]),
        (["n", "f", "t"], ["n", "f", "t"]),
        (["None", "Brick", "None"], ["None", "Brick", "None"]),
        (
            ["1/31/2024 12:05 AM", "2024-01-31T14:00+01:00"],
            pd.to_datetime(["2024-01-31 00:05", "2024-01-31 13:00"]).tolist(),
        ),
    ],
)
def test_notations(read, cells, expected):
    assert_array_equal(
        read("\n".join(["x\ty", *(f"{cell}\t1" for cell in cells)])).frame.x.tolist(), expected
    )


@pytest.mark.parametrize(
    "day",
    ["2024-09-30", "2024.9.30", "30/09/2024", "9/30/24", "30.09.24", "30-9-2024", "30 Sept 2024", "30-SEP-24"]
    + ["30. September 2024", "Sep. 30, 2024"],
)
@pytest.mark.parametrize(
    "clock",
    [" 13:05", "T13:05:00Z", ", 1:05 pm", " 01:05:00.000 PM", " 15:05:00+02", " 13:05 UTC", " 13:05 PM"],
)
def test_any_day_goes_with_any_time(read, day, clock):
    assert read(f"x\ty\n{day}{clock}\t1\n").frame.x.tolist() == [pd.Timestamp("2024-09-30 13:05")]


def test_a_time_does_not_take_the_zone_of_the_row_above(read):
    hours = read("x\n2024-01-31 14:00+01:00\n2024-01-31 14:00\n2024-01-31\n").frame.x.dt.hour
    assert hours.tolist() == [13, 14, 0]


@pytest.mark.parametrize("word", ["1.3.23", "10.3.23", "4711-05", "today", "now", "31/02/2024"])
def test_what_is_no_date_stays_text(read, word):
    assert read(f"x,y\n{word},1\n").frame.x.tolist() == [word]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("rows", [1, 30_000])
def test_the_last_letter_of_a_file_can_settle_its_encoding(read, encoding, rows):
    table = read(("BMI,name\n" + f"21,{'a' * 99}\n" * rows + "22,café").encode(encoding))
    assert table.frame.name.iloc[-1] == "café"
    assert any("Windows-1252" in note for note in table.notes) == (encoding == "cp1252")


@pytest.mark.parametrize("title", ["", "Sales\n\n", "Report\nBy: Ann, in May; a draft\nSource: 'us'\n"])
@pytest.mark.parametrize("rows", [4, 300])
@pytest.mark.parametrize(
    "lines",
    [
        ("x;y", "1,5;2,5"),
        ("x,y", "1.5,a;b"),
        ("x,y", "1.5,a|b"),
        ("x;y", "1,5;said 'a', 'b', 'c'"),
        ("x\ty", '1,5\t5" pipe'),
        ("x|y", '1.5|"a,b\nc;d"'),
    ],
)
def test_the_separator_is_found_among_its_rivals(read, title, rows, lines):
    frame = read(title + "\n".join([lines[0], *[lines[1]] * rows]), expect=["x", "y"]).frame
    assert list(frame) == ["x", "y"] and frame.x.tolist() == [1.5] * rows


def test_a_missing_code_matches_by_value_and_a_dropped_column_is_not_read(read):
    table = read("x,y\n-999.0,1\n2,oops\n3,2\n", missing=["-999"], drop=["Y"])
    assert_array_equal(table.frame.to_numpy(), [[np.nan], [2], [3]])


def test_a_file_without_a_header(read):
    with pytest.raises(UserError, match="--header-row 0"):
        read("1.5,2\n3,4\n")
    assert read(" 1.5  2\n 3  4 \n", header_row=0, separator="space").frame["column 2"].tolist() == [2, 4]


def test_pieces_join_up_and_rows_keep_their_numbers(read, monkeypatch):
    monkeypatch.setattr(layout, "CELLS_PER_PIECE", 1)
    frame = read('x,note\n0,"two\nlines"\n' + "".join(f"{i},a\n" for i in range(1, 2500))).frame
    assert_array_equal(frame.x, range(2500))
    assert list(frame.index) == [2, *range(4, 2503)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"\n \n", "no rows"),
        (b"x,y\n", "no rows"),
        (b"x,x\n1,2\n", "more than one column is named 'x'"),
        (b'x,y\n1,"open\n2,b\n', "row 2 has a quotation mark"),
        (b"x,y\n\x81\x8d,1\n", "--encoding"),
        (gzip.compress(b"x,y\n1,2\n", mtime=0)[:-9], "damaged"),
        (b"\xd0\xcf\x11\xe0" + bytes(99), "save it as .xlsx"),
        (b"PK\x03\x04 cut short", "damaged"),
        (b"PAR1\x15 cut short", "damaged"),
        (bytes(range(256)) * 9, "not text"),
        (b",".join(b"c%d" % i for i in range(5001)) + b"\n", "limit is 5,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_table_is_refused(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


SHARED_FILE = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@SHARED_FILE
@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=8), st.sampled_from(".,")
)
def test_floats_come_back_exactly(read, numbers, mark):
    text = "x;y\n" + "".join(f"{number!r};0.5\n" for number in numbers)
    assert read(text.replace(".", mark)).frame.x.tolist() == numbers


@SHARED_FILE
@given(
    st.lists(
        st.sampled_from([*'12,,;.\n\n\n\r"-/% a\t\0é', "x,y\n", "NA", "Total", "2024-01-01"]), max_size=30
    )
)
def test_any_text_gives_a_table_or_a_message(read, parts):
    try:
        frame = read("".join(parts)).frame
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            assert np.isfinite(Encoder.fit(frame).transform(frame)).all()
    except UserError:
        pass


def test_every_pandas_type_is_encoded():
    n = np.arange(12)
    frame = pd.DataFrame(
        {
            0: pd.array([None, *n[1:]], "Int64"),
            ("a", 1): pd.array([None, *(n[1:] % 2 == 0)], "boolean"),
            "objects": pd.Series([Decimal("1.5"), pd.NA, *n[2:]], dtype=object),
            "codes": pd.Categorical(n % 3),
            "strings": pd.array(["a", "b", None] * 4, "string"),
            "zoned": pd.date_range("2024-01-01", periods=12, freq="7h", tz="Europe/Paris"),
            "days": [datetime.date(2024, 1, 1 + i) for i in n],
            "months": pd.period_range("2024-01", periods=12, freq="M"),
            "waits": pd.to_timedelta([None, *n[1:]], unit="s"),
            "year": 2000 + n,
            "user_id": n,
            "name": [f"person {i}" for i in n],
            "constant": 1.0,
            "empty": None,
        }
    )
    with pytest.warns(DataWarning, match="Dropped 'user_id'.*'name'.*'constant'.*'empty'"):
        encoder = Encoder.from_dict(json.loads(json.dumps(Encoder.fit(frame).to_dict())))
    kinds = "number boolean number category category date date date number number" + " dropped" * 4
    assert list(encoder.kinds.values()) == kinds.split()
    with pytest.warns(DataWarning, match="filled"):
        features = encoder.transform(frame)
        assert_allclose(np.vstack([encoder.transform(frame.iloc[[i], ::-1]) for i in n]), features)
    assert np.isfinite(features).all() and features.shape == (12, len(encoder.groups))
    assert set(encoder.groups) == set(range(10))


def test_frequent_gaps_are_marked():
    frame = pd.DataFrame({"x": [np.nan] * 5 + [1, 2, 9]})
    with pytest.warns(DataWarning, match="'x': filled 5 missing cells"):
        assert_array_equal(Encoder.fit(frame).transform(frame)[4:6], [[2, 1], [1, 0]])


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame({"x": [1, np.inf, 2]}), "'x', row 1"),
        (pd.DataFrame({"x": [1, "two", 3]}), "'x', row 1: 'two'"),
        (pd.DataFrame({"x": [[1], [2]]}), "'x' holds lists"),
        (pd.DataFrame({"x": [1j, 2]}), "Complex"),
        (pd.DataFrame({"x": ["same"] * 3}), "no column is left"),
        (pd.DataFrame([[1, 2]], columns=[1, "1"]), "more than one column"),
        (pd.DataFrame(np.zeros((1, 5001))), "5,001 columns"),
    ],
)
def test_the_encoder_refuses(frame, message):
    with pytest.raises(UserError, match=message):
        Encoder.fit(frame)


def test_a_category_takes_one_number_however_many_levels_it_has():
    frame = pd.DataFrame({"x": range(15_000), "c": [f"level {i % 5000}" for i in range(15_000)]})
    codes = Encoder.fit(frame).transform(frame)
    assert codes.shape == (15_000, 2) and len(set(codes[:, 1])) == 5000


@pytest.mark.parametrize("key", ["name", "kind", "fill", "categories", "cycles", "marks_gaps", "extra"])
@pytest.mark.parametrize("value", [None, 3, [None], [float("nan")], {"a": 1}])
def test_a_damaged_description_is_refused(key, value):
    data = Encoder.fit(CLEAN).to_dict()
    data["rules"][0][key] = value
    with pytest.raises(UserError, match="damaged"):
        Encoder.from_dict(data)
