"""How large a run's program may grow."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from npusim.errors import error

MAX_INSTRUCTIONS = 50_000_000
_INSTRUCTIONS_PER_WORK = 12
"""Computing is slower than tracing, so a launch may do less of it for the values that it follows."""
_INSTRUCTIONS_PER_DISTINCT = 100
_LEAST_DISTINCT = 25_000
"""Lowering a new instruction is far slower than repeating one, so a launch may have fewer of them."""
_START_BYTES = 64 * 2**20
_BYTES_EACH = {"instructions": 40, "distinct": 3000, "places": 1100, "immediates": 100, "in_sync": 550, "work": 0}


class Amount(NamedTuple):
    """The size of a launch, in the things that take memory."""

    instructions: float
    distinct: float = 0  # instructions
    places: float = 0  # distinct pieces of GM, and elements of UB
    immediates: float = 0
    in_sync: float = 0  # instructions that automatic sync works on at once
    work: float = 0  # requests for values, and what was computed to answer them

    @property
    def nbytes(self) -> int:
        return int(sum(count * _BYTES_EACH[name] for name, count in self._asdict().items()))


@dataclass
class Budget:
    """A run's limits, and what its launches have taken so far. `for_values` is the memory that its tensors need."""

    max_instructions: int = MAX_INSTRUCTIONS
    max_memory: float = float("inf")
    for_values: int = 0
    instructions: int = 0
    memory: int = _START_BYTES
    exceeded: bool = False

    def __post_init__(self) -> None:
        self.max_work = max(self.max_instructions, MAX_INSTRUCTIONS) // _INSTRUCTIONS_PER_WORK
        self.max_distinct = max(self.max_instructions // _INSTRUCTIONS_PER_DISTINCT, _LEAST_DISTINCT)

    def _refuse(self, message: str) -> NoReturn:
        self.exceeded = True
        raise error("input", message)

    def require(self, more: Amount) -> None:
        """Refuse the run if so much more would pass a limit."""
        if (total := int(self.instructions + more.instructions)) > self.max_instructions:
            message = f"this run needs an estimated {total:,} instructions or more, and the limit is"
            self._refuse(f"{message} {self.max_instructions:,}. Raise limits.instructions")
        if more.distinct > self.max_distinct:
            message = f"this launch has over {self.max_distinct:,} distinct instructions, so a loop may never end."
            least = self.max_distinct * _INSTRUCTIONS_PER_DISTINCT
            self._refuse(f"{message} If it does end, raise limits.instructions above {least:,}")
        if more.work > self.max_work:
            message = "this launch has followed its own values for so long that a loop may never end. If it does end,"
            self._refuse(f"{message} raise limits.instructions above {max(self.max_instructions, MAX_INSTRUCTIONS):,}")
        for_timing = self.memory + more.nbytes
        if (needed := for_timing + self.for_values) > self.max_memory:
            message = f"this run needs about {_size(needed)} of memory, and the limit is {_size(self.max_memory)}"
            advice = ", or skip the values with --timing-only" if for_timing <= self.max_memory else ""
            self._refuse(f"{message}. Raise limits.memory{advice}")

    def allow(self, count: int, held: Amount) -> None:
        """Set the limits a little above what a refused launch holds, to let its other cores show the cause."""
        self.max_instructions = self.instructions + int(held.instructions) + count
        self.max_distinct = int(held.distinct) + count
        self.max_work, self.max_memory = int(held.work) + count, float("inf")

    def spend(self, amount: Amount) -> None:
        """Count a finished launch."""
        self.require(amount)
        self.instructions += int(amount.instructions)
        self.memory += amount.nbytes


def _size(size: float) -> str:
    return f"{size / 2**30:,.1f} GB" if size >= 2**30 else f"{size / 2**20:.0f} MB"


@contextmanager
def few_full_collections() -> Iterator[None]:
    """A run keeps nearly all that it builds, so garbage collections only scan the same objects again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], 50_000), thresholds[1], 1000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
