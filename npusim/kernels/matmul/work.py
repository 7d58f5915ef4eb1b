"""Work lists: the tiles of an order dealt to the cores, whole or cut along K."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from npusim.isa.layouts import ceil_div
from npusim.kernels.matmul.order import Order


class Tile(NamedTuple):
    """A part of C. `problem` numbers the matrices of a batch or a group."""

    problem: int
    rows: slice
    columns: slice

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start

    def part(self, rows: slice, columns: slice) -> "Tile":
        """The part of C that these rows and columns of the tile are."""
        top, left = self.rows.start, self.columns.start
        rows, columns = slice(top + rows.start, top + rows.stop), slice(left + columns.start, left + columns.stop)
        return Tile(self.problem, rows, columns)


class Task(NamedTuple):
    """A tile's product over `depth`, a range of K. A partial product goes to `slot` of the workspace."""

    tile: Tile
    depth: slice
    slot: int | None = None


class Work(NamedTuple):
    """Each core's tasks, and for each tile that was cut, the slots to add up."""

    tasks: list[list[Task]]
    sums: list[tuple[Tile, list[int]]]

    @property
    def slots(self) -> int:
        return sum(len(slots) for _, slots in self.sums)


def shares_of(order: Order, rows: Sequence[int], n: int, tile: tuple[int, int], cores: int) -> list[list[Tile]]:
    """The shares of every problem in one line, so that a problem starts on the core after the last one's end."""
    return [
        [Tile(problem, *place) for place in share]
        for problem, m in enumerate(rows)
        if m
        for share in order((m, n), tile, cores)
    ]


def in_runs(shares: list[list[Tile]], cores: int) -> list[list[Tile]]:
    """One run of consecutive shares for each core, so that an operand held in L1 serves many tiles."""
    return [[tile for share in shares[run] for tile in share] for run in _even_runs(len(shares), cores)]


def whole(shares: list[list[Tile]], k: int, cores: int) -> Work:
    """Core `p` takes shares `p`, `p + cores`, and so on."""
    depth = slice(0, k)
    return Work([[Task(tile, depth) for share in shares[core::cores] for tile in share] for core in range(cores)], [])


def split_k(shares: list[list[Tile]], k: int, step: int, factor: int, cores: int) -> Work:
    """Every tile is cut into `factor` runs of K steps, or into single steps if it has fewer."""
    runs = _even_runs(ceil_div(k, step), factor)
    if len(runs) == 1:
        return whole(shares, k, cores)
    work = Work([[] for _ in range(cores)], [(tile, []) for share in shares for tile in share])
    slot = 0
    for plane, run in enumerate(runs):
        depth = slice(run.start * step, min(run.stop * step, k))
        for number, share in enumerate(shares, start=plane * len(shares)):
            for tile in share:
                work.tasks[number % cores].append(Task(tile, depth, slot))
                work.sums[slot % len(work.sums)][1].append(slot)
                slot += 1
    return work


def stream_k(shares: list[list[Tile]], k: int, step: int, cores: int) -> Work:
    """The K steps of the last, partial round are dealt evenly. They run before the last full round."""
    tiles = [tile for share in shares for tile in share]
    in_full_rounds, steps = len(tiles) - len(tiles) % cores, ceil_div(k, step)
    if steps == 1:
        return whole(shares, k, cores)
    work = whole([[tile] for tile in tiles[:in_full_rounds]], k, cores)
    work.sums.extend((tile, []) for tile in tiles[in_full_rounds:])
    slot = 0
    for tasks, run in zip(work.tasks, _even_runs(len(work.sums) * steps, cores), strict=False):
        pieces = []
        for number in range(run.start // steps, ceil_div(run.stop, steps)):
            tile, slots = work.sums[number]
            first, last = max(run.start - number * steps, 0), min(run.stop - number * steps, steps)
            pieces.append(Task(tile, slice(first * step, min(last * step, k)), slot))
            slots.append(slot)
            slot += 1
        tasks[-1:-1] = pieces
    return work


def _even_runs(count: int, parts: int) -> list[slice]:
    """At most `parts` runs that cover a range, none empty and the longer ones first."""
    each, extra = divmod(count, parts)
    edges = [part * each + min(part, extra) for part in range(min(parts, count) + 1)]
    return [slice(*pair) for pair in pairwise(edges)]
