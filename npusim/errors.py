"""What npusim has to say about a program or an input, and the exceptions that carry it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import InitVar, dataclass, replace
from typing import ClassVar, Literal, NamedTuple

Kind = Literal[
    "race", "deadlock", "flag", "capacity", "bounds", "alignment", "uninitialised", "mismatch", "unsupported", "input"
]
_ROWS = ("1234567890", "qwertyuiop", "asdfghjkl", "zxcvbnm")
_KEYS = {key: complex(x, y) for y, row in enumerate(_ROWS) for x, key in enumerate(row)}


class Site(NamedTuple):
    """A line of a user's file. It prints with the file's name alone, as `add.py:6`."""

    file: str
    line: int

    def __str__(self) -> str:
        folder, _, name = self.file.replace("\\", "/").rpartition("/")
        if folder.rpartition("/")[2].startswith("ipykernel_"):  # a notebook names each cell by a hash
            name = "<cell>"
        return f"{name}:{self.line}" if self.line else name


class Spot(NamedTuple):
    """One run of an instruction: the names of its launch and its core, and its position in that core's stream."""

    launch: str
    core: str
    position: int


@dataclass(frozen=True)
class Diagnostic:
    """One finding. `where` holds `file:line` strings, and `count` says how often it occurred."""

    kind: Kind
    message: str
    where: tuple[str, ...] = ()
    severity: Literal["error", "warning"] = "error"
    count: int = 1
    _spots: InitVar[tuple[Spot, ...]] = ()  # for the report to mark; not a field, so that JSON and equality omit it

    def __post_init__(self, _spots: tuple[Spot, ...]) -> None:
        object.__setattr__(self, "_spots", _spots)

    def __str__(self) -> str:
        unnamed = [place for place in self.where if place not in self.message]
        return ": ".join([self.severity, *unnamed[:1], self.message])


def spots_of(diagnostic: Diagnostic) -> tuple[Spot, ...]:
    """The instructions of its first occurrence, where those are known."""
    return vars(diagnostic)["_spots"]


class NpusimError(Exception):
    """A run could not be completed. `diagnostics` says why. A kernel or a hook may raise one with a plain message."""

    exit_status = 1
    _plain_kind: ClassVar[Kind] = "unsupported"

    def __init__(self, *diagnostics: Diagnostic | str) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = tuple(Diagnostic(self._plain_kind, d) if isinstance(d, str) else d for d in diagnostics)

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))


class InputError(NpusimError):
    """The input could not be understood."""

    exit_status = 2
    _plain_kind = "input"


class ProgramError(NpusimError):
    """The simulated program cannot run to its end on this chip."""


def error(kind: Kind, message: str, *where: Site | str | None) -> NpusimError:
    """The exception to raise. Left without a place inside a kernel, it gets the kernel's line."""
    diagnostic = Diagnostic(kind, message, tuple(str(place) for place in where if place))
    return InputError(diagnostic) if kind == "input" else ProgramError(diagnostic)


def located(fault: NpusimError, site: Site | None) -> NpusimError:
    """The same fault, at `site` if it has no place of its own."""
    place = (str(site),) if site else ()
    return type(fault)(*(replace(found, where=found.where or place) for found in fault.diagnostics))


def similar(name: str, options: Iterable[str], likeness: float = 0.6) -> list[str]:
    """Up to three options that are at least so like a name, the nearest first."""
    from difflib import get_close_matches

    return get_close_matches(name, options, cutoff=likeness)


def suggest(name: object, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or else all of them."""
    names = {option.lower(): option for option in valid}
    typed = str(name).lower()
    nearest = [option for option in similar(typed, names) if _is_slip(typed, option)]
    return f"Did you mean '{names[nearest[0]]}'?" if nearest else f"Choose from: {', '.join(names.values())}."


def _is_slip(typed: str, name: str) -> bool:
    """Whether a similar name is a slip of the hand away: letters dropped, added or swapped, or a neighbouring key."""
    extra, missing = list(Counter(typed) - Counter(name)), list(Counter(name) - Counter(typed))
    if len(extra + missing) <= 1 or typed in name or name in typed or similar(name, [typed], 0.8):
        return True
    return len(extra) == len(missing) == 1 and abs(_KEYS.get(extra[0], -9) - _KEYS.get(missing[0], -99)) < 1.5


def counted(number: int, noun: str) -> str:
    """As `1 wait` or `1,024 waits`."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def listed(items: Iterable[object], most: int, noun: str = "") -> str:
    """As `a, b and 3 more`, or with a noun `a, b and 3 more lines`."""
    words = list(map(str, items))
    return ", ".join(words[:most]) + f" and {len(words) - most:,} more {noun}".rstrip() * (len(words) > most)
