"""`core.repeat`: the instructions of a function's first call serve its later calls, at other places in GM."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from numbers import Number
from types import FunctionType, MethodType, NoneType
from typing import Any, NamedTuple

from npusim.errors import NpusimError, error
from npusim.isa.views import Tensor, View
from npusim.lang.builder import Builder, Excerpt
from npusim.lang.source import LIBRARY, OWNERS

_MOST_KEPT = 20_000
"""Calls that a launch remembers. A kernel with more has few that are alike."""
_IMMUTABLE = (Number, str, slice, View, NoneType)


class Recording(NamedTuple):
    """What a call did: its instructions, with GM tensors at `starts`, the slot it left each ring at, and its result."""

    excerpt: Excerpt
    starts: dict[Tensor, int]
    slots: dict[View, int]
    result: Any


class Repeats:
    """The recorded calls of a launch.

    The library's functions are known by their keys alone, and cores share them. A user's is also known by its core and
    by what it closes over, so that leaving something out of a key costs speed and no more.

    A run that computes values runs every call, and holds it to the recording. One that is `trusting` does that only at
    a function's 1st, 2nd, 4th, 8th... repeat.
    """

    def __init__(self, trusting: bool) -> None:
        self._trusting, self._kept = trusting, 0
        self._known: dict[Hashable, tuple[tuple[View, ...], dict[tuple[int, ...], Recording]]] = {}
        self._repeated = Counter[object]()
        self._alive: dict[int, object] = {}  # what a likeness names by its id

    def call(self, builder: Builder, function: Callable[..., Any], arguments: tuple[Any, ...], key: Any) -> Any:
        code, rings, starts = getattr(function, "__code__", function), builder.rings, dict[Tensor, int]()
        by_library = isinstance(function, FunctionType) and OWNERS[function.__code__.co_filename] == LIBRARY
        met: dict[int, object] = {}
        if not by_library:
            key = key, builder.core.index, _captured(function, met)
        likeness = code, builder.core.kind, builder.region, builder.callers(), _form((*arguments, key), starts)
        try:
            turning, recordings = self._known.get(likeness) or ((), {})
            known = recordings.get(tuple([rings[first].slot for first in turning]))
        except (TypeError, KeyError):  # a register or a list is among them, or this core has other rings
            return function(*arguments)
        if known:
            shifts = {tensor: start - known.starts[tensor] for tensor, start in starts.items()}
            times = self._repeated[code] = self._repeated[code] + 1
            if self._trusting and times & (times - 1) and _replay(builder, known, shifts):
                return known.result

        mark, effects = builder.mark(), builder.effects
        before = {first: (ring.slot, ring.turns) for first, ring in rings.items()}
        result = function(*arguments)
        plain = builder.effects == effects  # it allocated nothing, and read no value
        plain = plain and (by_library or _can_return_again(result))
        turned = {
            first: rings[first].slot for first, was in before.items() if (rings[first].slot, rings[first].turns) != was
        }
        if known:
            if not (plain and builder.has_emitted(mark, known.excerpt, shifts) and (turned, result) == known[2:]):
                name = getattr(function, "__name__", "the function")
                advice = "Pass all that it depends on as arguments, or in `key`"
                raise error("input", f"repeat: {name} did something else than in an earlier call like this. {advice}")
        elif plain and self._kept < _MOST_KEPT and (not recordings or tuple(turned) == turning):
            recordings[tuple([before[first][0] for first in turned])] = Recording(
                builder.since(mark), starts, turned, result
            )
            self._known[likeness], self._kept = (tuple(turned), recordings), self._kept + 1
            self._alive |= met
        return result


def _captured(thing: object, met: dict[int, object]) -> object:
    """A function as its code and all that it closes over. What could change is known by its id, and goes into `met`."""
    if isinstance(thing, _IMMUTABLE):
        return thing
    if isinstance(thing, MethodType):
        return _captured(thing.__func__, met), _captured(thing.__self__, met)
    is_new, met[id(thing)] = id(thing) not in met, thing
    if not isinstance(thing, FunctionType):
        return id(thing)
    held = [*(thing.__defaults__ or ()), *(thing.__kwdefaults__ or {}).values()]
    for cell in thing.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            held.append(cell.cell_contents)
    return thing.__code__, [_captured(each, met) for each in held if is_new]


def _can_return_again(result: object) -> bool:
    if isinstance(result, tuple):
        return all(map(_can_return_again, result))
    if isinstance(result, View):
        return result.space != "gm"
    return isinstance(result, _IMMUTABLE) and result == result  # a NaN would not match its recording


def _replay(builder: Builder, known: Recording, shifts: dict[Tensor, int]) -> bool:
    """False if a place is refused. The function then runs, and the fault gets its own line."""
    try:
        builder.repeat(known.excerpt, builder.origin, shifts)
    except NpusimError:
        if builder.launch.budget.exceeded:
            raise
        return False
    for first, slot in known.slots.items():
        ring = builder.rings[first]
        ring.slot, ring.turns = slot, ring.turns + 1
    return True


def _form(things: Iterable[Any], starts: dict[Tensor, int]) -> tuple[Any, ...]:
    """The things, but for where each GM tensor's first view starts, which goes into `starts`."""
    form = []
    for thing in things:
        kind = thing.__class__
        if kind is View:
            if thing.space == "gm":
                thing = thing.form, thing.offset - starts.setdefault(thing.tensor, thing.offset)
        elif kind is float:
            thing = thing.hex()  # 0.0 equals -0.0, and 1.0 equals 1
        elif kind is slice:
            thing = thing.start, thing.stop, thing.step
        elif kind is not int and isinstance(thing, tuple | list):
            thing = _form(thing, starts)
        form.append(thing)
    return tuple(form)
