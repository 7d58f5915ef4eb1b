"""Vector ops in which each result depends on the elements at its own place. dst's valid shape sets the extent."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from npusim.dtypes import TYPES
from npusim.errors import error
from npusim.frontends.pto.interpreter import Interpreter
from npusim.frontends.pto.syntax import Op
from npusim.frontends.pto.table import lowers
from npusim.frontends.pto.transfer_ops import byte_pair, fill
from npusim.frontends.pto.types import Number, Tile, share_bytes
from npusim.isa.vector import RELATIONS
from npusim.isa.views import View

PRECISIONS = ("default", "high_precision")
"""npusim computes both forms of a function as well as NumPy does."""

_TRUNCATED = "t = div a b; t = trunc t; t = mul t b; d = sub a t"
_BINARY = {f"t{name}": f"d = {name} a b" for name in ("add", "sub", "mul", "div", "max", "min")} | {
    "tand": "d = bit_and a b",
    "tor": "d = bit_or a b",
    "txor": "t = bit_or a b; u = bit_and a b; u = bit_not u; d = bit_and t u",
    "tshl": "d = shift_left a b",
    "tshr": "d = shift_right a b",
    "tfmod": _TRUNCATED,
    # A remainder takes the sign of the divisor, even where the rounded quotient was one too large.
    "trem": "t = div a b; t = floor t; t = mul t b; t = sub a t; u = max t -1; u = min u 1; u = mul u b; m = lt u 0; "
    "u = add t b; d = select m u t",
    # The logarithm makes NaN of a negative base unless the exponent is whole. An odd one keeps the sign.
    "tpow": "v = copy b; u = trunc v; m = eq u v; t = abs a; t = select m t a; t = ln t; t = mul t v; t = exp t; "
    "u = mul v 0.5; w = trunc u; m = eq u w; w = mul t -1; w = select m t w; m = lt a 0; t = select m w t; "
    "m = ne v 0; d = select m t 1",
}
_FORMULAS = {
    **_BINARY,
    **{f"{name}s": formula for name, formula in _BINARY.items()},
    **{f"t{name}": f"d = {name} a" for name in ("abs", "exp", "sqrt", "relu", "rsqrt")},
    "tlog": "d = ln a",
    "tnot": "d = bit_not a",
    "tneg": "d = mul a -1",
    "trecip": "d = div 1 a",
    "taddrelu": "t = add a b; d = max t 0",
    "tlrelu": "d = leaky_relu a b",
    "tprelu": "u = min a 0; u = mul u b; t = relu a; d = add t u",
    **{f"t{name}{form}": f"t = {name} a b; d = add t c" for name in ("add", "sub") for form in ("c", "sc")},
}
"""The steps of each op, as calls of the kernel language: d is the result, a to c the sources, and m a mask."""
_ACCURATE_RSQRT = "t = sqrt a; d = div 1 t"
_ROUNDINGS = ("floor", "trunc")
_ROUND_MODES = ("NONE", "RINT", "ROUND", "FLOOR", "CEIL", "TRUNC", "ODD", "CAST_RINT")
_MAY_WRAP = {
    ("fp16", "int8"),
    ("fp16", "uint8"),
    ("fp16", "int16"),
    ("fp32", "int16"),
    ("int32", "int16"),
    ("int64", "int32"),
}
"""The only casts to integers in which the a2a3 library obeys `satmode` when it has no scratch tile."""
_THROUGH_INT32 = (("fp32", "int16"), ("fp16", "int16"), ("fp16", "int8"))
"""The casts that it makes in its scratch tile, unless they saturate."""


class _Step(NamedTuple):
    target: str
    call: str
    sources: tuple[str | float, ...]


@cache
def _steps(formula: str) -> list[_Step]:
    found = (step.split() for step in formula.split(";"))
    return [
        _Step(target, call, tuple(s if s.isalpha() else float(s) for s in rest)) for target, _, call, *rest in found
    ]


def evaluate(run: Interpreter, formula: str, dst: View, sources: Sequence[View | Number], scratch: Tile | None) -> None:
    """Run a formula, piece by piece if its temporaries would not fit UB."""
    steps, dtype = _steps(formula), dst.dtype
    whole_quotients = not dtype.is_float and run.on_registers
    if whole_quotients:
        steps = [step for step in steps if step.call not in _ROUNDINGS]
    elif dtype.name != "fp32" and any(step.call in _ROUNDINGS for step in steps):  # only fp32 rounds in its own type
        dtype = TYPES["fp32"]
        wide = {name: name.upper() for name, source in zip("abc", sources, strict=False) if isinstance(source, View)}
        widening = [_Step(target, "cast", (name,)) for name, target in wide.items()]
        renamed = [_Step(t.replace("d", "t"), call, tuple(wide.get(str(s), s) for s in of)) for t, call, of in steps]
        steps = [*widening, *renamed, _Step("d", "cast", ("t",))]
    spare = {step.target for step in steps} - {"d"}
    if spare and dtype is dst.dtype and not any(isinstance(each, View) and share_bytes(dst, each) for each in sources):
        spare.discard("t")  # the result's own bytes will do
    for piece in run.pieces(dst.shape, len(spare) * dtype.bits // 8):
        values: dict[str, Any] = dict(zip("dabc", (_cut(each, piece) for each in (dst, *sources)), strict=False))
        values["t"], shape = values["d"], values["d"].shape
        values |= {name: run.scratch(shape, TYPES["bit"] if name == "m" else dtype, scratch) for name in sorted(spare)}
        for number, (target, call, names) in enumerate(steps):
            if number:
                run.settle()
            _call(run, call, values[target], [values[name] if isinstance(name, str) else name for name in names])


def _cut(operand: View | Number, piece: tuple[slice, ...]) -> View | Number:
    return operand[piece] if isinstance(operand, View) else operand


def _call(run: Interpreter, name: str, dst: View, sources: list[Any]) -> None:
    if name in _ROUNDINGS:
        run.core.cast(dst, sources[0], name)
    elif name in RELATIONS:
        run.core.compare(dst, sources[0], sources[1], name)
    else:
        getattr(run.core, "fill" if name == "copy" and not isinstance(sources[0], View) else name)(dst, *sources)


def _line_up(dst: Tile, *sources: Tile | Number) -> list[Any]:
    """The operands of an instruction, turned so that it runs along contiguous lines."""
    operands = [operand.under(dst) if isinstance(operand, Tile) else operand for operand in (dst, *sources)]
    return [operand.T if dst.by_columns and isinstance(operand, View) else operand for operand in operands]


def _elementwise(run: Interpreter, op: Op, dst: Tile, *operands: Tile | Number, scratch: Tile | None = None) -> None:
    name, (result, *sources) = op.name.removeprefix("pto."), _line_up(dst, *operands)
    formula, dtype = _FORMULAS[name], result.dtype
    if not dtype.is_float and name in ("tdivs", "trecip"):
        _scalar_loop(run, "truncdiv", result, [1] * (name == "trecip") + sources)
        return
    if name in ("tshl", "tshr") and not run.on_registers:
        _scalar_loop(run, name[1:], result, sources)
        return
    if name.startswith("tpow") and not dtype.is_float:
        raise error("unsupported", f"npusim has {op.name} only for floats, not for {dst.whole}")
    if name == "trsqrt" and (scratch or run.on_registers):
        formula = _ACCURATE_RSQRT
        run.spoil(scratch)
    elif name.startswith("trem") and dtype.name.startswith("u"):
        formula = _TRUNCATED
    elif (
        name == "tdivs"
        and not run.on_registers
        and sources[0].__class__ is View
        and sources[0].address == result.address
    ):
        formula, sources[1] = "d = mul a b", _reciprocal(run, sources[1])
    elif "bit_" in formula and dtype.bits == 8 and not run.on_registers:  # it has only words, so bytes go in pairs
        result, *sources = (
            each.reinterpret("uint16") if isinstance(each, View) else byte_pair(each) for each in (result, *sources)
        )
    evaluate(run, formula, result, sources, scratch)


def _reciprocal(run: Interpreter, value: Number) -> Number:
    if not isinstance(value, int | float):
        return run.core.compute("div", 1, value)
    with np.errstate(all="ignore"):
        return float(1 / np.float32(value))


def _scalar_loop(run: Interpreter, operation: str, dst: View, sources: list[Any]) -> None:
    run.order("v", "s")
    for at in np.ndindex(*dst.shape):
        operands = [run.core.load(each[at]) if isinstance(each, View) else each for each in sources]
        run.core.store(dst[at], run.core.compute(operation, *operands))
    run.order("s", "v")


@lowers("tabs", "texp", "tlog", "tsqrt", "trelu", "tnot", "tneg", "trecip", "trsqrt", precisionType=PRECISIONS)
def unary(run: Interpreter, op: Op, dst: Tile, src: Tile, scratch: Tile | None = None) -> None:
    _elementwise(run, op, dst, src, scratch=scratch)


@lowers(*_BINARY, "taddrelu", "tprelu", precisionType=PRECISIONS)
def binary(run: Interpreter, op: Op, dst: Tile, a: Tile, b: Tile, scratch: Tile | None = None) -> None:
    _elementwise(run, op, dst, a, b, scratch=scratch)


@lowers(*(f"{name}s" for name in _BINARY if name != "tdiv"), "tlrelu", precisionType=PRECISIONS)
def with_scalar(run: Interpreter, op: Op, dst: Tile, a: Tile, b: Number, scratch: Tile | None = None) -> None:
    if op.name in ("pto.tshls", "pto.tshrs") and isinstance(b, int | float) and b < 0:
        raise error("unsupported", f"{op.name} cannot shift by the negative count {b}")
    _elementwise(run, op, dst, a, b, scratch=scratch)


@lowers("tdivs", precisionType=PRECISIONS)
def divide_with_scalar(run: Interpreter, op: Op, dst: Tile, a: Tile | Number, b: Tile | Number) -> None:
    if isinstance(a, Tile) == isinstance(b, Tile):
        raise error("input", f"{op.name} takes a tile and a number, in either order")
    _elementwise(run, op, dst, a, b)


@lowers("taddc", "tsubc", "taddsc", "tsubsc")
def ternary(run: Interpreter, op: Op, dst: Tile, a: Tile, b: Tile | Number, c: Tile) -> None:
    _elementwise(run, op, dst, a, b, c)


@lowers("texpands")
def expand_scalar(run: Interpreter, op: Op, dst: Tile, value: Number) -> None:
    if dst.whole.space == "l1":
        run.core.fill(dst.whole, value)
    else:
        fill(run, *_line_up(dst, value))


@lowers("taxpy")
def scale_and_add(run: Interpreter, op: Op, dst: Tile, src: Tile, factor: Number) -> None:
    run.core.fma(*_line_up(dst, src, factor))


@lowers("tcvt", rmode=_ROUND_MODES, satmode=("ON", "OFF"))
def convert(run: Interpreter, op: Op, dst: Tile, src: Tile, scratch: Tile | None = None) -> None:
    mode = op.attributes.get("rmode", "RINT").replace("NONE", "RINT").removeprefix("CAST_").lower()
    result, source = _line_up(dst, src)
    obeys = run.on_registers or scratch or result.dtype.is_float or (source.dtype.name, result.dtype.name) in _MAY_WRAP
    widens = not (source.dtype.is_float or result.dtype.is_float) and source.dtype.bits < result.dtype.bits
    run.core.cast(result, source, mode, op.attributes.get("satmode") == "ON" or widens or not obeys)
    if op.attributes.get("satmode") != "ON" and (source.dtype.name, result.dtype.name) in _THROUGH_INT32:
        run.spoil(scratch, after=dst)


def _bits(mask: Tile, data: Tile) -> View:
    """A mask packs one bit for each element into its rows."""
    return mask.whole.reinterpret("bit")[: data.rows, : data.columns]


@lowers("tcmp", "tcmps", cmpMode=tuple(RELATIONS))
def compare(run: Interpreter, op: Op, mask: Tile, a: Tile, b: Tile | Number) -> None:
    bits, relation = _bits(mask, a), op.attributes.get("cmpMode", "eq")
    only_equality = a.whole.dtype.name == "int32" and not run.on_registers
    if only_equality and relation not in ("eq", "ne"):
        silently = f"so {op.name} takes '{relation}' as 'eq'. Convert the tile to a float first"
        run.report("unsupported", f"{run.core.chip.name} compares int32 only for equality, {silently}")
    run.core.compare(bits, a.valid, b.under(a) if isinstance(b, Tile) else b, "eq" if only_equality else relation)
    if only_equality and relation == "ne":
        run.settle()
        run.core.bit_not(bits, bits)


@lowers("tsel")
def select(run: Interpreter, op: Op, dst: Tile, mask: Tile, a: Tile, b: Tile, scratch: Tile | None = None) -> None:
    run.spoil(scratch)
    run.core.select(dst.valid, _bits(mask, dst), a.under(dst), b.under(dst))


@lowers("tsels")
def select_scalar(
    run: Interpreter, op: Op, dst: Tile, mask: Tile, a: Tile, spare_or_b: Tile | Number, b: Number | None = None
) -> None:
    other = spare_or_b if b is None else b
    if isinstance(other, Tile):
        raise error("input", f"{op.name} needs a number to choose where the mask is clear")
    run.spoil(spare_or_b if isinstance(spare_or_b, Tile) else None)
    run.core.select(dst.valid, _bits(mask, dst), a.under(dst), other)
