"""Units, dates, times and labels read alike from a file and from its DataFrame, and codes stay codes."""

import datetime as dt
import json
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from add_nbs.commands.fit_table import split_table
from add_nbs.errors import UserError
from add_nbs.estimator.inputs.data_checks import missing_codes, row_counters
from add_nbs.estimator.inputs.encoding import Encoder, Rule
from add_nbs.tables.columns import DataWarning
from add_nbs.tables.reading import read_table

pytestmark = pytest.mark.filterwarnings("ignore::add_nbs.tables.columns.DataWarning")
N = np.arange(24)
MONTHS = pd.date_range("2022-01-01", periods=24, freq="MS")
DAYS = pd.date_range("2024-01-31", periods=24, freq="5D")


@pytest.fixture
def read(tmp_path):
    def read(columns, **options):
        pd.DataFrame(columns).to_csv(tmp_path / "t.csv", index=False, sep="\t")
        return read_table(tmp_path / "t.csv", separator="tab", **options)

    return read


def assert_reads(read, cells, expected):
    """In a file, in a DataFrame, and in a single row that a saved encoder is given."""
    found = read({"x": cells}).frame.x
    if isinstance(expected, pd.DatetimeIndex):
        found, expected = (np.asarray(each, "M8[s]").astype(float) / 86_400 for each in (found, expected))
    assert_allclose(found, expected)
    frame = pd.DataFrame({"x": list(cells)})
    encoder = Encoder.from_dict(json.loads(json.dumps(Encoder.fit(frame).to_dict())))
    assert_allclose(encoder.transform(frame)[:, 0], expected)
    assert_allclose(encoder.transform(frame[1:2])[:, 0], expected[1:2])


@pytest.mark.parametrize(
    "form",
    ["USD {}", "R$ {}", "₩{}", "HK${}", "CHF{}", "Rs. {}", "kr {}", "{} zł", "{} ₽", "{}円", '="{}"']
    + [
        "{} sq ft",
        "{} sq. m.",
        "{} m²",
        "{} km/h",
        "{}°C",
        "${}/hr",
        "{} €/m²",
        "{}℃",
        "{} ㎡",
        "{} per night",
        "{}A",
    ],
)
def test_numbers_with_a_unit(read, form):
    assert_reads(read, [form.format(x) for x in N + 0.5], N + 0.5)


def test_a_unit_may_be_singular_and_is_warned_of(read):
    cells = [f"{i} year{'s' * (i != 1)}" for i in range(24)]
    assert_reads(read, cells, N)
    for reader in (read, lambda columns: Encoder.fit(pd.DataFrame(columns))):
        with pytest.warns(DataWarning, match="numbers in years: '0 years' is 0"):
            reader({"x": cells})


def test_full_width_digits(read):
    assert_reads(read, ["４３．５", "１２", "7"], [43.5, 12, 7])


def test_several_units_are_named_as_the_cause():
    frame = pd.DataFrame({"x": [f"{i} {'kg' if i % 2 else 'lb'}" for i in N], "z": N % 5})
    with pytest.raises(UserError, match="'x' has numbers in several units, 'lb', 'kg'"):
        Encoder.fit(frame)


@pytest.mark.parametrize(
    "cells",
    [
        ["12A", "14A", "7A"],
        ["12A", "12B", "14C"],
        ["A12", "A14", "A7"],
        ["R1", "R2", "R3"],
        ["Room 12", "Room 14", "Room 7"],
        ["TOP 10", "TOP 20", "TOP 50"],
        ["5th Avenue", "7th Avenue", "9th Avenue"],
        ["10001-1234", "60601-0001", "94105-2001"],
        ["SW1A 1AA", "M1 1AE", "B33 8TH"],
        ["2011-12", "2012-13", "2013-14"],
        ["Set 10", "Set 11", "Set 12"],
        ["Jan-05", "Feb-17", "Mar-31"],
        ["1/2000", "1/1000", "1/500"],
        ["16:9", "4:3", "16:10"],
        ["1:10", "1:50", "1:100"],
        ["18-24", "25-34", "35-44"],
        ["Mon", "Tue", "May"],
    ],
    ids=lambda cells: cells[0],
)
def test_codes_stay_categories(read, cells):
    assert read({"x": cells * 4}).frame.x.tolist() == cells * 4


@pytest.mark.parametrize(
    "form", ["%Y-%m", "%b %Y", "%b-%y", "%m/%Y", "%m.%Y", "%B %Y", "%Y/%m", "%YM%m", "%Y年%m月"]
)
def test_months(read, form):
    assert_reads(read, MONTHS.strftime(form), MONTHS)


@pytest.mark.parametrize(
    "form",
    [
        "%d%b%Y",
        "%d-%m-%y",
        "%m-%d-%y",
        "%a %d/%m/%Y",
        "%A, %B %d, %Y",
        "%Y-%m-%d (%a)",
        "%d. %m. %Y",
        "%Y年%m月%d日",
    ]
    + ["%d%b%Y:00:00:00", "%a, %d %b %Y 00:00:00 GMT", "%a %b %d 00:00:00 %Y", "%B %dth, %Y", "%Y-%b-%d"],
)
def test_days(read, form):
    assert_reads(read, DAYS.strftime(form), DAYS)


@pytest.mark.parametrize(
    ("cells", "days"),
    [
        (
            ["Mittwoch, 31. Januar 2024", "1 févr. 2024", "mar, 5 de marzo de 2024"],
            ["2024-01-31", "2024-02-01", "2024-03-05"],
        ),
        (["2023Q4", "Q1 2024", "2024-W05"], ["2023-10-01", "2024-01-01", "2024-01-29"]),
        (["2024-01-31", "9999-12-31", "1500-06-01"], ["2024-01-31", "9999-12-31", "1500-06-01"]),
        (["31/01/2024", "31/12/9999", "01/01/0001"], ["2024-01-31", "9999-12-31", "0001-01-01"]),
    ],
)
def test_other_languages_periods_and_far_dates(read, cells, days):
    assert_reads(read, cells, pd.DatetimeIndex(np.array(days, "M8[s]")))


def test_a_year_in_front_needs_the_flag(read):
    cells = {"x": DAYS.strftime("%y-%m-%d")}
    with pytest.raises(UserError, match="--date-order.*ymd"):
        read(cells)
    table = read(cells, date_order="ymd")
    assert table.frame.x.tolist() == DAYS.tolist()
    encoder = Encoder([Rule("x", "date", [0.0])], [], table.notation)
    assert encoder.transform(pd.DataFrame({"x": ["20-01-03"]})) == 18_264


@pytest.mark.parametrize(
    ("cells", "seconds"),
    [
        (["09:30", "13:05", "0:00"], [34200, 47100, 0]),
        (["9:30 AM", "1:05 PM", "12:00:01 am"], [34200, 47100, 1]),
        (["30:00:00", "0:01:30", "-1:00:00"], [108000, 90, -3600]),
        (["1:02:10", "59:30", "45:00"], [3730, 3570, 2700]),
        (["1:30.5", "2:00.0", "0:59.9"], [90.5, 120, 59.9]),
        (["1h 30m", "45m", "2 hrs 5 mins"], [5400, 2700, 7500]),
        ([dt.timedelta(hours=30), dt.timedelta(seconds=5), "PT1H"], [108000, 5, 3600]),
        ([dt.time(9, 30), dt.time(13, 5), dt.time(0)], [34200, 47100, 0]),
    ],
)
def test_clock_times_and_durations(read, cells, seconds):
    assert_reads(read, cells, seconds)


@pytest.mark.parametrize(
    "classes", [["-", "+", "++"], ["NA", "EU", "APAC"], ["--", "-", "+"], ["Na", "K", "Ca"]]
)
@pytest.mark.parametrize("text", [[], ["y", "c"]])
def test_a_label_that_looks_missing(read, classes, text):
    with pytest.warns(DataWarning, match=f"Kept .*'{classes[0]}'.* as a category of 'y'"):
        X, y, *_ = split_table(read({"c": classes * 8, "y": classes * 8}, text=text), "y", None)
    assert y.tolist() == classes * 8
    encoder = Encoder.fit(X)
    with warnings.catch_warnings(action="error"):
        assert encoder.transform(pd.DataFrame({"c": classes[:1]}))[0, 0] == sorted(classes).index(classes[0])


def test_a_dropped_class_is_quoted_and_the_flag_keeps_it(read):
    columns = {"x": N, "y": ["present", "damaged", "NA"] * 8}
    _, y, _, notes = split_table(read(columns), "y", None)
    assert len(y) == 16 and "'NA' there. If that is a class, give --text 'y'" in notes[0]
    assert split_table(read(columns, text=["y"]), "y", None)[1].tolist() == columns["y"]


def test_a_word_for_a_gap_is_still_a_gap_to_a_model_without_that_category():
    encoder = Encoder([Rule("c", "category", [0.25, 0.75], ["+", "++"], marks_gaps=True)], [])
    assert_array_equal(
        encoder.transform(pd.DataFrame({"c": ["-", "NA", "+"]})), [[0.75, 1], [0.75, 1], [0, 0]]
    )


@pytest.mark.parametrize("word", ["not measured", "k.A.", "refused"])
def test_numbers_among_a_word(read, word):
    columns = {"area": [*[word] * 150, *(N + 60.5)], "z": 1}
    with pytest.raises(UserError, match=f"--missing '{word}'"):
        read(columns)
    with pytest.raises(UserError, match=f"replace.'{word}', None"):
        Encoder.fit(pd.DataFrame(columns))
    assert read(columns, missing=[word]).frame.area.dropna().tolist() == list(N + 60.5)


@pytest.mark.parametrize(
    "name", ["X", "X.1", "...1", "Unnamed: 0", "Unnamed: 0.1", "V1", "level_0", "Nr.", "S.No"]
)
def test_row_numbers_are_dropped(read, name):
    columns = {name: N + 1, "area": N % 5 + 0.5}
    X, *_, notes = split_table(read(columns | {"y": N**2}), "y", None)
    assert list(X) == ["area"] and any(note.startswith(f"Dropped {name!r}") for note in notes)
    with pytest.warns(DataWarning, match="Dropped .*(numbers the rows|is an identifier)"):
        assert Encoder.fit(pd.DataFrame(columns)).feature_names == ["area"]


@pytest.mark.parametrize(
    "columns",
    [
        {"X": N + 1},
        {"X": 10 * N, "z": N % 3},
        {"V1": N, "V2": N % 3},
        {"x0": N % 3, "x1": N},
        {"x": N, "day": N + 1, "year": N + 2000},
    ],
)
def test_a_sorted_input_stays(read, columns):
    assert list(split_table(read(columns | {"y": N**2}), "y", None)[0]) == list(columns)
    assert Encoder.fit(pd.DataFrame(columns)).feature_names == list(columns)


def test_a_counter_under_another_name_is_remarked_on_if_the_target_is_sorted():
    columns = [("'rivi'", N + 1.0), ("'area'", N % 5.0)]
    for y in (N**2, np.repeat([1, 0, 2], 8)):
        assert "'rivi' counts the rows" in row_counters(columns, y)[0]
    assert not row_counters(columns, N + 5 * np.sin(N))


@pytest.mark.parametrize("code", [-999, -9999, 99999, 999, -99, -1, 9999.99, -32768])
def test_a_code_for_a_missing_value_is_remarked_on(code):
    area = np.random.default_rng(0).normal(90, 20, 120)
    [remark] = missing_codes([("'area'", np.where(np.arange(120) % 10, area, code))])
    assert f"{code} in 'area'" in remark and f"--missing={code}," in remark


def test_honest_values_are_no_codes():
    n = np.arange(200)
    honest = [
        n % 3 - 1,
        n % 20 - 1,
        n % 2 * 2 - 1,
        n % 82 + 18,
        n % 10 * 100 + 99,
        n % 100 * 10 - 999,
        n % 2 * 99,
    ]
    assert not missing_codes(("x", column.astype(float)) for column in honest)


def test_rare_categories_are_pooled():
    frame = pd.DataFrame({"c": [f"rare {i}" for i in range(3456)] + ["a", "b", "c"] * 1000})
    with pytest.warns(DataWarning, match="Pooled 3,456 rare categories of 'c'"):
        encoder = Encoder.from_dict(json.loads(json.dumps(Encoder.fit(frame).to_dict())))
    assert "rare 0" not in json.dumps(encoder.to_dict())
    features = encoder.transform(pd.DataFrame({"c": ["b", "rare 7", "new"]}))
    assert_array_equal(features, [[1], [3], [3]])


@pytest.mark.parametrize(
    "form, hours",
    [
        ("%Y-%m-%d %H:%M:%S PST", -8),
        ("%a %b %d %H:%M:%S CEST %Y", 2),
        ("%Y/%m/%d %I:%M:%S %p GMT+1", 1),
        ("%Y-%m-%d %I:%M %p EDT", -4),
        ("%Y-%m-%d %H:%M UTC+5:30", 5.5),
        ("%a %b %d %Y %H:%M:%S GMT-0300 (Brasilia Standard Time)", -3),
    ],
)
def test_named_time_zones(read, form, hours):
    moments = DAYS + pd.Timedelta("20:52:00")
    assert_reads(read, moments.strftime(form), moments - pd.Timedelta(hours=hours))


@pytest.mark.parametrize("form", ["{},- €", "{}.-", "Fr. {}.--", "kr {},\u2013"])
def test_a_dash_for_no_cents(read, form):
    assert_reads(read, [form.format(240 + n) for n in N], 240 + N)


@pytest.mark.parametrize(
    "form, zero", [(" $   {:.2f} ", " $   -   "), ("{:.2f} €", "- €"), ("£{:.2f}", "£-")]
)
def test_the_accounting_zero(read, form, zero):
    amounts = np.where(N % 5 == 1, 0, N + 0.5)
    assert_reads(read, [form.format(amount) if amount else zero for amount in amounts], amounts)


def test_a_doubtful_century_is_named(read):
    born = pd.date_range("1950-03-25", periods=24, freq="700D")
    table = read({"x": born.strftime("%m/%d/%y")})
    assert table.frame.x.tolist() == born.tolist() and "as 1922 to 2021" in " ".join(table.notes)
    for sure in (DAYS.strftime("%m/%d/%y"), (born + pd.DateOffset(years=70)).strftime("%m/%d/%Y")):
        assert "two digits" not in " ".join(read({"x": sure}).notes)
    with pytest.raises(UserError, match="either century"):
        read({"x": born[:9].strftime("%m/%d/%y")})


def test_percentages_and_plain_numbers_are_not_mixed_silently():
    percent, plain = (Encoder.fit(pd.DataFrame({"x": x})) for x in ([f"{70 + n}%" for n in N], 70.5 + N))
    for encoder, cell, said in [(percent, 90, "90 is read as 9,000%"), (plain, "90%", "'90%' is 0.9")]:
        with pytest.warns(DataWarning, match=said):
            encoder.transform(pd.DataFrame({"x": [cell]}))
    with warnings.catch_warnings(action="error"):
        assert [percent.transform(pd.DataFrame({"x": [cell]})).item() for cell in (0.9, "90%")] == [0.9, 0.9]


def test_a_code_that_became_a_number_is_still_that_code():
    encoder = Encoder.fit(pd.DataFrame({"x": pd.Categorical(["01234", "0", "100"] * 8)}))
    with warnings.catch_warnings(action="error"):
        found = encoder.transform(pd.DataFrame({"x": ["0.0", "1234", "100.0"]}))
    assert_array_equal(found, [[0], [1], [2]])
