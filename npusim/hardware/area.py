"""A chip's area, estimated from the sizes of its resources and the coefficients in its file."""

from npusim.dtypes import TYPES
from npusim.hardware.model import Hardware, Path

_MB = 2**20
_UM2 = 1e-6
_OF_VECTOR_CORES = ("gm_to_ub", "ub_to_gm", "ub_to_l1", "ub_to_ub")


def area_by_part(chip: Hardware) -> dict[str, float] | None:
    """In mm², over the whole chip. None if its file has no `area`."""
    if (area := chip.area) is None:
        return None
    cube, memory = chip.cube, chip.memory
    widths = [k * TYPES[name.removeprefix("mx")].bits / 16 for name, k in cube.k_per_cycle.items()] or [0]
    depth = max(widths) + area.extra_type * (sum(widths) - max(widths))
    scalar_units = chip.cube_cores * (1 + chip.vector_cores_per_cube)
    paths = [(name, path, _copies(chip, name)) for name, path in chip.paths.items()]
    port_bytes = sum(path.bytes_per_cycle * copies for _, path, copies in paths)
    port_bytes += 4 * (chip.fixpipe.elements_per_cycle or 0) * chip.cube_cores
    to_gm = [(path, copies) for name, path, copies in paths if "gm" in name]
    in_flight = sum(_bytes_in_flight(chip, path) * copies for path, copies in to_gm)
    # Unlimited bandwidth is as large as the cores can use.
    most_gbps = sum(path.bytes_per_cycle * copies for path, copies in to_gm) * chip.clock_mhz / chip.memory_cycle / 1000
    sram = area.sram_mm2_per_mb / _MB
    return {
        "cube": chip.cube_cores * cube.m * cube.n * depth * area.mac_um2 * _UM2,
        "vector": chip.vector_cores * chip.vector.bytes_per_repeat * area.vector_um2_per_byte * _UM2,
        "scalar": scalar_units * (area.scalar_um2 + chip.scalar.queue_depth * area.queue_um2) * _UM2,
        **{space: size * _copies(chip, space) * sram for space, size in chip.buffers.items() if size},
        "ports": port_bytes * area.port_um2_per_byte * _UM2 + in_flight * sram,
        "l2": memory.l2_size * sram,
        "network": (memory.l2_gbps or most_gbps) / 1000 * area.network_mm2_per_tbps,
        "hbm": (memory.hbm_gbps or most_gbps) / 1000 * area.hbm_mm2_per_tbps,
        "rest": area.rest_mm2,
    }


def _copies(chip: Hardware, name: str) -> int:
    """How many of a buffer or of a path the chip has."""
    return chip.vector_cores if name == "ub" or name in _OF_VECTOR_CORES else chip.cube_cores


def _bytes_in_flight(chip: Hardware, path: Path) -> float:
    """What a path to or from GM must be able to hold while it waits."""
    if path.outstanding:
        return path.outstanding * max(chip.memory.line, chip.memory.max_request)
    return path.bytes_per_cycle * (path.latency + chip.memory.hbm_latency)
