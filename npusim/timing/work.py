"""What a launch did, counted, and what follows from the counts: its rates, what bounds it, and its energy."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields

import numpy as np

from npusim.hardware.area import area_by_part
from npusim.hardware.model import Hardware
from npusim.isa.cube import Mmad
from npusim.isa.instruction import PIPES, SCALAR, Instruction
from npusim.isa.transfer import Transfer
from npusim.isa.vector import VectorInstruction
from npusim.timing.record import LaunchTiming

_UNITS = {"s": "scalar", "m": "cube", "v": "vector"}


@dataclass(frozen=True)
class Rate:
    """An achieved rate, and the whole chip's peak for the same mix of types. None is unlimited."""

    achieved: float
    peak: float | None
    unit: str


@dataclass
class Work:
    """Sums over all cores. `cube_cycles` and `vector_cycles` are what one unit at its peak rate would need."""

    chip: Hardware
    cycles: int = 0
    instructions: int = 0
    macs: int = 0
    float_macs: int = 0
    cube_cycles: float = 0
    elements: int = 0
    vector_cycles: float = 0
    gm_bytes: int = 0
    hbm_bytes: int = 0
    array_macs: Counter[str] = field(default_factory=Counter)
    """By type: those that the array performed, padding included."""
    buffer_bytes: Counter[str] = field(default_factory=Counter)
    """By buffer: read and written."""
    traffic: Counter[str] = field(default_factory=Counter)
    """By path, and `hbm_read` and `hbm_write`."""
    bound_cycles: Counter[str] = field(default_factory=Counter)
    """Each launch's cycles, under the resource that bounds it."""

    @classmethod
    def of(cls, timed: LaunchTiming) -> "Work":
        launch, (read, written) = timed.launch, map(int, timed.hbm_bytes)
        work = cls(launch.hardware, timed.cycles, launch.instruction_count, hbm_bytes=read + written)
        for instruction, count in zip(launch.instructions, launch.counts.tolist(), strict=True):
            if count and not instruction.is_sync:
                work._count(instruction, count)
        work.traffic.update(hbm_read=read, hbm_write=written)
        work.bound_cycles[work._scarcest(timed)] = timed.cycles
        return work

    @classmethod
    def total(cls, chip: Hardware, parts: Iterable["Work"]) -> "Work":
        total = cls(chip)
        for part in parts:
            for name in (each.name for each in fields(cls)[1:]):
                if isinstance(counts := getattr(total, name), Counter):
                    counts.update(getattr(part, name))
                else:
                    setattr(total, name, counts + getattr(part, name))
        return total

    def _count(self, each: Instruction, count: int) -> None:
        chip, views = self.chip, (*each.reads, *each.writes)
        sizes = [view.dtype.nbytes(view.size) for view in views]
        if isinstance(each, Mmad):
            cube, k, steps = chip.cube, each.k_per_cycle(chip), each.steps(chip)
            self.macs += count * each.macs
            self.float_macs += count * each.macs * each.a.dtype.is_float
            self.cube_cycles += count * each.macs / (cube.m * k * cube.n)
            slower = min(each.type_names, key=cube.k_per_cycle.__getitem__).removeprefix("mx")
            self.array_macs[slower] += count * steps * cube.m * k * cube.n
            sizes[:2] = steps * each.a.dtype.nbytes(cube.m * k), steps * each.b.dtype.nbytes(k * cube.n)
        elif isinstance(each, VectorInstruction):
            cost = each.cost(chip)
            self.elements += count * each.elements
            self.vector_cycles += (
                count * (cost.hold - cost.bank_conflicts - chip.vector.startup) * each.lanes_used(chip)
            )
        elif isinstance(each, Transfer):
            self.traffic[each.path_name] += count * each.nbytes
            if each.src.space == "l1":  # an image is read once for each window that covers it
                sizes[0] = each.nbytes
        if each.gm is not None:
            self.gm_bytes += count * each.gm.pattern.nbytes
        for view, size in zip(views, sizes, strict=True):
            if view.space != "gm":
                self.buffer_bytes[view.space] += count * size

    def _scarcest(self, timed: LaunchTiming) -> str:
        """The resource that would take longest by itself. For a pipe, that is on its busiest core."""
        chip, launch = self.chip, timed.launch
        holds, busiest = np.array([cost.hold for cost in timed.costs]) * timed.is_work, np.zeros(len(PIPES))
        for stream in {id(stream.ops): stream for stream in launch.streams.values()}.values():
            counts = np.bincount(stream.ids, minlength=len(holds))
            busy = np.bincount(launch.pipe_index, counts * holds, len(PIPES))
            busy[SCALAR] += counts @ timed.issue_cycles
            busiest = np.maximum(busiest, busy)
        needed = {
            "launch": min((core.begin - timed.begin for core in timed.cores.values()), default=0),
            "hbm": self.hbm_bytes / chip.bytes_per_cycle(chip.memory.hbm_gbps),
            "l2": self.gm_bytes / chip.bytes_per_cycle(chip.memory.l2_gbps),
            **{_UNITS.get(pipe, pipe): cycles for pipe, cycles in zip(PIPES, busiest.tolist(), strict=True)},
        }
        needed["latency"] = self.cycles - sum(needed.values())  # what is left even if they all take turns
        return max(needed, key=needed.__getitem__)

    @property
    def bound(self) -> str:
        """What bounds the launches that take most of the time."""
        return self.bound_cycles.most_common(1)[0][0]

    @property
    def cube_utilisation(self) -> float:
        """The share of the whole chip's peak rate of products."""
        return self.cube_cycles / (self.chip.cube_cores * self.cycles) if self.cycles else 0.0

    @property
    def rates(self) -> dict[str, Rate]:
        """What the Cube, the vector unit, GM and HBM achieved, against the whole chip's peak."""
        chip, cycles, giga, memory = self.chip, self.cycles, self.chip.clock_mhz / 1000, self.chip.memory
        found: dict[str, Rate] = {}
        if not cycles:
            return found
        if self.macs:
            tera, unit = 2 * self.macs * giga / 1000, "TFLOPS" if self.float_macs else "TOPS"
            found["cube"] = Rate(tera / cycles, tera * chip.cube_cores / self.cube_cycles, unit)
        if self.vector_cycles:
            peak = self.elements * giga * chip.vector_cores / self.vector_cycles
            found["vector"] = Rate(self.elements * giga / cycles, peak, "Gop/s")
        if self.gm_bytes:
            shared = memory.l2_gbps if memory.l2_size else memory.hbm_gbps
            found["gm"] = Rate(self.gm_bytes * giga / cycles, shared, "GB/s")
        if self.gm_bytes and memory.l2_size:
            found["hbm"] = Rate(self.hbm_bytes * giga / cycles, memory.hbm_gbps, "GB/s")
        return found

    @property
    def energy_by_part(self) -> dict[str, float] | None:
        """In µJ. None if the chip's file has no `energy`, or no `area` for an idle power that needs one."""
        chip, energy, area = self.chip, self.chip.energy, area_by_part(self.chip)
        if energy is None or (area is None and energy.idle_w_per_mm2):
            return None

        def sram_pj(size: int) -> float:
            return energy.sram_pj_per_byte * (size / energy.sram_size) ** energy.sram_exponent if size else 0

        macs = self.array_macs.items()
        in_cores: dict[str, float] = {
            "cube": sum(count * energy.mac_pj.get(name, energy.mac_pj["any"]) for name, count in macs),
            "vector": self.vector_cycles * chip.vector.bytes_per_repeat * energy.vector_pj_per_byte,
            "scalar": self.instructions * energy.instruction_pj,
            **{space: self.buffer_bytes[space] * sram_pj(size) for space, size in chip.buffers.items() if size},
        }
        voltage = (chip.clock_mhz / energy.clock_mhz) ** energy.clock_exponent
        picojoules = {part: pj * voltage for part, pj in in_cores.items()} | {
            "l2": self.gm_bytes * sram_pj(chip.memory.l2_size),
            "network": self.gm_bytes * energy.network_pj_per_byte,
            "hbm": self.hbm_bytes * energy.hbm_pj_per_byte,
        }
        idle = energy.idle_w_per_mm2 * sum((area or {}).values()) * self.cycles / chip.clock_mhz
        return {part: pj / 1e6 for part, pj in picojoules.items()} | {"idle": idle}

    @property
    def energy_uj(self) -> float | None:
        return None if (parts := self.energy_by_part) is None else sum(parts.values())
