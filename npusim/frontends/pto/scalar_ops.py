"""Ops on single values: who a block is, arithmetic, and loads and stores of one element."""

from npusim.errors import error
from npusim.frontends.pto import arithmetic
from npusim.frontends.pto.interpreter import Interpreter
from npusim.frontends.pto.syntax import Op
from npusim.frontends.pto.table import lowers
from npusim.frontends.pto.types import Array, ArrayType, Number, Pointer, ScalarType, Tile, Window, result_type
from npusim.isa.views import View
from npusim.lang.scalars import Scalar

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
"""What registers can do. Any other op needs its operands' values while the kernel is traced."""
_RELATIONS = {"eq": "eq", "oeq": "eq", "ne": "ne", "une": "ne"} | {
    sign + name: name for sign in "so" for name in ("lt", "le", "gt", "ge")
}
_NARROW = {"i8": "int8", "i16": "int16", "i32": "int32", "f16": "fp16", "bf16": "bf16"}
_HELD = (*_NARROW, "index", "i64", "f32")
_RESIZES = ("index_cast", "extsi", "trunci", "extf")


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
    source, kind = op.types[0] if op.types else "", result_type(op, ScalarType).name
    resizes = name in _RESIZES and source in _HELD
    if resizes and arithmetic.width(kind) >= arithmetic.width(source):
        return operands[0]
    compares = name in ("cmpi", "cmpf")
    operation = "int" if resizes else _RELATIONS.get("".join(op.words)) if compares else _ON_REGISTERS.get(name)
    if not operation or not (kind in _HELD or compares or name in ("andi", "ori")):
        return arithmetic.evaluate(op, list(map(run.known, operands)))
    run.executed[op.site, op.name] += 1
    return run.core.compute(operation, *operands, dtype=None if compares else _NARROW.get(kind))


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


@lowers("declare_local_array", "declare_eventid_array")
def declare_array(run: Interpreter, op: Op) -> Array:
    return Array(tuple(extent or 0 for extent in result_type(op, ArrayType).shape), {})


@lowers("local_array_get", "local_array_set", "eventid_array_get", "eventid_array_set")
def access_array(run: Interpreter, op: Op) -> Number | None:
    array, stores = next(iter(run.get(op.operands)), None), op.name.endswith("set")
    if not isinstance(array, Array):
        raise error("input", f"{op.name} needs an array")
    at = tuple(run.integers(op, op.operands[1 : len(op.operands) - stores], len(array.shape), "indices"))
    if not all(0 <= index < extent for index, extent in zip(at, array.shape, strict=True)):
        raise error("bounds", f"{list(at)} is out of bounds for an array of shape {list(array.shape)}")
    if stores:
        (array.values[at],) = run.get(op.operands[-1:])
        return None
    if at not in array.values:
        run.report("uninitialised", f"nothing has written element {list(at)} of {op.operands[0]}")
    return array.values.get(at, 0)


@lowers("pto.cmo.cacheinvalid", keywords=("single_cache_line",), all=("gm",))
def clean_cache(run: Interpreter, op: Op, line: Pointer | Window | None = None) -> None:
    start = line.start if isinstance(line, Window) else line
    run.core.clean_cache(start and start.view((1,), (1,)))


@lowers("tprint", printFormat=str)
def print_tile(run: Interpreter, op: Op, tile: Tile, spare: Window | None = None) -> None:
    if run.core.has_vector if tile.whole.space == "ub" else run.core.has_cube:
        run.core.print(tile.valid)


def _element(tile: Tile, index: int) -> View:
    """The index counts elements as they are stored."""
    whole = tile.whole
    return whole.tensor.window(whole.offset + index * whole.dtype.bits // 8, (1,), (1,), whole.dtype)
