"""The Scalar unit's data cache, which is coherent with neither GM nor other cores, so that order is not enough."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np

from npusim.checks.findings import Findings, Messages, Row, Severity, common_bytes
from npusim.checks.ordering import Ordering
from npusim.isa.cells import run_starts
from npusim.isa.program import CoreId
from npusim.isa.scalar import CleanCache, Load, Store
from npusim.isa.views import Tensor, View


class _Touch(NamedTuple):
    """One run of an instruction on GM."""

    core: CoreId
    position: int
    place: View
    writes: bool


@dataclass
class _Stay:
    """A line's time in one core's cache, from the access that fetches it to the instruction that cleans it."""

    fetch: _Touch
    clean: int | None = None
    loads: dict[View, _Touch] = field(default_factory=dict)  # the last of each element
    stores: dict[View, _Touch] = field(default_factory=dict)  # the first


class CacheCheck:
    """One launch, at whose end every cache is cleaned. Accesses in no fixed order are races, and reported as such."""

    def __init__(self, ordering: Ordering, findings: Findings, messages: Messages) -> None:
        self._precedes, self._launch = ordering.precedes, ordering.launch
        self._findings, self._messages = findings, messages
        self._size = self._launch.hardware.scalar.cache_line
        self._stays: dict[Tensor, dict[int, list[_Stay]]] = defaultdict(lambda: defaultdict(list))

    def run(self, cached: set[Tensor]) -> None:
        """`cached` are the tensors that the launch writes, and that some scalar access touches."""
        instructions = self._launch.instructions
        watched = np.array([isinstance(i, CleanCache) or bool(i.gm and i.gm.tensor in cached) for i in instructions])
        copies = [copy for core in self._launch.streams for copy in self._follow(core, watched)]
        for lines in self._stays.values():
            for stays in lines.values():
                for one, other in combinations(stays, 2) if any(stay.stores for stay in stays) else ():
                    if one.fetch.core != other.fetch.core:
                        self._between_cores(one, other)
        held = {tensor: np.array(sorted(lines)) for tensor, lines in self._stays.items()}
        for copy in copies:
            if (numbers := held.get(copy.place.tensor)) is not None:
                starts, width = np.sort(run_starts(copy.place)), copy.place.pattern.width
                first, last = np.searchsorted(
                    numbers, [starts[0] // self._size, (starts[-1] + width) // self._size + 1]
                )
                for line in numbers[first:last].tolist():
                    if _meets(starts, width, line * self._size, self._size):
                        for stay in self._stays[copy.place.tensor][line]:
                            self._against_copy(stay, copy, starts)

    def _follow(self, core: CoreId, watched: np.ndarray) -> Iterator[_Touch]:
        """Note a core's stays, and give its copies."""
        stream, held = self._launch.streams[core], dict[tuple[Tensor, int], _Stay]()
        positions = np.flatnonzero(watched[stream.ids])
        numbers = np.searchsorted(self._launch.gm_positions(stream), positions)
        for position, number in zip(positions.tolist(), numbers.tolist(), strict=True):
            instruction = self._launch.at(core, position)
            place = stream.places[number] if instruction.gm else None
            keys = [(place.tensor, place.address // self._size)] if place else list(held)
            if isinstance(instruction, CleanCache) or place is None:
                for key in held.keys() & keys:
                    held.pop(key).clean = position
                continue
            touch = _Touch(core, position, place, any(view.space == "gm" for view in instruction.writes))
            if not isinstance(instruction, Load | Store):
                yield touch
                continue
            if (key := keys[0]) not in held:
                held[key] = _Stay(touch)
                self._stays[place.tensor][key[1]].append(held[key])
            if touch.writes:
                held[key].stores.setdefault(place, touch)
            else:
                held[key].loads[place] = touch

    def _before(self, one: _Touch, other: _Touch) -> bool:
        return self._precedes(one.core, one.position, other.core, other.position)

    def _cleaned_before(self, stay: _Stay, other: _Touch) -> bool:
        return stay.clean is not None and self._precedes(stay.fetch.core, stay.clean, other.core, other.position)

    def _between_cores(self, one: _Stay, other: _Stay) -> None:
        if self._cleaned_before(one, other.fetch) or self._cleaned_before(other, one.fetch):
            return
        if one.stores and other.stores:
            advice = (
                "Each core writes the whole line back, so values can be lost. "
                f"Keep the cores' values {self._size} bytes apart, or copy them out of UB."
            )
            first, second = (next(iter(stay.stores.values())) for stay in (one, other))
            self._shared_line("scalar stores share", second, first, advice, "error")
            return
        writer, reader = (one, other) if one.stores else (other, one)
        for store in writer.stores.values():
            start, width = np.array([store.place.address]), store.place.pattern.width
            for load in _within(reader.loads, start, width):
                if self._before(store, load):
                    self._stale(store, load, cached=self._cleaned_before(writer, load))

    def _against_copy(self, stay: _Stay, copy: _Touch, starts: np.ndarray) -> None:
        width = copy.place.pattern.width
        if not copy.writes:
            for store in _within(stay.stores, starts, width):
                if self._before(store, copy) and not self._cleaned_before(stay, copy):
                    self._stale(store, copy, cached=False)
            return
        if stay.stores:
            advice = (
                "A scalar store is written back later as a whole line, and a copy goes round the cache, so either can "
                "undo the other. Put the value into the tile in UB, or into a line that no copy writes."
            )
            store = next(iter(stay.stores.values()))
            # Taking turns ought to be safe, but has failed on the chip.
            earlier = copy.position < stay.fetch.position if copy.core == store.core else self._before(copy, stay.fetch)
            in_turn = earlier or self._cleaned_before(stay, copy)
            self._shared_line("a scalar store and a copy share", store, copy, advice, "warning" if in_turn else "error")
        for load in _within(stay.loads, starts, width):
            if self._before(copy, load) and not self._before(copy, stay.fetch):
                self._stale(copy, load, cached=True)

    def _shared_line(self, who: str, store: _Touch, other: _Touch, advice: str, severity: Severity) -> None:
        def rows() -> list[Row]:
            return [(each.core, each.position, f"writes {common_bytes([each.place])}") for each in (store, other)]

        start = store.place.address // self._size * self._size
        title = f"{who} the cache line at GM bytes {start}..{start + self._size - 1} (tensor {store.place.tensor.name})"
        key = ("line", *(self._launch.at(each.core, each.position).site for each in (store, other)))
        self._findings.add(
            key, severity, lambda: self._messages.text("race", title, rows(), advice), [other.core, store.core]
        )

    def _stale(self, write: _Touch, read: _Touch, cached: bool) -> None:
        """The old value is `cached` with the reader, or else the new one is with the writer."""
        says = "may read them from its data cache" if cached else "reads them from GM"
        wrote = "changed them in GM" if cached else "wrote them only to its data cache"
        rows = [(read.core, read.position, says), (write.core, write.position, wrote)]
        advice = "The cache is not coherent. Add clean_cache() " + (
            "before the load." if cached else "after the store."
        )
        element = min(write.place, read.place, key=lambda place: place.size)
        last = element.address + element.pattern.span - 1
        title = f"stale read of GM bytes {element.address}..{last} (tensor {element.tensor.name})"
        key = ("cache", *(self._launch.at(each.core, each.position).site for each in (write, read)))
        self._findings.add(key, "error", partial(self._messages.text, "race", title, rows, advice), [read.core])


def _meets(starts: np.ndarray, width: int, start: int, size: int) -> bool:
    """Whether any of these sorted runs has a byte in a range."""
    return bool(np.searchsorted(starts, start - width, "right") < np.searchsorted(starts, start + size))


def _within(touches: dict[View, _Touch], starts: np.ndarray, width: int) -> Iterator[_Touch]:
    return (touch for place, touch in touches.items() if _meets(starts, width, place.address, place.pattern.width))
