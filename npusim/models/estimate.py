"""The time of a phase: each distinct operator is simulated once, in the middle of a running model, and multiplied."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import ceil
from typing import Any

from npusim.dtypes import as_dtype
from npusim.errors import Site
from npusim.files.documents import Document
from npusim.hardware import Hardware
from npusim.models.network import COLLECTIVES, Operator
from npusim.models.request import Request
from npusim.runner.execution import Progress, execute
from npusim.runner.plan import Plan
from npusim.runner.record import StepResult, unmeasured_features
from npusim.timing.work import Work

_REMEMBERED = 1024
_timed: dict[tuple[str, str, str], "Timed"] = {}
"""By chip, kernel and parameters. The points of a sweep share most of their operators."""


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
        figures = ("time_ms", "roofline_ms", "tokens_per_s", "energy_per_token_uj", "bound")
        return {key: getattr(self, key) for key in figures} | {"operators": [each.to_dict() for each in self.operators]}


def estimate(request: Request, phase: str, progress: Progress | None = None) -> Phase:
    operators, counts = dict[str, Operator](), Counter[str]()
    for step, runs in request.passes(phase):
        for operator, count in request.network.counted(step):
            operators[key := f"{operator.name} {operator.params}"] = operator
            counts[key] += runs * count
    timed = []
    for key, operator in operators.items():
        if progress:
            progress(phase, len(timed), len(operators))
        timed.append(replace(time_operator(operator, request.chip), name=operator.name, count=counts[key]))
    tokens = request.options.batch * (request.prompt if phase == "prefill" else 1)
    return Phase(timed, tokens, request.options.tp)


def plan_operator(operator: Operator, chip: Hardware, inputs: Mapping[str, Any] | None = None) -> Plan:
    run = {"hardware": chip, "l2": "running", "kernel": operator.kernel, "params": operator.params, "inputs": inputs}
    return Plan(Document(run, lines=Site(f"operator {operator.name}", 0)))


def time_operator(operator: Operator, chip: Hardware) -> Timed:
    if operator.kernel in COLLECTIVES:
        return _collective(operator, chip)
    if (key := (chip.model_dump_json(), operator.kernel, repr(operator.params))) not in _timed:
        if len(_timed) >= _REMEMBERED:
            _timed.clear()
        _timed[key] = _simulated(operator, chip)
    return _timed[key]


def _simulated(operator: Operator, chip: Hardware) -> Timed:
    """The roofline is the longer of its products at the Cube's peak, and one reading of the weights that it uses."""
    plan = plan_operator(operator, chip)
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
