"""Totals and averages are left out, in any language and any place. Rows that only look like them stay."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

from add_nbs.errors import DataError
from add_nbs.estimator.inputs.data_checks import without_summary_rows
from add_nbs.tables.columns import DataWarning
from add_nbs.tables.reading import read_table
from add_nbs.tables.summary_rows import find_summaries


def houses(n=120, seed=0):
    rng = np.random.default_rng(seed)
    area = rng.normal(90, 20, n).round(1)
    cities = np.repeat(["Hull", "Totnes", "York"], n // 3)
    return pd.DataFrame({"city": cities, "area": area, "y": (1500 * area + rng.normal(0, 8000, n)).round()})


def summary(rows, name, how="sum", **cells):
    return pd.DataFrame([{"city": name, **rows[["area", "y"]].agg(how).round(1), **cells}])


def with_subtotals(name, how="sum", above=False, rows=None, **cells):
    groups = (houses() if rows is None else rows).groupby("city")
    pairs = [[rows, summary(rows, name.format(city), how, **cells)] for city, rows in groups]
    return pd.concat([part for pair in pairs for part in (pair[::-1] if above else pair)])


H = houses()
SHEETS = {
    **{
        name: [with_subtotals(name)]
        for name in ["{} Total", "Subtotal", "Summe {}", "{} 小计", "Cyfanswm {}", "{}", ""]
    },
    "one column added up": [with_subtotals("Is-gyfanswm", area=None)],
    "a sum beside a mean": [H, summary(H, "Total", area=H.area.mean().round(1))],
    "subtotals above": [with_subtotals("{} Total", above=True)],
    "headings with totals": [with_subtotals("{}", above=True)],
    "subtotals of means": [with_subtotals("{} Average", "mean")],
    "and a grand total": [with_subtotals("{} Total"), summary(H, "Grand Total")],
    "all unlabelled": [with_subtotals(""), summary(H, "")],
    "a grand total on top": [summary(H, "Total"), with_subtotals("Subtotal")],
    "on top": [summary(H, "Total"), H],
    "on top, unknown word": [summary(H, "Jumla"), H],
    "averages": [H, summary(H, "Average", "mean")],
    "statistics": [
        H,
        *(summary(H, how, how) for how in ["sum", "mean", "median", "min", "max", "std", "count"]),
    ],
    "groups at the end": [H, *(summary(rows, f"{city} total") for city, rows in H.groupby("city"))],
}


@pytest.mark.parametrize("name", SHEETS)
def test_summaries_are_left_out_of_a_file_and_of_its_dataframe(tmp_path, name):
    pd.concat(SHEETS[name]).to_csv(path := tmp_path / "t.csv", index=False)
    with pytest.warns(DataWarning, match=r"Skipped row \d+ \('.*--keep-rows"):
        assert read_table(path, expect=["y"]).frame.y.tolist() == H.y.tolist()
    X = pd.read_csv(path)
    with pytest.warns(DataWarning, match=r"Left out row \d+ \('"):
        X, y, weights = without_summary_rows(X, y := X.pop("y"), y.tolist())
    assert X.area.tolist() == H.area.tolist() and y.tolist() == weights.tolist() == H.y.tolist()


def test_a_label_among_years_and_amounts_with_a_currency(tmp_path):
    sheet = pd.concat([H.assign(city=np.arange(120) % 30 + 1990), summary(H, "Yhteensä")])
    sheet.assign(y=[f"${y:,.0f}" for y in sheet.y]).to_csv(path := tmp_path / "t.csv", index=False)
    with pytest.warns(DataWarning, match="row 122 .'Yhteensä'"):
        frame = read_table(path).frame
    assert frame.y.tolist() == H.y.tolist() and frame.city.max() == 2019


def test_rows_can_be_kept(tmp_path):
    sheet = pd.concat(SHEETS["on top"])
    sheet.to_csv(path := tmp_path / "t.csv", index=False)
    frame = read_table(path, keep_rows=[2]).frame
    assert len(frame) == len(without_summary_rows(frame[["city", "area"]], frame.y, None)[0]) == 121


@pytest.mark.parametrize("place", [50, 120])
def test_a_towering_total_that_does_not_add_up_needs_a_flag(tmp_path, place):
    sheet, row = pd.concat([H[:place], summary(houses(300), "Total"), H[place:]]), place + 2
    sheet.to_csv(path := tmp_path / "t.csv", index=False)
    with pytest.raises(DataError, match=f"row {row} .'Total'.*--skip-rows {row}.*--keep-rows {row}"):
        read_table(path)
    assert (
        len(read_table(path, keep_rows=[row]).frame)
        == 121
        == len(read_table(path, skip_rows=[row]).frame) + 1
    )


def test_a_real_label_among_subtotals_stays():
    rows = H.assign(product=np.where(np.arange(120) % 7, "Soap", "Total Care"))
    sheet = with_subtotals("{} Total", rows=rows)
    assert sheet.y[~find_summaries(sheet).found].tolist() == H.y.tolist()


@pytest.mark.parametrize("seed", range(8))
def test_ordinary_rows_stay(seed):
    rng, rows, n = np.random.default_rng(seed), houses(seed=seed), np.arange(60)
    corners = [(a, b) for a in (10, 30) for b in (1.5, 2.5)] * 3 + [(20, 2.0)]
    tables = [
        rows.assign(grade=rng.choice(["Good", "Average", "Poor"], 120)),
        rows.assign(loss=rng.choice(["Total", "Partial"], 120)),
        *(
            rows.assign(city=rows.city.mask(rows.index == 119, name))
            for name in ["Total Care", "Average", "Max", "Total"]
        ),
        pd.DataFrame(rng.poisson(2, (200, 3))).assign(grade=rng.choice(["Average", "Good"], 200)),
        pd.DataFrame(rng.normal(size=(seed + 3, 2)).round(1)),
        pd.DataFrame(rng.lognormal(0, 3, (50, 2)).round(2)),
        pd.DataFrame({"x": (n + seed % 2) * 0.137, "z": (n + seed % 2) * 7.31, "y": (n + seed % 2) * 1.513}),
        pd.DataFrame({"dose": 2.0 ** n[:20], "y": 3 * 2.0 ** n[:20]}),
        pd.DataFrame(corners).assign(y=rng.normal(size=13)),
        pd.DataFrame([*product([150, 190], [30, 90], [200, 600]), (170, 60, 400)]).assign(
            y=rng.normal(size=9)
        ),
        rows.loc[rows.index.repeat(8)],
    ]
    assert [i for i, table in enumerate(tables) if find_summaries(table).found.any()] == []


def test_subtotals_of_one_column_of_small_counts():
    counts = np.random.default_rng(0).poisson(9, (6, 10))
    found = find_summaries(pd.DataFrame({"y": np.c_[counts, counts.sum(1)].ravel()})).found
    assert np.flatnonzero(found).tolist() == list(range(10, 66, 11))


def counts(seed, rows=12):
    return pd.DataFrame(np.random.default_rng(seed).poisson(5, (rows, 2)), columns=["a", "y"])


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("place", [0, 12])
def test_an_unlabelled_total_of_small_counts_is_found_at_either_end(seed, place):
    rows = counts(seed)
    sheet = pd.concat([rows[:place], rows.sum().to_frame().T, rows[place:]])
    assert np.flatnonzero(find_summaries(sheet).found).tolist() == [place]
    assert not np.any(find_summaries(rows))


@pytest.mark.parametrize("seed", range(5))
def test_a_firm_called_total_does_not_hide_the_total(seed):
    rows = counts(seed).assign(firm=["Total" if i == 2 * seed else "Aral" for i in range(12)])
    sheet = pd.concat([rows, rows[["a", "y"]].sum().to_frame().T.assign(firm="Total")])
    assert np.flatnonzero(find_summaries(sheet).found).tolist() == [12]


def test_a_coincidence_that_the_total_counts_stays():
    rows = pd.DataFrame({"a": [3, 5, 4, 12, 6, 2, 7, 5], "y": [9, 4, 8, 6, 7, 9, 3, 8]})
    assert np.flatnonzero(find_summaries(pd.concat([rows, rows.sum().to_frame().T])).found).tolist() == [8]


def test_round_doses_are_no_better_evidence_than_small_ones():
    assert not np.any(find_summaries(pd.DataFrame({"dose": [100, 200, 300, 400, 1000]})))


@pytest.mark.parametrize("seed", range(5))
def test_the_answer_n_does_not_hide_an_average(seed):
    rows = houses(30, seed).assign(sold=np.where(np.arange(30) % 5 == seed, "N", "Y"))
    assert np.flatnonzero(
        find_summaries(pd.concat([rows, summary(rows, "Average", "mean")])).found
    ).tolist() == [30]


def test_proportional_columns_are_one_piece_of_evidence():
    hours = pd.Series([3, 4, 7, 14, 2, 9, 1, 5, 6, 11, 8, 2])
    rows = pd.DataFrame({"cost": 42.5 * hours, "billed": (85.37 * 1.19 * hours).round(2), "hours": hours})
    assert not np.any(find_summaries(rows))
    for added in (["billed"], ["cost", "billed", "hours"]):
        skipped, asked = find_summaries(pd.concat([rows, rows[added].sum().to_frame().T]))
        assert np.flatnonzero(skipped | asked).tolist() == [12]
