"""Outputs against what was expected of them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from npusim.dtypes import DType
from npusim.errors import Diagnostic, Site, error
from npusim.isa.formats import epsilon, round_to, smallest
from npusim.isa.layouts import spans
from npusim.lang.operands import Expect
from npusim.runner.tensors import CHUNK


@dataclass(frozen=True)
class Check:
    """Whether the outputs were right. The error is infinite where only one of two values is finite."""

    passed: bool
    max_abs_error: float

    @staticmethod
    def of_all(checks: Iterable["Check | None"]) -> "Check | None":
        made = [check for check in checks if check]
        return Check(all(c.passed for c in made), max(c.max_abs_error for c in made)) if made else None


def usual_tolerance(values: ArrayLike, dtype: DType) -> Expect:
    """Integers are exact. Floats get an ulp for each byte of the type, of the value and of the typical value.

    The second part allows for a result near zero that is the difference of two typical ones.
    """
    if not dtype.is_float:
        return Expect(values)
    rtol = epsilon(dtype) * max(1, dtype.bits // 8)
    flat = np.asarray(values).reshape(-1)
    sample = np.abs(flat[:: flat.size // CHUNK + 1].astype(np.float64))
    sample = np.sort(sample[np.isfinite(sample)])
    typical = sample[sample.size // 2] if sample.size else 0.0
    return Expect(values, rtol * typical + smallest(dtype), rtol)


@np.errstate(all="ignore")
def compare(name: str, got: np.ndarray, dtype: DType, expect: Expect, site: Site) -> tuple[Check, Diagnostic | None]:
    """NaN equals NaN, and a value always passes if it is the expected one rounded to the type."""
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
    worst, wrong, first = 0.0, 0, None
    for part in spans(got.size, CHUNK):
        if got.dtype == wanted.dtype and flat_got[part].tobytes() == flat_wanted[part].tobytes():
            continue
        actual, target = flat_got[part].astype(np.float64), flat_wanted[part].astype(np.float64)
        gap = np.abs(actual - target)
        allowed = _piece(atol, part) + _piece(rtol, part) * np.abs(target)
        suspects = np.flatnonzero(~((gap <= allowed) & np.isfinite(gap)))
        if suspects.size:
            actual, target = actual[suspects], target[suspects]
            nearest = round_to(target, dtype) if dtype.is_float else target
            equal = (actual == nearest) | (np.isnan(actual) & np.isnan(target))
            gap[suspects] = np.where(equal, 0, np.where(np.isnan(gap[suspects]), np.inf, gap[suspects]))
            bad = suspects[~equal]
            wrong += bad.size
            if bad.size and first is None:
                first = part.start + bad[0], allowed[bad[0]]
        worst = max(worst, float(gap.max()))
    if first is None:
        return Check(True, worst), None
    position, tolerance = first
    index = ", ".join(map(str, np.unravel_index(position, got.shape)))
    message = (
        f"mismatch in {wrong:,} of the {got.size:,} elements of {name}. The first is {name}[{index}], "
        f"which is {flat_got[position]!s} and should be {flat_wanted[position]!s}"
    )
    if 0 < tolerance < np.inf:
        message += f" ± {tolerance:.3g}"
    return Check(False, worst), Diagnostic("mismatch", message, (str(site),))


def _piece(bound: np.ndarray, part: slice) -> np.ndarray:
    """A stretch of a broadcast tolerance, without making the whole of it."""
    if not any(bound.strides):
        return bound.flat[0]
    return bound.reshape(-1)[part] if bound.flags.c_contiguous else bound.flat[part]
