"""A chip as data. Times are in cycles, sizes in bytes, and `gbps` is 10⁹ bytes a second."""

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Literal, get_args

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, ValidationInfo, field_validator

from npusim.dtypes import BLOCK_SCALED, TYPES, type_name
from npusim.errors import InputError
from npusim.files.schema import BadEntry, Model, Size

PATHS = (
    *("gm_to_l1", "gm_to_l0a", "gm_to_l0b", "gm_to_ub"),
    *("l1_to_l0a", "l1_to_l0b", "l1_to_bt", "l1_to_fb", "l1_to_ub", "l1_to_gm"),
    *("l0c_to_gm", "l0c_to_l1", "l0c_to_ub"),
    *("ub_to_gm", "ub_to_l1", "ub_to_ub"),
)
VECTOR_OPS = (
    *("add", "sub", "mul", "div", "max", "min", "and", "or", "not", "shl", "shr", "fma", "axpy"),
    *("mul_add", "add_relu", "sub_relu", "leaky_relu", "dequantize"),
    *("abs", "relu", "exp", "ln", "sqrt", "rsqrt", "reciprocal"),
    *("cast", "compare", "select", "fill", "copy", "broadcast", "transpose", "gather", "iota"),
    *("reduce_sum", "reduce_max", "reduce_min", "block_sum", "block_max", "block_min", "pair_sum"),
    *("gather_blocks", "gather_mask", "scatter", "sort", "merge"),
)
WORK_KINDS = (
    *("call", "queue", "loop", "element", "index", "program", "tiling", "vector_tiling", "matmul_step"),
    *("mte1", "mte2", "mte3", "m", "v", "fix"),
)


def proper_name(name: object) -> object:
    """A name in lower case, with NumPy's spelling of a type replaced by ours."""
    if not isinstance(name, str):
        return name
    name = name.strip().lower()
    if name.startswith(("float", "bfloat", "half")):
        with suppress(InputError):
            return type_name(name)
    return name


if TYPE_CHECKING:  # plain strings to a type checker, and a fixed choice to pydantic
    PathName = str
    OpName = str
    WorkKind = str
    RunKind = str
    TypeName = str
    TypeNameOrAny = str
else:
    PathName = Literal[PATHS]
    OpName = Literal[VECTOR_OPS]
    WorkKind = Literal[WORK_KINDS]
    RunKind = Literal["own_short", "own_long", "library_short", "library_long"]
    TypeName = Annotated[Literal[(*TYPES, *BLOCK_SCALED)], BeforeValidator(proper_name)]
    TypeNameOrAny = Annotated[Literal[(*TYPES, "any")], BeforeValidator(proper_name)]


# The bounds lie far beyond any chip, and keep every time finite.
NonNegative = Annotated[float, Field(ge=0, le=10**12)]
Positive = Annotated[float, Field(ge=0.001, le=10**12)]

Pipe = Literal["s", "mte1", "mte2", "mte3", "m", "v", "fix"]
RoundMode = Literal["rint", "floor", "ceil", "round", "trunc", "odd"]
Relation = Literal["lt", "le", "gt", "ge", "eq", "ne"]
Space = Literal["l1", "l0a", "l0b", "l0c", "ub", "bt", "fb"]


class Path(Model):
    """A route for copies, named like `gm_to_l1`."""

    pipe: Pipe = Field(description="The pipe that runs its copies")
    bytes_per_cycle: Positive = Field(description="One core's rate")
    startup: NonNegative = Field(0, description="Cycles for which each instruction holds the pipe besides its data")
    latency: NonNegative = Field(0, description="Cycles until the data lands, which later instructions overlap")
    outstanding: Positive | None = Field(
        None, description="Requests to GM in flight: each holds the pipe for its latency over this; null hides latency"
    )
    bypass_conflict: NonNegative = Field(
        0, description="Extra HBM time, as a share, when a load past L2 meets another of the same bytes"
    )
    unaligned_nd_to_nz: Positive | None = Field(
        None, description="Bytes a cycle, if rows that become fractals lie no multiple of 32 bytes apart"
    )


class Memory(Model):
    """What the cores share. A bandwidth of null is unlimited."""

    l2_size: Size = Field(0, description="0 for no L2")
    l2_gbps: Positive | None = Field(
        None, description="Shared by all cores and spent by every transfer, even past L2; null is unlimited"
    )
    hbm_gbps: Positive | None = Field(None, description="Shared by all cores; null is unlimited")
    hbm_size: Size | None = Field(None, description="Only says whether a model fits")
    clock_mhz: Positive | None = Field(
        None, description="Counts the cycles of memory, of paths to and from GM, and of launch; null: the cores'"
    )
    hbm_latency: NonNegative = Field(0, description="What a miss adds to a path's latency")
    hbm_page: Size = Field(0, description="Bursts this far apart each open a page of HBM; 0 for never")
    hbm_page_latency: NonNegative = Field(0, description="What opening a page adds to a miss")
    line: Size = Field(1, gt=0, description="A miss fetches a multiple of these bytes")
    max_request: Size = Field(0, description="The most bytes that one request moves, if that is more than a line")
    min_request: Size = Field(0, description="A request costs a path, and HBM past L2, at least these bytes")
    same_address_latency: NonNegative = Field(0, description="Added for each other load of the same bytes under way")
    straddle_cost: NonNegative = Field(0, description="In lines, for each extra line that unaligned bursts touch")
    written_share: float = Field(
        1, ge=0, description="A full L2 evicts written data first while it fills over this share; 1 is plain LRU"
    )
    steady_write_back: bool = Field(False, description="Under `l2: running`, each byte written sends one to HBM")
    l2_queueing: NonNegative = Field(0, description="What full load adds to latency; it grows as load squared")
    hbm_queueing: NonNegative = Field(0, description="The same for a miss")
    load_window: Positive = Field(8192, description="The cycles over which load is averaged")
    channel_span: Size = Field(0, description="Bursts this far apart crowd into the same channels; 0 for never")
    l2_conflict: NonNegative = Field(0, description="The extra load, as a share, that such bursts put on L2")
    hbm_conflict: NonNegative = Field(0, description="The same for HBM")

    def requests(self, burst: int) -> int:
        """How many a run of so many bytes needs."""
        return -(-burst // max(self.line, self.max_request))


class Cube(Model):
    """The matrix unit, which computes an m × k × n step a cycle."""

    m: int = Field(16, ge=1, le=4096, description="Rows of the result in a step. Fractals in memory keep 16")
    n: int = Field(16, ge=1, le=4096, description="Columns of the result in a step")
    k_per_cycle: dict[TypeName, PositiveInt] = Field(
        description="The k of a step, by input type; a type that is absent is refused"
    )
    a_layout: Literal["zz", "nz"] = Field("zz", description="The layout of L0A")
    max_extent: PositiveInt = Field(4095, description="The largest m, n or k of one instruction")
    startup: NonNegative = Field(0, description="Cycles for which each product holds the Cube besides its steps")
    latency: NonNegative = Field(0, description="Cycles to drain, which later products overlap")
    barrier_below: NonNegativeInt = Field(0, description="Accumulating into fewer fractals than this needs a barrier")
    unit_flag: bool = Field(False, description="Whether FixPipe can drain a tile while the Cube writes it")
    unpacked_types: list[TypeName] = Field([], description="Sub-byte types that take a whole byte on chip")
    unpack_alignment: PositiveInt = Field(1, description="A load that unpacks starts at a multiple of these bytes")
    unpack_row_multiple: PositiveInt = Field(1, description="Its rows lie a multiple of these elements apart")
    scale_bytes_per_cycle: Positive | None = Field(None, description="MX scales from L1; by default as the data")
    sparse_types: list[TypeName] = Field([], description="Types whose weights may be 2-in-4 sparse")
    fills: list[Literal["l1", "l0a", "l0b"]] = Field(
        [], description="What fill can set besides UB, on the pipe and at the rate of the path that loads it"
    )
    vector_mode: bool = Field(False, description="Whether A may be one plain row, not padded to a fractal")
    bias_types: list[TypeName] | None = Field(None, description="What a copy into the bias table takes; null for any")
    dense_operands: bool = Field(False, description="Whether mmad lacks strides, so that m, k and n fix every pitch")
    hf32_fraction_bits: int = Field(10, ge=10, le=23, description="What the Cube keeps of an hf32 input")


class FixPipe(Model):
    """Conversions on the way out of L0C, by accumulator type."""

    elements_per_cycle: Positive | None = Field(None, description="A limit besides the path's rate; null for none")
    casts: dict[TypeName, list[TypeName]] = Field(description="By accumulator type: what a copy out of L0C can write")
    scaled_casts: dict[TypeName, list[TypeName]] = Field({}, description="The same, with a scale")
    scale_fraction_bits: int = Field(23, ge=0, le=23, description="Lower bits of a scale are dropped")
    scale_bytes: int = Field(4, ge=4, le=64, description="What a column's scale takes of FB")


class VectorOp(Model):
    """A vector operation."""

    cycles: dict[TypeNameOrAny, Positive] = Field(
        description="For a repeat (32 records of sort or merge), by type or for any; other types are refused"
    )
    latency: NonNegative = Field(0, description="Added to the unit's own")
    error: float = Field(0, ge=0, le=0.5, description="The largest relative error, if the chip only approximates it")


class Banks(Model):
    """UB banks. Consecutive 32-byte blocks fall in consecutive groups."""

    groups: PositiveInt = Field(description="Consecutive 32-byte blocks fall in consecutive groups")
    banks_per_group: PositiveInt = Field(description="Banks in each group")
    bank_stride: Size = Field(description="Bytes after which addresses move to a group's next bank")
    reads_per_group: PositiveInt = Field(1, description="Blocks that a group reads in a cycle, from different banks")
    read_write_cycles: NonNegative = Field(0, description="What a read and a write in one bank add to a repeat")
    shuffles: bool = Field(
        False,
        description="Whether reductions, gather, scatter and broadcast meet conflicts too, their indexed places aside",
    )


class Vector(Model):
    """The vector unit."""

    bytes_per_repeat: PositiveInt = Field(multiple_of=32, description="The width of the unit")
    max_repeats: PositiveInt = Field(255, description="In one instruction")
    startup: NonNegative = Field(0, description="Cycles for which each instruction holds the unit besides its repeats")
    latency: NonNegative = Field(0, description="Cycles to drain, which independent instructions overlap")
    ops: dict[OpName, VectorOp] = Field(description="The operations that the chip has")
    casts: dict[TypeName, list[TypeName]] = Field(description="By source type: the types that it converts to")
    cast_modes: dict[TypeNameOrAny, dict[TypeNameOrAny, list[RoundMode]]] = Field(
        {}, description="Rounding modes by source and target, or any; a pair with no entry has them all"
    )
    relations: dict[TypeName, list[Relation]] = Field({}, description="For the types that compare in only some ways")
    scalar_only: list[OpName] = Field([], description="Operations whose last operand cannot be a tensor")
    bounded_shifts: bool = Field(False, description="Whether a shift must be from 0 to the width of its type")
    narrow_gather_reach: PositiveInt | None = Field(
        None, description="The elements of 8 or 16 bits that a gather reaches"
    )
    fills_masked_groups: bool = Field(False, description="Whether a block or pair with no active lane gets a result")
    banks: Banks | None = Field(None, description="UB's banks; null for no conflicts")


class ScalarUnit(Model):
    """The unit that issues every instruction, in order."""

    issue_cycles: NonNegative = Field(0, description="To issue an instruction")
    sync_issue_cycles: NonNegative = Field(0, description="To issue a flag or a barrier")
    arithmetic_cycles: NonNegative = Field(0, description="An operation on registers")
    ub_access_cycles: NonNegative = Field(0, description="A load or store of one element in UB")
    gm_access_cycles: NonNegative = Field(0, description="The same in GM")
    work: dict[WorkKind, NonNegative] = Field(
        {},
        description="Cycles of its own work, by kind. `tiling` is spent once by a built-in that uses the Cube, and "
        "`vector_tiling` by one that works on rows. Ascend C's Matmul spends `tiling`, and `matmul_step` on each base "
        "block. A pipe's entry is spent on each instruction for that pipe",
    )
    queue_depth: PositiveInt = Field(
        32, description="Instructions that can wait for each pipe. One full queue stalls all issue"
    )
    cache_line: PositiveInt = Field(64, description="Bytes in a line of the scalar data cache")


class Sync(Model):
    """Flags and barriers."""

    flag_ids: int = Field(ge=2, description="For each ordered pair of pipes")
    reserved_flag_ids: NonNegativeInt = Field(0, description="The highest ids, which automatic sync leaves alone")
    flag_cycles: NonNegative = Field(0, description="From a set to its wait")
    barrier_cycles: NonNegative = Field(0, description="The cost of a pipe barrier")
    unordered_pipes: list[Pipe] = Field([], description="Pipes whose dependent instructions need a barrier")
    missing_cube_pairs: list[tuple[Pipe, Pipe]] = Field([], description="Pipes of a cube core with no flags between")
    cross_core_ids: PositiveInt = Field(16, description="How many cross-core flags there are")
    cross_core_limit: PositiveInt = Field(15, description="The largest count that a cross-core flag holds")
    cross_core_cycles: NonNegative = Field(0, description="From a signal to its wait")
    cross_core_wait: Literal["scalar", "pipe"] = Field("scalar", description="What a cross-core wait blocks")
    cross_core_peers: bool = Field(False, description="Whether a cube core can signal one vector core alone")
    scalar_signals: Literal["any", "peer", "none"] = Field("any", description="To whom the pipe S can signal")
    barrier_ids: dict[Literal["cube", "vector", "both"], list[NonNegativeInt]] = Field(
        {}, description="The cross-core ids that sync_all uses among cube cores, vector cores or both"
    )
    all_core_barrier: Literal["tree", "centralised"] = Field("tree", description="How sync_all is timed")
    tree_level_cycles: NonNegative = Field(0, description="For each level of the tree")
    centralised_core_cycles: NonNegative = Field(0, description="For each core at a centralised barrier")


class LaunchCosts(Model):
    """What passes before a core's first instruction."""

    cycles: NonNegative = Field(0, description="The fixed part of every launch")
    cycles_per_core: NonNegative = Field(0, description="For each core that is launched")
    mixed_cycles: NonNegative = Field(0, description="If both cube and vector cores are launched")
    cold_cycles: NonNegative = Field(
        0, description="For the first launch of a cold run: code and page tables are fetched"
    )
    cold_cycles_per_core: NonNegative = Field(0, description="The same, for each core")


class Link(Model):
    """What joins the chips that share a model."""

    gbps: Positive | None = Field(None, description="Of one link, in each direction; null is unlimited")
    count: PositiveInt = Field(1, description="Links of a chip, each to another chip. A switch counts as one")
    latency_us: NonNegative = Field(0, description="For each exchange among the chips; an all-reduce takes two")


class Energy(Model):
    """Coefficients for an estimate of a run's energy."""

    mac_pj: dict[TypeNameOrAny, NonNegative] = Field(
        description="A multiply-add, padding included, by input type; any stands for the others"
    )
    vector_pj_per_byte: NonNegative = Field(0, description="For each byte of lanes in use, in each cycle")
    instruction_pj: NonNegative = Field(0, description="For each instruction")
    sram_pj_per_byte: NonNegative = Field(0, description="To read or write a buffer of `sram_size`")
    sram_size: Size = Field(1, gt=0, description="The size at which that figure holds; L2 is a buffer too")
    sram_exponent: float = Field(0, ge=0, le=2, description="That energy grows as this power of a buffer's size")
    network_pj_per_byte: NonNegative = Field(0, description="Between a core and GM")
    hbm_pj_per_byte: NonNegative = Field(0, description="For each byte that reaches HBM")
    idle_w_per_mm2: NonNegative = Field(
        0, description="Drawn all the time, so area takes energy too. It needs the section area"
    )
    clock_mhz: Positive = Field(1, description="The clock at which the cores' coefficients hold")
    clock_exponent: float = Field(0, ge=0, le=4, description="They grow as this power of the clock, with its voltage")

    @field_validator("mac_pj")
    @classmethod
    def _covers_every_type(cls, table: dict[str, float]) -> dict[str, float]:
        if "any" not in table:
            raise BadEntry("any", "is missing. It stands for the types that are not listed")
        return table


class Area(Model):
    """Coefficients for an estimate of the chip's area."""

    mac_um2: NonNegative = Field(
        description="A 16-bit multiply-add. A type needs m × n × k × bits / 16; the largest need counts whole"
    )
    extra_type: NonNegative = Field(0, description="What each other type adds, as a share of an array of its own")
    vector_um2_per_byte: NonNegative = Field(0, description="For each byte of vector.bytes_per_repeat")
    scalar_um2: NonNegative = Field(0, description="Each core's Scalar unit")
    queue_um2: NonNegative = Field(0, description="For each unit of a core's queue depth")
    sram_mm2_per_mb: NonNegative = Field(
        0, description="The buffers, L2, and the bytes that paths to GM keep in flight"
    )
    port_um2_per_byte: NonNegative = Field(
        0, description="For each byte a cycle of a path, and 4 for each of fixpipe.elements_per_cycle"
    )
    network_mm2_per_tbps: NonNegative = Field(
        0, description="For each 1,000 of memory.l2_gbps, or if unlimited of what the paths can carry"
    )
    hbm_mm2_per_tbps: NonNegative = Field(0, description="The same for memory.hbm_gbps")
    rest_mm2: NonNegative = Field(0, description="Whatever else the die holds")


class Hardware(Model):
    """A chip."""

    format_version: Literal[1] = Field(1, description="The version of this format")
    name: str = Field(description="Shown in summaries. A file that leaves it out takes its own name")
    description: str = Field("", description="Shown in lists")
    measured: bool = Field(False, description="Whether timings of the real chip stand behind these figures")
    unmeasured: list[TypeName | Literal["atomics", "sync_all", "sparse", "vector"]] = Field(
        [], description="What those timings leave out: the Cube's types, sparse, vector, atomics or sync_all"
    )
    time_range: dict[RunKind, Annotated[list[Positive], Field(min_length=2, max_length=2)]] = Field(
        {}, description="By kind of run: the factors of a predicted time between which a measured one is likely"
    )
    clock_mhz: Positive = Field(description="The cores' clock")
    cube_cores: PositiveInt = Field(le=1024, description="Cores with a Cube")
    vector_cores_per_cube: NonNegativeInt = Field(le=16, description="0 for coupled cores, which hold both units")
    buffers: dict[Space, Size] = Field(
        description="Bytes in each core of l1, l0a, l0b, l0c, ub, bt and fb; 0 leaves out bt or fb"
    )
    spare_buffers: dict[Space, Annotated[Size, Field(le=2**30)]] = Field(
        {}, description="Further bytes, which the compiler keeps unless told not to. Using them gives a warning"
    )
    alignment: dict[Space, PositiveInt] = Field(description="Of addresses, in bytes, for the same buffers")
    paths: dict[PathName, Path] = Field(description="The routes for copies, such as gm_to_l1")
    atomic_types: list[TypeName] = Field([], description="What a store to GM can combine")
    atomic_ops: list[Literal["add", "max", "min"]] = Field([], description="And how: add, max or min")
    pto_library: Literal["a2a3", "a5"] = Field("a2a3", description="Whose rules .pto ops follow")
    memory: Memory
    cube: Cube
    fixpipe: FixPipe
    vector: Vector
    scalar: ScalarUnit
    sync: Sync
    launch: LaunchCosts = LaunchCosts.model_construct()
    link: Link = Link.model_construct()
    energy: Energy | None = None
    area: Area | None = None

    @field_validator("buffers", "alignment")
    @classmethod
    def _covers_every_space(cls, table: dict[Space, int]) -> dict[Space, int]:
        for space in get_args(Space):
            if space not in table:
                raise BadEntry(space, "is missing")
            if not (table[space] or space in ("bt", "fb")) or table[space] > 2**30:
                raise BadEntry(space, f"must be from 1 byte to 1 GB, but is {table[space]}")
        return table

    @field_validator("time_range")
    @classmethod
    def _rises(cls, table: dict[str, list[float]]) -> dict[str, list[float]]:
        for kind, (low, high) in table.items():
            if low > high:
                raise BadEntry(kind, "must give the lower factor first")
        return table

    @field_validator("memory")
    @classmethod
    def _sizes_its_requests(cls, memory: Memory, info: ValidationInfo) -> Memory:
        """By default each byte is a request, so a cost for each would slow a chip a hundredfold."""
        costs = ["memory.min_request"] if memory.min_request > 1 else []
        costs += [f"paths.{name}.outstanding" for name, path in info.data.get("paths", {}).items() if path.outstanding]
        if costs and max(memory.line, memory.max_request) == 1:
            raise BadEntry("line", f"is 1, so {costs[0]} would count every byte as a request. Give a line, such as 512")
        return memory

    @property
    def coupled(self) -> bool:
        return self.vector_cores_per_cube == 0

    @property
    def vector_cores(self) -> int:
        return self.cube_cores * max(1, self.vector_cores_per_cube)

    def bytes_per_cycle(self, gbps: float | None) -> float:
        return float("inf") if gbps is None else gbps * 1000 / self.clock_mhz

    @property
    def memory_cycle(self) -> float:
        """In core cycles."""
        return self.clock_mhz / (self.memory.clock_mhz or self.clock_mhz)

    def path(self, source: str, destination: str) -> Path | None:
        return self.paths.get(f"{source}_to_{destination}")
