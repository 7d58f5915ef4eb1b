"""A launch of a Triton kernel: its programs are dealt to the cores in turn, run, and lowered."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from npusim.errors import Diagnostic, NpusimError, Site, counted, error, located, suggest
from npusim.hardware import Hardware
from npusim.isa.program import CoreId
from npusim.isa.views import View
from npusim.lang.core import Core

from .compiler.cube import MixedLowering, partition
from .compiler.replay import Replays
from .compiler.routine import Routine
from .compiler.storage import Demand, multibuffered, needed
from .compiler.vector import Compiled
from .jit import JitFunction
from .language.memory import Buffer
from .language.pointers import TensorDescriptor
from .language.program import RUNNING, Node, Program, Shared
from .language.tensor import CONSTANT, RUNTIME, Tensor, as_tensor
from .language.types import PUBLIC_TYPES, ElementType, int1, pointer_type
from .modules import CHIP, HostDescriptor, StandIn

_SPACING = 2**40
"""Between the made-up addresses of tensors."""
_SHORT_NAMES = {"i": "int", "u": "uint", "fp": "float", "bf": "bfloat"}


class Pointer(NamedTuple):
    """An argument that points into a GM tensor: from its byte `offset`, for `length` bytes or else anywhere."""

    tensor: str
    dtype: ElementType
    offset: int = 0
    length: int | None = None


class Storage(NamedTuple):
    """What is known of a GM tensor. The values of a `guessed` one are random, though nobody asked for that."""

    has_values: bool = True
    guessed: bool = False
    address: int | None = None


@dataclass
class Grid:
    """`arguments` has every parameter. With `merged`, each core loops over its programs as if they were one."""

    function: JitFunction
    arguments: dict[str, Any]
    storages: dict[str, Storage]
    shape: tuple[int, ...]
    chip: Hardware
    multibuffer: bool
    merged: bool
    float_compares: bool

    def __post_init__(self) -> None:
        self.constants = {name: value for name, value in self.arguments.items() if self.function.is_constant(name)}
        absent = {name: None for name, value in self.arguments.items() if value is None}
        self.is_mixed = self.function.uses_dot(self.constants | absent)
        self.lanes = min(prod(self.shape), self.chip.cube_cores if self.is_mixed else self.chip.vector_cores)
        self._launch: Any = None

    @property
    def cores(self) -> list[CoreId]:
        """The vector work of a program with `dot` runs on the first vector core of its group."""
        if self.chip.coupled or not self.is_mixed:
            return [CoreId("core" if self.chip.coupled else "vector", index) for index in range(self.lanes)]
        firsts = (CoreId("vector", index * self.chip.vector_cores_per_cube) for index in range(self.lanes))
        return [*(CoreId("cube", index) for index in range(self.lanes)), *firsts]

    def _begin(self, core: Core, views: Mapping[str, View]) -> None:
        launch = self._launch = core.builder.launch
        shared = self._shared = Shared(self.shape, self.chip, lambda size: launch.budget.require(launch.size(size)))
        self.compiled, self._waiting = Compiled(self.float_compares), dict[int, list[tuple[list[Node], bool]]]()
        self._overflow: tuple[tuple[bool, int], Diagnostic] | None = None
        self._replays, self._single_buffered = Replays(self.compiled), False
        buffers = {}
        for number, (name, storage) in enumerate(self.storages.items(), 1):
            view = views[name]
            if view.tensor.layout != "row" or view.reshape(-1).strides != (1,) or view.dtype.bits % 8:
                raise error("input", f"a pointer needs {view} to be contiguous, row-major and of whole bytes")
            peek = core.peek if storage.has_values else None
            buffers[name] = Buffer(view, storage.address or number * _SPACING, peek, storage.guessed)
        shared.buffers += buffers.values()
        shared.prints = launch.prints
        spans: dict[str, range] = {}

        def passed(name: str, value: Any) -> Any:
            if isinstance(value, Pointer):
                buffer = buffers[value.tensor]
                span = (
                    range(buffer.nbytes) if value.length is None else range(value.offset, value.offset + value.length)
                )
                other = spans.get(value.tensor, span)
                buffer.span = spans[value.tensor] = range(min(span.start, other.start), max(span.stop, other.stop))
                first = value.offset // value.dtype.itemsize
                return Tensor(np.int64(first), pointer_type(value.dtype), first, RUNTIME, 0, buffer)
            if isinstance(value, HostDescriptor):
                return TensorDescriptor(passed(name, value.base), value.shape, value.strides, value.block_shape)
            if isinstance(value, tuple | list):
                return tuple(passed(name, each) for each in value)
            if name in self.constants or not isinstance(value, int | float):
                return value
            number = as_tensor(value, self._declared_type(name))
            # Triton makes a constant of an argument that equals 1.
            return Tensor(number.values, number.dtype, number.node, CONSTANT if value == 1 else RUNTIME)

        self._passed = {name: passed(name, value) for name, value in self.arguments.items()}

    def _declared_type(self, parameter: str) -> ElementType | None:
        word = self.function.annotations.get(parameter, "")
        letters = word.rstrip("0123456789")
        return PUBLIC_TYPES.get(_SHORT_NAMES.get(letters, letters) + word[len(letters) :])

    def trace(self, core: Core, views: Mapping[str, View]) -> None:
        """The body of the Job. A cube core is traced first, and leaves the programs that it ran for its vector core."""
        builder, site = core.builder, self.function.site
        builder.c_casts = True
        builder.at(site)
        if builder.launch is not self._launch:
            self._begin(core, views)
        lane = core.group if self.is_mixed else core.index
        programs: Any = self._waiting.pop(lane, None) or self._programs(core, lane)
        if not core.has_vector:
            programs = self._waiting[lane] = list(programs)
        for number, (nodes, multibuffer) in enumerate(programs):
            builder.at(site, (), "a program's start")
            if number:
                core.barrier("all")
            core.scalar_work("program")
            rings = multibuffered(nodes) if multibuffer else {}
            if self.is_mixed:
                MixedLowering(core, self.compiled, rings).run(nodes)
            else:
                self._replays.lower(core, nodes, rings)
        if builder.core == self.cores[-1]:
            self._finish()

    def _programs(self, core: Core, lane: int) -> Iterator[tuple[list[Node], bool]]:
        """The nodes of each of a core's programs, and whether they may be multibuffered."""
        count, merged = prod(self.shape), list[Node]()
        for number in core.metered(range(lane, count, self.lanes), count):
            if self.merged:
                merged += self._run(number)
            else:
                yield self._planned(self._run(number))
        if self.merged:
            yield self._planned(merged)

    def _run(self, number: int) -> list[Node]:
        x, y, _ = self.shape
        program = Program((number % x, number // x % y, number // (x * y)), self._shared)
        running, chip = RUNNING.set(program), CHIP.set(self.chip)
        try:
            with np.errstate(all="ignore"):
                self.function.compiled(**self._passed)
        except (MemoryError, RecursionError):
            raise
        except Exception as failure:
            raise located(_explained(failure), program.place().site if program.frame else self.function.site) from None
        finally:
            RUNNING.reset(running)
            CHIP.reset(chip)
        nodes, results = needed(program.nodes), program.atomic_results
        for overrun in program.overruns:
            overrun.report(self._shared.findings)
        program.nodes, program.atomic_results, program.overruns, program.frame = [], [], [], None
        program.unpadded = []
        if self.is_mixed:
            if self.lanes > 1 and (used := next((n for n in results if n.steers), None)):
                message = "npusim cannot let an atomic's result steer a kernel that uses tl.dot"
                raise error("unsupported", message, used.place.site)
            return partition(nodes, self.chip)
        if hidden := next((node for node in nodes if node.op == "dot"), None):
            raise error("unsupported", "call tl.dot by name, so that npusim launches the Cube", hidden.place.site)
        return nodes

    def _planned(self, nodes: list[Node]) -> tuple[list[Node], bool]:
        """As the compiler does, multibuffering is given up if UB cannot hold it."""
        room = self.chip.buffers["ub"] * (max(1, self.chip.vector_cores_per_cube) if self.is_mixed else 1)
        if Demand.is_small(nodes, room):
            return nodes, self.multibuffer
        demand = Demand(nodes, multibuffered(nodes))
        if fault := demand.fault(room, self.chip.name, self.constants, self.is_mixed):
            rank = fault.severity == "error", demand.likely.size
            self._overflow = max((rank, fault), self._overflow or (rank, fault), key=lambda each: each[0])
        self._single_buffered |= self.multibuffer and demand.doubled > room >= demand.likely.size
        return nodes, self.multibuffer and demand.doubled <= room

    def _finish(self) -> None:
        for buffer in self._shared.buffers:
            buffer.check_loads()
        self._found = self._shared.findings.diagnostics() + ([self._overflow[1]] if self._overflow else [])
        self._found += self._cube_overflows()
        for instruction in self._launch.instructions:
            instruction.automatic |= instruction.is_sync
        del self._shared, self._passed, self._replays

    def _cube_overflows(self) -> Iterator[Diagnostic]:
        for space in ("l1", "l0a", "l0b", "l0c"):
            tensors = [each for each in self._launch.tensors.known.values() if each.space == space]
            largest, room = max(tensors, key=lambda each: each.nbytes, default=None), self.chip.buffers[space]
            if largest and largest.nbytes > room:
                message = f"{space.upper()} may overflow: a tile of tl.dot takes {largest.nbytes:,} B of its {room:,}"
                yield Diagnostic("capacity", message, (str(largest.site),), "warning")

    def findings(self) -> list[Diagnostic]:
        return self._found

    def remarks(self) -> list[str]:
        """What the compiler did that its user would not guess."""
        remarks = ["the schedule is npusim's model of Triton-Ascend's compiler; the real one's may differ"]
        if self._single_buffered:
            remarks.append("UB cannot hold two copies of the loop's tiles, so they are not multibuffered")
        tensors = self._launch.tensors.known.values()
        overfull = dict.fromkeys(t.space.upper() for t in tensors if t.addr + t.nbytes > self.chip.buffers[t.space])
        if overfull and not any(each.kind == "capacity" for each in self._found):
            remarks.append(
                f"npusim packs {' and '.join(overfull)} less tightly than the compiler, and runs past the end"
            )
        loops = sorted([*scalar_loops(self._launch.instructions).items(), *self.compiled.irregular.items()])
        return remarks + [f"{site}: {why}" for site, why in loops]

    def runs(self) -> Counter[tuple[Site, str]]:
        return self.compiled.runs


def scalar_loops(instructions: list[Any]) -> dict[Site, str]:
    """Why each line that fell to the Scalar unit did."""
    found = {}
    for each in instructions:
        if isinstance(each, Routine) and each.is_loop and (size := max(v.size for v in (each.dst, *each.reads))) > 1:
            what = "a compare" if each.types[-1] is int1 and each.function != "cast" else f"'{each.function}'"
            found[each.site] = f"{what} of {each.working_type} is a scalar loop, over {counted(size, 'element')}"
    return found


def _explained(failure: Exception) -> NpusimError:
    if isinstance(failure, NpusimError):
        return failure
    if isinstance(failure, AttributeError) and isinstance(failure.obj, StandIn | Tensor):
        names = [name for name in dir(failure.obj) if not name.startswith("_")]
        advice = hint if (hint := suggest(failure.name, names)).startswith("Did") else ""
        what = "tl" if isinstance(failure.obj, StandIn) else "tensor"
        return error("unsupported", f"npusim has no {what}.{failure.name}. {advice}".strip())
    return error("input", f"{type(failure).__name__}: {failure}")
