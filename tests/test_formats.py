"""A table reads the same in every format, dialect and packing, and the same as its DataFrame."""

import bz2
import datetime as dt
import gzip
import io
import json
import lzma
import tarfile
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
import xlwt
from numpy.testing import assert_allclose, assert_array_equal

from add_nbs.errors import UserError
from add_nbs.estimator.inputs.encoding import Encoder
from add_nbs.tables import unpacking
from add_nbs.tables.reading import read_table

pytestmark = pytest.mark.filterwarnings("ignore::add_nbs.tables.columns.DataWarning")


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "table").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / "table", **options).frame

    return read


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def zipped(files):
    def write(file):
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)

    return written(write)


def xls(frame):
    sheet, day = (book := xlwt.Workbook()).add_sheet("a"), xlwt.easyxf(num_format_str="YYYY-MM-DD")
    for i, row in enumerate([list(frame), *frame.astype(object).to_numpy().tolist()]):
        for j, cell in enumerate(row):
            if pd.notna(cell):
                sheet.write(i, j, cell, *[day] * isinstance(cell, dt.date))
    return written(book.save)


def random_table(rng):
    """Columns of every kind, with gaps. The first rows settle the decimal mark and the order of a date."""
    n = int(rng.integers(8, 30))
    words = ["oak", "dark, red", "grün", 'a 5" pipe', "two words", "a;b", "Totnes", "12A"]
    makers = {
        "number": lambda: np.r_[0.5, 0.25, (rng.normal(size=n - 2) * 10.0 ** rng.integers(5)).round(3)],
        "whole": lambda: rng.integers(-50, 5000, n),
        "category": lambda: np.r_[words[:2], rng.choice(words, n - 2)],
        "boolean": lambda: np.r_[True, False, rng.random(n - 2) < 0.5],
        "date": lambda: (
            pd.Timestamp("2024-01-31") + pd.to_timedelta(np.r_[0, -1, rng.integers(900, size=n - 2)], "D")
        ),
    }
    kinds = rng.choice(list(makers), rng.integers(2, 6))
    frame = pd.DataFrame({f"{kind}_{i}": makers[kind]() for i, kind in enumerate(kinds)})
    for name in frame.columns[1:]:
        frame[name] = frame[name].mask(np.r_[False, False, rng.random(n - 2) < 0.1])
    return frame


def as_text(frame, rng):
    separator = rng.choice(list(",;\t| "))
    text = frame.to_csv(
        index=False,
        sep=separator,
        decimal=rng.choice(list(".,")),
        na_rep=rng.choice(["", "NA", "n/a", "?"]),
        date_format=str(
            rng.choice(["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d%b%Y", "%a, %d %B %Y"])
        ),
        lineterminator=rng.choice(["\n", "\r\n"]),
    )
    return text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))


FORMATS = {
    **{f"text {i}": as_text for i in range(5)},
    "xlsx": lambda frame, _: written(lambda file: frame.to_excel(file, index=False, engine="openpyxl")),
    "xls": lambda frame, _: xls(frame),
    "parquet": lambda frame, _: frame.to_parquet(),
    "json": lambda frame, rng: frame.to_json(
        orient=rng.choice(["records", "columns", "split", "index"]), date_format="iso"
    ).encode(),
    "json lines": lambda frame, _: frame.to_json(orient="records", lines=True, date_format="iso").encode(),
}
PACKINGS = [
    bytes,
    gzip.compress,
    bz2.compress,
    lambda content: lzma.compress(content, preset=0),
    lambda content: pa.compress(content, "zstd", asbytes=True),
    lambda content: zipped({"data/t.csv": content, "README.txt": "Hello", "__MACOSX/._t.csv": ""}),
]


@pytest.mark.parametrize("seed", range(len(PACKINGS)))
@pytest.mark.parametrize("name", FORMATS)
def test_a_random_table_reads_back_the_same(read, name, seed):
    rng = np.random.default_rng([seed, list(FORMATS).index(name)])
    frame = random_table(rng)
    found = read(PACKINGS[seed](FORMATS[name](frame, rng)))
    assert list(found) == list(frame)
    for column in frame:
        assert found[column].isna().tolist() == frame[column].isna().tolist()
        assert found[column].dropna().tolist() == frame[column].dropna().tolist()
    ours, theirs = Encoder.fit(found), Encoder.fit(frame)
    assert ours.rules == theirs.rules
    assert_array_equal(ours.transform(found), theirs.transform(frame))


@pytest.mark.parametrize("seed", range(10))
def test_what_pandas_reads_of_a_random_file_is_encoded_as_the_file_is(read, seed):
    rng = np.random.default_rng(seed)
    text = random_table(rng).to_csv(index=False, decimal=".,"[seed % 2], date_format="%d/%m/%Y")
    ours, theirs = read(text), pd.read_csv(io.StringIO(text))
    assert_allclose(Encoder.fit(ours).transform(ours), Encoder.fit(theirs).transform(theirs))


@pytest.mark.parametrize(
    "text",
    [
        "x   y\n 1.5   2\n10.5  -3\n",
        '"x" "y"\n"1" 1.5 2\n"2" 10.5 -3\n"3" NA NA\n',
        json.dumps({"status": "ok", "data": [{"x": 1.5, "y": 2}, {"y": -3, "x": "10.5"}]}),
        json.dumps({"x": [1.5, 10.5], "y": [2, -3]}).encode("utf-16"),
        '\r{"x": 1.5, "y": 2}\r{"x": 10.5, "y": -3}\r',
        "% a comment\n@RELATION r\n@attribute x numeric\n@attribute y real\n@data\n1.5,2\n10.5,-3\n",
    ],
)
def test_other_layouts(read, text):
    assert read(text).dropna()[["x", "y"]].to_numpy().tolist() == [[1.5, 2], [10.5, -3]]


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("Sales, May\nn;x\n1;1,5\n2;2,5\n3;3,5\nSource: us, them\n", ["n", "x"]),
        ("n,tags\n1,a|b\n2,c|d\n3,e|f\n", ["n", "tags"]),
        ('n,"a;b"\n1,"c;d"\n2,"e;f"\n', ["n", "a;b"]),
        ("tags\na\nb;c\nd\ne\n", ["tags"]),
        ("BMI\tx\n21\t1\n", ["BMI", "x"]),
    ],
)
def test_a_mark_within_cells_or_titles_is_not_the_separator(read, text, columns):
    assert list(read(text)) == columns


def test_nested_records_and_nominal_codes(read):
    assert read('{"a": {"b": 1}, "y": 2}\n{"a": {"b": 3}}\n')["a.b"].tolist() == [1, 3]
    codes = read("@relation r\n@attribute c {1,2}\n@attribute y real\n@data\n2,1\n?,2\n1,3\n").c
    assert codes.dropna().tolist() == ["2", "1"]


def test_one_column_with_a_space_in_its_name(read):
    assert read("floor area\n12 m2\n14 m2\n", expect=["floor area"])["floor area"].tolist() == [12, 14]


def test_a_workbook_has_times_far_dates_and_line_breaks(read):
    book = openpyxl.Workbook()
    book.active.append(["note", "clock", "wait", "end"])
    book.active.append(["a_x000D_\nb", dt.time(13, 5), dt.timedelta(hours=30), dt.date(9999, 12, 31)])
    [row] = read(written(book.save)).to_numpy().tolist()
    assert row[:3] == ["a b", 47_100, 108_000] and str(row[3]) == "9999-12-31 00:00:00"


def test_a_far_date_in_int96(read):
    frame = pd.DataFrame({"end": np.array(["9999-12-31", "2024-01-31"], "M8[us]")})
    assert_array_equal(read(frame.to_parquet(use_deprecated_int96_timestamps=True)).end, frame.end)


def tarred(file):
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("t.csv"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (zipped({"a.csv": "x", "b.csv": "x"}), "'a.csv', 'b.csv'"),
        (written(tarred), "an archive"),
        (bz2.compress(b"x,y\n1,2\n")[:-4], "damaged"),
        ('{"x": 1}\n{"x": 2\n', "as JSON .*line 2"),
        ('// export\r{"x": 1}\r{"x": 2}\r', "no comments .*line 1, '// export'"),
        ('[\n{"x": 1},\n# later\n{"x": 2}]', "no comments .*line 3"),
        ('```json\n[{"x": 1}]\n```', "Markdown: line 1"),
        (gzip.compress(bz2.compress(b"x,y\n1,2\n")), "an archive"),
        ("[[1, 2], [3, 4]]", "one object for each row"),
        ("@relation r\n@attribute s string\n@data\nhello\n", "as ARFF"),
    ],
    ids=lambda value: "",
)
def test_a_refusal_names_the_cause(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


@pytest.mark.parametrize("pack", [*PACKINGS[1:], lambda content: zipped({"[Content_Types].xml": content})])
def test_a_file_that_unpacks_past_the_limit_is_refused(read, monkeypatch, pack):
    monkeypatch.setattr(unpacking, "MAX_UNPACKED", 1_000_000)
    with pytest.raises(UserError, match="unpacks to more than 1 MB"):
        read(pack(bytes(1_000_001)))


def test_json_loses_no_value_in_silence(tmp_path):
    (path := tmp_path / "t.json").write_text('{"a": [1, 5, 2], "p": [{"c": 7}, {"c": 3}, {"c": 8}]}')
    assert read_table(path).frame.to_dict("list") == {"a": [1, 5, 2], "p.c": [7, 3, 8]}
    for text, cause in [
        ('[{"a": 1, "a": 2}]', "'a' twice"),
        (f'[{{"a": {"9" * 400}}}, {{"a": 2}}]', "too large"),
    ]:
        path.write_text(text)
        with pytest.raises(ValueError, match=cause):
            read_table(path)


@pytest.mark.parametrize("days", [["3 Jan", "9 Feb", "12 Mar"], ["3 Jan", "9 Jan", "12 Jan"]])
def test_days_without_a_year_stay_text(days, tmp_path):
    (path := tmp_path / "t.csv").write_text(
        "day,y\n" + "".join(f"{day},{i}.5\n" for i, day in enumerate(days * 2))
    )
    assert read_table(path).frame["day"].tolist() == days * 2
