"""How large a run's program may grow."""

from dataclasses import dataclass
from typing import NamedTuple

from npusim.errors import error

MAX_INSTRUCTIONS = 50_000_000


class Amount(NamedTuple):
    """The size of a launch: instructions run, distinct ones, distinct pieces of GM, and runs that take numbers."""

    instructions: float
    distinct: float = 0
    places: float = 0
    immediates: float = 0


_BYTES_EACH = Amount(instructions=40, distinct=3000, places=1100, immediates=100)
"""What holding and timing one takes."""
_START_BYTES = 64 * 2**20


@dataclass
class Budget:
    """A run's limits, and what its launches have taken so far. `for_values` is the memory that its tensors need."""

    max_instructions: int = MAX_INSTRUCTIONS
    max_memory: float = float("inf")
    for_values: int = 0
    instructions: int = 0
    memory: int = _START_BYTES

    def require(self, more: Amount) -> None:
        """Refuse the run if so much more would pass a limit."""
        if (total := int(self.instructions + more.instructions)) > self.max_instructions:
            message = f"this run needs an estimated {total:,} instructions or more, and the limit is"
            raise error("input", f"{message} {self.max_instructions:,}. Raise limits.instructions")
        for_timing = self.memory + _bytes(more)
        if (needed := for_timing + self.for_values) > self.max_memory:
            message = f"this run needs about {_size(needed)} of memory, and the limit is {_size(self.max_memory)}"
            advice = ", or skip the values with --timing-only" if for_timing <= self.max_memory else ""
            raise error("input", f"{message}. Raise limits.memory{advice}")

    def spend(self, amount: Amount) -> None:
        """Count a finished launch."""
        self.require(amount)
        self.instructions += int(amount.instructions)
        self.memory += _bytes(amount)


def _bytes(amount: Amount) -> int:
    return int(sum(count * each for count, each in zip(amount, _BYTES_EACH, strict=True)))


def _size(size: float) -> str:
    return f"{size / 2**30:,.1f} GB" if size >= 2**30 else f"{size / 2**20:.0f} MB"
