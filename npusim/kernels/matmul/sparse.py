"""2-in-4 sparse weights on the host: two values of every four along K, and an index that says which."""

import numpy as np

from npusim.dtypes import DType
from npusim.errors import error
from npusim.isa.layouts import ceil_div
from npusim.lang.operands import Random


def compress(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The kept values and the index, with K as the last axis. An index byte has four positions, low bits first."""
    *leading, k = weights.shape
    fours = weights.reshape(*leading, k // 4, 4)
    crowded = np.argwhere(np.count_nonzero(fours, axis=-1) > 2)
    if len(crowded):
        *matrix, column, four = crowded[0].tolist()
        place = ", ".join(map(str, [*matrix, f"{4 * four}:{4 * four + 4}", column]))
        raise error(
            "input", f"sparse weights have at most two non-zeros in every four along K, but b[{place}] has more"
        )
    positions = np.sort(np.argsort(fours == 0, axis=-1, kind="stable")[..., :2], axis=-1)
    kept = np.take_along_axis(fours, positions, axis=-1).reshape(*leading, k // 2)
    index = (positions.reshape(*leading, k // 8, 4) << np.arange(0, 8, 2)).sum(axis=-1)
    return kept, index.astype(np.uint8)


def random_weights(dtype: DType) -> Random:
    def draw(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        *leading, k, n = shape
        values = rng.standard_normal(shape) if dtype.is_float else rng.integers(-8, 8, shape) << (dtype.bits - 4)
        ranks = rng.random((*leading, ceil_div(k, 4), 4, n), np.float32).argsort(axis=-2)
        return values * (ranks < 2).reshape(*leading, -1, n)[..., :k, :]

    return draw
