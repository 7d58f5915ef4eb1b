"""Activation functions on a tile in UB, each with its NumPy reference.

Each takes `(core, dst, src, scratch)`, all of one shape and float type. `dst` may be `src` or `scratch`.
`src` does not keep its values.
"""

from collections.abc import Callable
from math import pi, sqrt
from typing import NamedTuple

import numpy as np

import npusim as npu

_LINEAR = 2 * sqrt(2 / pi)
_CUBIC = 0.044715
_FLOOR = -1e4
"""Both functions are zero long before this. Raising x to it keeps -inf from giving inf / inf."""


def gelu(core: npu.Core, dst: npu.View, src: npu.View, scratch: npu.View) -> None:
    """The tanh form, as x * sigmoid(2u), which needs one exp and one division."""
    core.mul(scratch, src, src)
    core.mul(scratch, scratch, -_LINEAR * _CUBIC)
    core.add(scratch, scratch, -_LINEAR)
    core.mul(scratch, scratch, src)
    _divide_by_one_plus_exp(core, dst, src, scratch)


def silu(core: npu.Core, dst: npu.View, src: npu.View, scratch: npu.View) -> None:
    """x * sigmoid(x)."""
    core.mul(scratch, src, -1.0)
    _divide_by_one_plus_exp(core, dst, src, scratch)


def _divide_by_one_plus_exp(core: npu.Core, dst: npu.View, src: npu.View, exponent: npu.View) -> None:
    core.exp(exponent, exponent)
    core.add(exponent, exponent, 1.0)
    core.max(src, src, _FLOOR)
    core.div(dst, src, exponent)


class Activation(NamedTuple):
    """What the cores run, and the same function of a NumPy array."""

    tile: Callable[[npu.Core, npu.View, npu.View, npu.View], None]
    reference: Callable[[np.ndarray], np.ndarray]


def _gated(x: np.ndarray, gate: np.ndarray) -> np.ndarray:
    """x * sigmoid(gate)."""
    return 0.5 * np.maximum(x, _FLOOR) * (1 + np.tanh(0.5 * gate))


ACTIVATIONS = {
    "gelu": Activation(gelu, lambda x: _gated(x, _LINEAR * (x + _CUBIC * x * x * x))),
    "silu": Activation(silu, lambda x: _gated(x, x)),
}
