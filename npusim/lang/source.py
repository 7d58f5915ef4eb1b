"""Where a Python kernel's calls come from: the author's frames, and the variables that their lines assign."""

import ast
import linecache
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType

import numpy as np

from npusim.errors import Site

MAX_CALLERS = 4
PLUMBING, LIBRARY, USER, ENTRY = range(4)
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_FOLDERS = {
    **dict.fromkeys((_PACKAGE + "frontends" + os.sep, _PACKAGE + os.path.join("lang", "trace.py")), ENTRY),
    _PACKAGE + "kernels" + os.sep: LIBRARY,
    _PACKAGE + "programs" + os.sep: USER,
    **dict.fromkeys((_PACKAGE, os.path.dirname(np.__file__) + os.sep, "<frozen"), PLUMBING),
    os.path.join(os.path.dirname(ast.__file__), "site-packages"): USER,
    os.path.dirname(ast.__file__) + os.sep: PLUMBING,
}


class _Owners(dict[str, int]):
    """Whose code each file holds. An ENTRY is where npusim calls a kernel."""

    def __missing__(self, file: str) -> int:
        return self.setdefault(file, next((who for folder, who in _FOLDERS.items() if file.startswith(folder)), USER))


OWNERS = _Owners()


@contextmanager
def library_callers() -> Iterator[None]:
    """Meanwhile the lines of built-in kernels have their callers listed too, which slows tracing."""
    folder = _PACKAGE + "kernels" + os.sep
    try:
        _FOLDERS[folder] = USER
        OWNERS.clear()
        yield
    finally:
        _FOLDERS[folder] = LIBRARY
        OWNERS.clear()


def calling_frames(frame: FrameType | None) -> list[FrameType]:
    """The kernel's frames from this one outward. Only a user's own lines have their callers listed."""
    found: list[FrameType] = []
    while frame:
        owner = OWNERS[frame.f_code.co_filename]
        if owner:
            if owner == USER or not found:
                found.append(frame)
            if owner != USER or len(found) > MAX_CALLERS:
                break
        frame = frame.f_back
    return found


def innermost_site(fault: Exception) -> Site | None:
    """The last line of a traceback that a kernel's author wrote."""
    from traceback import walk_tb

    sites = [Site(frame.f_code.co_filename, line) for frame, line in walk_tb(fault.__traceback__)]
    return next((site for site in reversed(sites) if OWNERS[site.file] in (LIBRARY, USER)), None)


def assigned_names(code: CodeType, offset: int) -> list[str]:
    """The variable that takes the result of the call at this bytecode offset, or those that take its runs in turn."""
    _, line, _, column = next(islice(code.co_positions(), offset // 2, None))
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename))
    around = [(start, names) for start, end, names in _assignments(source) if start < (line or 0, column or 0) <= end]
    return max(around)[1] if around else []


@lru_cache(32)
def _assignments(source: str) -> list[tuple[tuple[int, int], tuple[int, int], list[str]]]:
    """The start and end of each expression that is given a name."""
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:  # edited since it was loaded, or a notebook's cell with magics
        return []
    pairs: list[tuple[ast.expr, ast.expr]] = []
    for node in nodes:
        if isinstance(node, ast.Assign):
            pairs.append((node.targets[0], node.value))
        elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value:
            pairs.append((node.target, node.value))
        elif isinstance(node, ast.keyword) and node.arg:
            pairs.append((ast.Name(node.arg), node.value))
    found = []
    while pairs:
        target, value = pairs.pop()
        targets, values = getattr(target, "elts", [target]), getattr(value, "elts", [])
        if len(targets) == len(values) > 1:
            pairs += zip(targets, values, strict=True)
        else:
            span = (value.lineno, value.col_offset), (value.end_lineno or 0, value.end_col_offset or 0)
            found.append((*span, [getattr(each, "id", getattr(each, "attr", "")) for each in targets]))
    return found
