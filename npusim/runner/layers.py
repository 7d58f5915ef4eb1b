"""A table of layers in SCALE-Sim's format, as a run file: a chain of steps that do not feed each other."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from io import StringIO
from itertools import takewhile
from os import PathLike
from pathlib import Path
from typing import Any

from npusim.errors import NpusimError, Site, counted, error
from npusim.files.documents import Document, Section
from npusim.files.reading import read_text
from npusim.files.schema import describe
from npusim.isa.layouts import ceil_div

_GEMM = ("M", "N", "K")
_CONVOLUTION = ("input height", "input width", "filter height", "filter width", "channels", "filters", "stride")
_FORMS = f"A row holds a name, and then {', '.join(_GEMM)}, or {', '.join(_CONVOLUTION)}"
_PLACES = {"CHANNEL": 5, "STRIDE": 7}
_SIZE = re.compile(r"([1-9]\d{0,11})(\.(?!000$)0*)?", re.ASCII)  # 1.000 may be a thousand
_SPARSITY = re.compile(r"(\d+) *: *(\d+)")
_COMMENT = re.compile(r"#(?! *(?i:filter|channel)|[A-Z/0]+[!?]$|N/A$)")  # not a heading or a spreadsheet's error
_NOTES = {
    "sparse": "the sparsity of {} is left out, as SCALE-Sim does by default",
    "overhang": "in {} the stride leaves a remainder, so the input is padded for SCALE-Sim's one more output",
}


def load_layers(path: str | PathLike[str]) -> Document:
    """Columns go by position. A row that cannot be understood is refused with its line."""
    rows = list(_rows(path))
    header = rows[0][1] if rows and not any(map(_SIZE.fullmatch, rows[0][1][1:])) else []
    layers = [(line, cells) for line, cells in rows if cells != header]
    if not layers:
        raise error("input", f"this table has no layers. {_FORMS}", Site(str(path), 0))
    headings = [name.upper() for name in header]
    names_gemm = set(_GEMM) <= set(headings)
    table = _Table(path, header, is_gemm=names_gemm or len(header or layers[0][1]) <= len(_GEMM) + 2)
    if headings[1:4] != list(_GEMM) if names_gemm else _out_of_place(headings):
        raise table.refuse(rows[0][0], f"columns go by position, and a heading is missing or out of place. {_FORMS}")
    steps = [table.step(line, cells) for line, cells in layers]
    notes = [_NOTES[kind].format(counted(count, "layer")) for kind, count in table.remarks.items() if count]
    notes += [f"these columns are not read: {', '.join(table.unread)}"] * bool(table.unread)
    lines = Section(0, {"steps": Section(0, {number: line for number, (line, _) in enumerate(layers)})})
    return Document({"steps": steps}, Path(path), lines, notes=tuple(notes))


def _out_of_place(headings: list[str]) -> bool:
    """SCALE-Sim's own files spell and mix up the other headings freely."""
    firsts = {
        word: next((at for at, name in enumerate(headings) if word in name), usual) for word, usual in _PLACES.items()
    }
    return firsts != _PLACES


def _rows(path: str | PathLike[str]) -> Iterator[tuple[int, list[str]]]:
    """Each row's line and cells, without comments and empty cells at the end. A row of one cell is a title."""
    text = read_text(path)
    reader = csv.reader(StringIO(text), delimiter=max(",\t;", key=text.count), skipinitialspace=True)
    try:
        for row in reader:
            cells = [" ".join(cell.split()) for cell in row]
            cells = list(takewhile(lambda cell: not _COMMENT.match(cell), cells))
            while cells and not cells[-1]:
                cells.pop()
            if len(cells) > 1:
                yield reader.line_num, cells
            elif cells and len(re.findall(r"(?<!\S)\d+\b", cells[0])) >= len(_GEMM):
                raise csv.Error("its cells are not separated as those of the other rows are")
    except csv.Error as failure:
        raise error("input", f"this row cannot be read: {failure}", Site(str(path), reader.line_num)) from None


class _Table:
    def __init__(self, path: str | PathLike[str], header: list[str], is_gemm: bool) -> None:
        self.path, self.header, self.is_gemm = path, header, is_gemm
        self.remarks, self.names = Counter[str](), Counter[str]()
        self.unread: dict[str, None] = {}

    def refuse(self, line: int, message: str) -> NpusimError:
        return error("input", message, Site(str(self.path), line))

    def step(self, line: int, cells: list[str]) -> dict[str, Any]:
        columns = _GEMM if self.is_gemm else _CONVOLUTION
        if len(cells) <= len(columns):
            raise self.refuse(line, f"this row ends before its {columns[len(cells) - 1]}. {_FORMS}")
        if cells[0].lower().rstrip("s:") == "total":
            raise self.refuse(line, f"'{cells[0]}' seems to add up the other rows. Remove it, or rename the layer")
        sizes = [self._size(line, column, cell) for column, cell in zip(columns, cells[1:], strict=False)]
        batch = self._batch(line, cells, 1 + len(columns))
        launch = (
            _product(sizes[0] * batch, *sizes[1:]) if self.is_gemm else self._convolution(line, cells[0], batch, sizes)
        )
        return {"name": self._unique(cells[0] or "layer"), **launch}

    def _size(self, line: int, column: str, cell: str) -> int:
        if not (size := _SIZE.fullmatch(cell)):
            raise self.refuse(
                line, f"{column} must be a positive whole number, but is {describe(cell or None)}. {_FORMS}"
            )
        return int(size[1])

    def _batch(self, line: int, cells: list[str], first: int) -> int:
        """Reads the cells after the sizes. One with no heading may mean that the sizes have slipped."""
        batch, may_be_split = 1, any(re.fullmatch(r"\d{3}", cell) for cell in cells[2:])  # as 1,600 would be
        for position, cell in enumerate(cells[first:], first):
            heading = "".join(self.header[position : position + 1])
            if sparsity := _SPARSITY.fullmatch(cell):
                self.remarks["sparse"] += sparsity[1] != sparsity[2]
            elif cell and "batch" in heading.lower():
                batch = self._size(line, "the batch size", cell)
            elif cell and heading and "spars" not in heading.lower():
                self.unread[heading] = None
            elif cell and (cell != "1" or may_be_split):  # 1 means the same as a sparsity and as a batch
                raise self.refuse(line, f"{describe(cell)} follows the sizes, and is no sparsity such as 2:4. {_FORMS}")
        return batch

    def _convolution(self, line: int, name: str, batch: int, sizes: list[int]) -> dict[str, Any]:
        height, width, rows, columns, channels, filters, stride = sizes
        if rows > height or columns > width:
            raise self.refuse(line, f"the filter of {rows}×{columns} is larger than the input of {height}×{width}")
        if "DP" in name:  # SCALE-Sim's mark for a depthwise layer: each channel meets all the filters by itself
            batch, channels = batch * channels, 1
        # SCALE-Sim writes a matrix product as a filter that takes whole rows, or the whole image.
        if columns == width and (rows == height or rows == stride == 1):
            return _product(batch * height // rows, filters, rows * columns * channels)
        image = [ceil_div(side - taps, stride) * stride + taps for side, taps in ((height, rows), (width, columns))]
        self.remarks["overhang"] += image != [height, width]
        shapes = {"shape": [batch, channels, *image], "filter_shape": [filters, channels, rows, columns]}
        return {"kernel": "conv2d", "params": {**shapes, "stride": stride, "dtype": "fp16"}}

    def _unique(self, base: str) -> str:
        name = base = "".join(each if each.isprintable() else " " for each in base)
        while name in self.names:
            self.names[base] += 1
            name = f"{base}_{self.names[base]}"
        self.names[name] = 1
        return name


def _product(m: int, n: int, k: int) -> dict[str, Any]:
    """B holds weights, which are stored a filter at a time."""
    return {"kernel": "matmul", "params": {"m": m, "n": n, "k": k, "dtype": "fp16", "layout_b": "col"}}
