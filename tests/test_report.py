"""The HTML report: self-contained, truthful about its rows, and sound for any model and table."""

import re
from html.parser import HTMLParser

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError

from add_nbs.errors import UserError
from add_nbs.estimator.estimators import BNNClassifier, BNNRegressor, load
from add_nbs.estimator.io import report
from add_nbs.estimator.io.pictures import draw_effect
from add_nbs.estimator.predict.effects import Sweep
from add_nbs.sampling.model import PRIORS

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "error::RuntimeWarning", "ignore::add_nbs.DataWarning"
)
TINY = {"depth": 2, "width": 8, "members": 1, "steps": 200, "random_state": 0}
AWKWARD = ["<script>alert(1)</script>", "cost $^{ in $", '面積" onload="x', "{{ 7 * 7 }} المدينة"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.pieces = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self.pieces).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.pieces.append(data)

    def values(self, name):
        return [value for key, value in self.attributes if key == name]


@pytest.fixture
def write(tmp_path, monkeypatch):
    render = report.render
    monkeypatch.setattr(report, "render", lambda figure, dpi: render(figure, dpi=30))
    return lambda *args, **options: Page(report.write_report(tmp_path / "report.html", *args, **options))


def numbers(rows=80, columns=2):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, columns))
    return X, 3 * X[:, 0] + 0.3 * rng.normal(size=rows)


@pytest.fixture(scope="module")
def fitted():
    return BNNRegressor(**TINY).fit(*numbers())


@pytest.mark.parametrize("kind", [BNNRegressor, BNNClassifier])
def test_names_stay_text_and_nothing_is_fetched(write, kind):
    rng, n = np.random.default_rng(0), 200
    dates = pd.Timestamp("2024-03-01", tz="UTC") + pd.to_timedelta(rng.integers(0, 60, n), unit="D")
    cells = [rng.normal(size=n), rng.choice(AWKWARD, n), dates, rng.random(n) < 0.5]
    X = pd.DataFrame(dict(zip(AWKWARD, cells, strict=True))).set_axis([7] * n)
    y = pd.Series(cells[0] + (cells[1] == AWKWARD[0]) + (dates.day_of_week > 4) + cells[3], name=AWKWARD[0])
    y = pd.qcut(y, 4, labels=AWKWARD) if kind is BNNClassifier else y
    X.iloc[:6, 0] = np.nan
    page = write(kind(**TINY, prune=False).fit(X, y), X, y, notes=["<em>a note</em>"])
    assert all(page.pieces.count(name) >= 3 for name in AWKWARD)  # relevance, effect, and as a category
    assert "<em>a note</em>" in page.text and "through the week" in page.text
    assert "Filled 6 missing cells" in page.text
    assert not page.tags & {"script", "em", "link", "iframe", "object", "a"}
    assert not [key for key, _ in page.attributes if key.startswith("on")]
    assert page.values("src") and all(src.startswith("data:image/png") for src in page.values("src"))
    assert not re.search(r"url\(|@import|https?:", page.text)


@pytest.mark.parametrize(
    "options", [*({"prior": p} for p in PRIORS), {"prune": False}, {"depth": 1}], ids=str
)
def test_the_elbo_is_drawn_only_after_a_search(write, options):
    X, y = numbers(columns=1)
    page = write(BNNRegressor(**TINY | options, inference="variational").fit(X, y), X, y)
    searched = "horseshoe" not in options.get("prior", "horseshoe")
    assert ("ELBO by depth" in page.values("alt")) == searched
    assert ("no search for the depth" in page.text) != searched
    assert {"Before pruning", "After pruning", "Calibration", "The effect of x0"} <= {*page.values("alt")}


def test_scores_come_from_the_scoring_model_and_its_rows(write, fitted):
    X, y = numbers(130)
    scorer = BNNRegressor(**TINY).fit(X[:80], y[:80] + 1)
    page = write(fitted, X[:80], y[:80], held_out=(scorer, X[80:], y[80:]))
    lower, upper = scorer.predict_interval(X[80:])
    assert f"{np.sqrt(np.mean((scorer.predict(X[80:]) - y[80:]) ** 2)):.4g} root mean" in page.text
    assert f"{np.mean((lower <= y[80:]) & (y[80:] <= upper)):.1%} inside" in page.text
    assert "50 held-out rows" in page.text and "has seen them" not in page.text


def test_a_million_training_rows_are_sampled_and_named_as_such(write, fitted):
    assert "a random 5,000 of the 1,000,000 rows that were given" in write(fitted, *numbers(1_000_000)).text


def test_every_one_of_a_thousand_columns_is_listed(write):
    X, y = numbers(30, 1000)
    page = write(BNNRegressor(**TINY | {"depth": 1, "steps": 20}, noise="constant").fit(X, y), X, y)
    assert {f"x{i}" for i in range(1000)} <= {*page.pieces} and len(page.values("src")) < 15


def test_counts_have_actual_classes_as_rows_even_unseen_ones():
    X, y = numbers()
    model = BNNClassifier(**TINY).fit(X, np.where(y > 0, "up", "down"))
    checks = report.classification_checks(
        model, np.array([[2.0, 0]] * 4), np.array(["up", "down", "down", "new"])
    )
    assert checks["counts"] == [("down", [0, 2, 0]), ("up", [0, 1, 0]), ("new", [0, 1, 0])]
    assert checks["scores"]["predicted rightly"] == "25.0%"


@pytest.mark.parametrize("classes", [2, 14])
def test_few_and_many_classes(write, classes):
    X, y = numbers(columns=1)
    labels = y > 0 if classes == 2 else pd.qcut(y, classes, labels=False)
    page = write(BNNClassifier(**TINY).fit(X, labels), X, labels)
    assert page.text.count("■") == (1 if classes == 2 else 4)
    assert ("most common of 14 classes" in page.text) == (classes == 14)


def test_a_constant_target_and_one_held_out_row(write):
    X, y = numbers()[0], np.full(80, 5.0)
    model = BNNRegressor(**TINY | {"steps": 1000}).fit(X, y)
    assert not re.search(r"\b(nan|inf)\b", write(model, X, y, held_out=(model, X[:1], y[:1])).text)


def test_a_reloaded_model_and_lists_give_the_same_page_and_leave_no_trace(write, fitted, tmp_path):
    (X, y), before = numbers(), dict(mpl.rcParams.copy())
    first, second = write(fitted, X, y), write(load(fitted.save(tmp_path / "model")), X.tolist(), y.tolist())
    assert (first.text, first.attributes) == (second.text, second.attributes)
    assert dict(mpl.rcParams.copy()) == before


def test_mistakes_are_named_and_leave_no_file(write, fitted, tmp_path):
    X, y = numbers()
    for arguments, message in [
        ((X, y[:-1]), "one target each"),
        ((X[:0], y[:0]), "needs rows"),
        ((X, np.where(y > 0, y, np.nan)), "missing in row"),
        ((X, ["word"] * 80), "finite numbers"),
        ((X, y, (X, y)), "three things"),
        ((X, y, (BNNClassifier(), X, y)), "same kind"),
    ]:
        with pytest.raises(UserError, match=message):
            write(fitted, *arguments)
    with pytest.raises(NotFittedError):
        write(BNNRegressor(), X, y)
    assert not (tmp_path / "report.html").exists()


def test_dates_up_to_the_year_9999_are_drawn_as_years():
    sweep = Sweep("end", np.array(["2020-01-01", "9999-12-31"], "M8[s]"), np.array([0]), np.zeros((2, 1)))
    figure = draw_effect(sweep, np.ones((3, 2, 1)), classes=False)
    figure.draw_without_rendering()
    assert figure.axes[0].lines[0].get_xdata().tolist() == [2020, 9999]
