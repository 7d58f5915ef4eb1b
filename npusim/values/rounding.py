"""How far rounding may have moved each element: a running error analysis beside a launch's values.

Every element has two figures, in ulps of its type. Its *spread* bounds its error, and feeds the instructions that read
it. Its *slack* is how far its last rounding could have landed from where it did, which is what a check may allow. So a
copy, a cast or one operation on exact values has no slack, and a value near a tie has one ulp.

Independent errors add as squares. An instruction needs no rule here: it is run again with each operand nudged by its
spread. Only the two that sum many terms have one.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from math import frexp
from typing import Any, NamedTuple

import numpy as np

from npusim.dtypes import TYPES, DType
from npusim.isa.cube import Mmad, SideLoad, dense_values, scaled_values
from npusim.isa.formats import decode, encode, epsilon, spacing
from npusim.isa.instruction import Immediate, Instruction, Operand, Register
from npusim.isa.reduce import Reduce
from npusim.isa.transfer import Copy, Drain
from npusim.isa.vector import Elementwise
from npusim.isa.views import Tensor, View
from npusim.values.machine import ArrayForm, CoreMemory

_ROUNDING = 2.0
"""The ulps that one rounding adds to a spread: seven standard deviations of an error that is even over one ulp."""
_FUNCTION_ULPS = 4.0
"""The error of a function that is computed in fp32, such as exp."""
_EXACT_OPS = {"copy", "cast", "fill", "max", "min", "abs", "relu", "select", "compare", "load", "store"}
_EXACT_OPS |= {"reduce_max", "reduce_min", "block_max", "block_min", "argmax", "argmin", "im2col"}
_SMOOTH_OPS = {"add", "sub", "mul", "div", "fma", "exp"}
"""A nudge one way is enough for these."""
_FP32, _INT64 = TYPES["fp32"], TYPES["int64"]
_SHADOW = DType("shadow", 64, "complex64")
"""An element's spread as the real part and its slack as the imaginary one, so that a copy moves both."""


def ulp(values: np.ndarray, dtype: DType) -> np.ndarray:
    """The unit of spread and slack. It has a floor, so that float32 can count the ulps of an error around zero."""
    return np.maximum(spacing(values, dtype), 2.0**-80)


class RoundingErrors:
    """Runs instructions in place of `Machine.run`, and follows their errors.

    `precision` is the epsilon of the launch's own inputs and outputs. Rounding that is any coarser, or not to nearest,
    is part of what the kernel computes, and excuses only near ties. The `inexact` tensors were rounded before.
    """

    def __init__(self, precision: float, inexact: Iterable[Tensor] = ()) -> None:
        self._precision = precision
        self._shadows: dict[tuple[object, int], np.ndarray] = {}
        self._form = cache(lambda view: ArrayForm(view, _SHADOW))
        for tensor in inexact:
            if self.is_fine(tensor.dtype):
                self.store(tensor.view, None, np.complex64(_ROUNDING))

    def slack(self, tensor: Tensor) -> np.ndarray:
        """The ulps by which each element of a GM tensor may differ from the right value, once that is rounded."""
        return self.load(tensor.view, None).imag

    def is_fine(self, dtype: DType) -> bool:
        return dtype.is_float and dtype.bits >= 16 and float(spacing(1, dtype)) <= self._precision

    def _locate(self, view: View, memory: CoreMemory | None, make: bool) -> np.ndarray | None:
        """A shadow has one entry for each element of one width that its buffer could hold."""
        size, address = view.tensor.nbytes, 0  # the host sees whole tensors in GM
        if memory:
            data, address = memory.place(view)
            size = data.size
        key = view.tensor if view.space == "gm" else id(data), view.dtype.bits
        if make and key not in self._shadows:
            self._shadows[key] = np.zeros(size * 8 // view.dtype.bits + 1, np.complex64)
        if key not in self._shadows:
            return None
        return self._form(view.form).over(self._shadows[key], address * 8 // view.dtype.bits * 8)

    def load(self, view: View, memory: CoreMemory | None) -> np.ndarray:
        array = self._locate(view, memory, make=False)
        return np.broadcast_to(np.complex64(0), view.shape) if array is None else self._form(view.form).read(array)

    def store(self, view: View, memory: CoreMemory | None, errors: Any) -> None:
        if (array := self._locate(view, memory, make=bool(np.any(errors)))) is not None:
            self._form(view.form).write(array, errors)

    def execute(self, instruction: Instruction, memory: CoreMemory) -> None:
        if isinstance(instruction, Elementwise) and instruction.accumulates:
            for repeat in instruction.parts:
                self.execute(repeat, memory)
            return
        probe = _Probe(self, memory, instruction)
        if isinstance(instruction, Mmad) or (isinstance(instruction, Reduce) and instruction.function == "sum"):
            dst, written = instruction.dst, instruction.written if isinstance(instruction, Reduce) else [()]
            terms = (
                _product_terms(instruction, probe) if isinstance(instruction, Mmad) else _row_terms(instruction, probe)
            )
            instruction.execute(memory)
            total = memory.read(dst)
            error = terms.error(total.reshape(terms.squares.shape), dst.dtype, self.is_fine(dst.dtype))
            errors = self._settle(_Result(dst, total), error.reshape(dst.shape))
            for part, index in zip(instruction.writes, written, strict=True):
                self.store(part, memory, np.broadcast_to(errors, dst.shape)[index])
            return
        results = probe.run()
        for result, (error, carried) in zip(results, probe.deviations(results), strict=True):
            if isinstance(instruction, Drain) and instruction.scale is not None:  # FixPipe cuts its scale short
                error = error + np.abs(result.values) * 2.0**-memory.chip.fixpipe.scale_fraction_bits
            errors = self._settle(result, error, instruction.op not in _EXACT_OPS, carried)
            if isinstance(result.target, View):
                self.store(result.target, memory, errors)
            else:
                memory.set_register(_spread_of(result.target), errors.real.flat[0])
        instruction.execute(memory)

    def _settle(self, result: _Result, error: Any, computed: bool = False, carried: Any = False) -> np.ndarray:
        """The spread and slack of values that are off by `error`, and are now rounded to their target's type."""
        dtype, values = result.dtype, result.values
        if values.dtype.kind != "f" and not np.any(error):
            return np.zeros(1, np.complex64)[0]

        def rounded(numbers: np.ndarray, saturate: bool | None) -> np.ndarray:
            return decode(encode(numbers, dtype, result.mode, saturate), dtype).astype(np.float64)

        held = rounded(values, result.saturate)
        unit, spread = ulp(held, dtype), None
        if computed and values.dtype == np.float32:
            error = _hypot(error, _FUNCTION_ULPS * spacing(values, _FP32))
        if self.is_fine(dtype) and result.mode in ("rint", "round"):
            # The expected values were rounded too, maybe in another order, so only a round result is exact.
            own = _ROUNDING * spacing(held, dtype) * ((held != values) | computed & ((error > 0) | ~_is_round(values)))
            spread = _hypot(error, own)
            error = np.where(computed & carried, spread, error)
        low, high = (rounded(values.astype(np.float64) + sign * error, True) for sign in (-1, 1))
        slack = np.where(error > 0, np.maximum(np.abs(held - low), np.abs(high - held)), 0)
        errors = np.empty(slack.shape, np.complex64)
        for part, size in ((errors.real, slack if spread is None else spread), (errors.imag, slack)):
            part[...] = np.fmin(np.fmax(size / unit, 0), 1e30) * np.isfinite(held)
        return errors


class _Result(NamedTuple):
    """What an instruction writes, before it is rounded."""

    target: View | Register
    values: np.ndarray
    mode: str = "rint"
    saturate: bool | None = None

    @property
    def dtype(self) -> DType:
        if isinstance(self.target, View):
            return self.target.dtype
        return _FP32 if self.values.dtype.kind == "f" else _INT64


class _Probe:
    """Stands in for a core and changes no value: it notes what an instruction reads and computes, and moves errors."""

    def __init__(self, errors: RoundingErrors, memory: CoreMemory, instruction: Instruction) -> None:
        self._errors, self._memory, self.instruction, self.chip = errors, memory, instruction, memory.chip
        self._operands: dict[Operand, tuple[Any, Any]] = {}
        self._results: list[_Result] = []
        self.replaced: dict[Operand, Any] = {}
        self.read_side = memory.read_side

    def run(self) -> list[_Result]:
        self._results = []
        kind = Copy if isinstance(self.instruction, SideLoad) else type(self.instruction)  # side data has no errors
        kind.execute(self.instruction, self)
        return self._results

    def deviations(self, results: list[_Result]) -> list[tuple[Any, Any]]:
        """For each result, how far its operands' errors move it, and where those of more than constants do."""
        found: list[tuple[Any, Any]] = [(0.0, False)] * len(results)
        for operand, (values, error) in list(self._operands.items()) if results else ():
            if not np.any(error):
                continue
            # A scalar is rounded where it is used, so it takes a whole ulp to move it.
            nudge = error if isinstance(operand, View) else max(error, spacing(values, self._scalar_type(values)))
            share = 1 if isinstance(operand, View) else error / nudge
            moved: list[Any] = [0.0] * len(results)
            for sign in (1,) if self.instruction.op in _SMOOTH_OPS else (1, -1):
                self.replaced = {operand: self._nudged(operand, values, sign * nudge)}
                for i, (before, after) in enumerate(zip(results, self.run(), strict=True)):
                    moved[i] = np.fmax(moved[i], np.abs(after.values.astype(np.float64) - before.values) * share)
            carries = isinstance(operand, View | Register)
            found = [(_hypot(a, b), c | (carries & (b > 0))) for (a, c), b in zip(found, moved, strict=True)]
        terms = [each for operand, each in self._operands.items() if isinstance(operand, View)]
        if self.instruction.op == "add" and len(terms) == 2 and terms[0][0].shape == terms[1][0].shape:
            # Terms may share an error, such as that of a common factor, and no sum averages that away.
            shared = np.fmin(*(error / np.abs(values) for values, error in terms)) * np.abs(results[0].values)
            found[0] = np.fmax(found[0][0], shared), found[0][1]
        return found

    @staticmethod
    def _nudged(operand: Operand, values: Any, by: Any) -> Any:
        if np.asarray(values).dtype.kind == "f":
            return values + by
        dtype = operand.dtype if isinstance(operand, View) else _INT64
        return decode(encode(values + np.sign(by) * np.ceil(np.abs(by)), dtype), dtype)

    def operand(self, view: View) -> tuple[np.ndarray, np.ndarray]:
        """A view's values, floats in float64, and their errors."""
        if view not in self._operands:
            values, spread = self._memory.read(view), self._errors.load(view, self._memory).real
            values = values.astype(np.float64) if view.dtype.is_float else values
            self._operands[view] = values, spread * ulp(values, view.dtype) if spread.any() else spread
        return self._operands[view]

    def read(self, view: View) -> np.ndarray:
        return self.replaced[view] if view in self.replaced else self.operand(view)[0]

    def _scalar_type(self, value: Any) -> DType:
        types = (view.dtype for view in (*self.instruction.writes, *self.instruction.reads))
        return next(filter(self._errors.is_fine, types), _FP32) if isinstance(value, float | np.floating) else _INT64

    def scalar(self, operand: Register | Immediate | float) -> Any:
        if operand not in self._operands:
            value, error = self._memory.scalar(operand), 0.0
            is_float = isinstance(value, float | np.floating)
            if is_float and not _is_round(value) and abs(frexp(value)[0]) != 0.5:
                error = 0.49 * float(spacing(value, self._scalar_type(value)))  # it stands for a longer number
            if isinstance(operand, Register):
                spread = np.fmax(self._memory.scalar(_spread_of(operand)), 0)
                error = float(_hypot(error, spread * ulp(value, _FP32 if is_float else _INT64)))
            self._operands[operand] = value, error
        return self.replaced.get(operand, self._operands[operand][0])

    def write(self, view: View, values: Any, mode: str = "rint", saturate: bool | None = None) -> None:
        self._results.append(_Result(view, np.broadcast_to(values, view.shape), mode, saturate))

    def set_register(self, register: Register, value: Any) -> None:
        self._results.append(_Result(register, np.array([value])))

    def read_codes(self, view: View) -> np.ndarray:
        return self._errors.load(view, self._memory)

    def write_codes(self, view: View, codes: Any) -> None:
        self._errors.store(view, self._memory, codes if np.iscomplexobj(codes) else np.complex64(0))

    def copy(self, dst: View, src: View) -> None:
        self.write_codes(dst, self.read_codes(src))

    read_wide = read

    def write_side(self, view: View, codes: np.ndarray) -> None:
        pass


class _Terms(NamedTuple):
    """What the error of a sum depends on. `depth` is how many roundings a term goes through."""

    squares: np.ndarray
    inherited: np.ndarray
    relative: np.ndarray
    depth: float
    whole: bool

    def error(self, total: np.ndarray, dtype: DType, rounds: bool) -> np.ndarray:
        total = np.abs(total, dtype=np.float64)
        inherited = np.fmax(self.inherited, self.relative * total)  # an error that the terms share does not average out
        if not rounds:
            return inherited
        size = np.sqrt(self.depth * (self.squares + total**2))
        exact = self.whole & (np.maximum(np.sqrt(self.squares), total) * epsilon(dtype) < 2)
        return _hypot(inherited, np.where(exact, 0, 0.75 * _ROUNDING * (size * epsilon(dtype) + spacing(0, dtype))))


def _row_terms(reduce: Reduce, probe: _Probe) -> _Terms:
    rows, errors = (reduce.terms(each.astype(np.float64), 0) for each in probe.operand(reduce.src))
    inherited, depth = np.sqrt(np.square(errors).sum(1)), np.log2(rows.shape[1])
    return _Terms(np.square(rows).sum(1), inherited, _relative(rows, errors, 1), depth, _is_whole(rows))


def _product_terms(mmad: Mmad, probe: _Probe) -> _Terms:
    """The depth is that of adding one product after another, as a reference may."""

    def matrices() -> list[np.ndarray]:
        if mmad.scaled:
            return [scaled_values(probe, mmad.a), scaled_values(probe, mmad.b)]
        b = dense_values(probe, mmad.b) if mmad.sparse else probe.read(mmad.b)
        return [probe.read(mmad.a).astype(np.float64), b.astype(np.float64)]

    a, b = matrices()
    probe.replaced = {view: probe.operand(view)[1] for view in (mmad.a, mmad.b)}
    a_errors, b_errors = matrices()
    if mmad.a.dtype.name == "hf32":
        cut = _ROUNDING * 2.0**-probe.chip.cube.hf32_fraction_bits
        a_errors, b_errors = _hypot(a_errors, cut * a), _hypot(b_errors, cut * b)
    squares = np.square(a) @ np.square(b)
    inherited, relative, whole = np.zeros_like(squares), np.zeros_like(squares), _is_whole(a) and _is_whole(b)
    if a_errors.any() or b_errors.any():
        inherited = np.square(a_errors) @ np.square(b) + np.square(a) @ np.square(b_errors)
        relative = np.hypot.outer(_relative(a, a_errors, 1), _relative(b, b_errors, 0))
    for view in mmad.reads[2:]:  # the bias, or the sum so far
        start, errors = (each.astype(np.float64).reshape(-1, b.shape[1]) for each in probe.operand(view))
        squares, inherited, whole = squares + start**2, inherited + errors**2, whole and _is_whole(start)
    return _Terms(squares, np.sqrt(inherited), relative, len(b), whole)


def _hypot(a: Any, b: Any) -> np.ndarray:
    """Several times quicker than NumPy's, whose care for overflow float64 makes needless here."""
    return np.sqrt(np.square(a, dtype=np.float64) + np.square(b, dtype=np.float64))


def _relative(values: np.ndarray, errors: np.ndarray, axis: int) -> np.ndarray:
    return np.nan_to_num(errors.sum(axis) / np.abs(values).sum(axis), posinf=0)


def _is_whole(values: np.ndarray) -> bool:
    return bool((values == np.rint(values)).all())


def _is_round(values: Any) -> Any:
    """Whole numbers and halves, which people choose so that every step is exact."""
    return 2 * values == np.rint(2 * values)


def _spread_of(register: Register) -> Register:
    """Where a register's spread is kept, under a name that no program can use."""
    return Register(f"spread of {register.name}")
