"""The site's pages and its check of links. Rendering needs Quarto and minutes, so `make docs` alone does that."""

import json
import os

import make_site
import pytest
from links import faults, with_linked_files
from pages import stage_notebook
from reference import reference_pages
from test_notebooks import NOTEBOOKS

import add_nbs
from add_nbs.cli import parser


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")
    return folder


def test_every_page_is_in_the_sidebar_once(tmp_path):
    titles = make_site.stage(tmp_path)
    home, *sections = make_site.sidebar(titles)
    listed = [home["href"], *(page["href"] for section in sections for page in section["contents"])]
    assert sorted(listed) == sorted(titles)
    assert {path.relative_to(make_site.TOP).as_posix() for path in NOTEBOOKS} < set(listed)


def test_a_notebook_keeps_its_text_code_and_outputs_and_is_not_run(tmp_path):
    def code(source, *outputs):
        return {"cell_type": "code", "source": source, "outputs": outputs, "execution_count": None}

    cells = [
        {"cell_type": "markdown", "source": "# Title\n\n> Why?\n\nFirst $$a \\tag{1}$$ [b](../README.md)"},
        code("#| default_exp trial"),
        code("#| export\nimport no_such_module"),
        code("import another"),
        code("#| exports\nx = 1 / 0", {"output_type": "stream", "name": "stdout", "text": "stored"}),
    ]
    notebook = {"cells": [cell | {"metadata": {}} for cell in cells], "metadata": {}, "nbformat": 4}
    write(tmp_path, {"a.ipynb": json.dumps(notebook)})
    assert stage_notebook(tmp_path / "a.ipynb", tmp_path / "b.ipynb") == "Title"
    head, text, imports, shown = json.loads((tmp_path / "b.ipynb").read_text())["cells"]
    assert 'subtitle: "Why?"' in "".join(head["source"])
    assert "".join(text["source"]).strip() == "First $$a \\qquad\\text{(1)}$$ [b](../index.md)"
    assert all(
        word in "".join(imports["source"]) for word in ("code-fold: true", "no_such_module", "another")
    )
    assert "".join(shown["source"]) == "x = 1 / 0" and "".join(shown["outputs"][0]["text"]) == "stored"


def test_the_references_cover_the_public_names_and_the_options():
    pages = reference_pages()
    assert all(f"{{#{name}}}" in pages["api/index.md"] for name in add_nbs.__all__)
    assert "BNNRegressor.save(path" in pages["api/index.md"]
    assert "{#bayesify}" in pages["api/index.md"] and pages["api/index.md"].count("\n### ") < 70
    (commands,) = parser()._subparsers._group_actions
    for name, command in commands.choices.items():
        section = pages["api/command-line.md"].split(f"\n## {name}\n")[1].split("\n## ")[0]
        assert all(f"\n`{a.option_strings[0]}" in section for a in command._actions[1:] if a.option_strings)


@pytest.mark.parametrize(
    ("html", "fault"),
    [
        ('<a href="gone.html">', "does not exist"),
        ('<img src="gone.png">', "does not exist"),
        ('<a href="../outside.txt">', "does not exist"),
        ('<a href="#nowhere">', "no such anchor"),
        ('<script src="https://example.org/a.js"></script>', "another host"),
    ],
)
def test_faults_are_found(tmp_path, html, fault):
    good = '<a id="here" href="#here"><a href="https://example.org">'
    write(tmp_path, {"site/index.html": good + html, "outside.txt": ""})
    (found,) = faults(tmp_path / "site")
    assert fault in found


def test_linked_files_of_the_repository_are_published(tmp_path):
    top = write(tmp_path / "top", {"LICENSE": "a < b", "tests/t.py": "x = 1\ny = 2\n", "results/r.csv": "1"})
    links = ["../LICENSE", "../tests/t.py#L2", "../results", "../gone.py"]
    site = write(tmp_path / "site", {"index.html": "", "nbs/a.html": ""})
    page = site / "nbs" / "a.html"
    page.write_text(with_linked_files("".join(f'<a href="{link}">' for link in links), page, top, site))
    assert list(faults(site)) == [f"nbs{os.sep}a.html links to ../gone.py, which does not exist"]
    assert "a &lt; b" in (site / "LICENSE.html").read_text() and (site / "results" / "r.csv").is_file()


def test_without_quarto_or_conda_the_message_names_both(monkeypatch):
    monkeypatch.setattr(make_site.shutil, "which", lambda name: None)
    with pytest.raises(SystemExit, match="Quarto.*conda"):
        make_site.quarto()
