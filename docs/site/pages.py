"""The repository's notebooks and Markdown files, as Quarto is to read them. No cell is run."""

import ast
import json
import re
from pathlib import Path
from typing import Any

from fastcore.nbio import mk_cell, write_nb
from nbdev import processors
from nbdev.process import NBProcessor

# These of nbdev's processors need no kernel. Its own build runs each notebook's imports and exports.
PROCESSORS = [processors.populate_language, processors.strip_ansi, processors.hide_]
HEAD = re.compile(r"\s*# (?P<title>.+)(?:\n\s*(?P<subtitle>(?:> ?.*\n?)+))?")


def split_head(text: str, name: str) -> tuple[dict[str, str], str]:
    """The title and the quoted line below it, and then the rest."""
    if not (found := HEAD.match(text)):
        raise SystemExit(f"{name} must start with a title, as in `# Title`.")
    head = {key: " ".join(re.sub(r"(?m)^>", "", v).split()) for key, v in found.groupdict().items() if v}
    return head, text[found.end() :]


def for_quarto(text: str) -> str:
    """A folder's README.md is its index on the site, and pandoc's MathML would drop an equation's number."""
    text = re.sub(r"\\tag\{([^}]*)\}", r"\\qquad\\text{(\1)}", text)
    return re.sub(r"(\]\((?:[\w.-]+/)*)README\.md", r"\1index.md", text)


def front_matter(head: dict[str, str]) -> str:
    """A page's metadata, in YAML."""
    return "---\n" + "".join(f"{k}: {json.dumps(v, ensure_ascii=False)}\n" for k, v in head.items()) + "---\n"


def stage_markdown(text: str, target: Path) -> str:
    """Write a page, and return its title."""
    head, body = split_head(text, target.name)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(f"{front_matter(head)}\n{for_quarto(body)}", "utf-8")
    return head["title"]


def only_imports(cell: Any) -> bool:
    """Whether this is a cell of code that does nothing but import."""
    statements = cell.parsed_() if cell.cell_type == "code" else None
    return bool(statements) and all(isinstance(s, ast.Import | ast.ImportFrom) for s in statements or [])


def folded(cell: Any) -> Any:
    """Imports, and code marked `export` and not `exports`, open on a click."""
    if only_imports(cell):
        summary = "Imports"
    elif cell.cell_type == "code" and "export" in cell.directives_:
        names = [s.name for s in cell.parsed_() if isinstance(s, ast.FunctionDef | ast.ClassDef)]
        summary = "Code" + (": " + ", ".join(f"`{name}`" for name in names) if names else "")
    else:
        return cell
    cell.source = f"#| code-fold: true\n#| code-summary: {json.dumps(summary)}\n{cell.source}"
    return cell


def plain_html(cell: Any) -> None:
    """Pass HTML output on as Markdown. Otherwise Quarto suspects a widget, and loads scripts from another host."""
    for output in cell.get("outputs", []):
        if table := output.get("data", {}).get("text/html"):
            text = re.sub(r"<style scoped>.*?</style>", "", "".join(table), flags=re.DOTALL)
            output["data"] = {"text/markdown": f"````{{=html}}\n{text}\n````"}


def stage_notebook(source: Path, target: Path) -> str:
    """Write a notebook with its stored outputs, and return its title."""
    notebook = NBProcessor(source, [*PROCESSORS, plain_html], process=True).nb
    head, notebook.cells[0].source = split_head(notebook.cells[0].source, source.name)
    cells: list[Any] = []
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = for_quarto(cell.source)
        if cells and only_imports(cells[-1]) and only_imports(cell):
            cells[-1].source += f"\n\n{cell.source}"
        elif cell.source.strip():
            cells.append(cell)
    notebook.cells = [mk_cell(front_matter(head), "raw"), *map(folded, cells)]
    target.parent.mkdir(parents=True, exist_ok=True)
    write_nb(notebook, target)
    return head["title"]
