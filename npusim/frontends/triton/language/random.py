"""Random numbers, which are Triton's own to the bit."""

import math
from collections.abc import Callable
from typing import Any

from npusim.errors import error

from .operations import MATHS, log, maximum, sqrt
from .tensor import Tensor, as_tensor, cast, elementwise, where
from .types import int32, int64, uint32, uint64


def philox(seed: Any, c0: Any, c1: Any, c2: Any, c3: Any, n_rounds: int = 10) -> tuple[Tensor, ...]:
    if as_tensor(c0).dtype.itemsize != 4:
        raise error("unsupported", "npusim has tl.philox for counters of 32 bits only")
    operands = cast(seed, uint64), *(cast(c, uint32) for c in (c0, c1, c2, c3))
    return tuple(elementwise("philox", uint32, *operands, options=(int(n_rounds), word)) for word in range(4))


def randint4x(seed: Any, offset: Any, n_rounds: int = 10) -> tuple[Tensor, ...]:
    offset = as_tensor(offset)
    return philox(seed, cast(offset, uint32), offset >> 32 if offset.dtype.itemsize > 4 else 0, 0, 0, n_rounds)


def uint_to_uniform_float(x: Tensor) -> Tensor:
    bits = 8 * x.dtype.itemsize
    x = cast(x, int32 if bits == 32 else int64, bitcast=True)
    return where(x < 0, ~x, x) * ((1 - 2.0**-24) / 2 ** (bits - 1))


def rand4x(seed: Any, offsets: Any, n_rounds: int = 10) -> tuple[Tensor, ...]:
    return tuple(map(uint_to_uniform_float, randint4x(seed, offsets, n_rounds)))


def pair_uniform_to_normal(u1: Tensor, u2: Tensor) -> tuple[Tensor, Tensor]:
    radius, angle = sqrt(-2.0 * log(maximum(1e-7, u1))), math.tau * u2
    return radius * MATHS["cos"](angle), radius * MATHS["sin"](angle)


def randn4x(seed: Any, offset: Any, n_rounds: int = 10) -> tuple[Tensor, ...]:
    uniform = rand4x(seed, offset, n_rounds)
    return (*pair_uniform_to_normal(*uniform[:2]), *pair_uniform_to_normal(*uniform[2:]))


def _first(function: Callable[..., tuple[Tensor, ...]]) -> Callable[..., Tensor]:
    return lambda seed, offset, n_rounds=10: function(seed, offset, n_rounds)[0]


RANDOM: dict[str, Any] = {
    **{f.__name__: f for f in (philox, randint4x, rand4x, randn4x, uint_to_uniform_float, pair_uniform_to_normal)},
    "randint": _first(randint4x),
    "rand": _first(rand4x),
    "randn": _first(randn4x),
}
