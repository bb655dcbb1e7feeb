"""Make links to the repository's files work on the site, and find those that do not."""

import html
import os
import re
import shutil
from collections.abc import Iterator
from functools import cache
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import TextLexer, get_lexer_for_filename
from pygments.util import ClassNotFound

AS_THEY_ARE = {".csv", ".html", ".json", ".npz", ".pdf", ".png", ".gif", ".safetensors", ".svg"}
PLAIN_PAGE = """<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>{name}</title><link rel="icon" href="data:,">
<style>body {{ font-family: system-ui, sans-serif; margin: 1.5rem; }} pre {{ overflow-x: auto; }}</style>
<p><a href="{home}">add-nbs</a> / {name}</p>
{body}
</html>
"""


def target_of(page: Path, link: str) -> Path | None:
    """The file that a link on this page names, unless it leaves the site."""
    url = urlsplit(link)
    if url.scheme or url.netloc:
        return None
    return Path(os.path.normpath(page.parent / unquote(url.path))) if url.path else page


def as_html(source: Path) -> str:
    """A text file, coloured, with the anchors `L1`, `L2` and so on that GitHub gives its lines."""
    try:
        lexer = get_lexer_for_filename(source.name, stripnl=False)
    except ClassNotFound:
        lexer = TextLexer(stripnl=False)
    formatter = HtmlFormatter(noclasses=True, nobackground=True, lineanchors="L")
    coloured = highlight(source.read_text("utf-8"), lexer, formatter)
    return re.sub(r'<a id="L-(\d+)"[^>]*>', r'<a id="L\1">', coloured)


def publish(name: Path, top: Path, site: Path) -> Path:
    """Put a file or folder of the repository on the site, in a form that a browser shows. Returns its place."""
    source = top / name
    place = site / name / "index.html" if source.is_dir() else site / name
    if source.is_file() and name.suffix not in AS_THEY_ARE:
        rendered = place.with_suffix(".html")  # a notebook or a page of Markdown
        plain = "/".join(part.replace(".", "dot-", 1) if part[0] == "." else part for part in name.parts)
        place = (
            rendered if name.suffix in (".md", ".ipynb") and rendered.is_file() else site / f"{plain}.html"
        )
    if place.exists():
        return place
    place.parent.mkdir(parents=True, exist_ok=True)
    if source.is_file() and name.suffix in AS_THEY_ARE:
        return Path(shutil.copy(source, place))
    if source.is_dir():
        inside = [
            child.name for child in sorted(source.iterdir()) if not child.name.startswith((".", "__py"))
        ]
        items = [
            f'<a href="{relative(publish(name / n, top, site), place)}">{html.escape(n)}</a>' for n in inside
        ]
        body = "<ul>" + "".join(f"<li>{item}</li>" for item in items) + "</ul>"
    else:
        body = as_html(source)
    home = relative(site / "index.html", place)
    place.write_text(PLAIN_PAGE.format(name=html.escape(name.as_posix()), home=home, body=body), "utf-8")
    return place


def relative(target: Path, page: Path) -> str:
    """A link from a page to a target."""
    return quote(Path(os.path.relpath(target, page.parent)).as_posix())


def with_linked_files(text: str, page: Path, top: Path, site: Path) -> str:
    """A page's HTML, after publishing each file of the repository that it names and the site lacks."""

    def mend(found: re.Match[str]) -> str:
        target = target_of(page, html.unescape(found[2]))
        if target is None or target.is_file() or not target.is_relative_to(site):
            return found[0]
        if not (top / (name := target.relative_to(site))).exists():
            return found[0]
        return found[1] + relative(publish(name, top, site), page)

    return re.sub(r'(<(?:a|img)\s[^>]*?\b(?:href|src)=")([^"#]+)', mend, text)


class Page(HTMLParser):
    """The anchors of a page, where its links lead, and what it loads."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.anchors: set[str | None] = {""}
        self.links: set[str] = set()
        self.loads: set[str] = set()
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        given = dict(attrs)
        self.anchors.add(given.get("id"))
        if address := given.get("href") or given.get("src"):
            (self.links if tag == "a" else self.loads).add(address)


def faults(site: Path) -> Iterator[str]:
    """Each link to a file or an anchor that is not there, and each thing loaded from another host."""
    read = cache(Page)
    for path in sorted(site.rglob("*.html")):
        page, name = read(path), path.relative_to(site)
        for link in sorted(page.links | page.loads):
            if (target := target_of(path, link)) is None:
                if link in page.loads and not link.startswith("data:"):
                    yield f"{name} loads {link} from another host"
                continue
            target = target / "index.html" if target.is_dir() else target
            if not (target.is_relative_to(site) and target.is_file()):
                yield f"{name} links to {link}, which does not exist"
            elif target.suffix == ".html" and unquote(urlsplit(link).fragment) not in read(target).anchors:
                yield f"{name} links to {link}, but that page has no such anchor"
    for path in sorted(site.rglob("*.css")):
        for link in re.findall(
            r"""(?:url\(|@import\s*)["']?((?:https?:)?//[^"')]+)""", path.read_text("utf-8")
        ):
            yield f"{path.relative_to(site)} loads {link} from another host"
