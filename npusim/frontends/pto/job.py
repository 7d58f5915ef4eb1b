"""A `.pto` file and the `args` of a run file become a Job."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from math import isinf
from os import fspath
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from npusim.dtypes import DType
from npusim.errors import NpusimError, Site, error, located
from npusim.files.reading import read_text
from npusim.files.schema import describe
from npusim.frontends.args import TensorArgument, Undeclared, split_kernel
from npusim.frontends.pto import (  # noqa: F401  (importing them fills the table)
    Keys,
    channel_ops,
    control_ops,
    cube_ops,
    elementwise_ops,
    gather_ops,
    reduce_ops,
    scalar_ops,
    shuffle_ops,
    transfer_ops,
    view_ops,
)
from npusim.frontends.pto.analysis import StaticAnalysis, place
from npusim.frontends.pto.arithmetic import convert, is_float
from npusim.frontends.pto.interpreter import Interpreter, Setup
from npusim.frontends.pto.module import IDENTITIES, IDENTITY, Entry, Module, Parameter
from npusim.frontends.pto.syntax import parse
from npusim.frontends.pto.table import vet
from npusim.frontends.pto.types import (
    AddressType,
    ArrayType,
    Pointer,
    PointerType,
    ScalarType,
    TileType,
    Window,
    WindowType,
)
from npusim.frontends.table import Context
from npusim.hardware.model import Hardware
from npusim.isa.layouts import ceil_div
from npusim.isa.program import CoreId, SyncRules
from npusim.isa.views import View
from npusim.lang.core import Core
from npusim.lang.job import Job
from npusim.lang.operands import Operand, Workspace
from npusim.lang.trace import launch_cores

MAX_BLOCKS = 65535
_RULES = SyncRules(cleans_cache=False, whole_chip_barriers=True)
"""The compiler adds no cache maintenance, and PyPTO's runtime makes syncall wait for every core of the chip."""

Argument = str | int | float | None
"""A tensor's name, a scalar, or None for one that tells each block who it is."""


def load_module(path: Path, asked_at: Site | None = None) -> Module:
    statements = parse(read_text(path, asked_at), str(path))
    vet(statements)
    return Module(statements, str(path))


class PtoKernel:
    """An entry function on a chip. `scalars` holds the value of each argument, where that is known."""

    def __init__(
        self, module: Module, entry: Entry, scalars: Sequence[int | float | None], chip: Hardware, blocks: int | None
    ) -> None:
        self.entry, self.chip = entry, chip
        self.site = entry.functions[0].site
        names = [parameter.name for parameter in entry.parameters]
        self._stated = {
            name.removeprefix(IDENTITY): int(value or 0)
            for name, value in zip(names, scalars, strict=True)
            if name in IDENTITIES
        }
        constants = [None if name in IDENTITIES else value for name, value in zip(names, scalars, strict=True)]
        try:
            self.analysis = analysis = StaticAnalysis(module, entry, constants)
            addresses, scratch = place(analysis, chip)
        except NpusimError as fault:
            raise located(fault, self.site) from None
        uses_subblocks = len(analysis.sides) == 2 or not analysis.queries.isdisjoint(("subblock_idx", "subblock_num"))
        paired = uses_subblocks and analysis.sides != {"cube"} and not chip.coupled
        subblocks = chip.vector_cores_per_cube if paired else 1
        self._at_once = chip.cube_cores if "cube" in analysis.sides or paired else chip.vector_cores
        self.notes: list[str] = []
        if blocks is None and self._stated.get("block_num"):
            blocks = max(1, self._stated["block_num"] - self._stated.get("block_idx", 0))
        if self._stated.get("subblock_idx"):
            self.notes.append("both sub-blocks of a block always run, so the value given for their index is not used")
        # A kernel that never asks how many blocks there are cannot adapt to all the cores.
        adapts, asks = "block_num" in analysis.queries, "block_idx" in analysis.queries
        self.lacks_blocks = blocks is None and asks and not adapts
        blocks = blocks or (self._at_once if adapts else 1)
        some_left_out = self._stated.get("block_idx") or self._stated.get("block_num", 0) > blocks
        self.runs_all_blocks = not asks or (not some_left_out and (blocks > 1 or "pto.get_block_num" in analysis.names))
        if blocks > MAX_BLOCKS:
            raise error("input", f"a launch has at most {MAX_BLOCKS:,} blocks, not {blocks:,}", self.site)
        self.setup = Setup(module, analysis, addresses, scratch, blocks, subblocks)

    @property
    def groups(self) -> int:
        """The blocks that run side by side. Any more take turns."""
        return min(self.setup.blocks, self._at_once)

    def job(self, arguments: Sequence[Argument], tensors: dict[str, Operand], sync: str | None) -> Job:
        analysis, file, notes = self.analysis, Site(self.site.file, 0), list(self.notes)
        mode: Literal["manual", "auto"] = "manual" if analysis.has_flags else "auto"
        if self.setup.undivided and not self.chip.coupled:
            notes.append(f"{file} has no sections, so its cube and vector ops were parted, and the cores kept in order")
        for target in sorted(self.setup.module.targets):
            if (target == "a5") != (self.chip.pto_library == "a5"):
                notes.append(f"{file} is written for {target}, but {self.chip.name} is {self.chip.pto_library}")
        if sync != "manual" and not analysis.has_flags:
            notes.append(f"{file} has no flags, so they were placed automatically; the compiler's own may differ")
        if len(analysis.sides) == 2:
            cores = launch_cores(self.chip, "mixed", self.groups)
        else:
            cores = launch_cores(self.chip, next(iter(analysis.sides), "vector"), self.groups * self.setup.subblocks)
        executed: dict[CoreId, Counter[tuple[Site, str]]] = {}

        def body(core: Core, views: Mapping[str, View]) -> None:
            executed[core.builder.core] = self._trace(core, arguments, views).executed

        def runs() -> Counter[tuple[Site, str]]:
            return sum(executed.values(), Counter())

        return Job(
            self.entry.name,
            tensors,
            cores,
            body,
            notes=notes,
            source_ops=runs,
            sync=mode,
            rules=_RULES,
            findings=lambda: list(self.setup.findings.values()),
        )

    def _trace(self, core: Core, arguments: Sequence[Argument], views: Mapping[str, View]) -> Interpreter:
        core.builder.at(self.site)
        core.builder.c_casts = True
        written = {views[str(arguments[index])].tensor for index, use in self.analysis.buffers.items() if use.written}
        run = Interpreter(self.setup, core, written)
        first = core.group if self.setup.subblocks > 1 else core.index
        for block in range(first, self.setup.blocks, self.groups):
            run.block = block
            values = [self._value(run, index, argument, views) for index, argument in enumerate(arguments)]
            for function in self.entry.functions:
                if run.runs(function.side):
                    run.call(function, values)
            channel_ops.close_channels(run)
        run.require_scratch_room()
        return run

    def _value(self, run: Interpreter, index: int, argument: Argument, views: Mapping[str, View]) -> object:
        name, kind = self.entry.parameters[index]
        if name in IDENTITIES:  # a stated index is that of the first block to run
            what, first = name.removeprefix(IDENTITY), self._stated.get("block_idx", 0)
            value = scalar_ops.identity_value(run, what) + first * (what != "subblock_idx")
            return max(value, self._stated[what]) if what == "block_num" else value
        if not isinstance(argument, str):
            return argument
        view = views[argument]
        start = Pointer(view.tensor, view.offset, view.dtype)
        if view.tensor.layout != "row" or view.reshape(-1).strides != (1,):
            raise error("input", f"{name} is a pointer, so {view} must be contiguous and in row-major order")
        if isinstance(kind, AddressType):
            return view_ops.address_of(run, start)
        if not isinstance(kind, WindowType):
            return start
        given = (1,) * (len(kind.shape) - view.ndim) + view.shape
        return Window.dense(start, tuple(static or extent for static, extent in zip(kind.shape, given, strict=False)))


def load(keys: Keys, context: Context) -> Job:
    hardware, known, where = context.hardware, context.known, context.where
    file, function = split_kernel(keys.kernel)
    module = load_module(context.folder / file, where("kernel"))
    entry = module.entry(function.removeprefix("@") or None)
    parameters, args = entry.parameters, context.args
    needed = max((at + 1 for at, parameter in enumerate(parameters) if parameter.name not in IDENTITIES), default=0)
    for parameter in parameters:
        if isinstance(parameter.type, TileType | ArrayType):
            what = "a tile" if isinstance(parameter.type, TileType) else "an array"
            message = f"{entry.name} cannot be launched: its argument {parameter.name} is {what}"
            raise error("input", message, entry.functions[0].site)

    def template(reason: str, site: Site) -> NpusimError:
        blank = PtoKernel(module, entry, [None] * len(parameters), hardware, keys.cores)
        return error("input", f"{reason}. Complete this run file:\n\n{_run_file(blank, keys, needed)}", site)

    if keys.args is None and any(isinstance(parameter.type, ScalarType) for parameter in parameters[:needed]):
        raise template(f"{entry.name} needs values for its scalar arguments", entry.functions[0].site)
    if keys.args is not None and not needed <= len(args) <= len(parameters):
        raise template(f"{entry.name} takes {needed} arguments, but 'args' has {len(args)}", where("args"))
    scalars = [
        _scalar(parameter, args[at] if at < len(args) else None, where("args", at))
        for at, parameter in enumerate(parameters)
    ]
    kernel = PtoKernel(module, entry, scalars, hardware, keys.cores)
    if kernel.lacks_blocks:
        raise template(f"{entry.name} does not say how many blocks it expects", kernel.site)
    arguments: list[Argument] = list(scalars)
    tensors: dict[str, Operand] = {}
    for at in kernel.analysis.buffers:
        argument = (args[at] if args else None) or TensorArgument(name=_name(parameters[at]))
        spec = known.get(argument.name)
        shape = argument.shape or (spec and spec.shape) or _static_shape(kernel, at)
        site = where("args", at) if keys.args else kernel.site
        if _steers(kernel, at) and spec is None and not argument.init:
            raise template(f"'{argument.name}' holds indices or counts, so it needs values", site)
        if not shape:
            raise template(f"the size of '{argument.name}' does not follow from the kernel", site)
        tensors[argument.name] = _operand(kernel, at, argument, shape, spec is not None, where("args", at))
        arguments[at] = argument.name
    return kernel.job(arguments, tensors, keys.sync)


def _name(parameter: Parameter) -> str:
    return re.sub(r"^%(?=\d)", "arg", parameter.name).removeprefix("%")


def _dtype(kernel: PtoKernel, at: int) -> DType:
    kind = kernel.entry.parameters[at].type
    assert isinstance(kind, PointerType | WindowType), "scalars have no buffer, and tiles were refused"
    return kind.dtype


def _scalar(parameter: Parameter, value: Any, site: Site) -> int | float | None:
    if not isinstance(parameter.type, ScalarType):
        if value is not None and not isinstance(value, TensorArgument):
            example = f"{{name: {_name(parameter)}, file: {_name(parameter)}.npy}}"
            raise error("input", f"{parameter.name} is a tensor, such as {example}, not {describe(value)}", site)
        return None
    if value is None and parameter.name in IDENTITIES:
        return None
    kind = parameter.type.name
    try:
        number: Any = TypeAdapter(float if is_float(kind) else int).validate_python(value)
    except ValidationError:
        number = None
    held = None if number is None else convert(number, kind)
    if held is None or (isinf(held) != isinf(number) if is_float(kind) else held != number):
        found = f"the tensor '{value.name}'" if isinstance(value, TensorArgument) else describe(value)
        raise error("input", f"{parameter.name} is a scalar of type {kind}, which cannot be {found}", site)
    return held


def _static_shape(kernel: PtoKernel, at: int) -> tuple[int, ...] | None:
    use = kernel.analysis.buffers[at]
    if use.pipe:
        return (ceil_div(channel_ops.ring_bytes(use.pipe) * kernel.groups * 8, _dtype(kernel, at).bits),)
    return use.shape()


def _steers(kernel: PtoKernel, at: int) -> bool:
    """Whether the argument holds integers that loops and addresses may follow. A guess at them could hide a fault."""
    use = kernel.analysis.buffers[at]
    return use.indexes and not use.written and not _dtype(kernel, at).is_float


def _operand(
    kernel: PtoKernel, at: int, argument: TensorArgument, shape: tuple[int, ...], has_values: bool, site: Site
) -> Operand:
    use, dtype = kernel.analysis.buffers[at], _dtype(kernel, at)
    argument.require_type(dtype, kernel.entry.parameters[at].name, site)
    if use.pipe and not has_values and argument.init != "random":
        return Workspace(shape, dtype)
    # A launch fills only its own part of a model's tensor if other blocks, or other scalars, choose other parts.
    filled = bool(argument.shape) or (kernel.runs_all_blocks and use.placed_by <= use.sized_by)
    operand = argument.operand(shape, dtype, has_values, filled, is_output=use.written and not use.read)
    if isinstance(operand, Undeclared):  # a kernel with no blocks and no sizes may be one of several that fill it
        operand.size_guessed = not (argument.shape or use.sized_by or "block_idx" in kernel.analysis.queries)
    return operand


def _run_file(kernel: PtoKernel, keys: Keys, needed: int) -> str:
    path = fspath(keys.kernel).strip()
    plain = re.fullmatch(r"[\w./\\][\w./\\:-]*", path)
    lines = [
        f"kernel: {path if plain else json.dumps(path, ensure_ascii=False)}",
        f"cores: {'VALUE' if kernel.lacks_blocks else kernel.setup.blocks}  # blocks",
    ]
    lines.append("args:" if needed else "args: []")
    for at, parameter in enumerate(kernel.entry.parameters[:needed]):
        if isinstance(parameter.type, ScalarType):
            value = "null" if parameter.name in IDENTITIES else "VALUE"
            lines.append(f"  - {value}  # {_name(parameter)}: {parameter.type.name}")
            continue
        use, shape = kernel.analysis.buffers[at], _static_shape(kernel, at)
        role = "pipe slots" if use.pipe else " and ".join(["read"] * use.read + ["written"] * use.written) or "unused"
        size = f"shape {list(shape)}" if shape else "add a file or a shape, unless the scalars fix its size"
        values = ", file: VALUES" if _steers(kernel, at) else ""
        role += " as indices or counts: give a .npy file or a list" * bool(values)
        lines.append(f"  - {{name: {_name(parameter)}, dtype: {_dtype(kernel, at)}{values}}}  # {role}; {size}")
    return "\n".join(lines)
