"""Build the site into _docs/. Run it with `make docs`.

The pages are staged in _proc/ at the paths that they have in the repository, so that a relative link means the same
in both. Quarto renders them there. A dead link, or a formula that cannot be set, fails the build.
"""

import html
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from links import faults, with_linked_files
from nbdev.doclinks import nbglob
from pages import stage_markdown, stage_notebook
from reference import reference_pages

from add_nbs.experiments.catalogue import CATALOGUE

HERE = Path(__file__).resolve().parent
TOP = HERE.parents[1]
# A page joins the first section with a pattern that matches it, in the order of the patterns.
SECTIONS = {
    "The book": ["nbs/index.ipynb"],
    "Each paper in one sitting": ["nbs/annotated/*"],
    "Start": ["nbs/start/*"],
    "Guides": ["nbs/guides/*"],
    "Depth": ["nbs/depth/*"],
    "The horseshoe": ["nbs/horseshoe/*"],
    "Sampling": ["nbs/sampling/*"],
    "Experiments": [
        "nbs/results/depth/*",
        "nbs/results/horseshoe/*",
        "nbs/results/control/*",
        "nbs/results/*/*",
    ],
    "Reference": ["nbs/reference/*"],
    "Results": [
        "figures/report.md",
        "figures/index.md",
        *(f"figures/{id}.md" for id in CATALOGUE),
        "figures/*",
        "figures/h100/*",
    ],
    "Manual": ["docs/*", "CONTRIBUTING.md", "CHANGELOG.md"],
    "API and commands": ["api/*"],
}
# Every other notebook is listed under its package.
for folder in dict.fromkeys(
    path.parent.relative_to(TOP / "nbs") for path in sorted(TOP.glob("nbs/**/*.ipynb"))
):
    SECTIONS[".".join(["add_nbs", *folder.parts])] = [Path("nbs", folder, "*").as_posix()]


def stage(folder: Path) -> dict[str, str]:
    """Write every page into `folder`. Returns their titles, by path."""
    texts = {}
    for pattern in (
        "README.md",
        "CONTRIBUTING.md",
        "CHANGELOG.md",
        "docs/*.md",
        "figures/*.md",
        "figures/h100/*.md",
    ):
        for path in sorted(TOP.glob(pattern)):
            texts[path.relative_to(TOP).as_posix().replace("README", "index")] = path.read_text("utf-8")
    titles = {name: stage_markdown(text, folder / name) for name, text in (texts | reference_pages()).items()}
    for path in sorted(nbglob(TOP / "nbs", as_path=True)):
        name = path.relative_to(TOP).as_posix()
        titles[name] = stage_notebook(path, folder / name)
    return titles


def sidebar(titles: dict[str, str]) -> list[dict[str, Any]]:
    """The home page, and then the sections that have any pages."""
    left, sections = dict(titles), []
    for section, patterns in SECTIONS.items():
        names = dict.fromkeys(name for pattern in patterns for name in left if Path(name).match(pattern))
        if names:
            sections.append(
                {"section": section, "contents": [{"href": n, "text": left.pop(n)} for n in names]}
            )
    return [{"href": "index.md", "text": "Home"}, *sections]


def quarto() -> list[str]:
    """The command that runs Quarto. If there is none, it is installed from conda-forge into .cache/quarto."""
    if found := shutil.which("quarto"):
        return [found]
    names = ["micromamba", "mamba", "conda", os.environ.get("MAMBA_EXE"), os.environ.get("CONDA_EXE")]
    conda = next((found for name in names if name and (found := shutil.which(name))), None)
    if conda is None:
        sys.exit(
            "The site needs Quarto. Put quarto on the PATH, or else micromamba, mamba or conda to install it."
        )
    home = TOP / ".cache" / "quarto"
    if not (home / "bin" / "quarto").exists():
        print(f"Installing Quarto into {home}", file=sys.stderr)
        shutil.rmtree(home, ignore_errors=True)
        options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
        if subprocess.call([conda, "create", "--prefix", home, *options, "quarto>=1.6"]):
            sys.exit(f"{conda} could not install Quarto. Put quarto on the PATH by other means.")
    return [conda, "run", "--prefix", str(home), "quarto"]


def with_cell_kinds(text: str) -> str:
    """Mark the table cells that a narrow screen should not squeeze: sentences, and numbers with errors."""

    def mark(found: re.Match[str]) -> str:
        words = html.unescape(re.sub(r"<annotation.*?</annotation>|<[^>]+>", "", found[2]))
        kind = "prose" if len(words) > 35 else "number" if "±" in words else None
        return f'<td class="{kind}"{found[1]}>{found[2]}</td>' if kind else found[0]

    return re.sub(r'<td((?: style="[^"]*")?)>(.*?)</td>', mark, text, flags=re.DOTALL)


def finish(site: Path) -> list[str]:
    """Complete the pages that Quarto wrote. Returns what is wrong with them."""
    wrong = []
    for page in sorted(site.rglob("*.html")):
        text = page.read_text("utf-8")
        for tex in re.findall(r'<span class="math \w+">(.*?)</span>', text, flags=re.DOTALL):
            wrong.append(
                f"{page.relative_to(site)} has a formula that pandoc cannot read: {html.unescape(tex)}"
            )
        page.write_text(with_cell_kinds(with_linked_files(text, page, TOP, site)), "utf-8")
    return [*wrong, *faults(site)]


def main() -> None:
    """Stage, render, finish and check."""
    command, folder, site = quarto(), TOP / "_proc", TOP / "_docs"
    shutil.rmtree(folder, ignore_errors=True)
    titles = stage(folder)
    for name in ("_quarto.yml", "styles.css"):
        shutil.copy(HERE / name, folder)
    (folder / "sidebar.yml").write_text(json.dumps({"website": {"sidebar": {"contents": sidebar(titles)}}}))
    if subprocess.call([*command, "render"], cwd=folder):
        sys.exit("Quarto failed: see its message above.")
    shutil.rmtree(site, ignore_errors=True)
    (folder / "_site").rename(site)
    if wrong := finish(site):
        sys.exit("\n".join(wrong))
    print(f"{len(titles)} pages and no dead link. To read them: python -m http.server -d _docs -b localhost")


if __name__ == "__main__":
    main()
