"""How a normalisation is cut into tiles, and shared among the cores."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import inf
from typing import Any

import npusim as npu
from npusim import DType, Hardware, ceil_div, round_up, spans
from npusim.kernels.tiles import (
    BLOCK,
    BLOCK_LANES,
    FP32,
    Candidates,
    bank_period,
    largest_fitting,
    reduction_room,
    repeat_lanes,
)

_STATISTICS = 4
"""The most that a method keeps for each line."""

_SMALL_STEPS = 12
"""About the instructions for a tile that work on its statistics alone."""
_REDUCTION = 8
"""About the repeats that finish a row's reductions."""
_CONFLICTS = 1.15
"""What bank conflicts add to work on short rows."""
_TWO_STAGES = 1.05
"""What it adds that a load then waits for a store, and holds up the issue of all behind it."""
_BURST = 512
"""Elements: the rows of a tile are multiples of this, for the sake of GM."""
_BAND = 128
"""The same where lines are columns. With wider bands, a team's statistics would crowd out the tile."""
_SPARE_BYTES = 3072
_LONG_ROW = 8
"""In repeats: from here on, an instruction for each row costs less than a block's bank conflicts."""
Tile = tuple[int, int]
"""Lines, and elements of each."""


@dataclass(frozen=True)
class Lines:
    """`lines` are normalised, each of `segments` runs of `length`. With `by_column`, a line runs down a matrix.

    `column_weights` counts the vectors that have a value for each place in a line, and `line_weights` those that have
    one for each line.
    """

    segments: int
    lines: int
    length: int
    dtype: DType
    by_column: bool = False
    column_weights: int = 0
    line_weights: int = 0

    @property
    def nbytes(self) -> int:
        """Of x, and of y."""
        return self.dtype.nbytes(self.segments * self.lines * self.length)

    def chunks(self, tile: Tile) -> list[tuple[int, slice]]:
        """The pieces of a line: a segment, and a part of it."""
        return [(segment, part) for segment in range(self.segments) for part in spans(self.length, tile[1])]

    def chunk_count(self, tile: Tile) -> int:
        return self.segments * ceil_div(self.length, tile[1])

    def shape(self, tile: Tile) -> Tile:
        """A tile's rows and columns."""
        return (tile[1], tile[0]) if self.by_column else tile

    def by_register(self, chip: Hardware, columns: int) -> bool:
        """Whether a row's statistic reaches the vector unit in a register, and not as a block."""
        return not self.by_column and columns >= _LONG_ROW * repeat_lanes(chip)

    def pitch(self, chip: Hardware, columns: int) -> int:
        """Of the rows in fp32. Long ones all start in one bank group, which gamma and beta can then avoid."""
        return round_up(columns, bank_period(chip) if self.by_register(chip, columns) else BLOCK_LANES)

    def slot_pitch(self, chip: Hardware, columns: int) -> int:
        return self.pitch(chip, columns) if self.dtype is FP32 else round_up(columns, self.dtype.per_block)

    def alternates(self, chip: Hardware, tile: Tile) -> bool:
        """Whether steps write the tile to and fro between two buffers.

        An instruction that runs down short rows comes back to the banks that it has just written, if it works in place.
        """
        short = not self.by_column and not self.by_register(chip, tile[1])
        return short and self.dtype is not FP32 and self.chunk_count(tile) == 1 and chip.vector.banks is not None

    def sums_by_tile(self, tile: Tile) -> bool:
        """Whether running sums are as large as a tile, so that columns are folded only once, after the last."""
        return self.by_column and self.chunk_count(tile) > 1

    def interleaves(self, chip: Hardware, tile: Tile) -> bool:
        """Whether a row's even and odd blocks are worked on apart. Its statistic then has a bank group to itself."""
        return self.alternates(chip, tile) and tile[1] % (2 * repeat_lanes(chip)) == 0

    def reduces_by_block(self, chip: Hardware, columns: int) -> bool:
        """Whether short rows first become a block of partial results each, because reducing a repeat is slower."""
        slow, quick = (chip.vector.ops.get(name) for name in ("reduce_sum", "block_sum"))
        if self.by_column or not (slow and quick and BLOCK_LANES < columns < repeat_lanes(chip)):
            return False
        return slow.cycles.get("fp32", 0) > quick.cycles.get("fp32", inf) + 1

    def statistic_size(self, lines: int) -> int:
        return round_up(lines, BLOCK_LANES) if self.by_column else lines * BLOCK_LANES

    def work_size(self, chip: Hardware, tile: Tile) -> int:
        """Of the tile in fp32. A buffer that alternates with the scratch must be able to stand in for it."""
        rows, columns = self.shape(tile)
        return self.scratch_size(chip, tile) if self.alternates(chip, tile) else rows * self.pitch(chip, columns)

    def scratch_size(self, chip: Hardware, tile: Tile) -> int:
        rows, columns = self.shape(tile)
        pitch = self.pitch(chip, columns)
        if self.by_column:
            return rows * pitch
        return rows * max(reduction_room(chip, columns), pitch * self.alternates(chip, tile))

    def rest_of_bank(self, chip: Hardware, tile: Tile) -> int:
        """The fp32 elements that the tile leaves free in UB's first bank, with its scratch unless the two alternate."""
        banks = chip.vector.banks
        if self.dtype is FP32 or not banks or chip.buffers["ub"] <= 2 * banks.bank_stride:
            return 0
        taken = round_up(self.work_size(chip, tile), bank_period(chip))
        taken += 0 if self.alternates(chip, tile) else self.scratch_size(chip, tile)
        return max(0, banks.bank_stride // FP32.nbytes(1) - taken)

    def fits(self, chip: Hardware, tile: Tile, stages: int, team: int = 1) -> bool:
        gap = FP32.nbytes(self.rest_of_bank(chip, tile)) if self.alternates(chip, tile) else 0
        return self.free_bytes(chip, tile, stages, team) >= gap

    def free_bytes(self, chip: Hardware, tile: Tile, stages: int, team: int) -> int:
        rows, columns = self.shape(tile)
        pitch, whole = self.slot_pitch(chip, columns), self.chunk_count(tile) == 1
        weights = self.column_weights * tile[1] + self.line_weights * tile[0]
        narrow = stages * rows * pitch + 2 * weights * (self.line_weights > 0 or not whole)
        wide = self.work_size(chip, tile) * (self.dtype is not FP32) + self.scratch_size(chip, tile)
        wide += weights + tile[0] + self.work_size(chip, tile) * self.sums_by_tile(tile)
        statistics = 1 + self.interleaves(chip, tile) if whole else _STATISTICS
        wide += self.statistic_size(tile[0]) * (statistics + 3 * team * (team > 1))
        wide += bank_period(chip) * (_STATISTICS + 3 if self.by_column else 2 * whole)  # to choose their bank groups
        return chip.buffers["ub"] - self.dtype.nbytes(narrow) - FP32.nbytes(wide) - _SPARE_BYTES


def candidates(problem: Lines, chip: Hardware, cores: int, given: Any, passes: int) -> Candidates:
    """The tiles, stages and teams that fit, as far as the parameters `given` leave them open."""
    # Teams fill the cores where lines are few. Long lines they get through while L2 still has them for the second pass.
    useful = problem.lines < 8 * cores or problem.by_column or not problem.fits(chip, (1, problem.length), 2)
    teams = {cores // count for count in range(1, min(cores, problem.lines) + 1) if useful or problem.segments > 1} | {
        1
    }
    options = [
        (tile, stages, team)
        for stages, team in product(
            [given.stages] if given.stages else (3, 2), [given.team] if given.team else sorted(teams)
        )
        for tile in ([given.tile] if given.tile else _tiles(problem, chip, cores, stages, team))
        if team <= problem.chunk_count(tile) and problem.fits(chip, tile, stages, team)
    ]
    # If nothing fits, the allocation says by how much.
    least = given.tile or (1, problem.length), given.stages or 2, given.team or 1
    # What is read only once would push the results out of L2 for nothing.
    crowded = 0 < chip.memory.l2_size < 2 * problem.nbytes
    for tile, stages, team in options or [least]:
        settings = {"tile": tile, "stages": stages, "team": team}
        bypass = crowded and problem.chunk_count(tile) == 1 if given.l2_bypass is None else given.l2_bypass
        yield settings | {"l2_bypass": bypass}, _sketch(problem, chip, cores, tile, stages, team, passes)


def _tiles(problem: Lines, chip: Hardware, cores: int, stages: int, team: int) -> Iterator[Tile]:
    """Bands of lines that come out even among the teams, each with the longest chunk that fits."""
    share = ceil_div(problem.lines, max(1, cores // team))
    whole = largest_fitting(share, lambda lines: problem.fits(chip, (lines, problem.length), stages, team))
    heights = {ceil_div(share, rounds) for rounds in (1, 2, 3, 4, 6, 8, 16)} | {1, 2, 4, 8}
    if whole:
        heights.add(ceil_div(share, ceil_div(share, whole)))
    if problem.by_column:
        heights = {min(problem.lines, round_up(lines, _BAND)) for lines in heights}
    for lines in sorted(heights, reverse=True):
        if lines > problem.lines:
            continue
        if lines <= whole:
            yield lines, problem.length
        length = _chunk_length(problem, chip, lines, stages, team)
        if length and (lines > whole or length < problem.length):
            yield lines, length


def _chunk_length(problem: Lines, chip: Hardware, lines: int, stages: int, team: int) -> int:
    """The longest that fits and leaves a chunk for each member, evened out over a line. 0 if none fits."""
    unit = 1 if problem.by_column else _BURST
    most = ceil_div(problem.length * problem.segments, team * unit)
    longest = unit * largest_fitting(most, lambda units: problem.fits(chip, (lines, units * unit), stages, team))
    return longest and min(problem.length, round_up(ceil_div(problem.length, ceil_div(problem.length, longest)), unit))


def _sketch(problem: Lines, chip: Hardware, cores: int, tile: Tile, stages: int, team: int, passes: int) -> npu.Sketch:
    """`passes` counts the instructions that run over a whole tile."""
    tile = min(tile[0], problem.lines), min(tile[1], problem.length)
    (rows, columns), dtype, chunks = problem.shape(tile), problem.dtype, problem.chunk_count(tile)
    bands, visits = ceil_div(problem.lines, tile[0]), 1 + (chunks > 1)
    width, pitch = dtype.nbytes(columns), dtype.nbytes(problem.lines if problem.by_column else problem.length)
    # A long row takes an instruction of its own. A short one takes whole repeats, and a slow one to reduce it.
    long, lanes = problem.by_register(chip, columns), repeat_lanes(chip)
    elements = rows * (passes * round_up(columns, lanes) * (1 if long else _CONFLICTS) + _REDUCTION * lanes)
    elements += problem.column_weights * columns * (chunks > 1)  # widened again for each tile
    elements *= _TWO_STAGES if stages < 3 else 1
    instructions = _SMALL_STEPS + passes * (1 + (rows - 1) * long / 16)

    sketch = npu.Sketch(chip, cores)
    rounds = ceil_div(bands, max(1, cores // team)) * ceil_div(chunks, team)
    tasks = problem.nbytes / (rows * width) if team == 1 else bands * chunks
    for visit in range(visits):
        sketch.loop(tasks, rounds, bands * team)
        again = visit > 0 and problem.nbytes * min(1, cores / team / bands) < chip.memory.l2_size / 2
        load = sketch.copy("gm", "ub", width, rows, pitch=pitch, distinct=0 if again else None)
        if problem.column_weights and visit == visits - 1:
            times = problem.column_weights / (1 if chunks > 1 else rounds)
            vectors = dtype.nbytes(problem.column_weights * problem.length)
            # Where all load them at the start, the launch waits for the last core, which is twice as late as the mean.
            sharers = min(bands, cores // team) * (2 if chunks == 1 else 1)
            sketch.copy("gm", "ub", width, times=times, batch=2, distinct=vectors, weight=True, sharers=sharers)
        work = sketch.vector(FP32.nbytes(int(elements)) * (1 if visits == 1 else 0.65), instructions)
        stores = [sketch.copy("ub", "gm", width, rows, pitch=pitch)] if visit == visits - 1 else []
        sketch.ring(stages, load, work, *stores)
    if team > 1:
        sketch.loop(bands * team, cores=bands * team)
        exchange = sketch.copy("ub", "gm", BLOCK, times=2), sketch.copy("gm", "ub", BLOCK, team, times=2, distinct=0)
        sketch.ring(1, *exchange, sketch.vector(0, _SMALL_STEPS))  # a team waits for it in every round
    return sketch
