"""`real-tables` on a user's own folder: reading it, the cache, where results go, and the verdicts."""

import configparser
import gzip
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from add_nbs.cli import main
from add_nbs.errors import DataError, UserError
from add_nbs.experiments import reproduce
from add_nbs.experiments.accuracy import real_tables
from add_nbs.experiments.accuracy.real_peers import LIBRARY_OF, train_peer, trial_of
from add_nbs.experiments.accuracy.table_folders import read_folder
from add_nbs.experiments.harness.experiment import Fit, Job, Outcome, Results
from add_nbs.experiments.harness.runner import FitCache, one_thread
from add_nbs.experiments.harness.settings import load_profile
from add_nbs.fingerprints import imported_modules

INDEX = "name,task,target,credit\nyacht,regression,rent,Ann\nlets,classification,,\n"


@pytest.fixture
def folder(tmp_path):
    """Two tables with text, dates and gaps. One is named like a UCI table, which it must not become."""
    rng, folder = np.random.default_rng(0), tmp_path / "tables"
    size, area = rng.uniform(20, 90, 200).round(), rng.choice(["north", "south", ""], 200)
    rent = (10 * size + 300 * (area == "north") + rng.normal(0, 20, 200)).round()
    frame = pd.DataFrame({"rent": rent, "size": size, "area": area, "lift": rng.choice(["yes", "no"], 200)})
    frame["built"] = pd.to_datetime(rng.integers(0, 9000, 200), unit="D")
    frame.loc[:2, "size"] = np.nan
    folder.mkdir()
    frame.to_csv(folder / "yacht.csv", index=False)
    lets = frame.drop(columns="rent").assign(let=np.where(rent < 650, "soon", "late"))
    lets.to_csv(folder / "lets.csv.gz", index=False)
    (folder / "index.csv").write_text(INDEX)
    return folder


def test_the_target_is_the_one_named_then_target_then_the_last(folder):
    rents, lets = read_folder(folder)
    assert "rent" not in rents.X and "let" not in lets.X and set(lets.y) == {0, 1} and rents.credit == "Ann"
    (folder / "yacht.csv").write_text((folder / "yacht.csv").read_text().replace("size", "target"))
    (folder / "index.csv").write_text("name,task\nyacht.csv,regression\n")
    [table] = read_folder(folder)
    assert table.y.max() <= 90 and len(table.y) == 197 and "3 rows with no target" in table.notes


@pytest.mark.parametrize(
    "index, message",
    [
        (None, "no file .*index.csv"),
        ("", "index.csv is empty"),
        ("name,task\n", "a row for each table"),
        ("name,kind\nyacht,regression\n", "columns name and task"),
        ("name,task\nyacht,regress\n", "row 2: the task must be regression or classification"),
        ("name,task\n,regression\n", "row 2: the name is empty"),
        ("name,task\nlets,classification\nlets,classification\n", "row 3: 'lets' is listed twice"),
        ("name,task\nboats,regression\n", "needs boats.csv or boats.csv.gz"),
        ("name,task,target\nyacht,regression,price\n", "yacht.csv: .*'price'"),
        ("name,task\nlets,regression\n", "regression needs numbers"),
        ("name,task,target\nyacht,classification,rent\n", "under 5 rows of the class"),
        ("name,task\ncut,regression\n", "In .*cut.csv.gz"),
    ],
)
def test_a_bad_folder_is_explained(index, message, folder):
    (folder / "cut.csv.gz").write_bytes((folder / "lets.csv.gz").read_bytes()[:99])
    (folder / "index.csv").unlink() if index is None else (folder / "index.csv").write_text(index)
    with pytest.raises(DataError, match=message):
        read_folder(folder)


def test_a_changed_cell_is_fitted_again_and_a_changed_credit_or_packing_is_not(folder):
    def uncached():
        return {f["table"] for f in real_tables.fits(profile) if not FitCache().load(f)}

    profile, text = replace(load_profile("quick"), tables=folder), (folder / "yacht.csv").read_text()
    for fit in real_tables.fits(profile):
        FitCache().save(fit, Outcome({"error": 1.0}, {}))
    (folder / "index.csv").write_text(INDEX.replace("Ann", "Bo"))
    (folder / "yacht.csv").unlink()
    (folder / "yacht.csv.gz").write_bytes(gzip.compress(text.encode()))
    assert uncached() == set()
    (folder / "yacht.csv.gz").write_bytes(gzip.compress(text.replace("north", "south", 1).encode()))
    assert uncached() == {"yacht"}


def test_the_peers_cache_key_is_free_of_the_estimator():
    found, waiting = set(), {train_peer.__module__}
    while waiting:
        found |= waiting
        waiting = {name for module in waiting for name in imported_modules(module)} - found
    assert len(found) > 2 and not [name for name in found if name.split(".")[1] in ("estimator", "training")]


def test_a_split_is_stratified_and_capped_and_its_parts_are_apart():
    data = pd.DataFrame({"row": range(100)}), (np.arange(100) < 10).astype(int)
    trial = trial_of(Fit(train_peer, {"task": "classification", "split": 1}, {"most_rows": 30}, data=data))
    assert (len(trial.y), len(trial.y_test), trial.y_test.sum()) == (30, 20, 2)
    assert not {*trial.X["row"]} & {*trial.X_test["row"]}


@pytest.mark.parametrize("method", LIBRARY_OF)
def test_an_optional_peer_learns_from_text_dates_and_gaps_and_leaves_no_files(method, folder, monkeypatch):
    pytest.importorskip(LIBRARY_OF[method])
    monkeypatch.chdir(folder)
    before, profile = set(folder.iterdir()), replace(load_profile("quick"), tables=folder)
    profile.text = profile.text | {
        "real.methods": f"hgb, {method}",
        "real.subset": "yacht, lets",
        "real.rounds": "20",
    }
    with one_thread():
        rmse, loss = (
            train_peer(Job([f]))[0].row["error"] for f in real_tables.fits(profile) if f["method"] == method
        )
    assert rmse < 0.7 * read_folder(folder)[0].y.std() and loss < 0.6 and set(folder.iterdir()) == before


def test_own_tables_go_to_their_own_folder_and_absent_peers_are_named(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(reproduce, "project_folder", lambda: tmp_path)
    monkeypatch.setattr(real_tables, "find_spec", lambda library: None)
    assert main(["reproduce", "--tables", str(folder), "--jobs", "1", "--device", "cpu"]) == 0
    assert [path.name for path in (tmp_path / "figures").iterdir()] == ["own-tables"]
    out = tmp_path / "figures" / "own-tables" / "quick"
    text = (out / "real-tables.md").read_text("utf-8")
    assert (
        "| CatBoost | not installed: pip install catboost |" in text and "names none of these tables" in text
    )
    assert "| yacht | regression | 200 | 4 | Ann |" in text and "of HistGradientBoosting's" in text
    (out / "real-tables.md").unlink()
    assert main(["reproduce", "--from-results", "--out", str(out)]) == 0
    assert (out / "real-tables.md").read_text("utf-8") == text


def test_the_full_protocol_substitutes_nothing(folder, tmp_path, monkeypatch, capsys):
    settings = configparser.ConfigParser()
    settings["paper"] = load_profile("quick").text
    with (tmp_path / "small.ini").open("w") as file:
        settings.write(file)
    command = ["reproduce", "--profile", "paper", "--settings", str(tmp_path / "small.ini"), "--jobs", "1"]
    command += ["--device", "cpu", "--out", str(out := tmp_path / "out")]
    for words in (["real-tables"], ["add-fig1", "--tables", "t"], ["--from-results", "--tables", "t"]):
        assert main([*command, *words]) == 1 and "--tables" in capsys.readouterr().err and not out.exists()

    monkeypatch.setattr(reproduce, "CATALOGUE", ["real-tables", "add-fig1"])
    assert main(command) == 0 and "Skipping one experiment: real-tables" in capsys.readouterr().err
    assert [path.stem for path in out.glob("*.png")] == ["add-fig1"]

    monkeypatch.setattr(real_tables, "find_spec", lambda library: None)
    with pytest.raises(UserError, match="pip install catboost"):
        real_tables.fits(replace(load_profile("paper"), tables=folder))


def made_up(ratios, seconds, coverage, best=0.97):
    """Results of two splits, whose ratios have these geometric means. The first two tables are regressions."""
    rows = []
    for table, ratio in enumerate(ratios):
        for split, luck in enumerate([2, 0.5]):
            runs = {
                "catboost": (1, 2),
                "hgb": (1.2, 0.1),
                "default": (ratio * luck, seconds),
                "fast": (1.45 * ratio, seconds / 1.5),
            } | ({} if split else {"best": (best * ratio * luck, 4 * seconds)})
            shared = dict(table=table, split=split, task="regression" if table < 2 else "classification")
            for method, (error, time) in runs.items():
                row = dict(method=method, error=error * 10**table * (1 + split), fit_seconds=time)
                rows.append(shared | row | ({"coverage90": coverage} if table < 2 else {}))
    return Results(pd.DataFrame(rows))


def test_each_verdict_follows_its_rule():
    good = real_tables.claims(made_up([0.55, 1.0 - 1e-6, 0.77, 1.09], seconds=2, coverage=0.95))
    assert (
        [v.outcome for v in good] == ["holds"] * 6 + ["not attempted"] * 2 + ["holds"] * 3
        and good[0].ours.startswith("0.742")
        and good[2].ours == "on 3 of 4"
    )
    bad = real_tables.claims(made_up([0.73, 1.01, 0.78, 1.16], seconds=3.1, coverage=0.83, best=0.99))
    assert [v.outcome for v in bad] == ["does not hold"] * 6 + ["not attempted"] * 2 + ["does not hold"] * 3
    assert real_tables.claims(made_up([0.5], 1, 0.9))[1].outcome == "not attempted"
