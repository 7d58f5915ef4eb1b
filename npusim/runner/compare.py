"""Outputs against what was expected of them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from npusim.dtypes import DType
from npusim.errors import Diagnostic, Site, error
from npusim.isa.formats import encode, round_to, unfit
from npusim.isa.layouts import spans
from npusim.lang.operands import Expect
from npusim.runner.tensors import CHUNK

Slack = Callable[[slice, np.ndarray], np.ndarray]
"""For a stretch of a flattened tensor and its values: how far each may lie from the rounded expected value."""


@dataclass(frozen=True)
class Check:
    """Whether the outputs were right: None if some were, and the others were not checked.

    The error is infinite where only one of two values is finite.
    """

    passed: bool | None
    max_abs_error: float

    @staticmethod
    def of_all(checks: Iterable["Check | None"], whole: bool = True) -> "Check | None":
        """`whole` says that the checks cover every output."""
        if not (made := [check for check in checks if check]):
            return None
        passed = False if any(check.passed is False for check in made) else whole or None
        return Check(passed, max(check.max_abs_error for check in made))


@dataclass(frozen=True)
class Mismatch(Diagnostic):
    """With the first bad element, and the first bad one that is not finite, from which its lines are found."""

    element: tuple[int, ...] = ()
    not_finite: tuple[tuple[int, ...], float] | None = None


@np.errstate(all="ignore")
def compare(
    name: str, got: np.ndarray, dtype: DType, expect: Expect, site: Site, slack: Slack | None = None
) -> tuple[Check, Mismatch | None]:
    """NaN equals NaN, and a value passes if it is the expected one rounded to the type, but not if that overflows."""
    wanted = np.asarray(expect.values)
    if wanted.dtype.kind not in "biuf" or (wanted.shape != got.shape and not wanted.size == got.size == 1):
        found = f"{wanted.dtype} of shape {list(wanted.shape)}"
        raise error(
            "input", f"the reference for '{name}' must be numbers of shape {list(got.shape)}, not {found}", site
        )
    try:
        atol, rtol = (np.broadcast_to(bound, got.shape) for bound in (expect.atol, expect.rtol))
    except ValueError:
        raise error("input", f"the tolerances for '{name}' do not fit its shape, {list(got.shape)}", site) from None
    flat_got, flat_wanted = got.reshape(-1), wanted.reshape(-1)
    worst, wrong, first, not_finite = 0.0, 0, None, None
    for part in spans(got.size, CHUNK):
        actual, target = flat_got[part], flat_wanted[part]
        if got.dtype == wanted.dtype and actual.tobytes() == target.tobytes():
            continue
        gap = _distance(actual, target)
        allowed = np.abs(target, dtype=np.float64)
        allowed *= stretch(rtol, part)
        allowed += stretch(atol, part)
        passes = (gap <= allowed) & np.isfinite(gap)
        if passes.all():
            worst = max(worst, float(gap.max()))
            continue
        if dtype.is_float:
            same = (actual == target) | (np.isnan(actual) & np.isnan(target))
            nearest, fits = round_to(target, dtype), np.isfinite(target) & ~unfit(target, dtype)
            if slack:  # either neighbour of a tie will do
                allowed = slack(part, actual)
                passes |= fits & ((_distance(actual, nearest) <= allowed) | (gap <= _distance(nearest, target)))
            else:
                same |= fits & ~passes & (actual == nearest)
            passes, gap = passes | same, np.where(same, 0, np.where(np.isnan(gap), np.inf, gap))
        elif slack:
            allowed = slack(part, actual)
            passes = (gap <= allowed) & ~_overflows(target, dtype)
        worst = max(worst, float(np.nan_to_num(gap, nan=np.inf, posinf=np.inf).max()))
        bad = np.flatnonzero(~passes)
        wrong += bad.size
        if bad.size and first is None:
            first = part.start + bad[0], allowed[bad[0]]
        if not_finite is None and (lost := bad[~np.isfinite(actual[bad])]).size:
            not_finite = _element(part.start + lost[0], got.shape), float(actual[lost[0]])
    if first is None:
        return Check(True, worst), None
    position, tolerance = first
    element = _element(position, got.shape)
    message = (
        f"mismatch in {wrong:,} of the {got.size:,} elements of {name}. The first is {name}{list(element)}, "
        f"which is {flat_got[position]!s} and should be {flat_wanted[position]!s}"
    )
    if _overflows(flat_wanted[position], dtype):
        message += f", which {dtype} cannot hold"
    elif 0 < tolerance < np.inf:
        message += f" ± {tolerance:.3g}"
    mismatch = Mismatch("mismatch", message, (str(site),), element=element, not_finite=not_finite)
    return Check(False, worst), mismatch


def _element(position: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(position, shape)))


def _overflows(values: np.ndarray, dtype: DType) -> np.ndarray:
    return unfit(np.rint(values) if values.dtype.kind == "f" and not dtype.is_float else values, dtype)


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """|a - b| in float64. The low bits of 64-bit integers, which that would lose, are subtracted apart."""
    a, b = (encode(each, "fp32") if each.dtype == np.float16 else each for each in (a, b))  # quicker than NumPy
    if not any(each.dtype.kind in "iu" and each.itemsize == 8 for each in (a, b)):
        gap = np.subtract(a, b, dtype=np.float64)
        return np.abs(gap, out=gap)
    low_a, low_b = (each & 0x7FF if each.dtype.kind in "iu" and each.itemsize == 8 else 0 for each in (a, b))
    return np.abs(np.subtract(a - low_a, b - low_b, dtype=np.float64) + np.subtract(low_a, low_b, dtype=np.float64))


def stretch(array: np.ndarray, part: slice) -> np.ndarray:
    """A stretch of a flattened array that may be broadcast or transposed, without making the whole of it."""
    if not any(array.strides):
        return array.flat[0]
    return array.reshape(-1)[part] if array.flags.c_contiguous else array.flat[part]
