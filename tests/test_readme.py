"""The README's figures are those of the stored results, and its example runs."""

import json
import re
from pathlib import Path

import pytest

from add_nbs.experiments.accuracy import gaps, real_tables
from add_nbs.experiments.catalogue import find_experiment
from add_nbs.experiments.gpu_results import paired_verdicts
from add_nbs.experiments.reproduce import stored
from add_nbs.experiments.speed import large_tables

TOP = Path(__file__).parents[1]
README = (TOP / "README.md").read_text(encoding="utf-8")


def section(title):
    return README.split(f"\n## {title}\n")[1].split("\n## ")[0]


def figures(text):
    """The numbers that a reader sees, in order, each with its per cent sign."""
    text = re.sub(r"\]\([^)]*\)|(Table|Figure)\s\d|H100", "", text)
    return re.findall(r"\d+(?:[.,]\d+)*%?", text)


def differences(text, expected):
    """What is expected and absent, and what is there and not expected.

    Each expected string holds figures that belong together, such as the ends of a range. They must come in that
    order. The words between them, and the order of the strings, are free.
    """
    left, absent = f" {' '.join(figures(text))} ", []
    for run in sorted(expected, key=lambda run: -len(run.split())):
        absent += [] if f" {run} " in left else [run]
        left = left.replace(f" {run} ", " | ", 1)
    return absent, figures(left)


def widths():
    rows = stored("hs-pruning").where(method="regularized-horseshoe")
    rows = rows.assign(rise=rows["rmse_pruned"] / rows["rmse"] - 1)
    tables = rows.groupby("dataset")[["units", "rise"]].mean()
    yield f"{rows['width'].max():.0f}"
    yield f"{tables.units.min():.0f} {tables.units.max():.0f}"
    yield f"{tables.rise.max():.1%}"


def real():
    results = stored("real-tables")
    ratio, seconds = real_tables.ratios(results)["default"], real_tables.by_table(results, "fit_seconds")
    yield from [
        f"{(ratio < 1).sum()} {len(ratio)}",
        f"{(seconds['default'] / seconds['catboost']).median():.1f}",
    ]
    yield f"{ratio.median():.2f} {ratio.max():.2f}"


def small_data():
    rows = stored("small-data").rows
    covered = rows.pivot_table("coverage90", "problem", "method")["sampled"]
    yield from [f"{len(covered)}", "90%", f"{covered.min():.0%} {covered.max():.0%}"]


def holes():
    found = gaps.means(stored("gaps"))
    yield from [f"{found.eval('ll > published').sum()} {len(found)}", "90%"]
    yield f"{found.coverage90.min():.0%} {found.coverage90.max():.0%}"


def a_million_rows():
    cases = large_tables.LARGE_TABLES.stored(TOP)["cases"]
    (fit,) = (c["fit"] for c in cases if (c["rows"], c["columns"]) == (10**6, 10))
    yield from ["10", f"{fit['wall_seconds']:.0f} {fit['peak_mb'] / 1000:.1f}"]


def on_a_gpu():
    commands = json.loads((TOP / "figures" / "h100" / "run.json").read_text())["commands"]
    verdicts = paired_verdicts(TOP / "figures", ids := [id for own in commands for id in own["ids"]])
    yield f"{len(ids)} {sum(own['wall_seconds'] for own in commands) / 60:.0f}"
    yield f"{(verdicts['CPU'] == verdicts['GPU']).sum()} {len(verdicts)}"


# A finding is known by the page that it links to.
FINDINGS = {
    "figures/h100/README.md": on_a_gpu,
    "figures/hs-pruning.md": widths,
    "figures/small-data.md": small_data,
    "figures/gaps.md": holes,
    "figures/real-tables.md": real,
    "docs/large-tables.md": a_million_rows,
}


def test_every_figure_is_that_of_the_stored_results():
    found = section("What we found")
    assert [page for page in FINDINGS if f"({page})" not in found] == []
    for item in re.split(r"\n- |\n\n", found):
        expected = [run for page, runs in FINDINGS.items() if f"({page})" in item for run in runs()]
        assert differences(item, expected) == ([], []), item
    assert figures(section("Limits")) == [], "an unchecked figure"


def test_words_may_change_and_figures_may_not():
    expected = ["500", "3 161"]
    assert differences("Of 500 units it keeps 3 to 161.", expected) == ([], [])
    assert differences("Between 3 and 161 [of 500](a1.md) stay, as in Table 1.", expected) == ([], [])
    assert differences("Of 500 it keeps 3 to 162.", expected) == (["3 161"], ["3", "162"])
    assert differences("Of 161 it keeps 3 to 500.", expected) == (["3 161"], ["161", "3"])
    assert differences("Of 500 it keeps 3 to 161, or 2%.", expected) == ([], ["2%"])


@pytest.mark.parametrize(
    ("id", "claim", "outcome"),
    [
        ("add-table1", r"The three priors .* on (energy|yacht), with a warm-up", "reproduced"),
        ("add-table1", r"The three priors .* on boston", "not reproduced"),
        ("add-fig3", "ARD-ADD shows fewer strong rows than ARD(, with a warm-up)?$", "not reproduced"),
        ("add-fig3", "ARD-ADD shows fewer .* later code", "reproduced"),
        ("add-fig4", r"Both priors .*gamma, with a warm-up", "reproduced"),
        ("add-fig4", r"Both priors .*Cauchy, with a warm-up", "partly reproduced"),
        ("add-fig4", r"Both priors .*uniform", "not reproduced"),
        ("hs-pruning", "The pruning rule leaves a far smaller network$", "not reproduced"),
        ("hs-uci-regularized", ".*better RMSE", "not reproduced"),
        ("posterior-check", "Doubt in the gap: ensemble", "does not hold"),
        ("hs-shrinkage", "The structured posterior shrinks idle units harder", "not reproduced"),
        ("add-resnet", "It is as accurate", "does not hold"),
    ],
)
def test_the_findings_agree_with_the_verdicts(id, claim, outcome):
    assert f"(figures/{id}.md)" in section("What we found")
    assert {v.outcome for v in find_experiment(id).claims(stored(id)) if re.match(claim, v.title)} == {
        outcome
    }


def test_the_example_runs(capsys):
    (code,) = re.findall(r"```python\n(.*?)```", README, re.S)
    exec(code, {})
    assert "from 400 rows" in capsys.readouterr().out
