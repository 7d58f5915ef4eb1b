"""How much of the chip a run used: rates against their peaks, and buffers against their sizes."""

from dataclasses import dataclass

import numpy as np

from npusim.isa.cube import Mmad
from npusim.isa.layouts import FRACTAL
from npusim.isa.program import Program
from npusim.isa.vector import VectorInstruction
from npusim.timing import Timing


@dataclass(frozen=True)
class Rate:
    """A rate over the whole run, and the whole chip's peak for the same mix of types. None is unlimited."""

    achieved: float
    peak: float | None
    unit: str


@dataclass(frozen=True)
class BufferUse:
    """The bytes in use at the fullest, and the buffer's size."""

    used: int
    size: int


def rates(program: Program, timing: Timing) -> dict[str, Rate]:
    chip, cycles = program.hardware, timing.cycles
    if not cycles:
        return {}
    counts = np.sum([program.counts(launch) for launch in program.launches], axis=0)
    macs = cube_cycles = elements = vector_cycles = gm_bytes = 0.0
    cube_unit = "TOPS"
    for instruction, count in zip(program.instructions, counts.tolist(), strict=True):
        if not count:
            continue
        if isinstance(instruction, Mmad):
            macs += count * instruction.macs
            cube_cycles += count * instruction.macs / (FRACTAL * FRACTAL * instruction.k_per_cycle(chip))
            cube_unit = "TFLOPS" if instruction.a.dtype.is_float else cube_unit
        elif isinstance(instruction, VectorInstruction):
            cost = instruction.cost(chip)
            elements += count * max(view.size for view in (*instruction.reads, *instruction.writes))
            vector_cycles += (
                count * (cost.hold - cost.bank_conflicts - chip.vector.startup) * instruction.lanes_used(chip)
            )
        elif instruction.gm is not None:
            gm_bytes += count * instruction.gm.pattern.nbytes
    giga = chip.clock_mhz / 1000
    found = {}
    if macs:
        tera = 2 * macs * giga / 1000
        found["cube"] = Rate(tera / cycles, tera * chip.cube_cores / cube_cycles, cube_unit)
    if vector_cycles:
        found["vector"] = Rate(elements * giga / cycles, elements * giga * chip.vector_cores / vector_cycles, "Gop/s")
    if gm_bytes:
        found["gm"] = Rate(
            gm_bytes * giga / cycles, chip.memory.l2_gbps if chip.memory.l2_size else chip.memory.hbm_gbps, "GB/s"
        )
    if gm_bytes and chip.memory.l2_size:
        hbm_bytes = sum(sum(launch.hbm_bytes) for launch in timing.launches)
        found["hbm"] = Rate(hbm_bytes * giga / cycles, chip.memory.hbm_gbps, "GB/s")
    return found


def buffers(program: Program) -> dict[str, BufferUse]:
    peaks = [launch.buffer_peaks() for launch in program.launches]
    used = {space: max(peak.get(space, 0) for peak in peaks) for space in program.hardware.buffers}
    return {space: BufferUse(used[space], size) for space, size in program.hardware.buffers.items() if used[space]}
