"""What the PTO library asks of the tiles of each vector op, in its forms `a2a3` and `a5`.

The facts are from the ISA manual's "Constraints" and the library's assertions. Where those differ, the code counts.
"""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from npusim.dtypes import TYPES
from npusim.errors import error
from npusim.frontends.pto.syntax import Op
from npusim.frontends.pto.types import Tile, share_bytes
from npusim.hardware.model import Hardware
from npusim.isa.views import View


class Overlap(Enum):
    """How an op's result may share bytes with a source."""

    NONE = "it writes its result before it has read all of its sources"
    TRAILING = "a result may only lie on a source or trail it, with rows and elements that are no wider"
    ANY = "it goes through scratch space"


NONE, TRAILING, ANY = Overlap

_FLOAT = ("fp32", "fp16")
_SIGNED = (*_FLOAT, "int32", "int16")
_WORDS = ("int32", "int16", "uint32", "uint16")
_WHOLE = (*_WORDS, "int8", "uint8")
_WIDE = (*_FLOAT, "bf16", *_WORDS)
_PLAIN = (*_FLOAT, "bf16", *_WHOLE)
_ALL = tuple(TYPES)


class Constraint(NamedTuple):
    """Each pair is for `a2a3` and then `a5`. `typed` and `by_rows` count the op's tiles, from its result."""

    types: tuple[tuple[str, ...], tuple[str, ...]]
    overlap: tuple[Overlap, Overlap] = (NONE, NONE)
    by_rows: Sequence[int] = ()
    """The tiles that must be row-major."""
    typed: int = 0
    """The tile whose type is listed."""
    scratch_apart: bool = False


_IN_PLACE, _ON_REGISTERS, _EVERY = (TRAILING, TRAILING), (NONE, TRAILING), range(6)
_TABLE = {
    "tadd tsub tmax tmin taddrelu": Constraint((_SIGNED, (*_PLAIN, "int64")), _IN_PLACE, _EVERY),
    "tadds tsubs tmaxs tmins": Constraint((_SIGNED, (*_PLAIN, "int64")), _IN_PLACE),
    "taddc tsubc taddsc tsubsc tneg": Constraint((_SIGNED, _PLAIN), _IN_PLACE),
    "tmul": Constraint((_SIGNED, (*_WIDE, "int64")), _IN_PLACE, _EVERY),
    "tmuls": Constraint((_SIGNED, (*_WIDE, "int64")), _IN_PLACE),
    "tdiv": Constraint((_FLOAT, (*_FLOAT, *_WORDS, "int64")), _IN_PLACE, _EVERY),
    "tdivs": Constraint((_SIGNED, (*_FLOAT, *_WORDS, "int64")), _IN_PLACE),
    "trecip": Constraint((_SIGNED, (*_FLOAT, *_WORDS, "int64")), _ON_REGISTERS),
    "trem trems": Constraint((("fp32", "int32"), (*_FLOAT, *_WORDS, "int64")), _ON_REGISTERS, _EVERY),
    "tfmod tfmods": Constraint((("fp32",), (*_FLOAT, *_WORDS)), _ON_REGISTERS, _EVERY),
    "tpow tpows": Constraint((("fp32", *_WHOLE), _PLAIN), _ON_REGISTERS, _EVERY),
    "tand tor tnot": Constraint((_WHOLE, _WHOLE), _IN_PLACE, _EVERY),
    "tands tors": Constraint((_WHOLE, _WHOLE), _ON_REGISTERS),
    "txor txors": Constraint((_WHOLE, _WHOLE), _ON_REGISTERS, _EVERY, scratch_apart=True),
    "tshl tshr": Constraint((_WHOLE, (*_WHOLE, "int64")), _IN_PLACE, _EVERY),
    "tshls tshrs": Constraint((_WORDS, (*_WHOLE, "int64")), _IN_PLACE),
    "tabs": Constraint((_FLOAT, (*_SIGNED, "int8")), _IN_PLACE, _EVERY),
    "texp tlog tsqrt trsqrt": Constraint((_FLOAT, _FLOAT), _IN_PLACE, _EVERY),
    "trelu": Constraint(((*_FLOAT, "int32"), (*_FLOAT, "int32")), _IN_PLACE, _EVERY),
    "tlrelu taxpy": Constraint((_FLOAT, _FLOAT), _IN_PLACE),
    "tprelu": Constraint((_FLOAT, _FLOAT), _ON_REGISTERS, _EVERY, scratch_apart=True),
    "texpands ttri": Constraint((_PLAIN, (*_PLAIN, "int64"))),
    "tci": Constraint((_WIDE, _WORDS)),
    "tcvt tquant tmov tfillpad tfillpad_inplace tfillpad_expand": Constraint((_ALL, _ALL), _IN_PLACE),
    "tdequant": Constraint((("int8", "int16"), ("int8", "int16")), by_rows=(0, 1), typed=1),
    "tcmp tcmps": Constraint(((*_SIGNED, "uint16"), (*_PLAIN, "int64")), _IN_PLACE, typed=1),
    "tsel tsels": Constraint((_WIDE, _ALL), _IN_PLACE, _EVERY),
    "tpartadd tpartmul tpartmax tpartmin": Constraint((_SIGNED, (*_PLAIN, "int64")), _IN_PLACE),
    "tpartargmax tpartargmin": Constraint((_FLOAT, _WIDE), _IN_PLACE),
    "trowsum trowprod": Constraint((_SIGNED, (*_SIGNED, "int64")), _IN_PLACE, (1,)),
    "trowmax trowmin": Constraint((_SIGNED, (*_SIGNED, "int8", "uint8", "int64")), _IN_PLACE, (1,)),
    "tcolsum tcolprod tcolmax tcolmin": Constraint((_SIGNED, (*_PLAIN, "int64")), _IN_PLACE, _EVERY),
    "trowargmax trowargmin": Constraint(((*_FLOAT, *_WORDS), _WIDE), by_rows=(1,), typed=1),
    "tcolargmax tcolargmin": Constraint(((*_FLOAT, "uint16", "uint32"), _PLAIN), by_rows=(0,), typed=1),
    "trowexpand tcolexpand": Constraint((_PLAIN, _ALL), by_rows=(0,)),
    "tconcat tconcatidx": Constraint((_PLAIN, _PLAIN), _IN_PLACE),
    "ttrans": Constraint((_ALL, _ALL), (ANY, NONE), (1,)),
    "tgather": Constraint((_WIDE, _ALL), _IN_PLACE),
    "tgatherb tscatter": Constraint((_PLAIN, _ALL)),
    "tsort32 tmrgsort": Constraint((_FLOAT, _FLOAT), by_rows=_EVERY),
    **{
        " ".join(f"t{axis}expand{name}" for axis in ("row", "col") for name in names.split()): Constraint(
            types, _IN_PLACE, (0,)
        )
        for names, types in {
            "add sub mul max min": (_SIGNED, _PLAIN),
            "div": (_FLOAT, _PLAIN),
            "expdif": (_FLOAT, _FLOAT),
        }.items()
    },
}
CONSTRAINTS = {f"pto.{name}": constraint for names, constraint in _TABLE.items() for name in names.split()}


def _form(chip: Hardware) -> int:
    return int(chip.pto_library == "a5")


def require_types(op: Op, operands: Sequence[object], chip: Hardware) -> None:
    tiles, constraint = [each for each in operands if isinstance(each, Tile)], CONSTRAINTS.get(op.name)
    if constraint and (tile := tiles[constraint.typed].whole).dtype.name not in (
        types := constraint.types[_form(chip)]
    ):
        raise error("unsupported", f"on {chip.name}, {op.name} takes {', '.join(types)}, but not {tile}")


def layout_fault(op: Op, tiles: Sequence[Tile]) -> str | None:
    for at, tile in enumerate(tiles):
        if (
            op.name in CONSTRAINTS
            and at in CONSTRAINTS[op.name].by_rows
            and (tile.by_columns or tile.whole.layout != "nd")
        ):
            return f"the library compiles {op.name} only for row-major tiles, unlike {tile.whole}. Reshape it first"
    return None


def overlap_fault(op: Op, operands: Sequence[object], scratch: Tile | None, chip: Hardware) -> str | None:
    """What is wrong with the bytes that an op's result shares with its sources, or that any shares with its scratch."""
    dst, *sources = (each for each in operands if isinstance(each, Tile))
    constraint = CONSTRAINTS.get(op.name)
    if not constraint:
        return None
    for source in sources:
        allowed = _allowed(op, operands, source, chip)
        if share_bytes(dst.valid, source.valid) and not (
            allowed is ANY or (allowed is TRAILING and _trails(dst, source))
        ):
            shared = f"the result {dst.whole} shares bytes with the source {source.whole}"
            return (
                f"{shared}, which {op.name} does not allow on {chip.name}: {allowed.value}. Give it a tile of its own"
            )
    for tile in (dst, *sources) if scratch and constraint.scratch_apart and not _form(chip) else ():
        if scratch and share_bytes(scratch.valid, tile.valid):
            return f"{op.name} overwrites its scratch {scratch.whole}, which shares bytes with {tile.whole}"
    return None


def _allowed(op: Op, operands: Sequence[object], source: Tile, chip: Hardware) -> Overlap:
    """The table's entry, but for the forms of an op that work in another way."""
    name, form = op.name.removeprefix("pto."), _form(chip)
    if name == "tdivs" and source is not operands[1] and source.whole.dtype.is_float:
        return _ON_REGISTERS[form]
    if name == "tgather" and "maskPattern" not in op.attributes:
        return NONE
    if name == "tmrgsort" and isinstance(operands[2], Tile):
        return ANY
    if name.startswith("trowexpand") and name != "trowexpand" and source.by_columns and not form:
        return ANY
    return CONSTRAINTS[op.name].overlap[form]


def _trails(dst: Tile, source: Tile) -> bool:
    """Whether no element of the result lies further on than the one that it is made from."""
    result, read = dst.valid, source.valid
    narrower = result.dtype.bits <= read.dtype.bits and result.layout == read.layout
    return narrower and result.address <= read.address and _pitch(result) <= _pitch(read)


def _pitch(view: View) -> int:
    return view.strides[0] * view.dtype.bits if len(view) > 1 else 0
