"""`add-nbs reproduce` as a user meets it: resuming, jobs, missing data and mistakes."""

import configparser
import json
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from add_nbs.cli import main, parser
from add_nbs.experiments.accuracy.real_tables import SLOW, sizes
from add_nbs.experiments.catalogue import CATALOGUE, find_experiment
from add_nbs.experiments.depth.fits import resnet_fits
from add_nbs.experiments.harness.gallery import page
from add_nbs.experiments.harness.runner import FitCache
from add_nbs.experiments.harness.settings import load_profile
from add_nbs.experiments.reproduce import gallery_of, stored

TOP = Path(__file__).parents[1]
TINY = {"add.datasets": "diabetes", "add.splits": "2", "add.epochs": "150", "add.tuned_steps": "1000"}


def tiny_settings(folder, **changes):
    settings = configparser.ConfigParser()
    settings["quick"] = settings["paper"] = load_profile("quick").text | TINY | changes
    with (folder / "tiny.ini").open("w") as file:
        settings.write(file)
    return str(folder / "tiny.ini")


@pytest.fixture
def command(tmp_path):
    return ["reproduce", "add-table1", "--settings", tiny_settings(tmp_path), "--device", "cpu"]


def numbers(out):
    return pd.read_csv(out / "results" / "add-table1.csv").drop(columns="seconds")


def cached(tmp_path):
    return {path: path.stat().st_mtime_ns for path in (tmp_path / "fits").glob("*.npz")}


@pytest.mark.skipif(os.name != "posix", reason="kills a process group")
def test_a_killed_run_resumes_to_the_numbers_of_an_unbroken_one(command, tmp_path):
    broken = [*command, "--out", str(tmp_path / "broken"), "--jobs", "2"]
    program = Path(sys.executable).with_name("add-nbs")
    with subprocess.Popen([program, *broken], stderr=subprocess.DEVNULL, start_new_session=True) as process:
        while len(cached(tmp_path)) < 5 and process.poll() is None:
            time.sleep(0.002)
        os.killpg(process.pid, signal.SIGKILL)
    saved = cached(tmp_path)
    assert main(broken) == 0
    assert 5 <= len(saved) < len(numbers(tmp_path / "broken"))
    assert saved.items() <= cached(tmp_path).items()  # not trained again

    assert main([*command, "--out", str(tmp_path / "unbroken"), "--jobs", "1", "--fresh"]) == 0
    assert not saved.items() & cached(tmp_path).items()  # trained again
    pd.testing.assert_frame_equal(
        numbers(tmp_path / "broken"), numbers(tmp_path / "unbroken"), check_exact=True
    )


def test_files_are_named_and_can_be_redrawn_without_training(command, tmp_path, capsys):
    out = tmp_path / "out"
    assert main([*command, "--out", str(out), "--jobs", "1"]) == 0
    files = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    assert {f"wrote {path}" for path in files} == set(capsys.readouterr().out.splitlines())
    record = json.loads(files[out / "results" / "add-table1.json"])
    assert record["settings"]["add.epochs"] == 150 and record["hardware"] and record["versions"]["torch"]

    for path in [*cached(tmp_path), out / "add-table1.png", out / "add-table1.md"]:
        path.unlink()
    assert main([*command, "--out", str(out), "--from-results", "--pdf"]) == 0
    assert all(path.read_bytes() == content for path, content in files.items())
    assert (out / "add-table1.pdf").is_file() and not cached(tmp_path)

    assert main([*command, "--out", str(out), "--profile", "paper"]) == 1
    assert "holds results of the profile quick" in capsys.readouterr().err


@pytest.mark.parametrize("name, content", [("json", ""), ("json", "[]"), ("csv", "")])
def test_a_run_replaces_its_own_damaged_results(name, content, tmp_path):
    command = ["reproduce", "add-fig2", "--out", str(tmp_path), "--jobs", "1", "--fresh"]
    assert main(command) == 0
    (damaged := tmp_path / "results" / f"add-fig2.{name}").write_text(content)
    assert main(command) == 0 and len(damaged.read_text()) > 50


def test_the_cache_tells_fits_apart_and_survives_damage(tmp_path):
    from add_nbs.experiments.harness.experiment import Outcome

    fit, other_split = resnet_fits(load_profile("quick"), "yacht", "add", "as-written")[:2]
    FitCache().save(fit, Outcome({"rmse": 1.0}, {}))
    assert FitCache().load(fit).row == {"rmse": 1.0}
    assert (
        FitCache().load(other_split) is FitCache("cuda").load(fit) is FitCache(fresh=True).load(fit) is None
    )
    assert FitCache().load(replace(fit, settings=fit.settings | {"epochs": 1})) is None
    (path,) = cached(tmp_path)
    path.write_bytes(path.read_bytes()[:40])
    assert FitCache().load(fit) is None


def test_only_the_quick_profile_substitutes_data(tmp_path, capsys):
    settings = tiny_settings(tmp_path, **{"add.datasets": "yacht", "add.recipes": "as-written"})
    command = ["reproduce", "add-table1", "--settings", settings, "--data-dir", str(tmp_path), "--jobs", "1"]
    assert main([*command, "--profile", "paper", "--out", str(tmp_path / "paper")]) == 1
    assert "yacht.txt" in capsys.readouterr().err and not (tmp_path / "paper").exists()

    assert main([*command, "--out", str(tmp_path / "quick")]) == 0
    assert "diabetes" in capsys.readouterr().err
    assert "diabetes table stands in" in (tmp_path / "quick" / "README.md").read_text()

    (tmp_path / "yacht.txt").write_text("1 2 3")
    assert main([*command, "--out", str(tmp_path / "quick")]) == 1


@pytest.mark.parametrize(
    "changes, words, message",
    [
        ({}, ["--jobs", "0"], "jobs must be"),
        ({}, ["--profile", "slow"], "no profile 'slow'"),
        ({}, ["--settings", "absent.ini"], "Cannot read the settings"),
        ({"add.splits": "many"}, [], "add.splits in [quick] must be one whole number"),
        ({"add.recipes": "best"}, [], "choose from warm-up, as-written"),
        ({"add.datasets": "yatch"}, [], "yatch"),
    ],
)
def test_a_mistake_is_one_message(changes, words, message, tmp_path, capsys):
    settings = tiny_settings(tmp_path, **changes)
    assert (
        main(["reproduce", "add-table1", "--settings", settings, "--out", str(tmp_path / "o"), *words]) == 1
    )
    assert message in capsys.readouterr().err


def test_a_readme_of_ones_own_is_not_overwritten(command, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    assert main([*command, "--out", str(tmp_path)]) == 1
    assert (tmp_path / "README.md").read_text() == "mine"


@pytest.mark.parametrize("id", CATALOGUE)
def test_committed_results_match_the_paper_profile_and_their_page(id):
    if peer := {"leaderboard": "ngboost", "small-data": "ngboost", "posterior-check": "numpyro"}.get(id):
        pytest.importorskip(peer)
    experiment, results, profile = find_experiment(id), stored(id), load_profile("paper")
    if id == "real-tables":  # its tables are not in the repository
        size, names = sizes(profile), results.levels("table")
        runs = [len(size["subset"]) if m in SLOW else len(names) * size["splits"] for m in size["methods"]]
        assert sum(runs) == len(results.rows)
        assert results.rows[["source", "credit"]].notna().all(axis=None)  # its page shows both
    else:
        assert len(experiment.fits(profile)) == len(results.rows)
    assert profile.used == results.provenance["settings"]
    assert (TOP / "figures" / f"{id}.md").read_text(encoding="utf-8") == page(experiment, results)


def test_the_gallery_is_current_and_small():
    assert (TOP / "figures" / "README.md").read_text(encoding="utf-8") == gallery_of(TOP / "figures")
    files = [*TOP.glob("figures/*.*"), *TOP.glob("figures/results/*")]
    assert sum(path.stat().st_size for path in files) < 15e6


def test_a_log_gets_plain_lines_of_progress(tmp_path, capsys):
    assert main(["reproduce", "add-fig2", "--device", "cpu", "--jobs", "1", "--out", str(tmp_path)]) == 0
    progress = capsys.readouterr().err
    assert progress.startswith("add-fig2: 0 of 3 fits done\n") and "\r" not in progress


def test_every_option_has_help():
    (commands,) = (action.choices for action in parser()._actions if isinstance(action.choices, dict))
    assert all(action.help for command in commands.values() for action in command._actions)


def test_year_runs_on_a_file_of_ones_own(tmp_path, capsys):
    ids = ["hs-uci-regularized", "hs-shrinkage", "hs-vmg", "hs-pruning"]
    sizes = {"hs.datasets": "diabetes, year", "hs.wide_width": "8", "hs.draws": "5"}
    sizes |= dict.fromkeys(["hs.steps", "vmg.steps", "depth.retraining_steps"], "30")
    command = [
        "reproduce",
        *ids,
        "--settings",
        tiny_settings(tmp_path, **sizes),
        "--device",
        "cpu",
        "--jobs",
        "1",
    ]
    command += ["--data-dir", str(tmp_path), "--out", str(tmp_path / "out")]
    assert main(command) != 0 and "Year Prediction MSD" in capsys.readouterr().err
    x = np.random.default_rng(0).normal(size=(80, 90))
    years, file = (2000 + 5 * x[:, :1]).round(), tmp_path / "YearPredictionMSD.txt"
    np.savetxt(file, np.c_[x, years], delimiter=",")
    assert main(command) != 0 and "a year, and then 90 numbers" in capsys.readouterr().err
    np.savetxt(file, np.c_[years, x], delimiter=",")
    assert main(command) == 0
    assert re.search(
        r"shrinks them more consistently.* on \d of 1\b",
        (tmp_path / "out/hs-shrinkage.md").read_text("utf-8"),
    )
    for id in ids:
        rows = pd.read_csv(tmp_path / "out" / "results" / f"{id}.csv").query("dataset == 'year'")
        assert set(rows.split) == {0} and rows.rmse.between(1, 50).all()
        assert id != ids[0] or set(rows.width) == {100}
        assert "year" in (page := (tmp_path / "out" / f"{id}.md").read_text("utf-8")) and " nan" not in page
