"""A `.pto` file as a kernel: read, vetted, and ready to launch on a chip."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from npusim.errors import NpusimError, Site, error, located
from npusim.files.reading import read_text
from npusim.frontends.pto import (  # noqa: F401  (importing them fills the table)
    channel_ops,
    control_ops,
    cube_ops,
    elementwise_ops,
    scalar_ops,
    shuffle_ops,
    sync_ops,
    transfer_ops,
    view_ops,
)
from npusim.frontends.pto.interpreter import Interpreter, Setup
from npusim.frontends.pto.module import IDENTITIES, IDENTITY, Entry, Module
from npusim.frontends.pto.placement import place
from npusim.frontends.pto.survey import Survey
from npusim.frontends.pto.syntax import Op, parse
from npusim.frontends.pto.table import vet
from npusim.frontends.pto.types import WindowType
from npusim.frontends.pto.values import Pointer, Window
from npusim.hardware.model import Hardware
from npusim.isa.program import CoreId
from npusim.isa.views import View
from npusim.lang.core import Core
from npusim.lang.job import Job
from npusim.lang.operands import Operand
from npusim.lang.trace import launch_cores

MAX_BLOCKS = 65535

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
            self.survey = survey = Survey(module, entry, constants)
            addresses, scratch = place(survey, chip)
        except NpusimError as fault:
            raise located(fault, self.site) from None
        uses_subblocks = len(survey.sides) == 2 or not survey.queries.isdisjoint(("subblock_idx", "subblock_num"))
        paired = uses_subblocks and survey.sides != {"cube"} and not chip.coupled
        subblocks = chip.vector_cores_per_cube if paired else 1
        self._at_once = chip.cube_cores if "cube" in survey.sides or paired else chip.vector_cores
        self.notes: list[str] = []
        if blocks is None and self._stated.get("block_num"):
            blocks = max(1, self._stated["block_num"] - self._stated.get("block_idx", 0))
        if self._stated.get("subblock_idx"):
            self.notes.append("both sub-blocks of a block always run, so the value given for their index is not used")
        if blocks is None:
            # A kernel that never asks how many blocks there are cannot adapt to all the cores.
            blocks = self._at_once if "block_num" in survey.queries else 1
            if blocks == 1 and "block_idx" in survey.queries:
                self.notes.append(f"{entry.name} does not say how many blocks it expects, so one ran. Set 'cores'")
        if blocks > MAX_BLOCKS:
            raise error("input", f"a launch has at most {MAX_BLOCKS:,} blocks, not {blocks:,}", self.site)
        self.setup = Setup(module, survey, addresses, scratch, blocks, subblocks)

    @property
    def groups(self) -> int:
        """The blocks that run side by side. Any more take turns."""
        return min(self.setup.blocks, self._at_once)

    def job(self, arguments: Sequence[Argument], tensors: dict[str, Operand], sync: str | None) -> Job:
        survey, file, notes = self.survey, Site(self.site.file, 0), list(self.notes)
        manual = sync == "manual" or (sync is None and survey.has_flags)
        if self.setup.undivided and not self.chip.coupled:
            manual = False
            notes.append(f"{file} has no sections, so its cube and vector ops were parted, and ordered automatically")
        elif not manual and not survey.has_flags:
            notes.append(f"{file} has no flags, so they were placed automatically; the compiler's own may differ")
        if len(survey.sides) == 2:
            cores = launch_cores(self.chip, "mixed", self.groups)
        else:
            cores = launch_cores(self.chip, next(iter(survey.sides), "vector"), self.groups * self.setup.subblocks)
        executed: dict[CoreId, Counter[Op]] = {}

        def body(core: Core, views: Mapping[str, View]) -> None:
            executed[core._id] = self._trace(core, arguments, views)

        def source_ops() -> Counter[tuple[Site, str]]:
            runs = Counter[tuple[Site, str]]()
            for on_core in executed.values():
                for op, count in on_core.items():
                    runs[op.site, op.name] += count
            return runs

        mode: Literal["manual", "auto"] = "manual" if manual else "auto"
        return Job(self.entry.name, tensors, cores, body, mode, notes=notes, source_ops=source_ops)

    def _trace(self, core: Core, arguments: Sequence[Argument], views: Mapping[str, View]) -> Counter[Op]:
        core._site = self.site
        written = {views[str(arguments[index])].tensor for index, use in self.survey.buffers.items() if use.written}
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
        return run.executed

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
        if not isinstance(kind, WindowType):
            return start
        given = (1,) * (len(kind.shape) - view.ndim) + view.shape
        return Window.dense(start, tuple(static or extent for static, extent in zip(kind.shape, given, strict=False)))
