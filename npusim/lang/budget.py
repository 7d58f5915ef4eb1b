"""How large a run's program may grow."""

from dataclasses import dataclass
from typing import NamedTuple

from npusim.errors import error

MAX_INSTRUCTIONS = 50_000_000
_START_BYTES = 64 * 2**20
_BYTES_EACH = {"instructions": 40, "distinct": 3000, "places": 1100, "immediates": 100, "in_sync": 550}


class Amount(NamedTuple):
    """The size of a launch, in the things that take memory."""

    instructions: float
    distinct: float = 0  # instructions
    places: float = 0  # distinct pieces of GM, and elements of UB
    immediates: float = 0
    in_sync: float = 0  # instructions that automatic sync works on at once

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

    def require(self, more: Amount) -> None:
        """Refuse the run if so much more would pass a limit."""
        if (total := int(self.instructions + more.instructions)) > self.max_instructions:
            message = f"this run needs an estimated {total:,} instructions or more, and the limit is"
            raise error("input", f"{message} {self.max_instructions:,}. Raise limits.instructions")
        for_timing = self.memory + more.nbytes
        if (needed := for_timing + self.for_values) > self.max_memory:
            message = f"this run needs about {_size(needed)} of memory, and the limit is {_size(self.max_memory)}"
            advice = ", or skip the values with --timing-only" if for_timing <= self.max_memory else ""
            raise error("input", f"{message}. Raise limits.memory{advice}")

    def spend(self, amount: Amount) -> None:
        """Count a finished launch."""
        self.require(amount)
        self.instructions += int(amount.instructions)
        self.memory += amount.nbytes


def _size(size: float) -> str:
    return f"{size / 2**30:,.1f} GB" if size >= 2**30 else f"{size / 2**20:.0f} MB"
