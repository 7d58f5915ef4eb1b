"""Matrix products. The Cube has no strides, so each of its matrices must be read as it was packed."""

from npusim.errors import error
from npusim.frontends.pto.interpreter import Interpreter
from npusim.frontends.pto.syntax import Op
from npusim.frontends.pto.table import lowers
from npusim.frontends.pto.types import CUBE_SPACES, MxScales, Tile, overlay
from npusim.isa.cube import MX_GROUP
from npusim.isa.layouts import ceil_div, round_up
from npusim.isa.views import View

PHASES = {"unspecified": 0, "partial": 2, "final": 3}
"""The unit flag of a product or of its store."""


def record_packing(run: Interpreter, view: View) -> None:
    if view.space in CUBE_SPACES and run.packed.get((view.space, view.address)) is not view:
        covered = range(view.address, view.address + view.pattern.span)
        run.packed = {key: old for key, old in run.packed.items() if key[0] != view.space or key[1] not in covered}
        run.packed[view.space, view.address] = view


def _lie_alike(read: View, written: View) -> bool:
    if "nd" in (read.layout, written.layout):
        return read.layout == written.layout
    axes = zip(read.shape, read.fractal, read.strides, written.strides, strict=True)
    return all(a == b for extent, side, a, b in axes if extent > side)


def as_written(run: Interpreter, op: Op, view: View) -> None:
    """Report a read of a matrix that was written with its fractals elsewhere."""
    written = run.packed.get((view.space, view.address))
    if written is None or written is view or not view.size or _lie_alike(view, written):
        return
    if "nd" in (view.layout, written.layout):
        fault = "tgemv needs one plain row of L1 moved to L0A, and tmatmul needs fractals"
        run.report("alignment", f"{op.name} cannot read {view} as it was loaded: {fault}")
    else:
        taken, left = (f"{each.dtype.nbytes(max(each.strides)):,}" for each in (view, written))
        fault = f"{op.name} takes the fractals of {view} as {taken} bytes apart, but they were written {left} apart"
        cause = "The Cube packs its matrices for the valid m, n and k, and other ops for a tile's whole shape"
        run.report("alignment", f"{fault}. {cause}. Give the tile compact=1, or no more room than it needs")


def load_scales(run: Interpreter, dst: MxScales, src: View) -> None:
    dst.waiting = src
    if dst.operand:
        _bring_scales(run, dst, dst.operand)


def _bring_scales(run: Interpreter, scales: MxScales, operand: Tile) -> None:
    scales.operand = operand
    if src := scales.waiting:
        shape, k_axis = list(operand.valid.shape), int(operand.whole.space == "l0a")
        shape[k_axis] = round_up(shape[k_axis], 2 * MX_GROUP)
        target = operand.part(0, 0, *shape)
        shape[k_axis] = ceil_div(shape[k_axis], MX_GROUP)
        run.core.barrier("mte1")  # the checks count the scales as a part of their operand
        run.core.load_scales(target, src[: shape[0], : shape[1]])
        scales.waiting = None


@lowers("tget_scale_addr")
def bind_scales(run: Interpreter, op: Op, scales: MxScales, operand: Tile) -> None:
    _bring_scales(run, scales, operand)


def _multiply(run: Interpreter, op: Op, dst: Tile, a: Tile, b: Tile, start: Tile | None, bias: Tile | None) -> None:
    """m and k come from a, and n from b, whatever the other valid sizes say."""
    one_row, scaled = "tgemv" in op.name, ".mx" in op.name
    m, k, n = (1, b.rows, b.columns) if one_row else (a.rows, a.columns, b.columns)
    if scaled:
        k = round_up(k, 2 * MX_GROUP)
    for tile, space in ((dst, "l0c"), (a, "l0a"), (b, "l0b")):
        if tile.whole.space != space:
            raise error("unsupported", f"this operand of {op.name} must be in {space.upper()}, not {tile.whole}")
    if start and (start.whole.space, start.whole.address) != (dst.whole.space, dst.whole.address):
        raise error("unsupported", f"the Cube accumulates in place, but {start.whole} and {dst.whole} lie apart")
    if not m * k * n:
        return
    if b.rows < a.columns and not one_row:
        sums = f"{op.name} sums over the {a.columns} valid columns of {a.whole}"
        run.report(
            "bounds", f"{sums}, but {b.whole} has only {b.rows} valid rows. The rest hold older values", "warning"
        )
    corners = dst.part(0, 0, m, n), a.part(0, 0, m, k), b.part(0, 0, k, n)
    total, left, right = (overlay(corner, corner.shape) for corner in corners)
    if one_row and not scaled:
        left = overlay(left, left.shape, layout="row")
    as_written(run, op, left)
    as_written(run, op, right)
    if start:
        as_written(run, op, total)
    if dst.whole is not dst.whole.tensor.view and not _lie_alike(total, corners[0]):
        run.report("alignment", f"{op.name} packs its result for {m} rows, so it cannot fill a part of {dst.whole}")
    run.core.mmad(
        total,
        left,
        right,
        start is not None,
        bias=bias.part(0, 0, 1, n) if bias else None,
        unit_flag=PHASES[op.attributes.get("accPhase", "unspecified")],
        scaled=scaled,
    )
    record_packing(run, total)


def _products(*forms: str) -> list[str]:
    return [f"pto.{name}{form}" for name in ("tmatmul", "tgemv") for form in forms]


@lowers(*_products("", ".bias"), accPhase=tuple(PHASES))
def multiply(run: Interpreter, op: Op, dst: Tile, a: Tile, b: Tile, bias: Tile | None = None) -> None:
    _require_bias(op, bias)
    _multiply(run, op, dst, a, b, None, bias)


@lowers(*_products(".acc"), accPhase=tuple(PHASES))
def accumulate(run: Interpreter, op: Op, dst: Tile, start: Tile, a: Tile, b: Tile) -> None:
    _multiply(run, op, dst, a, b, start, None)


@lowers("pto.tmatmul.mx", "pto.tmatmul.mx.bias", accPhase=tuple(PHASES))
def multiply_scaled(
    run: Interpreter, op: Op, dst: Tile, a: Tile, of_a: MxScales, b: Tile, of_b: MxScales, bias: Tile | None = None
) -> None:
    _require_bias(op, bias)
    _bring_scales(run, of_a, a)
    _bring_scales(run, of_b, b)
    _multiply(run, op, dst, a, b, None, bias)


@lowers("pto.tmatmul.mx.acc", accPhase=tuple(PHASES))
def accumulate_scaled(
    run: Interpreter, op: Op, dst: Tile, start: Tile, a: Tile, of_a: MxScales, b: Tile, of_b: MxScales
) -> None:
    _bring_scales(run, of_a, a)
    _bring_scales(run, of_b, b)
    _multiply(run, op, dst, a, b, start, None)


def _require_bias(op: Op, bias: Tile | None) -> None:
    if (bias is None) == op.name.endswith(".bias"):
        raise error("input", f"{op.name} takes {'a' if bias is None else 'no'} bias after its two matrices")
