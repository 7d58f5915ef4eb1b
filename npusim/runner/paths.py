"""The places where a run file names other files."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from npusim.errors import NpusimError
from npusim.files.documents import Document, load_yaml
from npusim.files.reading import read_text
from npusim.frontends.args import split_kernel
from npusim.frontends.table import FRONT_ENDS
from npusim.hardware import preset_names
from npusim.kernels import KERNELS

_KEYWORD = {"file": None}
"""A parameter may be a tensor, but one that is plain text is no path."""
_LAUNCH: dict[str, Any] = {"kernel": None, "args": {"*": {"file": None, "*": _KEYWORD}}, "params": {"*": _KEYWORD}}
_LAUNCH |= {key: {"*": None} for row in FRONT_ENDS for key in row.paths}
_PLACES: dict[str, Any] = {
    **_LAUNCH,
    "hardware": {"base": None},
    "inputs": {"*": None},
    "expect": {"*": {"file": None}},
    "steps": {"*": _LAUNCH | {"steps": {"*": _LAUNCH}}},
}
"""The keys under which a string may be a path. `*` is any key or index."""
_IMPORT = re.compile(r"^ *(?:from|import) (\w+)", re.MULTILINE)
_ARRAY = re.compile(r"""["']([^"'\n]+\.npy)["']""")


def files_of(document: Document) -> list[Path]:
    """A run file, if there is one, the files that it names, and those that they name in turn."""
    found = {path.resolve(): path for path in [document.path] if path}
    waiting = _named_by(document)
    for path in waiting:  # which grows as it goes
        if os.path.isfile(path) and path.resolve() not in found:
            found[path.resolve()] = path
            with suppress(NpusimError):  # the run reports it
                waiting += _named_in(path)
    return list(found.values())


def _named_by(document: Document) -> list[Path]:
    found = []

    def note(path: Path) -> str:
        found.append(path)
        return str(path)

    _rewrite(document.data, _PLACES, document.folder, note)
    return found


def _named_in(file: Path) -> list[Path]:
    """A chip's base, or what a kernel may import or load, such as a golden result. No code is run to find out."""
    if file.suffix.lower() in (".yaml", ".yml", ".json"):
        return _named_by(Document({"hardware": load_yaml(file).data.get("base")}, file))
    source = read_text(file) if file.suffix == ".py" else ""
    modules = [file.with_name(f"{module}.py") for module in _IMPORT.findall(source)]
    return modules + [folder / name for name in _ARRAY.findall(source) for folder in (Path(), file.parent)]


def moved_to(document: Document, folder: Path) -> dict[str, Any]:
    """The document's data, with every path as seen from another folder."""
    return _rewrite(document.data, _PLACES, document.folder, lambda path: relative_path(path, folder))


def relative_path(path: Path, folder: Path) -> str:
    return os.path.relpath(path.parent.resolve() / path.name, folder.resolve())


def _rewrite(data: Any, places: dict[str, Any] | None, folder: Path, change: Callable[[Path], str]) -> Any:
    if isinstance(data, str) and places is not _KEYWORD and data.strip().lower() not in (*KERNELS, *preset_names()):
        name, function = split_kernel(data)
        for file, rest in ((data, ""), (name, f":{function}" * bool(function))):
            if file and os.path.exists(folder / file):
                return change(folder / file) + rest
    elif places and isinstance(data, Mapping):
        return {
            key: _rewrite(item, places.get(key, places.get("*")), folder, change) if {key, "*"} & set(places) else item
            for key, item in data.items()
        }
    elif places and isinstance(data, list) and "*" in places:
        return [_rewrite(item, places["*"], folder, change) for item in data]
    return data
