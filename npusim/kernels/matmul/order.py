"""Block orders: which tiles of C a core computes, and in what sequence."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import product

from npusim.errors import error

Share = list[tuple[slice, slice]]
"""The rows and columns of tiles that one core computes in a row."""

Order = Callable[[tuple[int, int], tuple[int, int], int], Iterable[Share]]
"""Takes the shape of C, the shape of a tile and the number of cores. Share `i` goes to core `i % cores`."""


def cut(start: int, stop: int, step: int) -> list[slice]:
    """Consecutive slices of a range. The last may be short."""
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def length(part: slice) -> int:
    return part.stop - part.start


@dataclass(frozen=True)
class Swizzle:
    """Snakes through bands of `offset` tile rows (direction 0) or tile columns (direction 1)."""

    offset: int = 1
    direction: int = 0

    def __call__(self, shape: tuple[int, int], tile: tuple[int, int], cores: int) -> Iterator[Share]:
        rows, columns = cut(0, shape[0], tile[0]), cut(0, shape[1], tile[1])
        across, along = (columns, rows) if self.direction else (rows, columns)
        for number, band in enumerate(cut(0, len(across), self.offset)):
            for step, lane in product(along[::-1] if number % 2 else along, across[band]):
                yield [(step, lane) if self.direction else (lane, step)]


@dataclass(frozen=True)
class Grid:
    """Core `i` owns block (`i % rows`, `i // rows`). A grid that is smaller than C moves on, down M first."""

    cores: tuple[int, int]
    block: tuple[int, int]
    outer: str = "m"

    def __call__(self, shape: tuple[int, int], tile: tuple[int, int], cores: int) -> Iterator[Share]:
        (m, n), (down, across), (block_m, block_n) = shape, self.cores, self.block
        if down * across > cores:
            raise error("input", f"grid.cores asks for {down} × {across} = {down * across} cores, but {cores} run")
        for left, top in product(range(0, n, across * block_n), range(0, m, down * block_m)):
            for column, row in product(range(across), range(down)):
                first_row, first_column = top + row * block_m, left + column * block_n
                rows = cut(first_row, min(first_row + block_m, m), tile[0])
                columns = cut(first_column, min(first_column + block_n, n), tile[1])
                yield list(product(rows, columns)) if self.outer == "m" else [(r, c) for c in columns for r in rows]
            yield from ([] for _ in range(cores - down * across))
