"""A YAML file as plain data that can say where each key was written.

It is built from parser events, so no tag can run code. Scalars follow YAML 1.2: `010` is ten, `1e3` is a thousand, and
`no`, `on` and `1:30` are text.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from npusim.errors import NpusimError, Site, error
from npusim.files.reading import read_text
from npusim.files.schema import Key, describe

MAX_DEPTH = 32
MAX_CHARACTERS = 10_000
MAX_ALIASED_VALUES = 1_000_000


class Section(NamedTuple):
    """Where a list or mapping of several lines starts, and where its members do."""

    start: int | Site
    members: "dict[Any, Lines]"


Lines = int | Site | Section

_TOO_DEEP = f"lists and mappings are nested more than {MAX_DEPTH} deep"
_TOO_LONG = f"this key or value is longer than {MAX_CHARACTERS:,} characters"
_THOUSANDS = "a comma starts a new item here. Write a number without one, as 1024 or 1_024"
_LAST_DIGITS = re.compile(r"\d,0\d\d")
_COLON = re.compile(r"\s*:")
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_WORDS_OF_FLOATS = {".inf": "inf", "+.inf": "inf", "-.inf": "-inf", ".nan": "nan"}
_INTEGER = re.compile(r"[-+]?\d{1,30}(_\d{3}){0,9}", re.ASCII)
_PREFIXED = re.compile(r"0x[0-9a-f]{1,32}|0b[01]{1,128}")
_FLOAT = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.ASCII)
_LOOKALIKES = {
    "\t": "a tab; YAML is indented with spaces",
    "\u00a0": "a no-break space; use a plain space",
    "\u3000": "a full-width space; use a plain space",
    "：": "a full-width colon; use ': '",
    "，": "a full-width comma; use ', '",
}


def scalar(text: str) -> object:
    """What an unquoted word means."""
    word = text.lower()
    if word in _WORDS:
        return _WORDS[word]
    if _INTEGER.fullmatch(word):
        return int(word)
    if _PREFIXED.fullmatch(word):
        return int(word, 0)
    if _FLOAT.fullmatch(word):
        number = float(word)
        return int(number) if "e" in word and number.is_integer() and 1 <= abs(number) < 2**53 else number
    return float(_WORDS_OF_FLOATS[word]) if word in _WORDS_OF_FLOATS else text


def parse(text: str, file: str, numbered: bool = True) -> tuple[Any, Lines]:
    """The one document in `text`. Errors name `file`, and a line if the text is `numbered`."""
    try:
        parser = _Parser(text, file, numbered)
        return parser.document()
    except yaml.MarkedYAMLError as failure:
        raise parser.syntax_error(failure) from None
    except yaml.reader.ReaderError:
        line = yaml.reader.Reader.NON_PRINTABLE.split(text, 1)[0].count("\n") + 1
        site = Site(file, line if numbered else 0)
        raise error("input", "this is not YAML text: it holds a control character", site) from None


class _Parser:
    def __init__(self, text: str, file: str, numbered: bool) -> None:
        self.text, self.file, self.numbered = text, file, numbered
        loader: Any = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
        self.next_event: Callable[[], Any] = loader(text.encode(errors="replace")).get_event
        self.scalars: dict[str, object] = {}
        self.keys: dict[str, str] = {}  # long streams repeat a few keys, which then share their memory
        self.anchors: dict[str, tuple[Any, Lines, int, int]] = {}
        self.values = self.aliased_values = self.deepest = 0

    def refuse(self, line: int, message: str) -> NpusimError:
        return error("input", message, Site(self.file, line if self.numbered else 0))

    def document(self) -> tuple[Any, Lines]:
        self.next_event()
        if type(self.next_event()) is yaml.StreamEndEvent:
            return None, 0
        result = self.value(self.next_event(), 0)
        self.next_event()
        while type(event := self.next_event()) is not yaml.StreamEndEvent:
            if self.value(self.next_event(), 0)[0] is not None:
                raise self.refuse(event.start_mark.line + 1, "'---' starts a second document; a file holds one")
            self.next_event()
        return result

    def value(self, event: Any, depth: int) -> tuple[Any, Lines]:
        kind, line = type(event), event.start_mark.line + 1
        if kind is yaml.AliasEvent:
            return self.alias(event.anchor, line, depth)
        if event.tag and not (kind is yaml.ScalarEvent and event.tag == "tag:yaml.org,2002:str"):
            tag = event.tag.replace("tag:yaml.org,2002:", "!!")
            raise self.refuse(line, f"the tag {tag} is not allowed; npusim reads plain data only")
        if event.anchor:
            return self.anchored(event, depth)
        self.values += 1
        if kind is yaml.ScalarEvent:
            if len(event.value) > MAX_CHARACTERS:
                raise self.refuse(line, _TOO_LONG)
            if event.style or event.tag:
                return event.value, line
            if event.value not in self.scalars:
                self.scalars[event.value] = scalar(event.value)
            return self.scalars[event.value], line
        self.descend(depth + 1, line)
        if kind is yaml.MappingStartEvent:
            data, members = self.mapping(depth + 1)
            return data, (line if all(member == line for member in members.values()) else Section(line, members))
        items, lines = self.sequence(depth + 1)
        return items, (line if lines.count(line) == len(lines) else Section(line, dict(enumerate(lines))))

    def descend(self, depth: int, line: int) -> None:
        if depth > self.deepest:
            self.deepest = depth
            if depth > MAX_DEPTH:
                raise self.refuse(line, _TOO_DEEP)

    def anchored(self, event: Any, depth: int) -> tuple[Any, Lines]:
        name, event.anchor = event.anchor, None
        values, deepest, self.deepest = self.values, self.deepest, depth
        data, lines = self.value(event, depth)
        self.anchors[name] = (data, lines, self.values - values, self.deepest - depth)
        self.deepest = max(deepest, self.deepest)
        return data, lines

    def alias(self, name: str, line: int, depth: int) -> tuple[Any, Lines]:
        if name not in self.anchors:
            raise self.refuse(line, f"*{name} must follow a complete value marked &{name}")
        data, lines, values, height = self.anchors[name]
        self.descend(depth + height, line)
        self.values += values
        self.aliased_values += values
        if self.aliased_values > MAX_ALIASED_VALUES:
            raise self.refuse(line, f"aliases expand to more than {MAX_ALIASED_VALUES:,} values")
        return data, lines

    def sequence(self, depth: int) -> tuple[list[Any], list[Lines]]:
        items, members = [], []
        while type(event := self.next_event()) is not yaml.SequenceEndEvent:
            item, lines = self.value(event, depth)
            members.append(lines)
            if type(item) is int and item < 100 and self.follows_thousands(event):
                raise self.refuse(event.start_mark.line + 1, _THOUSANDS)
            items.append(item)
        return items, members

    def follows_thousands(self, event: Any) -> bool:
        """Whether a number is the end of one such as 4,096, as its leading zero shows."""
        return bool(_LAST_DIGITS.fullmatch(self.text, event.start_mark.index - 2, event.end_mark.index))

    def mapping(self, depth: int) -> tuple[Any, dict[Any, Lines]]:
        data: dict[str, Any] = {}
        members: dict[Any, Lines] = {}
        merge_line = 0
        while type(event := self.next_event()) is not yaml.MappingEndEvent:
            line = event.start_mark.line + 1
            if type(event) is not yaml.ScalarEvent:
                raise self.refuse(line, "a key must be a plain name")
            if len(event.value) > MAX_CHARACTERS:
                raise self.refuse(line, _TOO_LONG)
            key = self.keys.setdefault(event.value, event.value)
            if not (key.isascii() or event.style) and (odd := _lookalike(key)):
                raise self.refuse(line, f"this line holds {odd}")
            if key == "<<":
                merge_line = line
            if key in data:
                first = f", first on line {start(members[key])}" if self.numbered else ""
                raise self.refuse(line, f"the key '{key}' is given twice{first}")
            data[key], lines = self.value(self.next_event(), depth)
            if data[key] is None and not self.has_colon(event):
                raise self.refuse(line, _without_value(key))
            members[key] = line if lines == line else _under_key(line, lines, data[key])
        if merge_line:
            self.merge(data, members, merge_line)
        return data, members

    def has_colon(self, key_event: Any) -> bool:
        return bool(_COLON.match(self.text, key_event.end_mark.index))

    def merge(self, data: dict[str, Any], members: dict[Any, Lines], line: int) -> None:
        sources = data.pop("<<")
        for source in sources if isinstance(sources, list) else [sources]:
            if not isinstance(source, dict):
                raise self.refuse(line, "'<<' merges mappings only")
            for key in source:
                data.setdefault(key, source[key])
                members.setdefault(key, line)

    def syntax_error(self, failure: yaml.MarkedYAMLError) -> NpusimError:
        rows = self.text.split("\n")
        marks = [mark for mark in (failure.problem_mark, failure.context_mark) if mark]
        lines = [min(mark.line, len(rows) - 1) + 1 for mark in marks] or [1]
        if rows[lines[0] - 1].startswith("```"):
            return self.refuse(lines[0], "this line is a Markdown fence, not YAML. Delete it")
        for line in (*lines, max(1, lines[0] - 1)):  # a key with no real colon shows only on the next line
            if odd := _lookalike(rows[line - 1].partition("#")[0]):
                return self.refuse(line, f"this line holds {odd}")
        message = f"this is not valid YAML: {failure.problem}"
        context = failure.context or ""
        if "nesting depth" in message:  # libyaml reads ahead, and may meet its own limit before ours
            return self.refuse(lines[0], _TOO_DEEP)
        if "flow" in context and re.search(r":\s+\w+\[", rows[lines[0] - 1]):
            return self.refuse(lines[0], f'{message}. Inside braces, an operand with an index needs quotes: "x[0]"')
        if "escape" in message or "hexdecimal" in message:
            return self.refuse(lines[0], f"{message}. Put text with backslashes in single quotes")
        if "flow" in context or "quoted" in context or "simple key" in context:  # noticed only further down
            return self.refuse(lines[-1], f"{message} {context} that starts here")
        return self.refuse(lines[0], f"{message}. Check the indentation, and the ': ' after each key")


def _without_value(key: str) -> str:
    """For a word alone between braces, which YAML would take as a key that is left empty."""
    if key.isdecimal():
        return _THOUSANDS
    if ":" in key or "=" in key:
        return f"'{key}' is read as one word. Write 'key: value', with a space after the colon"
    return f"'{key}' has no value. Write 'key: value', or put quotes round text that holds a comma"


def _lookalike(text: str) -> str | None:
    return next((name for character, name in _LOOKALIKES.items() if character in text), None)


def start(lines: Lines) -> int | Site:
    """Where a value itself starts."""
    return lines.start if isinstance(lines, Section) else lines


def members_of(lines: Lines) -> dict[Any, Lines]:
    """Where each member of a value starts, if not on the value's own line."""
    return lines.members if isinstance(lines, Section) else {}


def _under_key(line: int, lines: Lines, data: object) -> Section:
    """The lines of a value that is not all on its key's line."""
    if isinstance(lines, Section):
        return Section(line, lines.members)
    keys = data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ()
    return Section(line, dict.fromkeys(keys, lines))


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
    notes: tuple[str, ...] = ()
    """What was decided on the user's behalf, where the file was not YAML."""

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
        if steps[0] == "hardware" and steps[1:] and not isinstance(data.get("hardware"), Mapping | None):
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
    return data, Section(start(lines), members)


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
