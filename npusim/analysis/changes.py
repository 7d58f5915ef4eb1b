"""The changes that advice tries on a traced program, each with its words. They hold for any front end."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple

from npusim.analysis import placement, reordering, rewrites
from npusim.analysis.delays import Stall
from npusim.checks import check
from npusim.errors import Diagnostic, Site, listed
from npusim.isa.program import Launch, Program
from npusim.isa.sync import Barrier, Flag
from npusim.isa.views import Tensor
from npusim.runner import Plan, Record
from npusim.runner.record import executed

_MOST_BARRIERS = 4
_MOST_NAMED = 3
_ALIGNMENT = 512
_BY_QUEUES = ("AllocTensor", "EnQue", "DeQue", "FreeTensor", "~TPipe")
"""Ascend C's queues place these flags and barriers themselves, so a user cannot remove them."""


class Change(NamedTuple):
    """Other keys for the run, or a rewrite of each launch. One that `only_moves_data` cannot change what it does."""

    words: str
    keys: Mapping[str, Any] = {}
    rewrite: Callable[[Launch], Launch] | None = None
    only_moves_data: bool = False


Trial = tuple[str, Callable[[], Change | None]]


def rewritten(record: Record, rewrite: Callable[[Launch], Launch]) -> Program:
    return replace(record.program, launches=[rewrite(launch) for launch in record.program.launches])


def new_faults(diagnostics: list[Diagnostic], record: Record) -> list[Diagnostic]:
    """Every error, and the warnings that the run does not already have."""
    known = {(each.kind, each.where) for each in record.diagnostics}
    return [each for each in diagnostics if each.severity == "error" or (each.kind, each.where) not in known]


def rewrite_trials(record: Record, plan: Plan, stalls: list[Stall]) -> Iterator[Trial]:
    by_hand = [each for each, _ in executed(record.timing) if each.is_sync and not each.automatic]
    by_hand = [each for each in by_hand if each.word not in _BY_QUEUES]
    own = [launch for launch, step in zip(record.program.launches, plan.steps, strict=True) if not step.built_in]
    # A built-in kernel's user can set its stages, but cannot add to its buffers.
    if not all(step.built_in and any(name.endswith("stages") for name in step.job.params) for step in plan.steps):
        yield "double buffering", partial(_double_buffer, record)
    yield "alignment", partial(_align, record)
    barriers = {each.site for each in by_hand if each.op in ("barrier", "sync_all")}
    for site in list(dict.fromkeys(stall.site for stall in stalls if stall.site in barriers))[:_MOST_BARRIERS]:
        yield "needless barrier", partial(_drop_barriers, record, [site])
    # With a barrier after every stage, those that remain hide what removing one would gain.
    if len(full := sorted({each.site for each in by_hand if isinstance(each, Barrier) and each.drains == "all"})) > 1:
        yield "needless barrier", partial(_drop_barriers, record, full)
    if any(isinstance(each, Flag) for each in by_hand):
        yield "flags", partial(Change, "place the flags as `sync: auto` does", rewrite=rewrites.with_automatic_sync)
    if any(stall.cause == "bank conflict" for stall in stalls):
        yield "bank conflicts", lambda: (own and _place_apart(own)) or _without_banks(record)
    if own:
        yield "repeated load", partial(hoist, own)
    if own and any(stall.what == "V->S" for stall in stalls):
        yield from (("scalar wait", partial(_prefetch, own, doubles)) for doubles in (False, True))


def _double_buffer(record: Record) -> Change | None:
    rewrite = cache(rewrites.double_buffered)
    by_line: dict[tuple[Site | None, str], dict[str, None]] = defaultdict(dict)
    for launch in record.program.launches:
        for tensor in rewrite(launch).tensors[len(launch.tensors) :]:
            ring, _, slot = tensor.name.rpartition("_")
            by_line[tensor.site, ring if slot.isdigit() else tensor.name][tensor.name] = None
    parts = [
        (f"{len(names)} more stages to the ring '{ring}'" if len(names) > 1 else f"a second copy of '{min(names)}'")
        + (f" ({site})" if site and site.line else "")
        for (site, ring), names in by_line.items()
    ]
    return Change(f"add {', and '.join(parts)}, to use in turn", rewrite=rewrite) if parts else None


def _align(record: Record) -> Change | None:
    moves = rewrites.padded_rows(record.program, _ALIGNMENT)
    names = ", ".join(dict.fromkeys(f"'{view.tensor.name}'" for view in moves))
    words = f"pad the rows of {names} in GM to a multiple of {_ALIGNMENT} bytes"
    return Change(words, rewrite=partial(rewrites.relocated, moves), only_moves_data=True) if moves else None


def _drop_barriers(record: Record, sites: list[Site]) -> Change | None:
    places = listed(sites, _MOST_NAMED, "lines")
    these, them = (f"the barriers at {places}", "them") if len(sites) > 1 else (f"the barrier at {places}", "it")
    bare = partial(rewrites.without_barriers, set(sites))
    remedies: dict[str, Callable[[Launch], Launch]] = {
        f"remove {these}: nothing depends on {them}": bare,
        f"replace {these} with flags between single pipes": lambda launch: rewrites.with_automatic_sync(bare(launch)),
    }
    for words, rewrite in remedies.items():
        if not new_faults(check(rewritten(record, rewrite)), record):
            return Change(words, rewrite=rewrite)
    return None


def hoist(launches: list[Launch]) -> Change | None:
    found = {site: name for launch in launches for site, name in reordering.repeated_loads(launch).items()}
    first = {name: site for site, name in sorted(found.items(), reverse=True)}
    loads = " and ".join(f"'{name}' at {site}" for name, site in reversed(first.items()))
    words = f"each pass loads the same bytes of {loads}; load them once, before the loop"
    return Change(words, rewrite=partial(reordering.hoisted, found)) if found else None


def _prefetch(launches: list[Launch], doubles: bool) -> Change | None:
    """With `doubles`, a load that has no ring gets a second buffer to go to."""
    for launch in launches:
        if doubles and reordering.has_own_flags(launch):
            continue
        ready = (rewrites.double_buffered(launch) if doubles else launch).addressed
        for core, stream in ready.streams.items():
            for held in islice(reordering.held_loads(ready, stream), 1):
                load, read = (ready.at(core, position) for position in held)
                target = load.writes[0].tensor.name
                if doubles and any(each.name == target and each.stages > 1 for each in launch.tensors):
                    return None
                words = f"issue stops at {read.site}, where the Scalar unit waits for the vector unit; "
                words += "give each tile a second copy, and " * doubles
                words += f"move the next pass's load ({load.site}) above that line"
                return Change(words, rewrite=partial(_prefetched, doubles))
    return None


def _prefetched(doubles: bool, launch: Launch) -> Launch:
    return reordering.prefetched(rewrites.double_buffered(launch) if doubles else launch)


def _place_apart(launches: list[Launch]) -> Change | None:
    for found in filter(None, map(placement.placement, launches)):
        addresses = {(tensor.name, tensor.site): addr for tensor, addr in found.addresses.items()}
        moves = " and ".join(f"{_allocation(tensor)} to byte {addr}" for tensor, addr in found.chosen.items())
        followers = len(found.addresses) > sum(max(1, tensor.stages) for tensor in found.chosen)
        moves += ", with later tensors following" * followers
        first = next(iter(found.chosen))
        words = f"'{first.name}' and '{found.other.name}' share UB's banks at {found.worst.site}; move {moves}"
        return Change(words, rewrite=partial(_moved, addresses))
    return None


def _allocation(tensor: Tensor) -> str:
    return f"the ring '{tensor.name.removesuffix('_0')}'" if tensor.stages > 1 else f"'{tensor.name}'"


def _moved(addresses: Mapping[tuple[str, Site | None], int], launch: Launch) -> Launch:
    """By name, since the check traces new tensors."""
    return placement.moved(
        {t: addresses[key] for t in launch.tensors if (key := (t.name, t.site)) in addresses}, launch
    )


def _without_banks(record: Record) -> Change:
    chip = record.hardware
    unbanked = chip.model_copy(update={"vector": chip.vector.model_copy(update={"banks": None})})
    worst = max((each for each, _ in executed(record.timing)), key=lambda each: each.cost(chip).bank_conflicts)
    words = f"move or pad UB operands into different bank groups, first at {worst.site} (simulated with no conflicts)"
    return Change(words, rewrite=lambda launch: replace(launch, hardware=unbanked), only_moves_data=True)
