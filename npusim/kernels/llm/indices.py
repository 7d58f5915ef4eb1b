"""Tensors of indices that steer a kernel's copies."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np

import npusim as npu
from npusim import error


def require_within(name: str, values: np.ndarray, least: int, most: int, meaning: str, used: Any = True) -> None:
    """Refuse the first of the `used` elements that is out of range."""
    if (bad := ((values < least) | (values > most)) & used).any():
        place = np.unravel_index(bad.argmax(), bad.shape)
        element = f"{name}[{', '.join(map(str, place))}]"
        raise error("input", f"{element} is {values[place]}, but must be from {least} to {most}: {meaning}")


def runs(indices: Iterable[int]) -> Iterator[tuple[slice, slice]]:
    """Neighbouring rows whose indices rise evenly, as any two rising ones do, and those indices: one strided copy.

    Rows with a negative index are left out.
    """
    run: list[int] = []
    for row, index in enumerate(chain(indices, [-1])):
        step = run[1] - run[0] if len(run) > 1 else None
        if run and (index <= run[-1] or step not in (None, index - run[-1])):
            yield slice(row - len(run), row), slice(run[0], run[-1] + 1, step)
            run = []
        if index >= 0:
            run.append(index)


class IndexReader:
    """Reads runs of up to `most` indices as the chip does: a copy into UB, and then a scalar load for each.

    The numbers themselves come from `peek`, so that tracing need not compute UB.
    """

    def __init__(self, core: npu.Core, most: int) -> None:
        self._core, self._ring = core, core.ub.ring(2, most, "int32", name="indices")

    def fetch(self, run: npu.View) -> Iterator[int]:
        """The copy is issued now, and each load when its index is taken."""
        self._core.copy(held := self._ring.next(run), run)
        return self._load(held, self._core.peek(run).tolist())

    def _load(self, held: npu.View, values: list[int]) -> Iterator[int]:
        for number, value in enumerate(values):
            self._core.load(held[number])
            yield value
