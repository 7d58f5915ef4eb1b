"""HTML in which all text stays text, and which names no folder of the machine that wrote it."""

import re
from collections import defaultdict
from collections.abc import Iterable
from html import escape
from os.path import isdir
from pathlib import PurePath

from npusim.errors import Site
from npusim.report.text import Table

_FOLDERS = re.compile(r"(?<![\w.)\]…])((?:[A-Za-z]:\\+|/)[^\s/\\'\"]+[/\\]+)(?:[^\s/\\'\"]+[/\\]+)*")
_ANY_SITE = re.compile(r"(?:<cell>|[\w.+/-]+)(?: \(\d+\))?:\d+")


class Html(str):
    """Markup. Any other string is escaped."""


Content = str | None | Iterable["Content"]


def without_folders(text: str) -> str:
    """Each absolute path of this machine as `…/name`."""
    return _FOLDERS.sub(lambda found: "…/" if isdir(found[1]) else found[0], text)


def markup(content: Content) -> Html:
    if isinstance(content, str):
        return content if isinstance(content, Html) else Html(escape(without_folders(content)))
    return Html("".join(map(markup, content or ())))


def tag(name: str, /, *content: Content, **attributes: object) -> Html:
    """`tag("td.number", text, data_line=3)`: classes follow the name, and an attribute that is None is left out."""
    name, *classes = name.split(".")
    given = {"class": " ".join(filter(None, classes)) or None, **attributes}
    pairs = (f' {key.replace("_", "-")}="{markup(str(value))}"' for key, value in given.items() if value is not None)
    return Html(f"<{name}{''.join(pairs)}>" + ("" if name in ("meta", "input") else f"{markup(content)}</{name}>"))


class Places:
    """The lines that a page lists. A file goes by its name, after as many folders as tell it from the others."""

    def __init__(self, sites: Iterable[Site]) -> None:
        self.sites = {site for site in sites if site.line}
        files = dict.fromkeys(site.file for site in sorted(self.sites))
        self._numbers, self.names = {file: number for number, file in enumerate(files)}, dict[str, str]()
        namesakes = defaultdict(list)
        for file in files:
            namesakes[str(Site(file, 0))].append(file)
        for name, same in namesakes.items():
            self.names |= zip(same, _told_apart(name, same), strict=True)
        self._by_text: dict[str, set[Site]] = defaultdict(set)
        for site in self.sites:
            self._by_text[str(site)].add(site)
            self._by_text[self.label(site)].add(site)

    def label(self, site: Site) -> str:
        return f"{self.names[site.file]}:{site.line}" if site.line and site.file in self.names else str(site)

    def anchor(self, site: Site) -> str:
        return f"line-{self._numbers.get(site.file)}-{site.line}"

    def find(self, text: str) -> Site | None:
        """The line that a message means by `k.py:7`, if only one can be meant."""
        found = self._by_text.get(text, ())
        return next(iter(found)) if len(found) == 1 else None

    def linked(self, text: str) -> Html:
        """The text, with each line that it names as a link to the source."""
        text, parts, done = without_folders(text), list[str](), 0
        for found in _ANY_SITE.finditer(text):
            if site := self.find(found[0]):
                parts += [text[done : found.start()], tag("a", self.label(site), href=f"#{self.anchor(site)}")]
                done = found.end()
        return markup([*parts, text[done:]])

    def table(self, table: Table) -> Html:
        """The first row is the head, and each two spaces before a row's first cell indent it."""
        least = min((len(row[0]) - len(row[0].lstrip()) for row in table.rows[1:]), default=0)

        def cell(kind: str, text: str, side: str) -> Html:
            depth = len(text) - len(text.lstrip()) - least
            indent = f"padding-left:{depth * 0.6:.1f}em" if depth > 0 else None
            return tag(f"{kind}.{'number' * (side == '>')}", self.linked(text.strip()), style=indent)

        kinds = ["th"] + ["td"] * len(table.rows)
        rows = (
            tag("tr", (cell(kind, *each) for each in zip(row, table.alignments, strict=True)))
            for kind, row in zip(kinds, table.rows, strict=False)
        )
        return tag("table", rows)


def _told_apart(name: str, files: list[str]) -> list[str]:
    if len(files) == 1:
        return [name]
    parts = [PurePath(file).parts[1:] if PurePath(file).anchor else PurePath(file).parts for file in files]
    for depth in range(2, 5) if name != "<cell>" else ():
        if len(set(names := ["/".join(each[-depth:]) for each in parts])) == len(files):
            return names
    return [f"{name} ({number})" for number in range(1, len(files) + 1)]
