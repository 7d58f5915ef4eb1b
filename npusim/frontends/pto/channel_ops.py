"""The pipes through which a cube core and its vector cores pass tiles: here, channels.

A channel is a ring of slots, in GM or in the consumer's own buffer, with two cross-core flags: one counts the slots
that are ready, and the other those that are free again.
"""

import re
from typing import Any

from npusim.dtypes import TYPES, DType
from npusim.errors import error
from npusim.frontends.pto.analysis import passes_through_gm
from npusim.frontends.pto.cube_ops import as_written
from npusim.frontends.pto.interpreter import Interpreter
from npusim.frontends.pto.syntax import Op
from npusim.frontends.pto.table import lowers
from npusim.frontends.pto.transfer_ops import drain_to_vector_cores
from npusim.frontends.pto.types import SPACES, Channel, Number, Pointer, Tile, TileType, Window, parse_type, result_type
from npusim.isa.instruction import lacking
from npusim.isa.views import View

_DIRECTIONS = {1: ("c2v",), 2: ("v2c",), 3: ("c2v", "v2c")}
_WHOLE, _BY_ROWS, _BY_COLUMNS = _SPLITS = (0, 1, 2)
"""How the two vector cores share an entry."""
_TO_VECTOR_CORES = ("single_mode_vec0", "dual_mode_split_m", "dual_mode_split_n")
_QUANTISED = {"f16": "fp16", "bf16": "bf16", "f32": "fp32", "b8": "int8", "8": "int8", "fp8": "fp8_e4m3"}
"""The type that a push out of L0C gives, by the end of the name of its conversion."""
_EPILOGUE = re.compile(
    r"layout=nz2nd,quant=(no_convert|(?:f32_|deq|req|q[fs]322)(f16|bf16|f32|b8|fp8|8)(?:_pre)?(_vec|_scalar)?),"
    r"relu=(no|normal)_relu"
)
_OTHER_PIPES = {
    "pto.tstore",
    "pto.tload",
    "pto.tgetval",
    "pto.tsetval",
    "pto.tpush_to_aic",
    "pto.mgather",
    "pto.mscatter",
}
"""Ops that may reach a tile in UB from another pipe than V."""


def _geometry(op: Op) -> tuple[tuple[str, ...], int, int]:
    """The directions, the slots of each, and the bytes of a slot."""
    directions = _DIRECTIONS.get(op.attributes.get("dir_mask", 0), ())
    slots, size = op.attributes.get("slot_num", 8 // max(1, len(directions))), op.attributes.get("slot_size", 0)
    if not directions or min(slots, size) < 1:
        raise error("input", f"{op.name} needs a dir_mask, and a positive slot_size and slot_num", op.site)
    return directions, slots, size


def ring_bytes(op: Op) -> int:
    """The GM that one cube core and its vector cores need for a pipe."""
    directions, slots, size = _geometry(op)
    return len(directions) * slots * size


@lowers("reserve_buffer", name=str, size=int, location=tuple(SPACES), auto=bool, base=int)
def reserve(run: Interpreter, op: Op) -> int:
    addr: int = op.attributes["base"] if "base" in op.attributes else run.setup.addresses[op]
    run.reserved[addr] = op.attributes["size"]
    return addr


@lowers("import_reserved_buffer", name=str, peer_func=str)
def import_reserved(run: Interpreter, op: Op) -> int:
    for reservation in run.setup.analysis.reservations:
        if reservation.attributes.get("name") == op.attributes.get("name"):
            return int(reservation.attributes.get("base", run.setup.addresses.get(reservation, 0)))
    return 0  # its consumer is not part of this launch


@lowers(
    "aic_initialize_pipe",
    "aiv_initialize_pipe",
    keywords=("gm_slot_buffer", "gm_slot_tensor", "c2v_consumer_buf", "v2c_consumer_buf"),
    id=int,
    dir_mask=tuple(_DIRECTIONS),
    slot_size=int,
    slot_num=int,
    local_slot_num=int,
    nosplit=bool,
    acc_push_epilogue=str,
)
def initialise(run: Interpreter, op: Op) -> None:
    if run.core.chip.coupled:
        raise error("unsupported", f"a pipe joins separate cube and vector cores, which {run.core.chip.name} lacks")
    chip, number = run.core.chip, op.attributes.get("id", 0)
    ring = entry = None
    if passes_through_gm(op):
        (ring,) = run.get(op.clauses.get("gm_slot_buffer") or op.clauses.get("gm_slot_tensor") or [0])[:1]
        if not isinstance(ring, Pointer | Window):
            raise error("input", f"the slots of {op.name} must be a pointer or a view of GM")
        entry, ring = (ring, ring.start) if isinstance(ring, Window) else (None, ring)
        # Unless the file moves the pointer for each block itself, the host is expected to.
        ring = ring._replace(offset=ring.offset or run.core.group * ring_bytes(op))
    elif not chip.path("l0c", "ub"):
        what = "path between a cube core and a vector core"
        raise lacking(
            chip, what, lambda other: not other.coupled and other.path("l0c", "ub"), "Give the pipe slots in GM."
        )
    peer = 0 if ring is None and number in run.setup.analysis.unsplit else None
    directions, slots, size = _geometry(op)
    declared = sorted(
        {(pipe.attributes.get("id", 0), way) for pipe in run.setup.analysis.pipes for way in _geometry(pipe)[0]}
    )
    for at, direction in enumerate(directions):
        key, keyword = (number, direction), f"{direction}_consumer_buf"
        landing = run.clause(op, keyword, 1)[0] if keyword in op.clauses else None
        room = op.attributes.get("local_slot_num") or run.reserved.get(landing or 0, slots * size) // size
        if ring is None and landing is None:
            raise error("input", f"{op.name} needs slots in GM, or a {keyword}")
        start = ring and ring._replace(offset=ring.offset + at * slots * size)
        flag = 2 * declared.index(key)
        run.channels[key] = Channel(start, slots, size, flag, landing, max(1, room) if ring else slots, entry, op, peer)


def close_channels(run: Interpreter) -> None:
    """A producer waits for its last slots to be freed, so that no flag outlives the block."""
    for channel in run.channels.values():
        run.core.builder.at(channel.declared_by.site)
        run.executed[channel.declared_by.site, channel.declared_by.name] += channel.produces
        for _ in range(min(channel.taken, channel.slots) * channel.produces):
            run.core.wait(channel.free, _store_pipe(run), peer=channel.peer)
    run.channels.clear()


def _channel(run: Interpreter, op: Op) -> Channel:
    direction = "c2v" if op.name.endswith(("to_aiv", "from_aic")) else "v2c"
    channel = run.channels.get((op.attributes.get("id", 0), direction))
    if channel is None:
        raise error(
            "input", f"{op.name} uses pipe {op.attributes.get('id', 0)}, which is not initialised for {direction}"
        )
    return channel


def _share(run: Interpreter, op: Op, channel: Channel, shape: tuple[int, ...], dtype: DType) -> Window:
    """This core's part of the next slot, which holds a row-major matrix."""
    split = op.attributes.get("split", _WHOLE) if run.core.has_vector else _WHOLE
    parts = 1 if split == _WHOLE else run.core.lanes
    assert channel.ring, "only slots in GM are windows"
    offset = channel.ring.offset + channel.taken % channel.slots * channel.slot_bytes
    window = Window.dense(Pointer(channel.ring.tensor, offset, dtype), shape)
    channel.taken += 1
    elements = shape[0] * window.strides[0]
    _require_room(channel, dtype.nbytes(elements) * parts)
    if split == _BY_COLUMNS:
        strides = (*(stride * parts for stride in window.strides[:-1]), 1)
        return Window(window.start.advanced(run.subblock * shape[-1]), shape, strides)
    return window._replace(start=window.start.advanced(run.subblock * elements * (split == _BY_ROWS)))


def _require_room(channel: Channel, nbytes: int) -> None:
    if nbytes > channel.slot_bytes:
        raise error("bounds", f"{nbytes:,} B do not fit a slot of {channel.slot_bytes:,} B")


def _landing_slot(channel: Channel) -> int:
    return (channel.landing or 0) + channel.taken % channel.landing_slots * channel.slot_bytes


def _store_pipe(run: Interpreter) -> str:
    return "fix" if run.core.has_cube else "mte3"


def _claim(run: Interpreter, channel: Channel) -> None:
    channel.produces = True
    if channel.taken >= channel.slots:
        run.core.wait(channel.free, _store_pipe(run), peer=channel.peer)


def _entry(run: Interpreter, op: Op, channel: Channel) -> Window:
    if channel.entry is None:
        raise error("input", f"{op.name} gives a view of GM only if its pipe has a gm_slot_tensor")
    stated = getattr(parse_type(op.types[-1]), "shape", ()) if op.types else ()
    shape = stated if stated and None not in stated else channel.entry.shape
    return _share(run, op, channel, shape, channel.entry.start.dtype)


@lowers("talloc_to_aiv", "talloc_to_aic", id=int, split=_SPLITS)
def allocate_entry(run: Interpreter, op: Op) -> Window:
    channel = _channel(run, op)
    _claim(run, channel)
    run.executed[op.site, op.name] += 1
    return _entry(run, op, channel)


@lowers("set_quant_scalar", "set_quant_vector", id=int)
def set_scale(run: Interpreter, op: Op, scale: Tile | Number) -> None:
    channel = run.channels.get((op.attributes.get("id", 0), "c2v"))
    if channel is None:
        raise error("input", f"{op.name} uses pipe {op.attributes.get('id', 0)}, which is not initialised for c2v")
    channel.scale = scale.valid[0] if isinstance(scale, Tile) else scale


def _epilogue(channel: Channel, src: View) -> tuple[DType, dict[str, Any]]:
    """The type that a push gives, and FixPipe's settings for it."""
    text = channel.declared_by.attributes.get("acc_push_epilogue")
    if text is None or src.space != "l0c":
        return src.dtype, {}
    if not (found := _EPILOGUE.fullmatch("".join(text.split()))):
        raise error("unsupported", f"npusim cannot push with the epilogue <{' '.join(text.split())}>")
    _, result, scaled, relu = found.groups()
    if scaled and channel.scale is None:
        raise error("input", "this push scales its tile, so set_quant_scalar or set_quant_vector must come first")
    scale = channel.scale[: src.shape[1]] if isinstance(channel.scale, View) else channel.scale
    return TYPES[_QUANTISED[result]] if result else src.dtype, {
        "relu": relu == "normal",
        "scale": scale if scaled else None,
    }


@lowers("tpush_to_aiv", "tpush_to_aic", id=int, split=_SPLITS)
def push(run: Interpreter, op: Op, entry: Tile | Window) -> None:
    channel = _channel(run, op)
    if _left_out(run, channel):
        return
    if isinstance(entry, Tile):
        _claim(run, channel)
        source = entry.valid
        as_written(run, op, source)
        dtype, conversion = _epilogue(channel, source)
        if channel.ring:
            slot = _share(run, op, channel, entry.whole.shape, dtype)
            run.core.copy(slot.start.view(source.shape, slot.strides), source, **conversion)
        else:
            _push_to_buffer(run, op, channel, entry, dtype, conversion)
    run.core.signal(channel.ready, _store_pipe(run), peer=channel.peer)


def _left_out(run: Interpreter, channel: Channel) -> bool:
    """Whether this is the second vector core, on a pipe that reaches only the first."""
    return channel.peer is not None and run.core.has_vector and run.subblock != channel.peer


def _push_to_buffer(
    run: Interpreter, op: Op, channel: Channel, tile: Tile, dtype: DType, conversion: dict[str, Any]
) -> None:
    """Straight into the other kind of core. A vector core's share is half of a cube core's tile."""
    split, down = op.attributes.get("split", _WHOLE), run.core.has_cube
    factors = (1 + (split == _BY_ROWS), 1 + (split == _BY_COLUMNS))
    rows, columns = (size // by if down else size * by for size, by in zip(tile.whole.shape, factors, strict=True))
    _require_room(channel, dtype.nbytes(rows * columns))
    space, layout = ("ub", "row") if down else ("l1", "nz")
    kind = TileType(space, dtype, (rows, columns), (rows, columns), layout, None, False, 1)
    slot = run.storage(op, kind, _landing_slot(channel))
    channel.taken += 1
    if down:
        drain_to_vector_cores(run, slot, tile.valid, _TO_VECTOR_CORES[split], **conversion)
        return
    row, column = (run.subblock * size * (by - 1) for size, by in zip(tile.valid.shape, factors, strict=True))
    run.core.copy(slot[row : row + tile.rows, column : column + tile.columns], tile.valid)


@lowers("tpop_from_aic", "tpop_from_aiv", id=int, split=_SPLITS)
def pop(run: Interpreter, op: Op, rows: int | None = None, columns: int | None = None) -> Tile | Window:
    channel = _channel(run, op)
    if channel.ring:
        run.core.wait(channel.ready, "mte2")
    elif _left_out(run, channel):
        raise error("deadlock", f"{op.name} would wait for ever: with split = 0, only the first vector core gets tiles")
    else:
        on_one_pipe = run.core.has_cube or run.setup.analysis.users.isdisjoint(_OTHER_PIPES)
        channel.read_on = "s" if not on_one_pipe else "mte1" if run.core.has_cube else "v"
        run.core.wait(channel.ready, channel.read_on, peer=channel.peer)
    if channel.landing is None or not isinstance(parse_type((op.types or ["index"])[-1]), TileType):
        return _entry(run, op, channel)
    kind = result_type(op, TileType)
    whole = run.storage(op, kind, _landing_slot(channel))
    rows, columns = (
        next(size for size in sizes if size is not None)
        for sizes in zip((rows, columns), kind.valid, kind.shape, strict=True)
    )
    tile = Tile(whole, rows, columns, kind.pad)
    if channel.ring:
        slot = _share(run, op, channel, kind.shape, whole.dtype)
        run.core.copy(tile.valid, slot.start.view(tile.valid.shape, slot.strides))
        run.core.signal(channel.free, "mte2")
    else:
        channel.taken += 1
    return tile


@lowers("tfree_from_aic", "tfree_from_aiv", id=int, split=_SPLITS)
def free(run: Interpreter, op: Op, entry: Window | None = None) -> None:
    """A slot in GM was freed when its tile had been loaded. Any other is in use until now."""
    channel = _channel(run, op)
    if channel.ring is None:
        if channel.read_on == "s":
            run.core.barrier("all")
        run.core.signal(channel.free, "mte1" if run.core.has_cube else "v", peer=channel.peer)
    elif entry is not None:
        run.core.signal(channel.free, "mte2")
