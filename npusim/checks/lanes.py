"""Whether uninitialised bytes of UB can reach a result.

Kernels often compute on the whole of a tile and store only the part that was loaded. Elementwise work keeps the rest
in its own lanes, where it does no harm. Any other instruction that reads rubbish is taken to spread it.
"""

from collections.abc import Iterable
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import as_strided

from npusim.isa.program import Program
from npusim.isa.vector import Elementwise
from npusim.isa.views import View


def rubbish_stays_in_its_lanes(program: Program, ops: Iterable[int]) -> bool:
    """Follows one core's instructions, byte by byte. A tensor that holds no values at all has no spare lanes."""
    rubbish = np.ones(program.hardware.buffers["ub"], bool)

    @cache
    def bytes_of(view: View) -> np.ndarray:
        width, steps = view.pattern
        return as_strided(rubbish[view.address :], (*(n for n, _ in steps), width), (*(s for _, s in steps), 1))

    @cache
    def lanes_of(view: View) -> np.ndarray:
        size = view.dtype.bits // 8
        return as_strided(rubbish[view.address :], (*view.shape, size), (*(s * size for s in view.strides), 1))

    for op in ops:
        instruction = program.instructions[op]
        spoilt = [view for view in instruction.reads if view.space == "ub" and bytes_of(view).any()]
        if spoilt:
            if not isinstance(instruction, Elementwise) or not all(_in_step(v, instruction.dst) for v in spoilt):
                return False
            if any(bytes_of(view.tensor.view).all() for view in spoilt):
                return False
            lanes = np.logical_or.reduce([lanes_of(view).any(axis=-1) for view in spoilt])
            lanes_of(instruction.dst)[...] = lanes[..., None]
            continue
        for views, value in ((instruction.writes, False), (instruction.spoils, True)):
            for view in views:
                if view.space == "ub":
                    bytes_of(view)[...] = value
    return True


def _in_step(source: View, result: View) -> bool:
    """Whether each element of the result comes from the one in the same place, and both are whole bytes."""
    return source.shape == result.shape and all(v.layout == "nd" and v.dtype.bits % 8 == 0 for v in (source, result))
