"""A launch as the vendor profiler's CSV files. What is not modelled is NA."""

from __future__ import annotations

import csv
from collections import Counter
from collections.abc import Iterator
from io import StringIO
from typing import Any

import numpy as np

from npusim.files.writing import csv_cell
from npusim.isa.cube import Mmad
from npusim.isa.instruction import PIPES
from npusim.isa.program import CoreId
from npusim.isa.transfer import Transfer
from npusim.isa.vector import VectorInstruction
from npusim.report.profiler_headers import HEADERS
from npusim.timing import LaunchTiming, Timing

_UNITS = {"s": "scalar", "mte1": "mte1", "mte2": "mte2", "mte3": "mte3", "m": "cube", "v": "vec", "fix": "fixpipe"}
_PREFIXES = {"cube": ["aic"], "vector": ["aiv"], "core": ["aic", "aiv"]}
_KB = 1024

Row = dict[str, Any]


def profile_files(timing: Timing, launch: LaunchTiming) -> Iterator[tuple[str, str]]:
    """Each file's name and text."""
    cores = sorted(launch.cores, key=lambda core: (core.group(timing.program.hardware), core))
    rows = [_core_row(timing, launch, core) for core in cores]
    for name, header in HEADERS.items():
        text = StringIO()
        writer = csv.DictWriter(text, header.split(","), restval="NA", extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        for row in [_basic_row(timing, launch)] if name == "OpBasicInfo.csv" else rows:
            writer.writerow({k: f"{v:.6f}" if isinstance(v, float) else csv_cell(v) for k, v in row.items()})
        yield name, text.getvalue()


def _basic_row(timing: Timing, launch: LaunchTiming) -> Row:
    kinds, clock = Counter(core.kind for core in launch.cores), timing.program.hardware.clock_mhz
    return {
        "Op Name": launch.launch.name,
        "Op Type": "mix" if len(kinds) > 1 else next(iter(kinds)),
        "Task Duration(us)": launch.cycles / clock,
        "Block Dim": next(iter(kinds.values())),
        "Mix Block Dim": kinds["vector"] if len(kinds) > 1 else "NA",
        "Current Freq": round(clock),
        "Rated Freq": round(clock),
    }


def _core_row(timing: Timing, launch: LaunchTiming, core: CoreId) -> Row:
    chip, times = timing.program.hardware, launch.cores[core]
    mixed = len({other.kind for other in launch.cores}) > 1
    lane = core.index % chip.vector_cores_per_cube if mixed and core.kind == "vector" else 0
    row: Row = {"block_id": core.group(chip) if mixed else core.index, "sub_block_id": f"{core.kind}{lane}"}
    cycles = times.finish - times.begin
    own: Row = {"time(us)": cycles / chip.clock_mhz, "total_cycles": round(cycles)}
    if cycles:
        busy = {pipe: spent[0] for pipe, spent in launch.core_pipes(core).items()}
        for pipe, unit in _UNITS.items():
            own[f"{unit}_time(us)"], own[f"{unit}_ratio"] = (
                busy.get(pipe, 0) / chip.clock_mhz,
                busy.get(pipe, 0) / cycles,
            )
        moved = _work(timing, launch, core, own, cycles)
        own |= _scalar_stalls(timing, launch, core) | _bandwidths(moved, busy, cycles, chip.clock_mhz)
        own |= _l2(timing, launch, core)
        for path in ("gm_to_l1", "l0c_to_l1", "l0c_to_gm", "gm_to_ub", "ub_to_gm"):
            name, route = "_to_".join(map(str.upper, path.split("_to_"))), chip.paths.get(path)
            row[f"{name}_datas(KB)"] = moved[path] / _KB
            row[f"{name}_bw_usage_rate(%)"] = 100 * moved[path] / (route.bytes_per_cycle * cycles) if route else "NA"
        row["read_main_memory_datas(KB)"], row["write_main_memory_datas(KB)"] = (
            moved["gm_to"] / _KB,
            moved["to_gm"] / _KB,
        )
    return row | {f"{prefix}_{name}": value for prefix in _PREFIXES[core.kind] for name, value in own.items()}


def _work(timing: Timing, launch: LaunchTiming, core: CoreId, own: Row, cycles: float) -> Counter[str]:
    """Add instruction counts and shares to the row, and return the bytes moved by path, by space and by pipe."""
    ids = launch.launch.streams[core].ids
    counts, busy = np.bincount(ids).tolist(), np.bincount(ids, launch.spent(core)[0]).tolist()
    totals: Counter[str] = Counter()
    moved: Counter[str] = Counter()
    for op in np.flatnonzero(counts).tolist():
        each, count = launch.launch.instructions[op], counts[op]
        if isinstance(each, Mmad):
            totals.update({"cube_fops": 2 * each.macs * count, "cube_total_instr_number": count})
            totals[f"cube_{'fp' if each.a.dtype.is_float else 'int'}_instr_number"] += count
            totals[f"cube_{each.a.dtype.name}_ratio"] += busy[op] / cycles
        elif isinstance(each, VectorInstruction):
            kind = each.type_name if each.type_name in ("fp32", "fp16", "int32", "int16") else "misc"
            totals[f"vec_{kind}_ratio"] += busy[op] / cycles
            totals["vec_fops"] += count * max(view.size for view in (*each.reads, *each.writes))
        elif isinstance(each, Transfer):
            totals[f"{each.pipe}_instructions"] += count
            for name in (each.path_name, f"{each.src.space}_to", f"to_{each.dst.space}", each.pipe):
                moved[name] += count * each.nbytes
    counted = ["cube_fops", "vec_fops", *(f"cube_{kind}_instr_number" for kind in ("total", "fp", "int"))]
    counted += [f"{pipe}_instructions" for pipe in ("mte1", "mte2", "mte3")]
    shares = ["cube_fp16", "cube_int8", *(f"vec_{kind}" for kind in ("fp32", "fp16", "int32", "int16", "misc"))]
    own |= dict.fromkeys(counted, 0) | {f"{name}_ratio": 0.0 for name in shares} | totals
    return moved


def _bandwidths(moved: Counter[str], busy: dict[str, float], cycles: float, clock_mhz: float) -> Row:
    overall = {"l1_read": "l1_to", "l1_write": "to_l1", "main_mem_read": "gm_to", "main_mem_write": "to_gm"}
    overall |= {"ub_to_gm": "ub_to_gm", "gm_to_ub": "gm_to_ub"}
    rates = {f"{name}_bw(GB/s)": moved[key] / cycles for name, key in overall.items()}
    rates |= {f"{_UNITS[pipe]}_active_bw(GB/s)": moved[pipe] / time for pipe, time in busy.items() if time}
    return {name: rate * clock_mhz / 1000 for name, rate in rates.items()}


def _scalar_stalls(timing: Timing, launch: LaunchTiming, core: CoreId) -> Row:
    pipes, clock = launch.launch.pipe_index[launch.launch.streams[core].ids], timing.program.hardware.clock_mhz
    full = np.bincount(pipes, launch.queue_stalls(core), len(PIPES)) / clock
    names = {"mte1": "mte1", "mte2": "mte2", "mte3": "mte3", "m": "cube", "v": "vector"}
    row = {f"scalar_{name}_stall_time(us)": float(full[PIPES.index(pipe)]) for pipe, name in names.items()}
    return row | {"scalar_wait_time(us)": float(launch.spent(core)[1][pipes == 0].sum() / clock)}


def _l2(timing: Timing, launch: LaunchTiming, core: CoreId) -> Row:
    code, stream = launch.launch, launch.launch.streams[core]
    copies = [code.instructions[op] for op in stream.ids[code.gm_positions(stream)].tolist()]
    sizes = np.array([each.nbytes if isinstance(each, Transfer) else 0 for each in copies])
    writes = np.array([each.gm in each.writes for each in copies], bool)
    kinds = (
        {"write": writes, "read": ~writes, "total": np.ones(len(copies), bool)} if code.hardware.memory.l2_size else {}
    )
    hits = launch.cores[core].hit_bytes
    return {
        f"{k}_hit_rate(%)": float(100 * hits[at].sum() / sizes[at].sum()) for k, at in kinds.items() if sizes[at].sum()
    }
