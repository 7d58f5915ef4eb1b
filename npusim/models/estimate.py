"""The time of a phase: each distinct operator is simulated once, in the middle of a running model, and multiplied."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from math import ceil
from typing import Any

from npusim.dtypes import as_dtype
from npusim.errors import Site, error
from npusim.files.documents import Document
from npusim.hardware import Hardware
from npusim.models.network import COLLECTIVES, Operator
from npusim.models.request import Request
from npusim.runner.execution import Progress, execute
from npusim.runner.plan import Plan
from npusim.runner.pool import Failure, open_pool_for
from npusim.runner.record import StepResult, unmeasured_features
from npusim.runner.runfile import Limits
from npusim.runner.trust import run_kind
from npusim.timing.work import Work

_LAUNCH_SCORES = 2**28
"""Attention with twice as many scores or more is timed in equal launches, each of some heads and at least so many."""


@dataclass(frozen=True)
class Timed:
    """One run of an operator on one chip. A collective has no `step`."""

    name: str
    kernel: str
    params: dict[str, Any]
    count: int
    work: Work
    roofline_us: float
    step: StepResult | None = None
    unmeasured: tuple[str, ...] = ()

    @property
    def time_us(self) -> float:
        return self.work.cycles / self.work.chip.clock_mhz

    def to_dict(self) -> dict[str, Any]:
        own = {key: getattr(self, key) for key in ("name", "kernel", "params", "count", "time_us", "roofline_us")}
        return own | {key: getattr(self.work, key) for key in ("bound", "cube_utilisation", "hbm_bytes", "energy_uj")}


@dataclass(frozen=True)
class Phase:
    """The prefill of the whole batch, or one decode step. Either handles so many `tokens`."""

    operators: list[Timed]
    tokens: int
    chips: int

    @property
    def time_ms(self) -> float:
        return sum(each.count * each.time_us for each in self.operators) / 1000

    @property
    def time_range_ms(self) -> tuple[float, float] | None:
        """With the vendor's library: the sum of each operator's likely range. None on an unmeasured chip."""
        chip, low, high = self.operators[0].work.chip, 0.0, 0.0
        for each in self.operators:
            ends = chip.time_range.get(run_kind(True, each.time_us, 1)) if each.step else [1, 1]
            if not (ends and chip.measured):
                return None
            low, high = (total + end * each.count * each.time_us for total, end in zip((low, high), ends, strict=True))
        return low / 1000, high / 1000

    @property
    def roofline_ms(self) -> float:
        return sum(each.count * each.roofline_us for each in self.operators) / 1000

    @property
    def tokens_per_s(self) -> float:
        return self.tokens * 1000 / self.time_ms

    @property
    def energy_per_token_uj(self) -> float | None:
        """Over all the chips."""
        if self.operators[0].work.energy_uj is None:
            return None
        return sum(each.count * (each.work.energy_uj or 0) for each in self.operators) * self.chips / self.tokens

    @property
    def bound(self) -> str:
        """What bounds the operators that take most of the time."""
        times: dict[str, float] = {}
        for each in self.operators:
            times[each.work.bound] = times.get(each.work.bound, 0) + each.count * each.time_us
        return max(times, key=times.__getitem__)

    def to_dict(self) -> dict[str, Any]:
        figures = ("time_ms", "time_range_ms", "roofline_ms", "tokens_per_s", "energy_per_token_uj", "bound")
        return {key: getattr(self, key) for key in figures} | {"operators": [each.to_dict() for each in self.operators]}


def estimate(request: Request, workers: int | None = None, progress: Progress | None = None) -> dict[str, Phase]:
    """Each phase that is asked for. The operators are simulated in this process, unless `workers` asks for more."""
    counted = {phase: _counted(request, phase) for phase in request.phases}
    runs = _time_all([operator for each in counted.values() for operator, _ in each], request, workers, progress)
    return {
        phase: Phase(
            [replace(runs[operator.key], name=operator.name, count=count) for operator, count in operators],
            tokens=request.options.batch * (request.prompt if phase == "prefill" else 1),
            chips=request.options.tp,
        )
        for phase, operators in counted.items()
    }


def _counted(request: Request, phase: str) -> list[tuple[Operator, int]]:
    operators, counts = dict[tuple[str, str], Operator](), Counter[tuple[str, str]]()
    for step, runs in request.passes(phase):
        for whole, count in request.network.counted(step):
            operator, launches = _in_launches(whole)
            operators[operator.name, operator.key] = operator
            counts[operator.name, operator.key] += runs * count * launches
    return [(operator, counts[key]) for key, operator in operators.items()]


def _in_launches(operator: Operator) -> tuple[Operator, int]:
    """Heads do not meet, and a few of a long prompt's keep every core busy. So only those few need be simulated."""
    if operator.kernel != "flash_attention":
        return operator, 1
    batch, heads, kv_heads, seq = map(operator.params.__getitem__, ("batch", "heads", "kv_heads", "seq"))
    most = min(heads, max(1, batch * heads * seq**2 // _LAUNCH_SCORES))
    parts = max(n for n in range(1, most + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0))
    fewer = {"heads": heads // parts, "kv_heads": max(1, kv_heads // parts)}
    return replace(operator, params=operator.params | fewer), parts


def _time_all(
    operators: list[Operator], request: Request, workers: int | None, progress: Progress | None
) -> dict[str, Timed]:
    chip, limits = request.chip, request.options.limits
    known = _remembered(chip.model_dump_json())
    new = sorted({each.key: each for each in operators if each.key not in known}.values(), key=_effort, reverse=True)
    with open_pool_for(chip, workers, None) as pool:
        for done, (position, outcome) in enumerate(pool.run(partial(time_operator, chip=chip, limits=limits), new), 1):
            if isinstance(outcome, Failure):
                kind: Any = "input" if outcome.kind == "crash" else outcome.kind
                raise error(kind, outcome.message, f"operator {new[position].name}")
            known[new[position].key] = outcome
            if progress:
                progress("operators", done, len(new))
    return known


@lru_cache(16)
def _remembered(chip: str) -> dict[str, Timed]:
    """What has been timed on a chip. The points of a sweep share most of their operators."""
    return {}


def _effort(operator: Operator) -> tuple[bool, int]:
    """Orders the simulations, so that no worker starts a long one last."""
    rows = operator.params.get("m") or operator.params.get("tokens", 1)
    return operator.kernel == "flash_attention", rows * sum(each.nbytes for each in operator.weights.values())


def plan_operator(
    operator: Operator, chip: Hardware, inputs: Mapping[str, Any] | None = None, limits: Limits | None = None
) -> Plan:
    run = {"hardware": chip, "l2": "running", "kernel": operator.kernel, "params": operator.params, "inputs": inputs}
    run["limits"] = dict(limits or {})
    return Plan(Document(run, lines=Site(f"operator {operator.name}", 0)))


def time_operator(operator: Operator, chip: Hardware, limits: Limits | None = None) -> Timed:
    """The roofline is the longer of its products at the Cube's peak, and one reading of the weights that it uses."""
    if operator.kernel in COLLECTIVES:
        return _collective(operator, chip)
    plan = plan_operator(operator, chip, limits=limits)
    record = execute(plan, timing_only=True)
    weights = sum(tensor.nbytes for tensor in plan.tensors.values() if tensor.is_weight)
    reading = min(weights, record.work.traffic["hbm_read"]) / chip.bytes_per_cycle(chip.memory.hbm_gbps)
    roofline = max(reading, record.work.cube_cycles / chip.cube_cores) / chip.clock_mhz
    used = tuple(unmeasured_features(record.timing))
    return Timed(operator.name, operator.kernel, operator.params, 1, record.work, roofline, record.steps[0], used)


def _collective(operator: Operator, chip: Hardware) -> Timed:
    """In each exchange, a chip sends a share of the tensor to every other, over as many links as it can use."""
    link, params, exchanges = chip.link, operator.params, COLLECTIVES[operator.kernel]
    others = params["ranks"] - 1
    sent = as_dtype(params["dtype"]).nbytes(params["size"]) * others / params["ranks"]
    moving = exchanges * sent / (min(others, link.count) * link.gbps * 1000) if link.gbps else 0.0
    cycles = ceil((exchanges * link.latency_us + moving) * chip.clock_mhz)
    work = Work(chip, cycles, bound_cycles=Counter(link=cycles))
    return Timed(operator.name, operator.kernel, params, 1, work, moving)
