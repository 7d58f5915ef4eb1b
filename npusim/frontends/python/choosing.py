"""Choosing a kernel's defaults among its candidates: rank them by their sketches, and time the best few."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from math import prod
from sys import intern
from typing import Any, NamedTuple, TypeVar

from npusim.errors import NpusimError
from npusim.files.writing import plain
from npusim.hardware.model import Hardware
from npusim.isa.program import CoreId
from npusim.isa.views import Tensor, View
from npusim.lang.budget import Budget, few_full_collections
from npusim.lang.core import Core
from npusim.lang.operands import Input, Operand
from npusim.lang.trace import Tracer
from npusim.timing import Timer
from npusim.timing.memory import CacheState
from npusim.timing.sketch import Sketch

Settings = dict[str, Any]
Choice = tuple[Settings, int, bool]
"""Parameters, the cores that have work, and whether the others must be kept from it."""

CLOSE = 0.15
"""How far a sketch may be out, as a share of the time after the launch."""
TIED = 0.01
"""Within this share, the fewest instructions win: they leave the least to chance, and are the quickest to simulate."""
LEAST_SHARE, LEAST_CYCLES = 0.04, 300
"""What trials must stand to gain."""
MOST_TRIALS = 3
TRIAL_INSTRUCTIONS = 12_000
"""For all the trials of one choice, where each core counts as `_PER_CORE` more."""
_PER_CORE = 60
_AS_QUICK = 0.02
"""What half of the cores may lose by their sketch, which flatters a crowd: it takes the load on memory as even."""
_MOSTLY = 0.75
"""The share of the time that memory needs, from which it bounds a launch."""
_MOST_REMEMBERED = 4096
_SMALL_SHARE_OF_L2 = 1 / 8
"""No built-in kernel looks at L2's size while its tensors take less."""
_Found = TypeVar("_Found")
_known: dict[Hashable, Any] = {}


class Candidate(NamedTuple):
    cycles: float
    settings: Settings
    sketch: Sketch
    halved: bool = False  # it was listed for half of the cores

    def work(self, l2: CacheState) -> float:
        """Its cycles after the launch."""
        return self.cycles - self.sketch.launch_cycles(l2)

    @property
    def choice(self) -> Choice:
        return self.settings, self.sketch.cores, self.halved


def is_candidate(item: object) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], Mapping) and isinstance(item[1], Sketch)


def ranked(candidates: list[tuple[Settings, Sketch]], fixed: Settings, l2: CacheState) -> list[Candidate]:
    """The quickest first by their sketches, else in the order given. Any that agree with `fixed` oust the rest."""
    given = {name: plain(value) for name, value in fixed.items()}
    agreeing = [
        each for each in candidates if all(plain(each[0][name]) == given[name] for name in given.keys() & each[0])
    ]
    found = [Candidate(sketch.cycles(l2), dict(settings), sketch) for settings, sketch in agreeing or candidates]
    return sorted(found, key=lambda each: each.cycles)


def with_fewer_cores(
    ranking: list[Candidate], cores: int, l2: CacheState, rank: Callable[[int], list[Candidate]]
) -> list[Candidate]:
    """Those for half of the cores, and half again, while they are as quick, their launch aside.

    They are listed only where cores queue for the same bytes, or memory bounds a short launch.
    """
    sketch, work, half = ranking[0].sketch, ranking[0].work(l2), cores // 2
    bounded = sketch.memory_cycles(l2) > _MOSTLY * work and 2 * _trial_size(sketch) < TRIAL_INSTRUCTIONS
    if not 0 < half < sketch.cores or not (bounded or sketch.sharing_cycles() > CLOSE * work):
        return ranking
    fewer = [each._replace(halved=True) for each in rank(half)]
    return with_fewer_cores(fewer, half, l2, rank) if fewer[0].work(l2) <= (1 + _AS_QUICK) * work else ranking


def _trial_size(sketch: Sketch) -> float:
    return sketch.instructions + _PER_CORE * sketch.cores


def remembered(key: Hashable | None, find: Callable[[], _Found]) -> _Found:
    """Models and sweeps meet the same choice or trial many times. A key of None is found afresh."""
    if key is None or key not in _known:
        if len(_known) >= _MOST_REMEMBERED:
            _known.clear()
        with few_full_collections():
            _known[key] = find()
    found: _Found = _known[key]
    return found


def as_felt(chip: Hardware, operands: Mapping[str, Operand]) -> str:
    """The chip, but for what a launch cannot feel: cores left at rest, and the size of an L2 far too large."""
    nbytes = sum(each.dtype.nbytes(prod(each.shape)) for each in operands.values())
    roomy = nbytes <= chip.memory.l2_size * min(chip.memory.written_share, _SMALL_SHARE_OF_L2)
    unfelt: Any = {"measured": True, "cube_cores": True, "memory": {"l2_size"} if roomy else set()}
    return intern(chip.model_dump_json(exclude=unfelt))


def choose(ranking: list[Candidate], l2: CacheState, cycles_of: Callable[[Candidate], float]) -> Candidate:
    """The quickest in a trial, among the few that are too close to tell apart. A large launch gets no trials."""
    work = ranking[0].work(l2)
    tied = [each for each in ranking if each.cycles <= ranking[0].cycles + TIED * work]
    best, doubt = min(tied, key=lambda each: each.sketch.instructions), CLOSE * work
    if doubt < max(LEAST_SHARE * best.cycles, LEAST_CYCLES):
        return best
    finalists, budget = list[Candidate](), float(TRIAL_INSTRUCTIONS)
    for each in (best, *ranking):
        if each.cycles > best.cycles + doubt or len(finalists) == MOST_TRIALS:
            break
        if any(other.sketch.instructions == each.sketch.instructions for other in finalists):
            continue  # it cuts the work as one of them does
        budget -= _trial_size(each.sketch)
        if budget < 0:
            break
        finalists.append(each)
    timed = []
    for each in finalists if len(finalists) > 1 else ():
        with suppress(NpusimError):  # it cannot run, or not without values
            timed.append(each._replace(cycles=cycles_of(each)))
    return min(timed, key=lambda each: each.cycles, default=best)


def time_launch(
    chip: Hardware,
    operands: Mapping[str, Operand],
    cores: list[CoreId],
    body: Callable[[Core, Mapping[str, View]], None],
    sync: str | None,
    l2: CacheState,
) -> int:
    """The cycles of a launch on tensors of its own."""
    views = {}
    for name, each in operands.items():
        if not (isinstance(each, Input) and each.host_only):
            tensor = Tensor(name, "gm", each.shape, each.dtype, each.layout, role=each.role)
            tensor.is_weight, views[name] = each.weight, tensor.view
    tracer = Tracer(chip, budget=Budget(50 * TRIAL_INSTRUCTIONS))  # in case a sketch understates the work
    launch = tracer.launch("trial", lambda core: body(core, views), cores, sync)
    return Timer(chip, [launch], l2).run(launch).cycles
