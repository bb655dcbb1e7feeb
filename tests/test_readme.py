"""The README's figures are those of the stored results, and its example runs."""

import json
import re
from pathlib import Path

import pytest

from add_nbs.experiments.accuracy.leaderboard import means
from add_nbs.experiments.catalogue import find_experiment
from add_nbs.experiments.reproduce import stored
from add_nbs.experiments.speed import large_tables
from add_nbs.experiments.speed.page import step_table, stored_records

TOP = Path(__file__).parents[1]
README = (TOP / "README.md").read_text(encoding="utf-8")


def section(title):
    """Its words on one line, without the links' targets."""
    text = README.split(f"\n## {title}\n")[1].split("\n## ")[0]
    return " ".join(re.sub(r"\]\([^)]*\)|[\[*]", "", text).split())


def widths():
    rows = stored("hs-pruning").where(method="regularized-horseshoe")
    rows = rows.assign(rise=rows["rmse_pruned"] / rows["rmse"] - 1)
    tables = rows.groupby("dataset")[["units", "rise"]].mean()
    yield f"Of {rows['width'].max():.0f} units it keeps {tables.units.min():.0f} to {tables.units.max():.0f},"
    yield f"by at most {tables.rise.max():.1%}"


def depths():
    seconds = stored("add-depth").rows.groupby("method")["seconds"].mean()
    yield f"{seconds['cross-validation'] / seconds['search']:.0f} times as fast as cross-validation"


def leaderboard():
    errors, coverage = (means(stored("leaderboard"), column) for column in ("rmse", "coverage90"))
    wins = errors.idxmin(axis=1).value_counts()
    yield f"lowest RMSE of {errors.shape[1]} methods on {wins['bnn']} of {len(errors)} tables"
    yield f"90% intervals cover {coverage['bnn'].min():.0%} to {coverage['bnn'].max():.0%}"
    yield f"boosting wins on {wins['hgb']} others"


def speeds():
    table = step_table(stored_records(TOP)).query("network == 'ARD-ADD'")
    leads, small = table.iloc[:, -1].str.strip("*").astype(float), table.eval("width == 50 and batch == 32")
    yield f"at width 50 and batch 32 is {leads[small].min():.1f} to {leads[small].max():.1f} times as fast"
    yield f"larger steps it is {leads[~small].min():.1f} to {leads[~small].max():.1f} times"

    cases = json.loads((TOP / large_tables.RESULTS).read_text())["cases"]
    ((fit, predict),) = ((c["fit"], c["predict"]) for c in cases if (c["rows"], c["columns"]) == (10**6, 10))
    yield f"Predicting as many takes {predict['wall_seconds'] / 60:.1f} minutes"
    yield f"of 10 columns fit in {fit['wall_seconds'] / 60:.1f} minutes and {fit['peak_mb'] / 1000:.1f} GB"


def test_every_figure_is_that_of_the_stored_results():
    text = section("What we found")
    for phrase in [*widths(), *depths(), *leaderboard(), *speeds()]:
        assert phrase in text
        text = text.replace(phrase, "")
    assert not re.findall(r"\d", text + re.sub(r"(Table|Figure) \d", "", section("Limits"))), (
        "an unchecked figure"
    )


@pytest.mark.parametrize(
    ("id", "claim", "outcome"),
    [
        ("add-table1", r"RMSE of .* on yacht, `paper`", "reproduced"),
        ("add-table1", r"RMSE of .* on (boston|energy), `paper`", "not reproduced"),
        ("add-fig3", "ARD-ADD keeps fewer", "not reproduced"),
        ("add-fig4", r"Both priors .*(Cauchy|uniform)", "not reproduced"),
        ("hs-uci-regularized", "", "not reproduced"),
        ("hs-small-data", "", "not reproduced"),
        ("hs-shrinkage", "Structured shrinks harder", "partly reproduced"),
        ("hs-shrinkage", ".*without the unit ball", "does not hold"),
    ],
)
def test_the_limits_agree_with_the_verdicts(id, claim, outcome):
    assert f"(figures/{id}.md)" in README.partition("## Limits")[2]
    assert {v.outcome for v in find_experiment(id).claims(stored(id)) if re.match(claim, v.claim)} == {
        outcome
    }


def test_the_example_runs(capsys):
    (code,) = re.findall(r"```python\n(.*?)```", README, re.S)
    exec(code, {})
    assert "from 400 rows" in capsys.readouterr().out
