"""The places where a run file names other files."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from npusim.errors import NpusimError
from npusim.files.documents import Document, load_yaml
from npusim.files.reading import MAX_TEXT_BYTES, open_input, read_text
from npusim.files.schema import Key, dotted
from npusim.frontends.args import split_kernel
from npusim.frontends.table import FRONT_ENDS
from npusim.hardware import Hardware, load_hardware, preset_names
from npusim.hardware.loading import as_spec
from npusim.kernels import KERNELS
from npusim.lang.kernel import Kernel

_KEYWORD = {"file": None}
"""A parameter may be a tensor, but one that is plain text is no path."""
_LAUNCH: dict[str, Any] = {"kernel": None, "args": {"*": {"file": None, "*": _KEYWORD}}, "params": {"*": _KEYWORD}}
_LAUNCH |= {key: {"*": None} for row in FRONT_ENDS for key in row.paths}
_PLACES: dict[str, Any] = {
    **_LAUNCH,
    "hardware": {"base": None},
    "model": None,
    "inputs": {"*": None},
    "expect": {"*": {"file": None}},
    "steps": {"*": _LAUNCH | {"steps": {"*": _LAUNCH}}},
}
"""The keys under which a string may be a path. `*` is any key or index."""
_IMPORT = re.compile(r"^ *(?:from|import) (\w+)", re.MULTILINE)
_ARRAY = re.compile(r"""["']([^"'\n]+\.npy)["']""")

_INCLUDE = re.compile(rb'#\s*include\s*["<]([^">\n]+)')
_TYPES_OF_LISTS = ("float32", "float64", "int32", "int64")


def files_of(document: Document) -> list[Path]:
    """A run file, if there is one, the files that it names, and those that they name in turn."""
    found = {path.resolve(): path.absolute() for path in [document.directory / document.path]} if document.path else {}
    waiting = _named_by(document)
    header_folders = list(filter(os.path.isdir, waiting))
    for path in waiting:  # which grows as it goes
        if os.path.isfile(path) and path.resolve() not in found:
            found[path.resolve()] = path.absolute()
            with suppress(NpusimError):  # the run reports it
                waiting += _named_in(path, header_folders)
    return list(found.values())


def _named_by(document: Document) -> list[Path]:
    found = []

    def note(path: Path) -> str:
        found.append(path)
        return str(path)

    _rewrite(document.data, _PLACES, document.folder, note)
    return found


def _named_in(file: Path, header_folders: list[Path]) -> list[Path]:
    """A chip's base, or what a kernel may include, import or load. No code is run to find out."""
    suffix = file.suffix.lower()
    if suffix in (".yaml", ".yml", ".json"):
        return _named_by(Document({"hardware": load_yaml(file).data.get("base")}, file))
    if suffix == ".py":
        source = read_text(file)
        modules = [file.with_name(f"{module}.py") for module in _IMPORT.findall(source)]
        return modules + [folder / name for name in _ARRAY.findall(source) for folder in (Path(), file.parent)]
    if not suffix.startswith((".c", ".h", ".asc", ".inc", ".inl")):
        return []
    with open_input(file) as stream:  # C++, whose comments may be in any encoding
        headers = map(os.fsdecode, _INCLUDE.findall(stream.read(MAX_TEXT_BYTES)))
    return [folder / name for name in headers for folder in (file.parent, *header_folders)]


def moved_to(document: Document, folder: Path) -> dict[str, Any]:
    """The document's data as a run file in another folder would have to hold it."""
    data = _as_written(document.data, document, ())
    return _rewrite(data, _PLACES, document.folder, lambda path: relative_path(path, folder))


def _as_written(value: Any, document: Document, key: tuple[Key, ...]) -> Any:
    """A dict may hold objects, which a file must name. One that would read back as something else is refused."""
    if key == ("hardware",) and isinstance(value.get("base") if isinstance(value, Mapping) else value, Hardware):
        return as_spec(load_hardware(value, document, key))
    if isinstance(value, Mapping):
        return {name: _as_written(item, document, (*key, name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_written(item, document, (*key, number)) for number, item in enumerate(value)]
    if isinstance(value, Kernel):
        file, name = value.body.__code__.co_filename, value.name
        if not (os.path.isfile(file) and value.body.__globals__.get(name) is value):
            raise document.error(f"a run file cannot name {name}. Define it at the top of a .py file", *key)
        return f"{os.path.abspath(file)}:{name}"
    if isinstance(value, np.ndarray) and key[0] != "expect" and str(value.dtype) not in _TYPES_OF_LISTS:
        advice = "Save it with numpy.save, and give the file's path"
        raise document.error(f"a run file cannot hold the {value.dtype} array of {dotted(key)}. {advice}", *key)
    return value


def relative_path(path: Path, folder: Path) -> str:
    return os.path.relpath(path.parent.resolve() / path.name, folder.resolve())


def _rewrite(data: Any, places: dict[str, Any] | None, folder: Path, change: Callable[[Path], str]) -> Any:
    data = os.fspath(data) if isinstance(data, os.PathLike) else data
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
    elif places and isinstance(data, list | tuple) and "*" in places:
        return [_rewrite(item, places["*"], folder, change) for item in data]
    return data
