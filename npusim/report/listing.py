"""The kernel's source for the HTML report, with the cycles of each line beside it."""

import ast
import linecache
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

import numpy as np

from npusim.analysis.metrics import line_cycles
from npusim.errors import Site
from npusim.report.markup import Html, Places, tag
from npusim.timing import Timing

MOST_LINES = 3000
"""Of those that ran. A stream file can have a line for each instruction."""
_AROUND = 3
_MOST_CHARACTERS = 400

_ByPipe = Mapping[str, np.ndarray]


def listing(timing: Timing, places: Places, faulty: Collection[Site]) -> list[Html]:
    """A table for each file, those with a fault and then the busiest first."""
    spent: dict[Site, dict[str, np.ndarray]] = defaultdict(lambda: defaultdict(lambda: np.zeros(2)))
    calls = set()
    for (own, *callers), pipes in line_cycles(timing).items():
        calls.update(callers)
        for site in {own, *callers}:
            for pipe, cycles in pipes.items():
                spent[site][pipe] += cycles
    totals = {site: sum(spent[site].values(), np.zeros(2)) for site in places.sites}
    ranked = sorted(totals, key=lambda site: (site not in faulty, -totals[site][0], site))
    most = np.max([np.ones(2), *totals.values()], axis=0)
    files = defaultdict(list)
    for site in ranked[:MOST_LINES]:
        files[site.file].append(site.line)

    def row(site: Site, text: str) -> Html:
        ran = site in totals
        figures = [_cell(spent[site], column, most[column]) if ran else tag("td") for column in (0, 1)]
        number = tag("button", str(site.line), title="Show it in the timeline") if ran else str(site.line)
        classes = f"{'ran' * ran}.{'faulty' * (site in faulty)}.{'call' * (site in calls)}"
        code = tag("td.code", text.rstrip()[:_MOST_CHARACTERS])
        return tag(f"tr.{classes}", figures, tag("td.line", number), code, id=places.anchor(site))

    def rows(file: str) -> Iterator[Html]:
        linecache.checkcache(file)
        text, last = linecache.getlines(file), None
        for line in _shown(text, files[file]):
            if last and line > last + 1:
                yield tag("tr.gap", tag("td", colspan=2), tag("td.line", "⋮"), tag("td"))
            yield row(Site(file, last := line), "".join(text[line - 1 : line]))

    head = tag("tr", tag("th.number", "busy"), tag("th.number", "stalled"), tag("th"), tag("th"))
    tables = [
        tag("details", tag("summary", places.names[file]), tag("table", head, rows(file)), open="") for file in files
    ]
    left_out = len(ranked) - MOST_LINES
    return [*tables, *[tag("p.remark", f"The {left_out:,} least busy lines are left out.")] * (left_out > 0)]


def _cell(pipes: _ByPipe, column: int, most: float) -> Html:
    parts = {pipe: cycles[column] for pipe, cycles in pipes.items() if cycles[column]}
    if not (total := sum(parts.values())):
        return tag("td")
    title = ", ".join(f"{pipe} {cycles:,.0f}" for pipe, cycles in parts.items())
    name = f"td.number.{('busy', 'stalled')[column]}"
    return tag(name, f"{total:,.0f}" if total > 0.5 else "<1", title=title, style=f"--share:{total / most:.0%}")


def _shown(text: list[str], ran: list[int]) -> list[int]:
    """The Python functions that hold these lines, or else the lines around them. The rest of a script stays private."""
    functions = []
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        if any(line.lstrip().startswith("def ") for line in text):
            nodes = (node for node in ast.walk(ast.parse("".join(text))) if isinstance(node, ast.FunctionDef))
            functions = [range(node.lineno, (node.end_lineno or 0) + 1) for node in nodes]
    shown = set(ran)
    for line in ran:
        around = range(max(1, line - _AROUND), min(len(text), line + _AROUND) + 1)
        inner = min((lines for lines in functions if line in lines), key=len, default=around)
        shown.update(inner)
    return sorted(shown)
