"""`add-nbs fit`, `predict` and `summary`, as a user runs them. The fits are tiny: this is about plumbing."""

import html
import io
import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from add_nbs.cli import main
from add_nbs.estimator.estimators import BNNRegressor, load
from add_nbs.tables import layout

TINY = ["--depth", 1, "--width", 6, "--members", 1, "--steps", 300, "--jobs", 1]


def houses(n=60):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "id": range(n),
            "size": rng.uniform(1, 9, n).round(2),
            "colour": rng.choice(["red", "green", "blue"], n),
            "zone": rng.choice(["01", "02"], n),
            "sold": pd.date_range("2024-01-01", periods=n).strftime("%d/%m/%Y"),
        }
    )
    return frame.assign(
        price=(2 * frame["size"] + 3 * (frame.colour == "red") + rng.normal(0, 0.3, n)).round(2)
    )


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    houses().to_csv(folder / "houses.csv", index=False)
    words = ["fit", folder / "houses.csv", "--target", "price", "--out", folder / "model", *TINY]
    assert main([*map(str, words), "--text", "zone", "--missing=-999"]) == 0
    return folder


@pytest.fixture
def run(fitted, tmp_path, monkeypatch, capsys):
    shutil.copytree(fitted, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        capsys.readouterr()
        assert main([str(word) for word in words]) == status, capsys.readouterr().err
        return capsys.readouterr()

    return run


@pytest.fixture
def fit(run):
    def fit(frame, *words, status=0):
        frame.to_csv("train.csv", index=False)
        return run("fit", "train.csv", "--target", "price", "--out", "new", *TINY, *words, status=status)

    return fit


@pytest.fixture
def predict(run):
    def predict(frame, *words, model="model"):
        frame.to_csv("rows.csv", index=False)
        out, err = run("predict", model, "rows.csv", *words)
        return pd.read_csv(
            io.StringIO(out), dtype=dict.fromkeys([*frame, "prediction"], str) | {"mean": float}
        ), err

    return predict


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(BNNRegressor, "fit", lambda *_: pytest.fail("training started"))


def test_fit_says_what_it_read_kept_and_scored_and_summary_repeats_it(run, fit):
    frame = houses()
    frame.loc[3, "size"] = frame.loc[5, "price"] = np.nan
    out = fit(frame.assign(country="UK"), "--drop", "zone").out
    for words in (
        "Read 60 rows and 7 columns",
        "Task: regression",
        "Encoded 'colour' as 3 categories",
        "Encoded 'sold' as a date",
        "Filled 1 missing cell of 'size'",
        "Dropped 1 row with no 'price' (first: row 7)",
        "Dropped 'id'",
        "Dropped 'country'",
        "Dropped 'zone'",
        "On 12 held-out rows",
        "for a linear model",
    ):
        assert words in out
    assert run("summary", "new").out == out
    assert load("new").n_rows_ == 59


def test_json_is_all_that_goes_to_standard_output(run, fit):
    facts = json.loads(fit(houses(), "--json").out)
    assert {"task", "rows", "depth", "widths", "n_parameters", "relevance"} <= set(facts)
    assert facts == json.loads(run("summary", "new", "--json").out)
    assert facts["held_out"]["linear_rmse"] < 1 < houses().price.std()


def test_held_out_rows_are_not_trained_on(fit, monkeypatch):
    seen, scored, train, predict = [], [], BNNRegressor.fit, BNNRegressor.predict_dist
    monkeypatch.setattr(BNNRegressor, "fit", lambda m, X, y, **_: seen.append(set(X.index)) or train(m, X, y))
    monkeypatch.setattr(
        BNNRegressor, "predict_dist", lambda m, X, *_, **__: scored.append(set(X.index)) or predict(m, X)
    )
    fit(houses())
    assert scored[0] and not scored[0] & seen[0] and scored[0] | seen[0] == seen[-1]


def test_a_messy_file_gives_the_same_model_and_the_seed_matters(run, fit, predict, tmp_path):
    text = houses().rename(columns=str.title).assign(Country="UK").to_csv(index=False, sep=";", decimal=",")
    (tmp_path / "messy.csv").write_text("Houses\n\n" + text, "utf-16")
    run("fit", "messy.csv", "--target", "price", "--out", "messy", "--text", "zone", *TINY)
    fit(houses(), "--text", "zone", "--seed", 1)
    clean, messy, reseeded = (predict(houses(), model=name)[0]["mean"] for name in ("model", "messy", "new"))
    assert messy.equals(clean) and not reseeded.equals(clean)


@pytest.mark.parametrize("labels", [("cheap", "dear"), ("no", "yes"), ("00", "01"), ("0", "1", "2")])
def test_classes_keep_their_spelling(fit, predict, labels):
    frame = houses()
    frame["price"] = pd.qcut(frame.price, len(labels), labels=labels)
    out = fit(frame).out
    assert "Task: classification" in out and "logistic" in out
    answers, _ = predict(frame, model="new")
    assert list(answers.columns) == [*frame, "prediction", *(f"p_{label}" for label in labels)]
    assert_allclose(answers.filter(like="p_").sum(axis=1), 1)
    assert (answers.prediction == frame.price).mean() > 0.7


def test_task_overrides_the_guess_and_a_few_rows_still_fit(fit):
    facts = json.loads(
        fit(houses(4).assign(price=[0, 1, 0, 1], sold=0), "--task", "regression", "--json").out
    )
    assert facts["task"] == "regression" and facts["held_out"] is None


def test_columns_are_matched_by_name(run, predict):
    frame = houses()
    answers, _ = predict(frame)
    assert list(answers.columns) == [*frame, "mean", "std", "lower", "upper"]
    shuffled = frame[["sold", "zone", "size", "colour"]].rename(columns=str.upper).assign(other="x")
    assert predict(shuffled)[0]["mean"].equals(answers["mean"])
    frame.drop(columns="colour").to_csv("rows.csv", index=False)
    assert "missing column 'colour'" in run("predict", "model", "rows.csv", status=1).err


def test_one_row_reads_as_it_did_in_training_and_agrees_with_python(predict):
    answers, err = predict(houses().iloc[[1]], "--level", 0.5)  # 02/01/2024 alone is ambiguous
    row = houses().iloc[[1]].assign(sold="2024-01-02")
    model = load("model")
    expected = [*model.predict(row, return_std=True), *model.predict_interval(row, 0.5)]
    assert_allclose(answers[["mean", "std", "lower", "upper"]].T, expected)
    assert answers.zone[0] == row.zone[1] and not err


def test_new_categories_and_gaps_are_counted_once_across_pieces(predict, monkeypatch):
    monkeypatch.setattr(layout, "CELLS_PER_PIECE", 1)
    frame = houses(1100).assign(sold="2024-02-01")
    frame.loc[[0, 1050, 1051], "colour"] = "pink"
    frame.loc[4, "size"] = -999  # the code for a gap that fit was given
    answers, err = predict(frame)
    assert len(answers) == 1100 and np.isfinite(answers["mean"]).all()
    colour, size = sorted(err.splitlines())
    assert "'colour': 1 cell" in colour and "'pink'" in colour and "2 more" in colour
    assert "'size': filled 1 missing cell (first in row 6)" in size


def test_values_far_outside_the_training_range_are_counted_once_across_pieces(predict, monkeypatch):
    monkeypatch.setattr(layout, "CELLS_PER_PIECE", 1)
    frame, sizes = houses(1100).assign(sold="2024-02-01"), houses()["size"]
    frame.loc[[0, 1], "size"] = -1, 11  # outside, but not far
    assert not predict(frame)[1]
    frame.loc[[3, 1050, 1051], "size"] = 20, -10, 1e6
    answers, err = predict(frame)
    assert len(answers) == 1100 and len(err.splitlines()) == 1
    for words in ("'size'", f"{sizes.min()} to {sizes.max()}", "1 such cell (first in row 5)", "2 more"):
        assert words in err


def test_only_a_column_in_use_and_of_a_known_range_is_warned_of(predict):
    model, frame = load("model"), houses(3).assign(sold="2031-01-01")
    for relevance, warns in [(0.0, False), (0.5, True)]:
        model.relevance_[model.encoder_.columns.index("sold")] = relevance
        assert ("2024-01-01 to 2024-02-29" in predict(frame, model=model.save("new"))[1]) == warns
    del model.input_range_
    assert not predict(frame, model=model.save("new"))[1]


def test_text_survives_and_no_formula_does(run, predict):
    notes = ["007", "-1.50", 'a,"b"\nc', "=1+1", "+cmd|x", "@SUM(A1)", "-2+3"]
    houses(7).assign(**{"=note": notes, "mean": "mine", "mean_input": "too"}).to_csv("rows.csv", index=False)
    assert "'mean'" in run("predict", "model", "rows.csv", "--out", "new/answers.tsv").err
    answers = pd.read_csv("new/answers.tsv", sep="\t", dtype=str)
    assert answers["'=note"].tolist() == notes[:3] + [f"'{note}" for note in notes[3:]]
    assert set(answers.mean_input_input) == {"mine"} and set(answers.mean_input) == {"too"}
    assert np.isfinite(answers["mean"].astype(float)).all()


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
def test_other_formats_predict_the_same(run, predict, suffix):
    frame = houses().assign(sold=pd.date_range("2024-01-01", periods=60))
    (frame.to_excel if suffix == "xlsx" else frame.to_parquet)(f"rows.{suffix}", index=False)
    answers = pd.read_csv(io.StringIO(run("predict", "model", f"rows.{suffix}").out), dtype={"zone": str})
    assert answers["mean"].equals(predict(houses())[0]["mean"])
    assert answers.zone.tolist() == frame.zone.tolist() and answers["size"].equals(frame["size"])


def test_a_late_fault_leaves_the_old_output_and_no_litter(run, tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "CELLS_PER_PIECE", 1)
    frame = houses(1100).astype(object)
    frame.loc[1090, "size"] = "big"
    frame.to_csv("rows.csv", index=False)
    (tmp_path / "out.csv").write_text("old")
    before = set(tmp_path.iterdir())
    assert "'size', row 1092: 'big'" in run("predict", "model", "rows.csv", "--out", "out.csv", status=1).err
    assert (tmp_path / "out.csv").read_text() == "old" and set(tmp_path.iterdir()) == before
    assert not run("predict", "model", "rows.csv", status=1).out


def test_a_model_fitted_on_an_array(run, predict):
    frame = houses()[["size", "price"]]
    model = BNNRegressor(depth=1, width=4, members=1, steps=50).fit(frame.to_numpy(), frame["size"])
    model.save("bare")
    assert_allclose(predict(frame, model="bare")[0]["mean"], model.predict(frame.to_numpy()))
    assert "'x0': predictions and intervals are unreliable" in predict(100 * frame, model="bare")[1]
    assert "2 columns, in order" in run("predict", "bare", "houses.csv", status=1).err
    assert run("summary", "bare").out.strip() == model.summary()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("fit houses.csv --target price --out houses.csv", "overwrite"),
        ("fit houses.csv --target price --out link", "overwrite"),
        ("fit houses.csv --target price --out new --report houses.csv", "overwrite"),
        ("fit houses.csv --target price --out new --report new", "overwrite"),
        ("fit houses.csv --target price --out .", "folder"),
        ("fit houses.csv --target price --out model/new", "cannot write"),
        ("fit houses.csv --target price --out other.csv", "model file"),
        ("fit absent.csv --target price --out new", "no file absent.csv"),
        ("fit absent.csv --target price --out new --prior flat", "prior must be one of ard-add"),
        ("fit absent.csv --target price --out new --depth 0", "depth"),
        ("fit houses.csv --target cost --out new", "missing column 'cost'.*'price'"),
        ("fit houses.csv --target price --out new --drop PRICE", "--drop"),
        ("fit houses.csv --target sold --out new", "dates"),
        ("fit houses.csv --target colour --out new --task regression", "needs numbers"),
        ("fit houses.csv --target price --out new --task classification", "too many for classes"),
        ("fit houses.csv --target price --out new --seed -1", "--seed"),
        ("fit houses.csv --target price --out new --encoding klingon", "--encoding"),
        ("predict model houses.csv --out houses.csv", "overwrite"),
        ("predict model houses.csv --out model", "overwrite"),
        ("predict model houses.csv --out answers.xlsx", "answers.csv"),
        ("predict model houses.csv --level 90", "--level"),
        ("predict houses.csv model", "houses.csv"),
        ("summary absent", "absent"),
    ],
)
def test_a_mistake_is_one_message_before_any_training(run, tmp_path, no_training, words, message):
    (tmp_path / "link").symlink_to("houses.csv")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    out, err = run(*words.split(), status=1)
    assert not out and len(err.splitlines()) == 1 and re.search(message, err)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("column", ["size", "price"])
def test_an_infinity_is_refused_before_training(fit, no_training, column):
    frame = houses()
    frame.loc[8, column] = np.inf
    assert f"'{column}', row 10" in fit(frame, status=1).err


def test_the_report_repeats_the_notes_once(fit, tmp_path):
    fit(houses(), "--report", "pages/report.html")
    page = html.unescape((tmp_path / "pages" / "report.html").read_text("utf-8"))
    assert page.count("Dropped 'id'") == page.count("Encoded 'colour'") == 1


@pytest.mark.parametrize("name", ["Total", "Average"])
def test_a_last_row_of_totals_gets_no_prediction(predict, name):
    frame = houses()
    figures = frame[["size", "price"]].agg("sum" if name == "Total" else "mean").round(2)
    answers, err = predict(pd.concat([frame, pd.DataFrame([{"sold": name, **figures}])]))
    assert answers["mean"][:-1].equals(predict(frame)[0]["mean"]) and np.isnan(answers["mean"].iloc[-1])
    assert "No prediction for row 62" in err and name in err


def test_a_column_that_is_not_used_may_be_absent(predict):
    model, frame = load("model"), houses()
    model.relevance_[model.encoder_.columns.index("zone")] = 0
    answers, err = predict(frame.drop(columns="zone"), model=model.save("new"))
    assert np.allclose(answers["mean"], predict(frame.assign(zone=None))[0]["mean"], rtol=1e-5)
    assert "lacks 'zone'" in err
