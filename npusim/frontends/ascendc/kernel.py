"""One core's run of a kernel: a child process for each of its blocks, whose records become calls on the core."""

from __future__ import annotations

import json
import linecache
import re
import subprocess
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from struct import calcsize, unpack
from typing import IO, Any, NamedTuple

from npusim.dtypes import BLOCK, TYPES, DType
from npusim.errors import Diagnostic, Kind, NpusimError, Site, error
from npusim.frontends.ascendc.compiler import line_of_code
from npusim.frontends.ascendc.declarations import STRUCTS
from npusim.frontends.ascendc.table import Form, Operand, Params, as_struct, choose
from npusim.isa.instruction import SPACES_OF
from npusim.isa.layouts import round_up
from npusim.isa.views import Tensor, View
from npusim.lang.builder import LaunchState
from npusim.lang.core import Core

SPACES = ("gm", "ub", "l1", "l0a", "l0b", "l0c", "bt", "fb")
IDLE_SECONDS = 5
"""A block that computes for between one and two times this, and calls nothing, is taken to be in an endless loop."""
ALL_LANES = 2**128 - 1
_HAND_PLACED = -2
_STORED_AS = {"uint64": "int64", "fp64": "int64", "bool": "uint8", "void": "uint8"}
_MOST_REMEMBERED = 50_000
_UNSET = [unpack(code, b"\xfe" * calcsize(code))[0] for code in "iIqQf"]
"""What g++ is told to leave in a variable that nothing sets, in the wider types."""
_NAMED = (
    r"InitBuffer\s*\(\s*(?:[\w.>-]*[.>])?(\w+)\s*(?:\[[^,]*\])?\s*,",
    r"(\w+)(?:\[[^=]*\])?\s*=[^=]",
    r">\s+(\w+)\s*[({]",
)

Step = Callable[["Kernel", bytes], None]
"""What a record does, given the part of it that changes from run to run."""


class Registers(NamedTuple):
    """The chip's settings that later calls depend on. With `counts`, the mask is a number of elements."""

    counts: bool = False
    mask: int = ALL_LANES
    atomic: str | None = None
    atomic_type: str | None = None
    hf32: bool = False
    others: tuple[tuple[str, Any], ...] = ()


class Program(NamedTuple):
    """A kernel as it is compiled for one kind of core. Records name a file by its place in `files`."""

    path: Path
    files: list[str]
    reads_extremes: bool


@dataclass
class Shared:
    """What the cores of one launch share while it is traced."""

    launch: LaunchState
    gm: list[Tensor]
    is_mixed: bool
    takes_turns: bool
    mail: Tensor | None
    """Where Matmul passes data between a cube core and its vector cores."""
    findings: dict[Hashable, Diagnostic]
    steps: dict[tuple[str, Registers], dict[bytes, Step]] = field(default_factory=lambda: defaultdict(dict))
    kernels: dict[Any, Kernel] = field(default_factory=dict)


class Kernel:
    """What a call's handler works on. `word` is the running call's name, and `templates` its template arguments."""

    def __init__(self, core: Core, program: Program, shared: Shared) -> None:
        self.core, self.builder, self.kind = core, core.builder, core.builder.core.kind
        self.program, self.shared = program, shared
        self.site, self.word, self.templates = Site("", 0), "", list[Any]()
        self.registers = Registers()
        self.signals = Counter[tuple[int, str]]()  # those among its own kind that it has yet to wait for
        self.parts: dict[type, Any] = {}  # the state of other modules, such as Matmul's
        self.total: Operand | None = None  # where the last ReduceSum left its result
        self.phase = 0  # how often it has waited for other cores
        self._tensors: dict[tuple[Any, ...], Tensor] = {}
        self._homes: dict[Site, dict[tuple[str, int], int]] = {}
        self._head, self._replies, self._overran = 0, None, False
        shared.kernels[core.builder.core] = self

    def part(self, kind: Callable[[Kernel], Any]) -> Any:
        return self.parts.get(kind) or self.parts.setdefault(kind, kind(self))  # type: ignore[call-overload]

    def set(self, **values: Any) -> None:
        """Change registers, by any name."""
        others = {name: values.pop(name) for name in list(values) if name not in Registers._fields}
        merged = tuple({**dict(self.registers.others), **others}.items())
        self.registers = self.registers._replace(**values, others=merged)

    def get(self, name: str, default: Any = None) -> Any:
        return dict(self.registers.others).get(name, default)

    def switches(self, *defaults: Any) -> list[Any]:
        """The template arguments that are not types."""
        given = [each for each in self.templates if not isinstance(each, str)]
        return [*given, *defaults[len(given) :]][: len(defaults)]

    def run(self, block: int, blocks: int, sub_block: int, sub_blocks: int, arguments: bytes) -> None:
        budget = self.builder.launch.budget
        words = (int(self.kind == "cube"), block, blocks, sub_block, sub_blocks, budget.max_instructions, IDLE_SECONDS)
        self.registers, self.word = Registers(), ""
        with child(self.program.path, *map(str, words)) as (records, self._replies):
            self.reply(arguments)
            registers, steps = self.registers, self.shared.steps[self.kind, self.registers]
            for line in records:
                head, _, body = line.partition(b" ")
                if self.registers is not registers:
                    registers, steps = self.registers, self.shared.steps[self.kind, self.registers]
                if step := steps.get(body):
                    step(self, head)
                else:
                    if len(steps) > _MOST_REMEMBERED:
                        steps.clear()
                    steps[body] = self._learn(head, body)
        if self.word != "end":
            raise error("unsupported", "the kernel's process was ended, some time after this line")

    def reply(self, value: int | bytes) -> None:
        assert self._replies
        with suppress(BrokenPipeError):  # its last records say why
            self._replies.write(b"%d\n" % (value % 2**64) if isinstance(value, int) else value)
            self._replies.flush()

    def _learn(self, head: bytes, body: bytes) -> Step:
        """Run a record for the first time, and give the quickest way to run it again."""
        name, file, line, templates, args = json.loads(body.decode(errors="replace"))
        site = Site(self.program.files[int(file)], line) if file.isdigit() else self.site
        if name != "PRINTF" and any(each in _UNSET for each in args):
            raise error("uninitialised", f"{name} is given a C++ variable that nothing has set", site)
        step: Step = partial(_run_live, name, site, templates, args)
        if name in ("GetValue", "SetValue") or name.endswith("a pointer"):
            step = self._element_access(name, site, *args)
        mark, registers, self._overran = self.builder.mark(), self.registers, False
        form = step(self, head)  # type: ignore[func-returns-value]
        if not form or form.live or self._overran:
            return step
        excerpt, origin, start = self.builder.since(mark), self.builder.origin, int(head)
        after = None if self.registers == registers else self.registers

        def repeat(kernel: Kernel, head: bytes) -> None:
            try:
                kernel.builder.repeat(excerpt, origin, int(head) - start)
            except NpusimError as fault:
                if fault.diagnostics[0].kind != "bounds" or len(excerpt.places) != 1:
                    raise
                step(kernel, head)
            if after:
                kernel.registers = after

        return repeat

    def note(self, kind: Kind, message: str, is_error: bool = False) -> None:
        """A fault after which the run goes on. Each line tells the first of its kind."""
        found = Diagnostic(kind, message, (str(self.site),), "error" if is_error else "warning")
        self.shared.findings.setdefault((self.site, kind, is_error), found)

    def note_overrun(self, tensor: Tensor, size: int, stores: bool) -> None:
        """A copy ends a little past its tensor. Only a load of the rest of the last block can do no harm."""
        padded = (tensor.nbytes + size) * 8 // tensor.dtype.bits
        message = f"{self.word} is out of bounds for '{tensor.name}': it {'writes' if stores else 'reads'} {size} bytes"
        message += f" past the end. Move the exact length with DataCopyPad. If '{tensor.name}' is allocated with room"
        message += f" to spare, give it {padded:,} elements"
        self.note("bounds", message, is_error=stores or size >= BLOCK)
        self._overran = True

    def begin(self, name: str, site: Site) -> None:
        self.site, self.word = site, name
        self.builder.at(site, (), name.removeprefix("Matmul."))

    def perform(self, name: str, site: Site, templates: list[Any], args: list[Any], head: int) -> Form | None:
        self.begin(name, site)
        self._head = head
        places = [each["L"][1] for each in args if isinstance(each, dict) and "L" in each]
        elsewhere = places and not any(SPACES[at] in SPACES_OF[self.kind] for at in places if at < len(SPACES))
        if elsewhere and name != "fault" and (self.shared.is_mixed or name == "InitBuffer"):
            if name == "GatherMask":
                self.reply(0)
            return None  # it is for the other kind of core
        self.templates = list(map(self._decode, templates))
        form, taken = choose(name, list(map(self._decode, args)))
        before, registers = len(self.builder), self.registers
        try:
            answer = form.handler(self, *taken)
        except ZeroDivisionError:
            raise error("input", f"{name} is given a size or a stride of 0. Check its tiling") from None
        except NpusimError as fault:
            # The chip does not hold a kernel to the size that it states for a tensor which it places itself.
            wider = [self.in_whole_buffer(each) if isinstance(each, Operand) else each for each in taken]
            if fault.diagnostics[0].kind != "bounds" or wider == taken or len(self.builder) > before + 1:
                raise
            self.registers, self.templates = registers, list(map(self._decode, templates))
            answer = form.handler(self, *wider)
        if answer is not None:
            self.reply(answer)
        return form

    def in_whole_buffer(self, operand: Operand) -> Operand:
        if not operand.tensor.may_alias:
            return operand
        return operand._replace(tensor=self._whole(operand.space), offset=operand.tensor.addr + operand.offset)

    def _whole(self, space: str) -> Tensor:
        return self.allocate(space.upper(), space, 0, getattr(self.core, space).size, self.site, may_alias=True)

    def _decode(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._decode, value))
        if not isinstance(value, dict):
            return value
        [(kind, items)] = value.items()
        if kind == "L":
            return self._local(*items)
        if kind == "G":
            dtype, number, offset, bypass = items
            if number < 0:
                raise error("bounds", f"{self.word} is given a GlobalTensor that points into no argument")
            return Operand(self.shared.gm[number], self._head + offset, element_type(dtype), 0, bool(bypass))
        if kind == "shaped":
            rank, shape, true_shape, _ = items[1]["ShapeInfo"]
            return self._decode(items[0])._replace(shape=tuple(shape[:rank]), true_shape=tuple(true_shape[:rank]))
        return as_struct(kind, self._decode(items)) if kind in STRUCTS else Params(struct=kind, values=items)

    def _local(self, dtype: str, number: int, address: int, size: int, *home: Any) -> Operand:
        if number >= len(SPACES):
            cause = "Take it from a queue or a TBuf, after InitBuffer"
            raise error("bounds", f"{self.word} is given a LocalTensor that has no memory. {cause}")
        element, space = element_type(dtype), SPACES[number]
        tensor = self._allocated(space, *home) if home[0] else self.tensor_at(space, address)
        return Operand(tensor, address - tensor.addr, element, size * 8 // element.bits)

    def _allocated(self, space: str, file: str, line: int, index: int, start: int, size: int) -> Tensor:
        site = Site(self.program.files[int(file)], line) if file.isdigit() else self.site
        names, homes = _variables(site) or [space.upper()], self._homes.setdefault(site, {})
        # A line may set up several queues. Each begins with its slot 0, and takes the line's next name.
        turn = homes.setdefault((space, start), max(homes.values(), default=-1) + (index <= 0))
        name = names[turn % len(names)]
        if index != _HAND_PLACED:
            return self.allocate(name + f"_{index}" * (index >= 0), space, start, size, site)
        return self.allocate(name, space, start, size or BLOCK, site, may_alias=True)

    def allocate(self, name: str, space: str, start: int, size: int, site: Site, may_alias: bool = False) -> Tensor:
        key = (name, space, start, size)
        if key not in self._tensors:
            buffer, origin = getattr(self.core, space), self.builder.origin
            self.builder.at(site)
            size = min(size, max(BLOCK, buffer.size - start)) if may_alias else size
            count, dtype = (size // 8, "int64") if space == "fb" else (size, "uint8")  # FB counts scales, not bytes
            tensor = buffer.alloc(count, dtype, name=name, addr=start - start % BLOCK if may_alias else start).tensor
            buffer.require_fit()
            tensor.may_alias, tensor.follows = tensor.may_alias or may_alias, 0 if may_alias else BLOCK
            self._tensors[key], self.builder.origin = tensor, origin
        return self._tensors[key]

    def reserved(self, name: str, size: int, below: int = 0) -> Operand:
        """Bytes at the end of UB, which the vendor reserves, to stand for a register."""
        tensor = self.allocate(f"register_{name}", "ub", self.core.ub.size - below - size, size, self.site, True)
        return Operand(tensor, 0, TYPES["uint8"], size)

    def borrow(self, operand: Operand, size: int) -> Operand:
        """A tensor's bytes as the running call's scratch. Under that name, the checks see that its values are lost."""
        if operand.tensor.name.startswith("scratch"):
            return operand.of("uint8")._replace(size=size)
        self.require_aligned(operand, "scratch")
        tensor = self.allocate(
            f"scratch_of_{self.word}", "ub", operand.address, size, self.site, bool(operand.tensor.may_alias)
        )
        return Operand(tensor, 0, TYPES["uint8"], size)

    def spoil(self, operand: Operand) -> None:
        """Overwrite the first block of what the vendor's routine works in, and ours does not need."""
        self.core.fill(self.borrow(operand, BLOCK).of("uint16").flat(BLOCK // 2), 0xFFFF)

    def require_aligned(self, operand: Operand, role: str) -> None:
        if operand.address % BLOCK:
            problem = f"the {role} of {self.word} starts at UB byte {operand.address}"
            raise error("alignment", f"{problem}, but needs a multiple of {BLOCK} bytes")

    def tensor_at(self, space: str, address: int) -> Tensor:
        """The tensor that a bare address lies in: the latest there, or else the whole buffer."""
        known = reversed([*self.builder.launch.tensors.known.values(), *self._tensors.values()])
        holding = (t for t in known if t.space == space and t.addr <= address < t.addr + t.nbytes)
        return next((t for t in holding if not t.name.startswith("scratch_of")), None) or self._whole(space)

    def operand_at(self, space: str, address: int, dtype: str) -> Operand:
        tensor = self.tensor_at(space, address)
        return Operand(tensor, address - tensor.addr, element_type(dtype), 0)

    def top(self, space: str) -> int:
        """Where the buffer's unused part starts."""
        return round_up(self.get(f"{space} top", 0), BLOCK)

    def _element_access(self, name: str, site: Site, place: dict[str, list[Any]], code: int) -> Step:
        """GetValue, SetValue and their like through a pointer. Each run gives the place, and the bits to store."""
        if code and (found := line_of_code(self.program.path, code)):
            site = Site(self.program.files[found[0]], found[1])
        self.begin(name, site)
        self._head, stores = 0, name.startswith(("Set", "store"))
        is_foreign = "L" in place and place["L"][1] < len(SPACES) and SPACES[place["L"][1]] not in SPACES_OF[self.kind]
        if is_foreign and self.shared.is_mixed:
            return lambda kernel, head: None if stores else kernel.reply(0)
        operand, anywhere = self._decode(place), "L" in place and not place["L"][4]
        whole = TYPES["int64" if operand.dtype.bits == 64 else f"uint{max(8, operand.dtype.bits)}"]

        def access(kernel: Kernel, head: bytes) -> None:
            kernel.builder.at(site, (), name)
            address, *bits = map(int, head.split(b","))
            tensor = kernel.tensor_at(operand.space, address) if anywhere else operand.tensor
            if tensor.may_alias and not tensor.addr <= address < tensor.addr + tensor.nbytes:
                tensor = kernel._whole(tensor.space)
            element = tensor.window(address - tensor.addr, (), (), whole)
            if stores:
                kernel.core.store(element, (bits[0] + 2**63) % 2**64 - 2**63)
            else:
                kernel.reply(kernel.value_of(element))

        return access

    def value_of(self, element: View) -> int:
        """Load an integer into a register, and wait for its value."""
        return int(self.core.load(element))


def _run_live(name: str, site: Site, templates: list[Any], args: list[Any], kernel: Kernel, head: bytes) -> Any:
    return kernel.perform(name, site, templates, args, int(head))


def element_type(name: str) -> DType:
    return TYPES[_STORED_AS.get(name, name)]


def _variables(site: Site) -> list[str]:
    """What the line calls the queues or the tensors that it gives memory to."""
    linecache.checkcache(site.file)
    before, line, after = (linecache.getline(site.file, site.line + step) for step in (-1, 0, 1))
    for text in (line, line + after * (";" not in line), before * (";" not in before) + line):
        for pattern in _NAMED:
            if found := [each[1] for each in re.finditer(pattern, text)]:
                return found
    return []


@contextmanager
def child(program: Path, *words: str) -> Iterator[tuple[IO[bytes], Any]]:
    """The records of a run of the program, and the pipe for replies. It never outlives the block."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([program, *words], bufsize=1 << 16, **pipes)  # type: ignore[call-overload]
    try:
        yield process.stdout, process.stdin
    finally:
        process.kill()
        process.wait()
        process.stdout.close()
        with suppress(BrokenPipeError):
            process.stdin.close()
