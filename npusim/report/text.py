"""Plain text: tables, and the values in them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple


def table(rows: Sequence[Iterable[str]], alignments: str) -> list[str]:
    """One line for each row. `alignments` holds `<` or `>` for each column."""
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]

    def padded(cell: str, side: str, width: int) -> str:
        return f"{cell:{side}{width + len(cell) - _width(cell)}}"

    return ["  ".join(map(padded, row, alignments, widths)).rstrip() for row in rows]


def _width(text: str) -> int:
    """In a terminal, a Chinese character takes two columns, and a combining accent none."""
    if max(text, default="") < "\u0300":  # where the accents start
        return len(text)
    from unicodedata import combining, east_asian_width

    return sum(0 if combining(c) else 1 + (east_asian_width(c) in "WF") for c in text)


def first_rows(head: Sequence[str], rows: Sequence[Sequence[str]], alignments: str, most: int) -> list[str]:
    """A table that counts the rows that it leaves out, and is nothing if there are none."""
    rest = [f"  and {len(rows) - most} more"] * (len(rows) > most)
    return table([head, *rows[:most]], alignments) + rest if rows else []


class Table(NamedTuple):
    """Rows for the terminal or for the page."""

    rows: Sequence[Sequence[str]]
    alignments: str

    def lines(self) -> list[str]:
        return table(self.rows, self.alignments)


def paragraphs(sections: Iterable[list[str]]) -> str:
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def yaml_value(value: Any) -> str:
    """A parameter as `--set` takes it."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {yaml_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(yaml_value, value))}]"
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)


def as_text(value: Any) -> str:
    """A value in a cell of a table: text as it is, None as nothing, and anything else as JSON."""
    import json

    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def figure(value: float) -> str:
    """Three significant digits, or all those before the point."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


class Displayed(ABC):
    """An answer that prints as its summary, at a prompt and in a notebook too."""

    @abstractmethod
    def summary(self) -> str:
        """The text that its command prints."""

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        from html import escape  # a run in a terminal has no use for its tables

        return f"<pre>{escape(self.summary())}</pre>"
