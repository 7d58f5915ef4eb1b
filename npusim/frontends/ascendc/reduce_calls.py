"""The vector unit's reductions: of blocks, pairs and repeats, and of whole tensors."""

from typing import Any

from npusim.dtypes import BLOCK
from npusim.errors import error
from npusim.frontends.ascendc.kernel import ALL_LANES, Kernel
from npusim.frontends.ascendc.lanes import BLOCKS, Part, Strided, masked, per_repeat, repeated
from npusim.frontends.ascendc.table import Operand, call, lacks
from npusim.isa.layouts import ceil_div, round_up
from npusim.isa.views import View

_FUNCTIONS = ("sum", "max", "min")
_VALUE_INDEX, _INDEX_VALUE, _ONLY_VALUE, _ONLY_INDEX = range(4)


def _function(kernel: Kernel) -> str:
    """From the call's name, or else from its first template argument, which then goes."""
    return kernel.word[-3:].lower() if kernel.word[-3:].lower() in _FUNCTIONS else _FUNCTIONS[kernel.templates.pop(0)]


def _sources(kernel: Kernel, src: Operand, mask: Any, repeats: int, block: int, repeat: int) -> list[Part]:
    kernel.core.scalar_work("call")
    return list(masked(kernel, mask, repeats, [Strided(src, block, repeat)]))


def _lanes(view: View, lanes: Any) -> Any:
    return view.size // len(view) if lanes is None else lanes


@call("BlockReduceSum BlockReduceMax BlockReduceMin PairReduceSum", "L L i32 mask i32 i32 i32")
def reduce_groups(
    kernel: Kernel, dst: Operand, src: Operand, repeats: int, mask: Any, pitch: int, *strides: int
) -> None:
    """The result's stride counts the results of one repeat."""
    in_pairs = "Pair" in kernel.word
    operation = getattr(kernel.core, f"{'pair' if in_pairs else 'block'}_{_function(kernel)}")
    width = 2 if in_pairs else src.dtype.per_block
    step = pitch * per_repeat(src) // width
    for [view], lanes, first in _sources(kernel, src, mask, repeats, *strides):
        shape = (*view.shape[:-1], ceil_div(view.shape[-1], width))
        results = dst.past(first * step).view(shape, (step, shape[-1], 1)[:: 2 if view.ndim == 2 else 1])
        operation(results, view, lanes=_lanes(view, lanes))


@call("ReduceDataBlock ReducePairElem", "L L mask i32 i32 i32 i32")
def reduce_groups_by_template(
    kernel: Kernel, dst: Operand, src: Operand, mask: Any, repeats: int, *strides: int
) -> None:
    reduce_groups(kernel, dst, src, repeats, mask, *strides)


@call("WholeReduceSum WholeReduceMax WholeReduceMin ReduceRepeat", "L L mask i32 i32 i32 i32 n?")
def reduce_repeats(kernel: Kernel, dst: Operand, src: Operand, mask: Any, repeats: int, *rest: Any) -> None:
    function, (pitch, block, repeat, order) = _function(kernel), rest
    order = _ONLY_VALUE if function == "sum" else order or _VALUE_INDEX
    step = pitch * (2 if order in (_VALUE_INDEX, _INDEX_VALUE) else 1)
    sources = _sources(kernel, src, mask, repeats, block, repeat)
    _keep_extreme(kernel, function, sources)
    for [view], lanes, first in sources:
        if order == _ONLY_INDEX:
            places = dst.of("uint32").past(first * step).view((len(view),), (step,))
            getattr(kernel.core, f"arg{function}")(places, view, lanes=_lanes(view, lanes))
            continue
        values = dst.past(first * step + (order == _INDEX_VALUE)).view((len(view),), (step,))
        if order == _ONLY_VALUE:
            getattr(kernel.core, f"reduce_{function}")(values, view, lanes=_lanes(view, lanes))
        else:
            places = _indices(dst).past(first * step + (order == _VALUE_INDEX)).view((len(view),), (step,))
            getattr(kernel.core, f"arg{function}")(places, view, values=values, lanes=_lanes(view, lanes))


@call("RepeatReduceSum", "L L i32 i32 i32 i32 i32 i32")
def repeat_sum(kernel: Kernel, dst: Operand, src: Operand, repeats: int, mask: int, *strides: int) -> None:
    _, block, pitch, repeat = strides
    reduce_repeats(kernel, dst, src, mask, repeats, pitch, block, repeat, None)


def _indices(dst: Operand) -> Operand:
    return dst.of(f"uint{dst.dtype.bits}")


@call("ReduceSum", "L L L i32", live=True)
def sum_count(kernel: Kernel, dst: Operand, src: Operand, work: Operand, count: int) -> None:
    """The chip sums in a register, and leaves `work` as it is."""
    kernel.core.scalar_work("call")
    count = count if kernel.switches(True)[0] else kernel.registers.mask % 2**64
    if count > 0:
        kernel.core.total(dst.flat(1), src.flat(count))
        _deliver(kernel, dst, dst)


def _deliver(kernel: Kernel, dst: Operand, result: Operand) -> None:
    """The Scalar unit waits for the result, and stores it."""
    kernel.core.store(dst.view((), ()), kernel.core.load(result.view((), ())))
    kernel.set(counts=False, mask=ALL_LANES)
    kernel.total = dst


@call("ReduceMax ReduceMin", "L L L i32 n?", live=True)
@call("ReduceSum ReduceMax ReduceMin", "L L L mask i32 i32 n?", live=True)
def reduce_tensor(kernel: Kernel, dst: Operand, src: Operand, work: Operand, *extent: Any) -> None:
    """Each repeat is reduced into `work`, and those results in turn."""
    core, function, with_index = kernel.core, _function(kernel), extent[-1]
    if len(extent) == 2:
        kernel.set(counts=True, mask=max(0, extent[0]))
        sources = _sources(kernel, src, None, 1, 1, BLOCKS)
    else:
        sources = list(masked(kernel, extent[0], extent[1], [Strided(src, 1, extent[2])], most=65535))
    _keep_extreme(kernel, function, sources)
    if sources and with_index:
        levels = _extremes(kernel, function, work, sources)
        place = _place(kernel, levels, BLOCKS if len(extent) == 2 else extent[2])
        _deliver(kernel, dst, levels[-1])
        core.store(_indices(dst).past(1).view((), ()), place)
    elif sources:
        reduce, results = getattr(core, f"reduce_{function}"), work.flat(sum(len(part.views[0]) for part in sources))
        for [view], chosen, first in sources:
            reduce(results[first : first + len(view)], view, lanes=_lanes(view, chosen))
        if results.size > 1:
            reduce(work.flat(1), results, results)
        _deliver(kernel, dst, work)


def _extremes(kernel: Kernel, function: str, work: Operand, sources: list[Part]) -> list[Operand]:
    """Each level keeps a value and its lane for each repeat of the one below."""
    levels, lanes = list[Operand](), per_repeat(work)
    while sources:
        count = sum(len(part.views[0]) for part in sources)
        for [view], chosen, first in sources:
            values, places = (
                each.view((len(view),), (2,)) for each in (work.past(2 * first), _indices(work).past(2 * first + 1))
            )
            getattr(kernel.core, f"arg{function}")(places, view, values=values, lanes=_lanes(view, chosen))
        levels.append(work)
        whole, rest = divmod(2 * count, lanes)
        jobs = [(0, whole, 2**lanes // 3), (whole, 1, 2**rest // 3)] if count > 1 else []  # every other lane
        sources = [repeated(kernel, [Strided(work)], *job) for job in jobs if job[1] and job[2]]
        work = work.past(round_up(2 * count, work.dtype.per_block))
    return levels


def _place(kernel: Kernel, levels: list[Operand], stride: int) -> int:
    """The lanes of the levels lead back down to the first extreme."""
    place = 0
    for level in reversed(levels):
        pitch = stride * level.dtype.per_block if level is levels[0] else per_repeat(level)
        place = place // 2 * pitch + kernel.value_of(_indices(level).past(place + 1).view((), ()))
    return place


def _keep_extreme(kernel: Kernel, function: str, sources: list[Part]) -> None:
    """The chip keeps the best of all repeats in a register. Ours is in UB, and only for a kernel that reads it."""
    if function != "sum" and sources and kernel.program.reads_extremes:
        size = round_up(9 * sum(len(part.views[0]) for part in sources), BLOCK) + 2 * BLOCK
        room = kernel.reserved("extremes", size, below=BLOCK).of(sources[0].views[0].dtype)
        kernel.set(extremes=tuple(_extremes(kernel, function, room, sources)))


@call("GetReduceMaxMinCount", "n", live=True)
def last_extreme(kernel: Kernel, is_index: int) -> int:
    if not (levels := kernel.get("extremes")):
        raise error(
            "uninitialised", "GetReduceMaxMinCount has no result to give. Call WholeReduceMax or the like first"
        )
    return _place(kernel, list(levels), BLOCKS) if is_index else kernel.value_of(_indices(levels[-1]).view((), ()))


@call("GetAccVal", "n", live=True)
def last_total(kernel: Kernel, _: int) -> int:
    if (dst := kernel.total) is None:
        raise lacks("GetAccVal before any ReduceSum")
    return kernel.value_of(_indices(dst).view((), ()))
