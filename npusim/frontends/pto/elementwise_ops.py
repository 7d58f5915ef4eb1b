"""Vector ops in which each result depends on the elements at its own place. dst's valid shape sets the extent."""

from typing import Any

from npusim.errors import error
from npusim.frontends.pto.interpreter import Interpreter
from npusim.frontends.pto.syntax import Op
from npusim.frontends.pto.table import lowers
from npusim.frontends.pto.types import Number, Tile
from npusim.isa.vector import RELATIONS
from npusim.isa.views import View

_BINARY = {f"t{name}": name for name in ("add", "sub", "mul", "div", "max", "min")} | {
    "tand": "bit_and",
    "tor": "bit_or",
    "tshl": "shift_left",
    "tshr": "shift_right",
}
_UNARY = {"tabs": "abs", "texp": "exp", "tlog": "ln", "tsqrt": "sqrt", "trelu": "relu", "tnot": "bit_not"}
_ROUND_MODES = ("NONE", "RINT", "ROUND", "FLOOR", "CEIL", "TRUNC", "ODD", "CAST_RINT")


def _line_up(dst: Tile, *sources: Tile | Number) -> list[Any]:
    """The operands of an instruction, turned so that it runs along contiguous lines."""
    operands = [operand.under(dst) if isinstance(operand, Tile) else operand for operand in (dst, *sources)]
    return [operand.T if dst.by_columns and isinstance(operand, View) else operand for operand in operands]


@lowers(*_BINARY)
def binary(run: Interpreter, op: Op, dst: Tile, a: Tile, b: Tile) -> None:
    getattr(run.core, _BINARY[op.name.removeprefix("pto.")])(*_line_up(dst, a, b))


@lowers(*(f"{name}s" for name in _BINARY if name != "tdiv"))
def with_scalar(run: Interpreter, op: Op, dst: Tile, a: Tile, b: Number) -> None:
    getattr(run.core, _BINARY[op.name.removeprefix("pto.")[:-1]])(*_line_up(dst, a, b))


@lowers("tdivs")
def divide_with_scalar(run: Interpreter, op: Op, dst: Tile, a: Tile | Number, b: Tile | Number) -> None:
    run.core.div(*_line_up(dst, a, b))


@lowers(*_UNARY)
def unary(run: Interpreter, op: Op, dst: Tile, src: Tile) -> None:
    getattr(run.core, _UNARY[op.name.removeprefix("pto.")])(*_line_up(dst, src))


@lowers("tneg")
def negate(run: Interpreter, op: Op, dst: Tile, src: Tile) -> None:
    run.core.mul(*_line_up(dst, src, -1))


@lowers("trecip")
def reciprocal(run: Interpreter, op: Op, dst: Tile, src: Tile) -> None:
    if dst.whole.address == src.whole.address:
        raise error("unsupported", "trecip cannot work in place on A2 and A3; give it another tile for the result")
    run.core.div(*_line_up(dst, 1, src))


@lowers("trsqrt")
def reciprocal_root(run: Interpreter, op: Op, dst: Tile, src: Tile, scratch: Tile | None = None) -> None:
    """A scratch tile asks for the accurate route."""
    result, source = _line_up(dst, src)
    if scratch is None:
        run.core.rsqrt(result, source)
        return
    run.core.sqrt(result, source)
    run.settle()
    run.core.div(result, 1, result)


@lowers("texpands")
def fill(run: Interpreter, op: Op, dst: Tile, value: Number) -> None:
    run.core.fill(*_line_up(dst, value))


@lowers("taddc", "tsubc")
def ternary(run: Interpreter, op: Op, dst: Tile, a: Tile, b: Tile, c: Tile) -> None:
    result, first, second, third = _line_up(dst, a, b, c)
    partial = run.scratch(result.shape, result.dtype) if third.address == result.address else result
    (run.core.add if op.name == "pto.taddc" else run.core.sub)(partial, first, second)
    run.settle()
    run.core.add(result, partial, third)


@lowers("taxpy")
def scale_and_add(run: Interpreter, op: Op, dst: Tile, src: Tile, factor: Number) -> None:
    result, source = _line_up(dst, src)
    if source.dtype is not result.dtype:
        widened = run.scratch(result.shape, result.dtype)
        run.core.cast(widened, source)
        run.settle()
        source = widened
    run.core.fma(result, source, factor)


@lowers("tlrelu", "tprelu")
def leaky_relu(
    run: Interpreter, op: Op, dst: Tile, src: Tile, slope: Tile | Number, scratch: Tile | None = None
) -> None:
    result, source, factor = _line_up(dst, src, slope)
    negative = run.scratch(result.shape, result.dtype, scratch)
    run.core.min(negative, source, 0)
    run.settle()
    run.core.mul(negative, negative, factor)
    run.settle()
    run.core.relu(result, source)
    run.settle()
    run.core.add(result, result, negative)


@lowers("tcvt", rmode=_ROUND_MODES, satmode=("ON", "OFF"))
def convert(run: Interpreter, op: Op, dst: Tile, src: Tile, scratch: Tile | None = None) -> None:
    mode = op.attributes.get("rmode", "RINT").replace("NONE", "RINT").removeprefix("CAST_").lower()
    result, source = _line_up(dst, src)
    run.core.cast(result, source, mode, op.attributes.get("satmode") == "ON")


def _bits(mask: Tile, data: Tile) -> View:
    """A mask packs one bit for each element into its rows."""
    return mask.whole.reinterpret("bit")[: data.rows, : data.columns]


@lowers("tcmp", "tcmps", cmpMode=tuple(RELATIONS))
def compare(run: Interpreter, op: Op, mask: Tile, a: Tile, b: Tile | Number) -> None:
    other = b.under(a) if isinstance(b, Tile) else b
    run.core.compare(_bits(mask, a), a.valid, other, op.attributes.get("cmpMode", "eq"))


@lowers("tsel")
def select(run: Interpreter, op: Op, dst: Tile, mask: Tile, a: Tile, b: Tile, scratch: Tile | None = None) -> None:
    run.core.select(dst.valid, _bits(mask, dst), a.under(dst), b.under(dst))


@lowers("tsels")
def select_scalar(run: Interpreter, op: Op, dst: Tile, mask: Tile, a: Tile, scratch: Tile, b: Number) -> None:
    run.core.select(dst.valid, _bits(mask, dst), a.under(dst), b)
