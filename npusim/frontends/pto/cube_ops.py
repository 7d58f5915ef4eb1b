"""Matrix products."""

from npusim.errors import error
from npusim.frontends.pto.interpreter import Interpreter
from npusim.frontends.pto.syntax import Op
from npusim.frontends.pto.table import lowers
from npusim.frontends.pto.values import Tile
from npusim.isa.views import View


@lowers("tmatmul")
def multiply(run: Interpreter, op: Op, dst: Tile, a: Tile, b: Tile) -> None:
    run.core.mmad(*_product_views(dst, a, b))


@lowers("pto.tmatmul.acc")
def accumulate(run: Interpreter, op: Op, dst: Tile, start: Tile, a: Tile, b: Tile) -> None:
    if (start.whole.space, start.whole.address) != (dst.whole.space, dst.whole.address):
        raise error("unsupported", f"the Cube accumulates in place, but {start.whole} and {dst.whole} lie apart")
    run.core.mmad(*_product_views(dst, a, b), accumulate=True)


@lowers("pto.tmatmul.bias")
def multiply_with_bias(run: Interpreter, op: Op, dst: Tile, a: Tile, b: Tile, bias: Tile) -> None:
    run.core.mmad(*_product_views(dst, a, b), bias=bias.part(0, 0, 1, b.columns))


def _product_views(dst: Tile, a: Tile, b: Tile) -> tuple[View, View, View]:
    """m and k come from a, and n from b, whatever the other valid sizes say."""
    return dst.part(0, 0, a.rows, b.columns), a.valid, b.part(0, 0, a.columns, b.columns)
