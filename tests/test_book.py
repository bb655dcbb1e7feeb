"""The book keeps its form, its links and its map lead somewhere, and its report is current."""

import json
import pkgutil
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote

import pytest
from nbdev.doclinks import nbglob

from add_nbs.errors import UserError
from add_nbs.experiments.catalogue import CATALOGUE, find_experiment
from add_nbs.experiments.reproduce import redraw, report_of, stored

TOP = Path(__file__).parents[1]
NOTEBOOKS = sorted(nbglob(TOP / "nbs", as_path=True))
PAGES = [TOP / "README.md", TOP / "CONTRIBUTING.md", *TOP.glob("docs/**/*.md"), *TOP.glob("figures/*.md")]
PAGES.append(TOP / "figures" / "h100" / "README.md")
CHAPTERS = "annotated", "start", "depth", "horseshoe", "sampling", "results"
ABSOLUTE_PATH = r"(?<![\w.:/<>~)\]}])/[\w.-]+/[\w.-]+|\b[A-Z]:\\\w"


def cells(notebook):
    return json.loads(notebook.read_text(encoding="utf-8"))["cells"]


def prose(path):
    if path.suffix == ".md":
        return path.read_text(encoding="utf-8")
    return "\n\n".join("".join(cell["source"]) for cell in cells(path) if cell["cell_type"] == "markdown")


def outputs(notebook):
    """Each stored output's kind and content."""
    for cell in cells(notebook):
        for output in cell.get("outputs", []):
            for kind, content in output.get("data", {"text/plain": output.get("text", "")}).items():
                yield kind, "".join(content)


def relative_links(text):
    text = re.sub(r"```.*?```|`[^`\n]*`|\$\$.*?\$\$|\$[^$\n]*\$", "", text, flags=re.S)
    targets = (unquote(target.partition("#")[0]) for target in re.findall(r"\]\(([^)\s]+)[^)]*\)", text))
    return [target for target in targets if target and not re.match(r"\w+:", target)]


def is_chapter(notebook):
    return notebook.relative_to(TOP / "nbs").parts[0] in CHAPTERS


def module_of(notebook):
    found = re.search(r"#\| default_exp ([\w.]+)", notebook.read_text(encoding="utf-8"))
    return found and found[1]


def test_the_book_is_found():
    assert len(NOTEBOOKS) > 90 and len(PAGES) > len(CATALOGUE)


def test_a_notebook_outside_the_chapters_lies_where_its_module_does():
    found = {path: module_of(path) for path in NOTEBOOKS if not is_chapter(path)}
    guessed = {
        path: ".".join([*path.relative_to(TOP / "nbs").parts[:-1], re.sub(r"^\d\d_", "", path.stem)])
        for path in found
    }
    assert len(found) > 100 and {p.name: m for p, m in found.items() if m not in (None, guessed[p])} == {}


def test_the_index_leads_to_every_chapter_under_its_own_title():
    index = prose(TOP / "nbs" / "index.ipynb").lower()
    links = [
        f"[{prose(path).splitlines()[0].removeprefix('# ')}]({path.relative_to(TOP / 'nbs').as_posix()})"
        for path in filter(is_chapter, NOTEBOOKS)
    ]
    assert len(links) > 40 and [link for link in links if link.lower() not in index] == []


def neighbours(notebooks=NOTEBOOKS):
    """Each pair of numbered notebooks that follow one another in a folder."""
    numbered = sorted(
        (path for path in notebooks if path.name[0].isdigit()), key=lambda p: (p.parent, p.name)
    )
    return [(a, b) for a, b in pairwise(numbered) if a.parent == b.parent]


def test_neighbouring_chapters_are_linked_and_none_links_to_itself():
    pairs = neighbours(filter(is_chapter, NOTEBOOKS))
    assert len(pairs) > 40
    assert [a.name for a, b in pairs if b.name not in prose(a) and a.name not in prose(b)] == []
    assert [path.name for path in NOTEBOOKS if path.name in relative_links(prose(path))] == []


def test_next_and_last_chapter_mean_the_neighbours_in_the_folder():
    true = {(a, "next", b.name) for a, b in neighbours()} | {(b, "last", a.name) for a, b in neighbours()}
    pattern = r"\[(?:[Tt]he )?(next|last) chapter[^\]]*\]\(([^)#]+)"
    said = {(path, *found) for path in NOTEBOOKS for found in re.findall(pattern, prose(path))}
    assert said and said - true == set()


@pytest.mark.parametrize("path", sorted(TOP.glob("nbs/annotated/*.ipynb")), ids=lambda path: path.stem)
def test_a_walk_through_stands_alone_without_its_hidden_cells(path):
    sources = ["".join(cell["source"]) for cell in cells(path) if cell["cell_type"] == "code"]
    shown = "\n".join(source for source in sources if not source.startswith("#| hide"))
    imported = set(re.findall(r"(?m)^(?:import|from) (\w+)", shown)) - sys.stdlib_module_names
    assert imported == {"torch", "numpy", "scipy", "matplotlib", "IPython"}
    lint = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F821", "-"]  # undefined names
    assert subprocess.run(lint, input=shown.encode(), check=False).returncode == 0


def test_links_are_seen():
    text = "[a](b.md#c), ![d](../e.png), [`f`](g%20h), [i](https://j.org), [k](#l), `m[0](n)`, $[o](p)$"
    assert relative_links(text) == ["b.md", "../e.png", "g h"]


def test_relative_links_lead_somewhere():
    links = [(path, link) for path in NOTEBOOKS + PAGES for link in relative_links(prose(path))]
    assert [f"{path.name}: {link}" for path, link in links if not (path.parent / link).exists()] == []


def test_absolute_paths_are_seen():
    assert all(re.search(ABSOLUTE_PATH, text) for text in ["wrote /tmp/a.csv", "'/home/a/b'", r"C:\Users"])
    assert not re.search(ABSOLUTE_PATH, "figures/quick/a.png ../a/b https://a.org/b/c 1/2/3 </td></tr>")


def test_no_output_holds_an_absolute_path():
    texts = [(path, text) for path in NOTEBOOKS for kind, text in outputs(path) if kind.startswith("text/")]
    found = [f"{path.name}: {match}" for path, text in texts for match in re.findall(ABSOLUTE_PATH, text)]
    assert texts and found == []


def test_the_map_names_code_that_exists():
    names = re.findall(r"`(\w+(?:\.\w+)+)`", prose(TOP / "nbs" / "reference" / "map.ipynb"))
    assert len(names) > 40
    for name in names:
        pkgutil.resolve_name(f"add_nbs.{name}")


def test_the_map_names_tests_that_exist():
    tests = re.findall(r"`(\w+\.py)::(\w+)`", prose(TOP / "nbs" / "reference" / "map.ipynb"))
    assert len(tests) > 20
    for file, name in tests:
        assert f"\ndef {name}(" in (TOP / "tests" / file).read_text(encoding="utf-8"), f"{file}::{name}"


def test_the_map_has_every_experiment_and_numbered_equation():
    text = prose(TOP / "nbs" / "reference" / "map.ipynb")
    assert [id for id in CATALOGUE if id.startswith(("add-", "hs-")) and f"`{id}`" not in text] == []
    assert re.findall(r"^\| eq\. (\d)", text, re.M) == list("123456789")


def test_the_report_is_current_and_has_every_claim():
    text = prose(TOP / "figures" / "report.md")
    assert text == report_of(TOP / "figures"), "run: add-nbs reproduce --profile paper --from-results"
    ids = [id for id, (_, title) in CATALOGUE.items() if not title.startswith("Ours")]
    verdicts = [verdict for id in ids for verdict in find_experiment(id).claims(stored(id))]
    assert all(f"]({id}.md)" in text and find_experiment(id).finding for id in CATALOGUE)
    assert all(f"| {v.ours} | **{v.outcome}** |" in text and f"| {v.title} |" in text for v in verdicts)
    counts = re.findall(r"(?<=\| )\d+(?= \|)", text.partition("## The count")[2].partition("\n## ")[0])
    assert sum(map(int, counts)) == len(verdicts)


def test_a_report_elsewhere_has_no_dead_link_and_spares_a_file_of_ones_own(tmp_path):
    report = tmp_path / "report.md"
    assert report in list(redraw(["add-fig1"], "paper", tmp_path))
    links = relative_links(prose(report))
    assert links and all((tmp_path / link).exists() for link in links)
    report.write_text("mine")
    with pytest.raises(UserError, match="would be overwritten"):
        list(redraw(["add-fig1"], "paper", tmp_path))
    assert report.read_text() == "mine"
