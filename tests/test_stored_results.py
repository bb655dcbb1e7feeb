"""The stored results are what today's code gives, as it wrote them, and each failed claim has a cause."""

import json
from pathlib import Path

import pytest

from add_nbs.data.uci import load_table
from add_nbs.experiments.catalogue import CATALOGUE, find_experiment
from add_nbs.experiments.harness.experiment import Job
from add_nbs.experiments.harness.runner import run_job
from add_nbs.experiments.harness.settings import load_profile
from add_nbs.experiments.reproduce import stored
from add_nbs.fingerprints import digest

RESULTS = Path(__file__).parents[1] / "figures" / "results"
DOCUMENTS = [id for id, (_, title) in CATALOGUE.items() if not title.startswith("Ours")]
# For each experiment: the labels of a small fit, and the scores to compare.
SMALL = {
    "add-fig1": ({}, ["n_in", "n_out"]),
    "add-fig2": ({}, ["least_at_zero", "most_at_zero"]),
    "add-table1": (dict(dataset="energy", method="ard-add", recipe="warm-up"), ["rmse", "ll", "elbo"]),
    "add-fig3": (dict(dataset="yacht", method="ard-add", recipe="warm-up"), ["ll", "elbo"]),
    "add-fig4": (dict(method="add", hyperprior="inverse-gamma", depth=2), ["ll", "elbo"]),
    "hs-uncertainty": ({}, ["distance"]),
    "hs-width": (dict(width=10), ["error", "ll"]),
    "hs-density": ({}, ["near", "far"]),
    "hs-schematics": (dict(width=10), ["correlation"]),
    "hs-prior-draws": ({}, ["median_roughness"]),
    "hs-uci-regularized": (dict(dataset="yacht"), ["rmse", "ll"]),
    "hs-toy": (dict(method="structured", rows=100), ["error", "ll"]),
    "hs-shrinkage": (dict(dataset="yacht"), ["rmse", "ll"]),
    "hs-vmg": (dict(dataset="yacht"), ["rmse", "ll"]),
    "hs-pruning": (dict(dataset="yacht"), ["rmse", "ll"]),
    "hs-small-data": (dict(dataset="energy"), ["rmse", "ll"]),
    "hs-rl": (dict(method="gaussian"), ["rmse"]),
}


@pytest.mark.uci
@pytest.mark.parametrize("id", DOCUMENTS)
def test_a_small_fit_comes_out_as_it_is_stored(id):
    """Another processor rounds otherwise, and a long run then differs as another split does. So that is the tolerance."""
    (labels, scores), results = SMALL[id], stored(id)
    old = results.where(**labels).iloc[0]
    fit = find_experiment(id).fits(load_profile("paper"))[old.name]
    table = load_table(fit["dataset"]) if "dataset" in fit.labels else None
    _, (new,) = run_job(0, Job([fit], table))
    siblings = results.where(**{name: value for name, value in fit.labels.items() if name != "split"})
    for score in scores:
        spread = siblings[score].std() if len(siblings) > 1 else 0
        assert abs(new.row[score] - old[score]) <= 3 * spread + 0.02 * abs(old[score]), score


@pytest.mark.parametrize("id", CATALOGUE)
def test_no_stored_row_has_been_edited(id):
    record = json.loads((RESULTS / f"{id}.json").read_text("utf-8"))
    assert digest((RESULTS / f"{id}.csv").read_text("utf-8")) == record["rows_digest"]


@pytest.mark.parametrize("id", DOCUMENTS)
def test_each_claim_of_a_source_that_falls_short_has_a_cause(id):
    verdicts = find_experiment(id).claims(stored(id))
    short = [v for v in verdicts if v.outcome in ("not reproduced", "partly reproduced")]
    assert [v.title for v in short if not v.cause] == []
