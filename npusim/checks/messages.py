"""The words for races and memory faults: the bytes, both lines, and the advice."""

from npusim.checks.extents import bytes_of_cells, common_bytes
from npusim.checks.findings import Text
from npusim.checks.fixes import RaceFix
from npusim.checks.shadow import READ, SPOIL, WRITE, Access, StaleRead
from npusim.errors import Kind
from npusim.isa.cells import Cells
from npusim.isa.links import Links
from npusim.isa.program import CoreId, Launch, Program
from npusim.isa.views import Tensor

Row = tuple[CoreId, int, str]
"""An instruction, by core and position, and what to say of it."""

_DOES = {READ: "reads them", WRITE: "writes them", SPOIL: "pads them with rubbish"}
_MAY_BE = {READ: "reading them", WRITE: "writing them", SPOIL: "padding them with rubbish"}


def unwritten_output(tensor: Tensor, cells: Cells, missing: list[int]) -> Text:
    whole = len(missing) == len(cells.of[tensor.view])
    title = f"output {tensor.name} is " + ("never written" if whole else "left partly unwritten")
    detail = f"Nothing writes {bytes_of_cells(tensor.view, cells, missing)}, so they hold whatever was there before."
    return Text("uninitialised", [title, detail, "Write them, or give the tensor initial values."], [tensor.site])


class Wording:
    """For the faults of one launch."""

    def __init__(self, program: Program, launch: Launch, links: Links) -> None:
        self._program, self._launch, self._links = program, launch, links

    def text(self, kind: Kind, title: str, rows: list[Row], *advice: str) -> Text:
        """A title, a line for each instruction with its place, pipe and iteration, and the advice."""
        streams, several_cores = self._launch.streams, len({core for core, _, _ in rows}) > 1
        instructions = [self._program.instructions[streams[core].ops[position]] for core, position, _ in rows]
        site_width, op_width = max(len(str(i.site)) for i in instructions), max(len(i.op) for i in instructions)
        cores = " and ".join(dict.fromkeys(str(core) for core, _, _ in rows))
        step = f", in {self._launch.name}" if len(self._program.launches) > 1 else ""
        lines = [f"{title}, {'cores' if several_cores else 'core'} {cores}{step}"]
        for instruction, (core, position, says) in zip(instructions, rows, strict=True):
            pipe = instruction.pipe.upper() + f" of {core}" * several_cores
            iteration = self._program.describe_iteration(streams[core], position)
            lines.append(f"{instruction.site!s:{site_width}}  {instruction.op:{op_width}}  {pipe} {says}{iteration}")
        return Text(kind, [*lines, *advice], [instruction.site for instruction in instructions])

    def race(self, earlier: Access, later: Access) -> Text:
        atomic = "them atomically ({})"
        does = _DOES.get(later.touch.mode) or f"updates {atomic.format(later.touch.mode)}"
        may_be = _MAY_BE.get(earlier.touch.mode) or f"updating {atomic.format(earlier.touch.mode)}"
        still = "still " if earlier.core == later.core else ""
        rows = [(*later[:2], does), (*earlier[:2], f"may {still}be {may_be}")]
        fix = RaceFix(self._program, self._launch, self._links, earlier, later)
        return self.text("race", f"race on {_subject(later, earlier)}", rows, *fix.lines())

    def never_written(self, stale: StaleRead, cells: Cells) -> Text:
        read, view = stale.read, stale.read.touch.view
        title = f"uninitialised read of {bytes_of_cells(view, cells, stale.cells)} (tensor {view.tensor.name})"
        if read.touch.mode == READ:
            says, mend = "reads them", "Write them first, or read only the part that holds values"
        else:
            says, mend = f"updates them atomically ({read.touch.mode})", "Give them a starting value first"
        return self.text("uninitialised", title, [(*read[:2], says)], f"Nothing has written them. {mend}.")

    def spare_lanes(self, read: Access) -> Text:
        title = f"spare lanes of tensor {read.touch.view.tensor.name} are uninitialised"
        rows = [(*read[:2], "computes on them")]
        advice = "Those results are never used. To save the work, slice the operands to the part that holds values."
        return self.text("uninitialised", title, rows, advice)

    def spoilt(self, read: Access, writer: Access) -> Text:
        rows = [(*read[:2], "reads them"), (*writer[:2], "padded them with rubbish")]
        advice = "A load fills its last 32-byte block. Give that copy a pad value, or read only what it loaded."
        return self.text("uninitialised", f"uninitialised read of {_subject(read, writer)}", rows, advice)

    def overlap(self, read: Access, writer: Access, overwritten: bool) -> Text:
        mine, other = read.touch.view.tensor.name, writer.touch.view.tensor.name
        rows = [(*read[:2], f"reads them as {mine}"), (*writer[:2], f"wrote them last, as {other}")]
        if overwritten:
            advice = (
                f"The values of {mine} are lost. Move one of the tensors, or finish with {mine} before writing {other}."
            )
        else:
            advice = f"Nothing has written them as {mine}. To see {other} in another shape or type, take a view of it."
        title = f"tensors {mine} and {other} overlap on {common_bytes([read.touch.view, writer.touch.view])}"
        return self.text("uninitialised", title, rows, advice)

    def shared_line(self, first: Access, second: Access) -> Text:
        size, view = self._program.hardware.scalar.cache_line, second.touch.view
        start = view.address // size * size
        title = (
            f"scalar stores share the cache line at GM bytes {start}..{start + size - 1} (tensor {view.tensor.name})"
        )
        rows = [(*store[:2], f"writes {common_bytes([store.touch.view])}") for store in (second, first)]
        advice = (
            "Each core writes the whole line back, so values can be lost. "
            f"Keep the cores' values {size} bytes apart, or copy them out of UB."
        )
        return self.text("race", title, rows, advice)


def _subject(one: Access, other: Access) -> str:
    views = [one.touch.view, other.touch.view]
    names = list(dict.fromkeys(view.tensor.name for view in views))
    return f"{common_bytes(views)} (tensor{'s' * (len(names) > 1)} {' and '.join(names)})"
