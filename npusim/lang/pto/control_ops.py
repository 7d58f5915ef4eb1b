"""Loops, branches, calls, sections and scalar code."""

from typing import Any

from npusim.errors import error
from npusim.isa.views import View
from npusim.lang.pto import arithmetic
from npusim.lang.pto.interpreter import Interpreter
from npusim.lang.pto.module import Side
from npusim.lang.pto.syntax import Op, walk
from npusim.lang.pto.table import lowers
from npusim.lang.pto.values import Number, Pointer, Tile
from npusim.lang.scalar_ops import Scalar

_ON_REGISTERS = {
    **{f"{name}{kind}": name for name in ("add", "sub", "mul") for kind in "if"},
    "divf": "div",
    "negf": "neg",
    "floordivsi": "floordiv",
    "andi": "and",
    "ori": "or",
    "maxsi": "max",
    "minsi": "min",
    "maximumf": "max",
    "minimumf": "min",
    "sitofp": "float",
    "fptosi": "int",
}
_SAME_IN_A_REGISTER = ("index_cast", "extsi", "extf")


def _regions(op: Op, *counts: int) -> list[list[Op]]:
    if len(op.regions) not in counts:
        raise error("input", f"{op.name} needs {' or '.join(map(str, counts))} bodies in braces")
    return op.regions


@lowers("scf.yield", "scf.condition", "yield", "func.return")
def terminator(run: Interpreter, op: Op) -> list[Any]:
    return run.get(op.operands)


@lowers("scf.for", keywords=("to", "step", "iter_args"))
def counted_loop(run: Interpreter, op: Op) -> list[Any]:
    (body,) = _regions(op, 1)
    (start,) = run.integers(op, op.operands[1:], 1, "start")
    (stop,), (step,) = run.clause(op, "to", 1), run.clause(op, "step", 1)
    if step <= 0:
        raise error("bounds", f"the step of a loop must be positive, not {step}")
    pairs = op.clauses.get("iter_args", [])
    names, carried = [op.operands[0], *pairs[::2]], run.get(pairs[1::2])
    for counter in range(start, stop, step):
        run.bind(names, [counter, *carried])
        carried = run.region(body)
    return carried


@lowers("scf.while", keywords=("do",))
def open_loop(run: Interpreter, op: Op) -> list[Any]:
    test, body = _regions(op, 2)
    if not test or test[-1].name != "scf.condition":
        raise error("input", "the first body of scf.while must end with scf.condition")
    carried = run.get(op.operands[1::2])
    while True:
        run.bind(op.operands[::2], carried)
        passed = run.region(test)[1:]
        if not run.integers(test[-1], test[-1].operands[:1], 1, "condition")[0]:
            return passed
        before, carried = carried, run.region(body, passed)
        if _state(carried) == _state(before) and not any(each.name == "pto.set_validshape" for each in walk([op])):
            raise error("deadlock", "this loop never ends: nothing that its condition depends on changes", op.site)


def _state(values: list[Any]) -> list[Any]:
    """What control flow can see of some values."""
    return [(v.rows, v.columns) if isinstance(v, Tile) else None if isinstance(v, Scalar) else v for v in values]


@lowers("scf.if", keywords=("else",))
def branch(run: Interpreter, op: Op) -> list[Any]:
    (condition,) = run.integers(op, op.operands, 1, "condition")
    return run.region([*_regions(op, 1, 2), []][0 if condition else 1])


@lowers("scf.execute_region", "fusion_region")
def block(run: Interpreter, op: Op) -> list[Any]:
    return run.region(_regions(op, 1)[0])


@lowers("pto.section.cube", "pto.section.vector")
def section(run: Interpreter, op: Op) -> None:
    side: Side = "cube" if op.name.endswith("cube") else "vector"
    if run.runs(side):
        outer, run.side = run.side, side
        run.region(_regions(op, 1)[0])
        run.side = outer


@lowers("func.call")
def call(run: Interpreter, op: Op) -> list[Any]:
    function = run.setup.module.callee(op)
    if run.runs(function.side):
        return run.call(function, run.get(op.operands))
    return [None] * len(op.results)


@lowers("get_block_idx", "get_block_num", "get_subblock_idx", "get_subblock_num")
def identity(run: Interpreter, op: Op) -> int:
    return identity_value(run, op.name.removeprefix("pto.get_"))


def identity_value(run: Interpreter, name: str) -> int:
    subblocks = run.setup.subblocks if run.core.has_vector else 1
    known = {"block_idx": run.block, "block_num": run.setup.blocks, "subblock_idx": run.subblock}
    return known.get(name, subblocks)


def calculate(run: Interpreter, op: Op) -> Number:
    operands = run.get(op.operands)
    if not any(isinstance(operand, Scalar) for operand in operands):
        return arithmetic.evaluate(op, operands)
    name = op.name.partition(".")[2]
    if len(operands) != arithmetic.OPS[op.name][0] or not all(isinstance(operand, Number) for operand in operands):
        raise error("input", f"{op.name} takes {arithmetic.OPS[op.name][0]} scalar operands")
    if name in _SAME_IN_A_REGISTER:
        return operands[0]
    relation = "".join(op.words) if name in ("cmpi", "cmpf") else "u"
    operation = _ON_REGISTERS.get(name) if relation.startswith("u") else relation[-2:]
    if not operation:
        raise error("unsupported", f"{op.name} is not supported on a value that is computed within the launch")
    run.executed[op] += 1
    return run.core.compute(operation, *operands)


for _name, (_, _keywords) in arithmetic.OPS.items():
    lowers(_name, keywords=_keywords)(calculate)


@lowers("arith.select")
def select(run: Interpreter, op: Op, condition: Number, a: object, b: object) -> object:
    if isinstance(condition, Scalar) and isinstance(a, Number) and isinstance(b, Number):
        return run.core.compute("select", condition, a, b)
    return a if run.integers(op, op.operands[:1], 1, "condition")[0] else b


@lowers("load_scalar")
def load_scalar(run: Interpreter, op: Op, pointer: Pointer, index: int) -> Number:
    element = pointer.advanced(index).view((1,), (1,))
    loaded = run.core.load(element)
    if element.tensor in run.written or element.tensor.role != "input":
        return loaded
    return run.core.peek(element).item()


@lowers("store_scalar")
def store_scalar(run: Interpreter, op: Op, value: Number, pointer: Pointer, index: int) -> None:
    run.core.store(pointer.advanced(index).view((1,), (1,)), value)


@lowers("tgetval")
def get_element(run: Interpreter, op: Op, tile: Tile, index: int) -> Scalar:
    return run.core.load(_element(tile, index))


@lowers("tsetval")
def set_element(run: Interpreter, op: Op, tile: Tile, index: int, value: Number) -> None:
    run.core.store(_element(tile, index), value)


def _element(tile: Tile, index: int) -> View:
    """The index counts elements as they are stored."""
    whole = tile.whole
    return whole.tensor.window(whole.offset + index * whole.dtype.bits // 8, (1,), (1,), whole.dtype)
