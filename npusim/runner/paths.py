"""The places where a run file names other files."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from npusim.files.documents import Document
from npusim.frontends.args import split_kernel
from npusim.frontends.table import FRONT_ENDS
from npusim.hardware import preset_names
from npusim.kernels import KERNELS

_LAUNCH: dict[str, Any] = {"kernel": None, "args": {"*": {"file": None}}}
_LAUNCH |= {key: {"*": None} for row in FRONT_ENDS for key in row.paths}
_PLACES: dict[str, Any] = {
    **_LAUNCH,
    "hardware": {"base": None},
    "inputs": {"*": None},
    "expect": {"*": {"file": None}},
    "steps": {"*": _LAUNCH},
}
"""The keys under which a string may be a path. `*` is any key or index."""


def files_of(document: Document) -> list[Path]:
    """A run file, if there is one, and the files that it names."""
    found = [document.path] if document.path else []

    def note(path: Path) -> str:
        found.append(path)
        return str(path)

    _rewrite(document.data, _PLACES, document.folder, note)
    return [path for path in found if not path.is_dir()]


def moved_to(document: Document, folder: Path) -> dict[str, Any]:
    """The document's data, with relative paths as seen from another folder."""

    def relative(path: Path) -> str:
        return os.path.relpath(path.parent.resolve() / path.name, folder.resolve())

    return _rewrite(document.data, _PLACES, document.folder, relative)


def _rewrite(data: Any, places: dict[str, Any] | None, folder: Path, change: Callable[[Path], str]) -> Any:
    if isinstance(data, str) and data.strip().lower() not in (*KERNELS, *preset_names()):
        name, function = split_kernel(data)
        for file, rest in ((data, ""), (name, f":{function}" * bool(function))):
            if file and os.path.exists(folder / file):
                changed = change(folder / file) + rest
                return data if os.path.isabs(file) else changed
    elif places and isinstance(data, Mapping):
        return {
            key: _rewrite(item, places.get(key, places.get("*")), folder, change) if {key, "*"} & set(places) else item
            for key, item in data.items()
        }
    elif places and isinstance(data, list) and "*" in places:
        return [_rewrite(item, places["*"], folder, change) for item in data]
    return data
