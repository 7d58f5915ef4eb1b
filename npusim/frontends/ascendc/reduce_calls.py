"""The vector unit's reductions: of blocks, pairs and repeats, and of whole tensors."""

from typing import Any

from npusim.dtypes import BLOCK
from npusim.frontends.ascendc.kernel import ALL_LANES, Kernel
from npusim.frontends.ascendc.lanes import BLOCKS, Part, Strided, masked, per_repeat
from npusim.frontends.ascendc.table import Operand, call, lacks
from npusim.isa.layouts import ceil_div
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
    for [view], lanes, first in _sources(kernel, src, mask, repeats, block, repeat):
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


@call("ReduceSum ReduceMax ReduceMin", "L L L i32 n?", "L L L mask i32 i32 n?", live=True)
def reduce_tensor(kernel: Kernel, dst: Operand, src: Operand, work: Operand, *extent: Any) -> None:
    """Each repeat is reduced into the scratch, and those results in turn. The Scalar unit stores the last."""
    core, function = kernel.core, _function(kernel)
    if len(extent) == 2:
        if kernel.switches(True)[0]:
            kernel.set(counts=True, mask=max(0, extent[0]))
        sources, with_index = _sources(kernel, src, None, 1, 1, BLOCKS), extent[1]
    else:
        sources, with_index = list(masked(kernel, *extent[:2], [Strided(src, 1, extent[2])], most=65535)), extent[3]
    kernel.set(counts=False, mask=ALL_LANES)
    if not sources:
        return
    count = sum(len(part.views[0]) for part in sources)
    if function == "sum" and len(extent) == 2:  # which the chip does in a register, leaving `work` as it is
        work = spare(kernel, src, count)
    reduce, results = getattr(core, f"reduce_{function}"), work.flat(count)
    for [view], chosen, first in sources:
        reduce(results[first : first + len(view)], view, lanes=_lanes(view, chosen))
    if with_index:
        place = _first_place(kernel, function, work, count, sources)
        reduce(dst.flat(1), results, results)
        core.store(_indices(dst).past(1).view((), ()), place)
    else:
        if count > 1:
            reduce(work.flat(1), results, results)
        core.store(dst.view((), ()), core.load(results[0]))
    kernel.total = dst


def spare(kernel: Kernel, like: Operand, count: int) -> Operand:
    """Room that no kernel may rely on: the end of UB, which the vendor's calls keep for themselves."""
    size = ceil_div(like.dtype.nbytes(count), BLOCK) * BLOCK
    tensor = kernel.allocate("reserved", "ub", kernel.core.ub.size - BLOCK - size, size, kernel.site, may_alias=True)
    return Operand(tensor, 0, like.dtype, count)


def _first_place(kernel: Kernel, function: str, work: Operand, count: int, sources: list[Part]) -> int:
    """The index of the extreme: its repeat, and then its lane there."""
    core, lanes, found = kernel.core, per_repeat(work), _indices(spare(kernel, work, 2))
    best = 0
    for start in range(0, count, lanes):
        getattr(core, f"arg{function}")(found.flat(1), work.past(start).flat(min(lanes, count - start)))
        other = start + kernel.value_of(found.view((), ()))
        if start:
            held, challenger = (core.load(work.past(each).view((), ())) for each in (best, other))
            other = other if (challenger > held if function == "max" else challenger < held) else best
        best = other
    [view], chosen, first = next(part for part in reversed(sources) if part.first <= best)
    row = view[best - first : best - first + 1]
    getattr(core, f"arg{function}")(found.flat(1), row, lanes=_lanes(row, chosen))
    return (row.address - sources[0].views[0].address) * 8 // row.dtype.bits + kernel.value_of(found.view((), ()))


@call("GetAccVal", "n", live=True)
def last_total(kernel: Kernel, _: int) -> int:
    if (dst := kernel.total) is None:
        raise lacks("GetAccVal before any ReduceSum")
    return kernel.value_of(_indices(dst).view((), ()))
