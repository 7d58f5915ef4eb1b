"""A YAML file as plain data that can say where each key was written."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from npusim.errors import NpusimError, Site, error
from npusim.files.parsing import MAX_DEPTH, Block, Lines, members_of, parse, start
from npusim.files.reading import read_text
from npusim.files.schema import Key, describe

Locate = Callable[..., Site]
"""Takes a key path, such as `("buffers", "l1")`, as its arguments and returns where that key was written."""


@dataclass(frozen=True)
class Document:
    """A mapping and its origin. Treat `data` as read-only: aliases and overridden copies share parts of it."""

    data: dict[str, Any]
    path: Path | None = None
    lines: Lines = 0
    directory: Path = Path()
    """The working directory that `path` is relative to."""

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Document":
        """A document that no file stands behind. Its paths are relative to the working directory."""
        return cls(dict(data))

    @property
    def folder(self) -> Path:
        """What paths in the document are relative to."""
        return self.directory / self.path.parent if self.path else self.directory

    def anchored(self) -> "Document":
        """A copy that means the same in any working directory, such as that of a cluster's worker."""
        return replace(self, directory=self.directory.absolute())

    def where(self, *key_path: Key) -> Site:
        """The line of a key, or else of the nearest key that encloses it."""
        lines = self.lines
        for key in key_path:
            members = members_of(lines)
            if key not in members:
                key = next((name for name in members if str(name).lower() == str(key).lower()), key)
            if key not in members:
                break
            lines = members[key]
        place = start(lines)
        return place if isinstance(place, Site) else Site(str(self.path or "<dict>"), place)

    def error(self, message: str, *key_path: Key) -> NpusimError:
        """The exception to raise for a mistake at a key."""
        return error("input", message, self.where(*key_path))

    def override(self, key: str, value: object, origin: str = "--set") -> "Document":
        """A copy in which a dotted key, such as `params.m` or `args.0.file`, has another value."""
        site = Site(f"{origin} {key}", 0)
        steps = [step.strip() for step in key.split(".")]
        if not all(steps) or len(steps) > MAX_DEPTH:
            raise error("input", f"{describe(key)} is not a key. Write one such as params.m", site)
        data = self.data
        if steps[0] == "hardware" and steps[1:] and isinstance(data.get("hardware"), str | PathLike):
            data = {**data, "hardware": {"base": data["hardware"]}}
        data, lines = _assign(data, self.lines, steps, value, site)
        return replace(self, data=data, lines=lines)


def _assign(data: Any, lines: Lines, steps: list[str], value: object, site: Site) -> tuple[Any, Lines]:
    if not steps:
        return value, site
    key: Any
    if isinstance(data, list | tuple):
        if not steps[0].isdecimal() or int(steps[0]) >= len(data):
            raise error("input", f"'{steps[0]}' is not an index into a list of {len(data)}", site)
        data, key, used = list(data), int(steps[0]), 1
        member = data[key]
    elif data is None or isinstance(data, Mapping):
        data = dict(data or {})
        # The file may itself spell several steps as one dotted key.
        used = next((n for n in range(len(steps), 1, -1) if ".".join(steps[:n]) in data), 1)
        key = ".".join(steps[:used])
        member = data.get(key)
    else:
        raise error("input", f"{describe(data)} is a single value, and has no key '{steps[0]}'", site)
    members = dict(members_of(lines))
    inner = site if member is None else members.get(key, start(lines))
    data[key], members[key] = _assign(member, inner, steps[used:], value, site)
    return data, Block(start(lines), members)


def load_yaml(path: str | PathLike[str], where: Site | None = None) -> Document:
    """Read a file of keys and values. `where` is the line that asked for it."""
    data, lines = parse(read_text(path, where), str(path))
    document = Document(data, Path(path), lines)
    if not isinstance(data, dict):
        raise document.error(f"expected lines of 'key: value', but the file is {describe(data)}")
    return document


def parse_value(text: str, origin: str = "--set") -> Any:
    """One YAML value from a command line, such as `512` or `[128, 256, 64]`."""
    return parse(text, origin, numbered=False)[0]
