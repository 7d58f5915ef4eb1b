"""Plain-text tables."""

from collections.abc import Iterable, Sequence


def table(rows: Sequence[Iterable[str]], alignments: str) -> list[str]:
    """One line for each row. `alignments` holds `<` or `>` for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, alignments, widths, strict=True)).rstrip()
        for row in rows
    ]


def paragraphs(sections: Iterable[list[str]]) -> str:
    return "\n\n".join("\n".join(lines) for lines in sections if lines)
