"""The pipes through which a cube core and its vector cores pass tiles: here, channels.

A channel is a ring of slots in GM with two cross-core flags: one counts the slots that are ready, and the other
those that are free again.
"""

from dataclasses import dataclass

from npusim.errors import error
from npusim.frontends.pto.interpreter import Interpreter
from npusim.frontends.pto.syntax import Op
from npusim.frontends.pto.table import lowers
from npusim.frontends.pto.types import SPACES, Pointer, Tile, TileType, Window, parse_type, result_type
from npusim.isa.views import View

_DIRECTIONS = {1: ("c2v",), 2: ("v2c",), 3: ("c2v", "v2c")}
_WHOLE, _BY_ROWS, _BY_COLUMNS = _SPLITS = (0, 1, 2)
"""How the two vector cores share an entry."""


@dataclass
class Channel:
    ring: Pointer
    slots: int
    slot_bytes: int
    ready: int
    """The id of its first flag; the next one is `free`."""
    landing: int | None
    """Where the consumer keeps the tiles that it has popped."""
    landing_slots: int
    entry: Window | None
    declared_by: Op
    taken: int = 0
    produces: bool = False

    @property
    def free(self) -> int:
        return self.ready + 1

    def next_slot(self) -> Pointer:
        self.taken += 1
        return self.ring._replace(offset=self.ring.offset + (self.taken - 1) % self.slots * self.slot_bytes)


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
    """Entries travel through GM, so a producer never uses its consumer's address."""
    return 0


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
)
def initialise(run: Interpreter, op: Op) -> None:
    if run.core.chip.coupled:
        raise error("unsupported", f"a pipe joins separate cube and vector cores, which {run.core.chip.name} lacks")
    (ring,) = run.get(op.clauses.get("gm_slot_buffer") or op.clauses.get("gm_slot_tensor") or [0])[:1]
    if not isinstance(ring, Pointer | Window):
        raise error("unsupported", f"{op.name} needs a gm_slot_buffer or a gm_slot_tensor, as on A2 and A3")
    entry, ring = (ring, ring.start) if isinstance(ring, Window) else (None, ring)
    # Unless the file moves the pointer for each block itself, the host is expected to.
    offset = ring.offset or run.core.group * ring_bytes(op)
    directions, slots, size = _geometry(op)
    declared = sorted(
        {(pipe.attributes.get("id", 0), way) for pipe in run.setup.analysis.pipes for way in _geometry(pipe)[0]}
    )
    for number, direction in enumerate(directions):
        key, keyword = (op.attributes.get("id", 0), direction), f"{direction}_consumer_buf"
        landing = run.clause(op, keyword, 1)[0] if keyword in op.clauses else None
        room = op.attributes.get("local_slot_num") or run.reserved.get(landing or 0, slots * size) // size
        start = ring._replace(offset=offset + number * slots * size)
        run.channels[key] = Channel(start, slots, size, 2 * declared.index(key), landing, max(1, room), entry, op)


def close_channels(run: Interpreter) -> None:
    """A producer waits for its last slots to be freed, so that no flag outlives the block."""
    for channel in run.channels.values():
        run.core.builder.at(channel.declared_by.site)
        run.executed[channel.declared_by.site, channel.declared_by.name] += channel.produces
        for _ in range(min(channel.taken, channel.slots) * channel.produces):
            run.core.wait(channel.free)
    run.channels.clear()


def _channel(run: Interpreter, op: Op) -> Channel:
    direction = "c2v" if op.name.endswith(("to_aiv", "from_aic")) else "v2c"
    channel = run.channels.get((op.attributes.get("id", 0), direction))
    if channel is None:
        raise error(
            "input", f"{op.name} uses pipe {op.attributes.get('id', 0)}, which is not initialised for {direction}"
        )
    return channel


def _share(run: Interpreter, op: Op, channel: Channel, shape: tuple[int, ...], like: View | Pointer) -> Window:
    """This core's part of the next slot, which holds a row-major matrix."""
    split = op.attributes.get("split", _WHOLE) if run.core.has_vector else _WHOLE
    parts = 1 if split == _WHOLE else run.core.lanes
    window = Window.dense(channel.next_slot()._replace(dtype=like.dtype), shape)
    elements = shape[0] * window.strides[0]
    if like.dtype.nbytes(elements) * parts > channel.slot_bytes:
        raise error(
            "bounds", f"{like.dtype.nbytes(elements) * parts:,} B do not fit a slot of {channel.slot_bytes:,} B"
        )
    if split == _BY_COLUMNS:
        strides = (*(stride * parts for stride in window.strides[:-1]), 1)
        return Window(window.start.advanced(run.subblock * shape[-1]), shape, strides)
    return window._replace(start=window.start.advanced(run.subblock * elements * (split == _BY_ROWS)))


def _store_pipe(run: Interpreter) -> str:
    return "fix" if run.core.has_cube else "mte3"


def _claim(run: Interpreter, channel: Channel) -> None:
    channel.produces = True
    if channel.taken >= channel.slots:
        run.core.wait(channel.free, _store_pipe(run))


def _entry(run: Interpreter, op: Op, channel: Channel) -> Window:
    if channel.entry is None:
        raise error("input", f"{op.name} gives a view of GM only if its pipe has a gm_slot_tensor")
    stated = getattr(parse_type(op.types[-1]), "shape", ()) if op.types else ()
    shape = stated if stated and None not in stated else channel.entry.shape
    return _share(run, op, channel, shape, channel.entry.start)


@lowers("talloc_to_aiv", "talloc_to_aic", id=int, split=_SPLITS)
def allocate_entry(run: Interpreter, op: Op) -> Window:
    channel = _channel(run, op)
    _claim(run, channel)
    run.executed[op.site, op.name] += 1
    return _entry(run, op, channel)


@lowers("tpush_to_aiv", "tpush_to_aic", id=int, split=_SPLITS)
def push(run: Interpreter, op: Op, entry: Tile | Window) -> None:
    channel = _channel(run, op)
    if isinstance(entry, Tile):
        _claim(run, channel)
        slot = _share(run, op, channel, entry.whole.shape, entry.whole)
        run.core.copy(slot.start.view(entry.valid.shape, slot.strides), entry.valid)
    run.core.signal(channel.ready, _store_pipe(run))


@lowers("tpop_from_aic", "tpop_from_aiv", id=int, split=_SPLITS)
def pop(run: Interpreter, op: Op, rows: int | None = None, columns: int | None = None) -> Tile | Window:
    channel = _channel(run, op)
    run.core.wait(channel.ready, "mte2")
    if channel.landing is None or not isinstance(parse_type((op.types or ["index"])[-1]), TileType):
        return _entry(run, op, channel)
    kind = result_type(op, TileType)
    whole = run.storage(op, kind, channel.landing + channel.taken % channel.landing_slots * channel.slot_bytes)
    rows, columns = (
        next(size for size in sizes if size is not None)
        for sizes in zip((rows, columns), kind.valid, kind.shape, strict=True)
    )
    tile, slot = Tile(whole, rows, columns, kind.pad), _share(run, op, channel, kind.shape, whole)
    run.core.copy(tile.valid, slot.start.view(tile.valid.shape, slot.strides))
    run.core.signal(channel.free, "mte2")
    return tile


@lowers("tfree_from_aic", "tfree_from_aiv", id=int, split=_SPLITS)
def free(run: Interpreter, op: Op, entry: Window | None = None) -> None:
    """A tile's slot was freed when it had been loaded. A view's is in use until now."""
    channel = _channel(run, op)
    if entry is not None:
        run.core.signal(channel.free, "mte2")
