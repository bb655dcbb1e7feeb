"""The API and command-line references, as Markdown, made from the code.

Signatures are read from the source text, which keeps annotations as they were written.
"""

import argparse
import ast
import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

import add_nbs.nn
from add_nbs.cli import parser
from add_nbs.networks import likelihoods

PACKAGE = Path(add_nbs.__file__).parent
# What the manual and the guides show, by the user's job.
JOBS = {
    "Fit a table": "add_nbs: BNNRegressor BNNClassifier load; add_nbs.tables.reading: read_table",
    "Use what a fit returns": "add_nbs: PredictiveDistribution; add_nbs.estimator.compact: CompactNetwork",
    "Catch what goes wrong": "add_nbs: DataError DataWarning",
    "Shrink a torch module of your own": "add_nbs.nn: " + " ".join(add_nbs.nn.__all__),
    "Train the papers' networks": "add_nbs: BayesResNet HorseshoeNet HyperPrior InverseGamma HalfCauchy LogUniform; "
    "add_nbs.training.train: train; add_nbs.training.schedules: TrainingSet Schedule; add_nbs.networks.likelihoods: "
    + " ".join(name for name in likelihoods.__all__ if inspect.isclass(getattr(likelihoods, name))),
    "Run the benchmark": "add_nbs: load_uci standard_splits",
}


def escaped(text: str) -> str:
    """Plain text as Markdown. What is between backticks stays code."""
    parts = re.split(r"(`[^`]*`)", text)
    return "".join(p if i % 2 else re.sub(r"([\\*_$<>\[\]|#])", r"\\\1", p) for i, p in enumerate(parts))


def prose(docstring: str | None) -> str:
    """A docstring as Markdown. The entries of a section such as Parameters become a list of definitions."""
    text, *sections = re.split(r"(?m)^(\w[\w ]*)\n-{3,}\n", docstring or "")
    parts = [escaped(text.strip())]
    for heading, body in zip(sections[::2], sections[1::2], strict=True):
        parts.append(f"**{heading}**")
        for entry in re.split(r"\n(?=\S)", body.strip()):
            name, colon, meaning = entry.partition(" : ")
            meaning = ". ".join(line.strip() for line in meaning.split("\n", 1)).replace(".. ", ". ")
            parts.append(f"`{name}`\n:   {escaped(' '.join(meaning.split()))}" if colon else escaped(entry))
    return "\n\n".join(parts)


def arguments(function: ast.FunctionDef) -> list[str]:
    """Each argument as it is declared, without `self`."""

    def one(argument: ast.arg, default: ast.expr | None) -> str:
        return ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else "")

    given = function.args
    positional = given.posonlyargs + given.args
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    found = [one(a, d) for a, d in zip(positional, defaults, strict=True) if a.arg not in ("self", "cls")]
    if given.vararg or given.kwonlyargs:
        found.append("*" + (ast.unparse(given.vararg) if given.vararg else ""))
    found += map(one, given.kwonlyargs, given.kw_defaults)
    return found + ([f"**{ast.unparse(given.kwarg)}"] if given.kwarg else [])


def call(name: str, given: list[str], returns: ast.expr | None = None) -> str:
    """A signature, with one argument on each line if it is long."""
    end = f" -> {ast.unparse(returns)}" if returns else ""
    if len(line := f"{name}({', '.join(given)}){end}") > 90:
        line = f"{name}(\n" + "".join(f"    {argument},\n" for argument in given) + f"){end}"
    return line


def code(text: str) -> str:
    """A block of Python."""
    return f"```python\n{text}\n```"


def lineage(node: ast.ClassDef, module: ast.Module) -> list[ast.ClassDef]:
    """A class, and then its ancestors in the same module."""
    bases = {ast.unparse(base) for base in node.bases}
    parents = [other for other in module.body if isinstance(other, ast.ClassDef) and other.name in bases]
    return [node, *(ancestor for parent in parents for ancestor in lineage(parent, module))]


def describe_class(node: ast.ClassDef, module: ast.Module) -> Iterator[str]:
    """Its constructor, its docstring, and its public methods with those that it inherits in its module."""
    family, methods, fields = lineage(node, module), {}, []
    for item in (item for member in reversed(family) for item in member.body):
        if isinstance(item, ast.FunctionDef):
            methods[item.name] = item
        elif isinstance(item, ast.AnnAssign) and not re.search("ClassVar|init=False", ast.unparse(item)):
            fields.append(ast.unparse(item))
    record = any(
        "dataclass" in ast.unparse(d) or ast.unparse(d) == "NamedTuple"
        for d in node.decorator_list + node.bases
    )
    if "__init__" in methods or record:
        yield code(call(node.name, arguments(methods["__init__"]) if "__init__" in methods else fields))
    yield prose(next(filter(None, map(ast.get_docstring, family)), ""))
    if bases := [ast.unparse(base) for base in node.bases if not ast.unparse(base).startswith("_")]:
        yield "Extends " + ", ".join(f"`{base}`" for base in bases) + "."
    for name, method in sorted(methods.items()):
        if not name.startswith("_") or name == "__call__":
            if any("property" in ast.unparse(decorator) for decorator in method.decorator_list):
                yield code(
                    f"{node.name}.{name}" + (f": {ast.unparse(method.returns)}" if method.returns else "")
                )
            else:
                yield code(call(f"{node.name}.{name}", arguments(method), method.returns))
            yield prose(ast.get_docstring(method))


def describe(node: ast.FunctionDef | ast.ClassDef, module: ast.Module) -> Iterator[str]:
    """The paragraphs on one function or class."""
    if isinstance(node, ast.ClassDef):
        yield from describe_class(node, module)
    else:
        yield code(call(node.name, arguments(node), node.returns))
        yield prose(ast.get_docstring(node))


def read(name: str) -> tuple[ast.Module, dict[str, ast.FunctionDef | ast.ClassDef], str]:
    """A module, its public definitions, and a link to the notebook that exports it."""
    text = PACKAGE.joinpath(*name.split(".")).with_suffix(".py").read_text("utf-8")
    module = ast.parse(text)
    found = {
        n.name: n for n in module.body if isinstance(n, ast.FunctionDef | ast.ClassDef) and n.name[0] != "_"
    }
    notebook = re.findall(r"File to edit: [./]*nbs/(\S+)\.ipynb", text)[0]
    return module, found, f"[{escaped(notebook)}](../nbs/{notebook}.ipynb)"


def public_page() -> Iterator[str]:
    """The public names, under the job that they serve."""
    yield "# Public names\n\n> These keep working from one release to the next. Any other name may move."
    for job, imports in JOBS.items():
        yield f"## {job}"
        for source, _, names in (part.partition(": ") for part in imports.split("; ")):
            for name in names.split():
                home = getattr(import_module(source), name).__module__
                module, found, notebook = read(home.removeprefix("add_nbs."))
                yield f"### {escaped(name)} {{#{name}}}"
                yield f"`from {source} import {name}`. Explained in {notebook}."
                yield from describe(found[name], module)


def command_page() -> Iterator[str]:
    """Every command and option of `add-nbs`."""
    top = parser()
    (commands,) = (action for action in top._actions if isinstance(action, argparse._SubParsersAction))
    yield "# Command line\n\n> Every command and option of `add-nbs`."
    yield "`add-nbs COMMAND --help` prints the same, and `add-nbs --version` the version."
    for choice in commands._choices_actions:
        command, purpose = commands.choices[choice.dest], choice.help or ""
        formatter = argparse.HelpFormatter(command.prog, width=90)
        formatter.add_usage(None, command._actions, command._mutually_exclusive_groups, prefix="")
        usage = re.sub(r"\x1b\[[\d;]*m", "", formatter.format_help()).strip()
        yield f"## {choice.dest}\n\n{escaped(purpose[:1].upper() + purpose[1:])}.\n\n```default\n{usage}\n```"
        for group in command._action_groups:
            if actions := [
                a for a in group._group_actions if a.dest != "help" and a.help != argparse.SUPPRESS
            ]:
                yield f"**{(group.title or '').capitalize()}.** {escaped(group.description or '')}"
            for action in actions:
                words = re.sub(r"\x1b\[[\d;]*m", "", formatter._format_action_invocation(action))
                meaning = formatter._expand_help(action) if action.help else "one of these"
                yield f"`{words}`\n:   {escaped(meaning)}"


def reference_pages() -> dict[str, str]:
    """The text of each page, by its path in the site, in the order of the sidebar."""
    pages = {"index": public_page(), "command-line": command_page()}
    return {f"api/{name}.md": "\n\n".join(paragraphs) + "\n" for name, paragraphs in pages.items()}
