"""What a run found, as plain data. Analysis and reports read this."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np

from npusim.errors import Diagnostic, Site, listed
from npusim.files.writing import plain
from npusim.hardware import Hardware
from npusim.hardware.area import area_by_part
from npusim.hardware.loading import changes_from, nearest_preset
from npusim.isa.cube import Mmad
from npusim.isa.instruction import Instruction
from npusim.isa.program import Program
from npusim.isa.vector import VectorInstruction
from npusim.lang.job import Job
from npusim.runner.compare import Check
from npusim.runner.trust import run_kind
from npusim.timing import Timing, simulate
from npusim.timing.engine import launch_overhead
from npusim.timing.memory import CacheState
from npusim.timing.work import Rate, Work
from npusim.version import __version__

FORMAT_VERSION = 1
DESIGN_FIGURES = ("energy_uj", "power_w", "area_mm2", "cube_utilisation", "hbm_bytes", "bound")
_GRAIN = 64
"""Means are kept to 1/64 cycle: floats hold such numbers exactly, so a pipe's three figures add up exactly."""


class PipeCycles(NamedTuple):
    """Means over the cores that use a pipe. They add up to the run's cycles."""

    busy: float
    stalled: float
    idle: float


@dataclass(frozen=True)
class BufferUse:
    """The bytes in use at the fullest, and the buffer's size."""

    used: int
    size: int


class Checked(TypedDict):
    """Whether hazards were looked for, the outputs that were and were not checked, and the inputs that were random."""

    hazards: bool
    outputs: list[str]
    unchecked: list[str]
    random_inputs: list[str]


@dataclass(frozen=True)
class StepResult:
    """One launch. It is checked on the values that it really received, so a fault shows in one step alone."""

    name: str
    kernel: str
    params: dict[str, Any]
    cycles: int
    time_us: float
    instructions: int
    check: Check | None
    metrics: dict[str, float]
    rates: dict[str, Rate]
    traffic: dict[str, int]
    cube_utilisation: float
    hbm_bytes: int
    bound: str
    energy_uj: float | None

    @classmethod
    def of(cls, name: str, job: Job, work: Work, check: Check | None, metrics: dict[str, float]) -> "StepResult":
        return cls(
            name=name,
            kernel=job.name,
            params=job.params,
            cycles=work.cycles,
            time_us=work.cycles / work.chip.clock_mhz,
            instructions=work.instructions,
            check=check,
            metrics=metrics,
            rates=work.rates,
            traffic=dict(work.traffic),
            cube_utilisation=work.cube_utilisation,
            hbm_bytes=work.hbm_bytes,
            bound=work.bound,
            energy_uj=work.energy_uj,
        )


@dataclass(eq=False, repr=False)
class Record:
    """One run, and the figures that follow from it."""

    timing: Timing
    work: Work
    steps: list[StepResult]
    diagnostics: list[Diagnostic]
    tensors: Mapping[str, np.ndarray]
    notes: list[str]
    checked: Checked
    timing_only: bool
    is_chain: bool
    l2: CacheState
    tiled_by_library: bool
    base: str | None
    """The preset that the chip was derived from, unless a file described all of it."""
    files: list[Path]
    """The files that the run read."""
    source_ops: list[Mapping[tuple[Site, str], int] | None]
    """For each step whose front end counts them, how often each op of its source ran."""

    version = __version__

    @property
    def program(self) -> Program:
        return self.timing.program

    @property
    def hardware(self) -> Hardware:
        return self.program.hardware

    @property
    def measured(self) -> bool:
        """Whether timings of this very chip stand behind its figures."""
        return self.hardware.measured

    @cached_property
    def hardware_base(self) -> str:
        """The preset that the chip was derived from, or else the one that is most like it."""
        return self.base or nearest_preset(self.hardware)

    @cached_property
    def hardware_changes(self) -> dict[str, Any]:
        """The dotted keys that differ from that preset, with their values."""
        return changes_from(self.hardware_base, self.hardware)

    @cached_property
    def cycles(self) -> int:
        return sum(step.cycles for step in self.steps)

    @property
    def time_us(self) -> float:
        return self.cycles / self.hardware.clock_mhz

    @property
    def time_range_us(self) -> tuple[float, float] | None:
        """Where a measurement should fall, by the errors on unseen runs of this kind. None on an unmeasured chip."""
        kind = run_kind(self.tiled_by_library, self.time_us, len(self.steps))
        ends = self.hardware.time_range.get(kind) if self.measured else None
        return (ends[0] * self.time_us, ends[1] * self.time_us) if ends else None

    @cached_property
    def time_us_by_l2(self) -> dict[str, float]:
        """The time under the run's `l2`. If the launch is over a quarter of it, also warm, or for a warm run cold."""
        found: dict[str, float] = {self.l2: self.time_us}
        if launch_overhead(self.program, self.l2) > self.cycles / 4:
            other: CacheState = "warm" if self.l2 == "cold" else "cold"
            found[other] = simulate(self.program, other).cycles / self.hardware.clock_mhz
        return found

    @property
    def instructions(self) -> int:
        return sum(step.instructions for step in self.steps)

    @property
    def check(self) -> Check | None:
        """Whether every output is right. None without a reference or without values."""
        return Check.of_all((step.check for step in self.steps), whole=not self.checked["unchecked"])

    @property
    def params(self) -> dict[str, Any]:
        return {} if self.is_chain else self.steps[0].params

    @property
    def metrics(self) -> dict[str, float]:
        return {} if self.is_chain else self.steps[0].metrics

    @property
    def failed(self) -> bool:
        """Whether any diagnostic is an error."""
        return any(diagnostic.severity == "error" for diagnostic in self.diagnostics)

    @cached_property
    def pipes(self) -> dict[str, PipeCycles]:
        """Busy, stalled and idle cycles, by names such as `cube.mte2`."""
        found = {}
        for name, time in self.timing.pipes.items():
            busy = min(_to_grain(time.busy), self.cycles)
            stalled = _to_grain(min(_to_grain(time.stalled), self.cycles - busy))
            found[name] = PipeCycles(busy, stalled, _to_grain(self.cycles - busy - stalled))
        return found

    @property
    def pipeline_efficiency(self) -> float:
        """The busiest pipe's busy cycles over `cycles`."""
        return max((pipe.busy for pipe in self.pipes.values()), default=0) / self.cycles if self.cycles else 0.0

    @cached_property
    def rates(self) -> dict[str, Rate]:
        """What the Cube, the vector unit, GM and HBM achieved, against the whole chip's peak."""
        return self.work.rates

    @property
    def traffic(self) -> dict[str, int]:
        """Bytes over each path, and to and from HBM."""
        moved = self.work.traffic
        return {path: moved[path] for path in sorted(moved, key=lambda path: path.startswith("hbm"))}

    @property
    def cube_utilisation(self) -> float:
        """The share of the whole chip's peak rate of products."""
        return self.work.cube_utilisation

    @property
    def hbm_bytes(self) -> int:
        return self.work.hbm_bytes

    @property
    def bound(self) -> str:
        """The resource that bounds the steps that take most of the time."""
        return self.work.bound

    @property
    def energy_by_part(self) -> dict[str, float] | None:
        """In µJ. Like the area, it is an estimate for comparing designs, and None without the chip's coefficients."""
        return self.work.energy_by_part

    @property
    def energy_uj(self) -> float | None:
        return self.work.energy_uj

    @property
    def power_w(self) -> float | None:
        return None if (energy := self.energy_uj) is None else energy / self.time_us if self.cycles else 0.0

    @property
    def area_by_part(self) -> dict[str, float] | None:
        """In mm²."""
        return area_by_part(self.hardware)

    @property
    def area_mm2(self) -> float | None:
        return None if (parts := self.area_by_part) is None else sum(parts.values())

    @cached_property
    def buffers(self) -> dict[str, BufferUse]:
        """The peak use of each buffer."""
        peaks, sizes = [launch.buffer_peaks() for launch in self.program.launches], self.hardware.buffers
        used = {space: max(peak.get(space, 0) for peak in peaks) for space in sizes}
        return {space: BufferUse(used[space], size) for space, size in sizes.items() if used[space]}

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints. It is strict JSON: a number that is not finite becomes None."""
        return plain(
            {
                "format_version": FORMAT_VERSION,
                "version": self.version,
                "hardware": self.hardware.name,
                "hardware_base": self.hardware_base,
                "hardware_changes": self.hardware_changes,
                "measured": self.measured,
                "cycles": self.cycles,
                "time_us": self.time_us,
                "time_range_us": self.time_range_us,
                "time_us_by_l2": self.time_us_by_l2,
                "instructions": self.instructions,
                "pipeline_efficiency": self.pipeline_efficiency,
                "check": self.check and asdict(self.check),
                "checked": self.checked,
                "pipes": {name: pipe._asdict() for name, pipe in self.pipes.items()},
                "diagnostics": [asdict(diagnostic) for diagnostic in self.diagnostics],
                "params": self.params,
                "metrics": self.metrics,
                "rates": {name: asdict(rate) for name, rate in self.rates.items()},
                **{name: getattr(self, name) for name in (*DESIGN_FIGURES, "energy_by_part", "area_by_part")},
                "buffers": {space: asdict(use) for space, use in self.buffers.items()},
                "notes": self.notes,
                "steps": [asdict(step) for step in self.steps],
            },
            strict=True,
        )


def executed(timing: Timing) -> Iterator[tuple[Instruction, int]]:
    """Each instruction that runs, and how often."""
    pairs = (zip(launch.instructions, launch.counts.tolist(), strict=True) for launch in timing.program.launches)
    return ((instruction, count) for launch in pairs for instruction, count in launch if count)


def notes_on_coverage(timing: Timing, checked: Checked) -> list[str]:
    """What the check leaves out of a run, and what the chip's measurements do."""
    chip, notes = timing.program.hardware, []
    if checked["outputs"] and checked["unchecked"]:
        notes.append(f"partly checked: no reference or 'expect' covers {', '.join(checked['unchecked'])}")
    if steered := list(dict.fromkeys(str(site) for launch in timing.program.launches for site in launch.steered)):
        lines = listed(steered, 3, "lines")
        proved = "checks and the cycles" if checked["hazards"] else "cycles"
        notes.append(f"steered by its own values at {lines}: the {proved} hold for the path that these inputs took")
    notes += note_on_measurements(chip, unmeasured_features(timing))
    images = (each.reads[0] for each, _ in executed(timing) if each.op == "im2col")
    if chip.measured and any(len(image) % image.dtype.per_block for image in images):
        notes.append("a real chip pads an image's channels to a multiple of 32 bytes, which this time leaves out")
    return notes


def unmeasured_features(timing: Timing) -> list[str]:
    """What a run uses of the things that its chip's measurements leave out."""
    chip = timing.program.hardware
    if not (chip.measured and chip.unmeasured):
        return []
    used = {name: words for each, _ in executed(timing) for name, words in _features(each).items()}
    return [used[name] for name in chip.unmeasured if name in used]


def note_on_measurements(chip: Hardware, features: Collection[str]) -> list[str]:
    return [f"the measurements of {chip.name} do not cover {', '.join(features)}"] if features else []


def _features(instruction: Instruction) -> dict[str, str]:
    """What an instruction uses of those things that a chip can list as `unmeasured`, each with the words for it."""
    if isinstance(instruction, Mmad):
        names = [*instruction.type_names, *["sparse"] * instruction.sparse]
        return {name: f"{name} products on the Cube" for name in names}
    if isinstance(instruction, VectorInstruction):
        return {"vector": "the vector unit"}
    if instruction.op == "sync_all":
        return {"sync_all": "barriers among all cores"}
    return {"atomics": "atomic stores"} if instruction.atomic else {}


def _to_grain(cycles: float) -> float:
    grains = round(cycles * _GRAIN)
    return grains / _GRAIN if grains % _GRAIN else grains // _GRAIN
