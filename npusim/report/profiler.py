"""A launch as the vendor profiler's CSV files. What is not modelled is NA."""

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
from npusim.timing import LaunchTiming

_HEADERS = {
    "OpBasicInfo.csv": (
        "Op Name,Op Type,Task Duration(us),Block Dim,Mix Block Dim,Device Id,Pid,Current Freq,Rated Freq"
    ),
    "PipeUtilization.csv": (
        "block_id,sub_block_id,aic_time(us),aic_total_cycles,aic_cube_time(us),aic_cube_ratio,aic_mte1_time(us),"
        "aic_mte1_ratio,aic_mte2_time(us),aic_mte2_ratio,aic_mte3_time(us),aic_mte3_ratio,aic_mte3_active_bw(GB/s),"
        "aic_fixpipe_time(us),aic_fixpipe_ratio,aic_fixpipe_active_bw(GB/s),aic_icache_miss_rate,"
        "aic_scalar_time(us),aic_scalar_ratio,aic_scalar_single_time(us),aic_scalar_dual_time(us),"
        "aic_scalar_mte1_stall_time(us),aic_scalar_mte2_stall_time(us),aic_scalar_mte3_stall_time(us),"
        "aic_scalar_cube_stall_time(us),aic_scalar_wait_ib_time(us),aic_scalar_wait_time(us),aiv_time(us),"
        "aiv_total_cycles,aiv_vec_time(us),aiv_vec_ratio,aiv_mte2_time(us),aiv_mte2_ratio,aiv_mte2_active_bw(GB/s),"
        "aiv_mte3_time(us),aiv_mte3_ratio,aiv_mte3_active_bw(GB/s),aiv_icache_miss_rate,aiv_scalar_time(us),"
        "aiv_scalar_ratio,aiv_scalar_single_time(us),aiv_scalar_dual_time(us),aiv_scalar_mte2_stall_time(us),"
        "aiv_scalar_mte3_stall_time(us),aiv_scalar_stall_by_ub_time(us),aiv_scalar_vector_stall_time(us),"
        "aiv_scalar_wait_ib_time(us),aiv_scalar_wait_time(us)"
    ),
    "ArithmeticUtilization.csv": (
        "block_id,sub_block_id,aic_time(us),aic_total_cycles,aic_cube_ratio,aic_cube_fp16_ratio,aic_cube_int8_ratio,"
        "aic_cube_fops,aic_cube_total_instr_number,aic_cube_fp_instr_number,aic_cube_int_instr_number,aiv_time(us),"
        "aiv_total_cycles,aiv_vec_ratio,aiv_vec_fp32_ratio,aiv_vec_fp16_ratio,aiv_vec_int32_ratio,"
        "aiv_vec_int16_ratio,aiv_vec_misc_ratio,aiv_vec_fops"
    ),
    "Memory.csv": (
        "block_id,sub_block_id,aic_time(us),aic_total_cycles,aic_l1_read_bw(GB/s),aic_l1_write_bw(GB/s),"
        "aic_main_mem_read_bw(GB/s),aic_main_mem_write_bw(GB/s),aic_mte1_instructions,aic_mte1_ratio,"
        "aic_mte2_instructions,aic_mte2_ratio,aic_mte3_instructions,aic_mte3_ratio,aiv_time(us),aiv_total_cycles,"
        "aiv_ub_to_gm_bw(GB/s),aiv_gm_to_ub_bw(GB/s),aiv_main_mem_read_bw(GB/s),aiv_main_mem_write_bw(GB/s),"
        "aiv_mte2_instructions,aiv_mte2_ratio,aiv_mte3_instructions,aiv_mte3_ratio,read_main_memory_datas(KB),"
        "write_main_memory_datas(KB),GM_to_L1_datas(KB),GM_to_L1_bw_usage_rate(%),L1_to_GM_datas(KB)(estimate),"
        "L1_to_GM_bw_usage_rate(%)(estimate),L0C_to_L1_datas(KB),L0C_to_L1_bw_usage_rate(%),L0C_to_GM_datas(KB),"
        "L0C_to_GM_bw_usage_rate(%),GM_to_UB_datas(KB),GM_to_UB_bw_usage_rate(%),UB_to_GM_datas(KB),"
        "UB_to_GM_bw_usage_rate(%)"
    ),
    "L2Cache.csv": (
        "block_id,sub_block_id,aic_time(us),aic_total_cycles,aic_write_cache_hit,aic_write_cache_miss_allocate,"
        "aic_r0_read_cache_hit,aic_r0_read_cache_miss_allocate,aic_r1_read_cache_hit,"
        "aic_r1_read_cache_miss_allocate,aic_write_hit_rate(%),aic_read_hit_rate(%),aic_total_hit_rate(%),"
        "aiv_time(us),aiv_total_cycles,aiv_write_cache_hit,aiv_write_cache_miss_allocate,aiv_r0_read_cache_hit,"
        "aiv_r0_read_cache_miss_allocate,aiv_r1_read_cache_hit,aiv_r1_read_cache_miss_allocate,"
        "aiv_write_hit_rate(%),aiv_read_hit_rate(%),aiv_total_hit_rate(%)"
    ),
}
"""The column names of Huawei's msprof for Ascend 910B, so that scripts written for its files read ours."""
_UNITS = {"s": "scalar", "mte1": "mte1", "mte2": "mte2", "mte3": "mte3", "m": "cube", "v": "vec", "fix": "fixpipe"}
_PREFIXES = {"cube": ["aic"], "vector": ["aiv"], "core": ["aic", "aiv"]}
_KB = 1024

Row = dict[str, Any]


def profile_files(launch: LaunchTiming) -> Iterator[tuple[str, str]]:
    """Each file's name and text."""
    cores = sorted(launch.cores, key=lambda core: (core.group(launch.launch.hardware), core))
    rows = [_core_row(launch, core) for core in cores]
    for name, header in _HEADERS.items():
        text = StringIO()
        writer = csv.DictWriter(text, header.split(","), restval="NA", extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        for row in [_basic_row(launch)] if name == "OpBasicInfo.csv" else rows:
            writer.writerow({k: f"{v:.6f}" if isinstance(v, float) else csv_cell(v) for k, v in row.items()})
        yield name, text.getvalue()


def _basic_row(launch: LaunchTiming) -> Row:
    kinds, clock = Counter(core.kind for core in launch.cores), launch.launch.hardware.clock_mhz
    return {
        "Op Name": launch.launch.name,
        "Op Type": "mix" if len(kinds) > 1 else next(iter(kinds)),
        "Task Duration(us)": launch.cycles / clock,
        "Block Dim": next(iter(kinds.values())),
        "Mix Block Dim": kinds["vector"] if len(kinds) > 1 else "NA",
        "Current Freq": round(clock),
        "Rated Freq": round(clock),
    }


def _core_row(launch: LaunchTiming, core: CoreId) -> Row:
    chip, times = launch.launch.hardware, launch.cores[core]
    mixed = len({other.kind for other in launch.cores}) > 1
    lane = core.index % chip.vector_cores_per_cube if mixed and core.kind == "vector" else 0
    row: Row = {"block_id": core.group(chip) if mixed else core.index, "sub_block_id": f"{core.kind}{lane}"}
    cycles = times.finish - times.begin
    own: Row = {"time(us)": cycles / chip.clock_mhz, "total_cycles": round(cycles)}
    if cycles:
        busy = {pipe: spent[0] for pipe, spent in launch.core_pipes(core).items()}
        for pipe, unit in _UNITS.items():
            own[f"{unit}_time(us)"] = busy.get(pipe, 0) / chip.clock_mhz
            own[f"{unit}_ratio"] = busy.get(pipe, 0) / cycles
        moved = _work(launch, core, own, cycles)
        own |= _scalar_stalls(launch, core) | _bandwidths(moved, busy, cycles, chip.clock_mhz)
        own |= _l2(launch, core)
        for path in ("gm_to_l1", "l0c_to_l1", "l0c_to_gm", "gm_to_ub", "ub_to_gm"):
            name, route = "_to_".join(map(str.upper, path.split("_to_"))), chip.paths.get(path)
            row[f"{name}_datas(KB)"] = moved[path] / _KB
            row[f"{name}_bw_usage_rate(%)"] = 100 * moved[path] / (route.bytes_per_cycle * cycles) if route else "NA"
        row["read_main_memory_datas(KB)"] = moved["gm_to"] / _KB
        row["write_main_memory_datas(KB)"] = moved["to_gm"] / _KB
    return row | {f"{prefix}_{name}": value for prefix in _PREFIXES[core.kind] for name, value in own.items()}


def _work(launch: LaunchTiming, core: CoreId, own: Row, cycles: float) -> Counter[str]:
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
            totals["vec_fops"] += count * each.elements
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
    return {name: rate * clock_mhz * 10**6 / 1024**3 for name, rate in rates.items()}  # the profiler's GB


def _scalar_stalls(launch: LaunchTiming, core: CoreId) -> Row:
    pipes, clock = launch.launch.pipe_index[launch.launch.streams[core].ids], launch.launch.hardware.clock_mhz
    full = np.bincount(pipes, launch.queue_stalls(core), len(PIPES)) / clock
    names = {"mte1": "mte1", "mte2": "mte2", "mte3": "mte3", "m": "cube", "v": "vector"}
    row = {f"scalar_{name}_stall_time(us)": float(full[PIPES.index(pipe)]) for pipe, name in names.items()}
    return row | {"scalar_wait_time(us)": float(launch.spent(core)[1][pipes == 0].sum() / clock)}


def _l2(launch: LaunchTiming, core: CoreId) -> Row:
    code, stream = launch.launch, launch.launch.streams[core]
    copies = [code.instructions[op] for op in stream.ids[code.gm_positions(stream)].tolist()]
    sizes = np.array([each.nbytes if isinstance(each, Transfer) else 0 for each in copies])
    writes = np.array([each.gm in each.writes for each in copies], bool)
    kinds, hits = {"write": writes, "read": ~writes, "total": writes | True}, launch.cores[core].hit_bytes
    rates = {f"{k}_hit_rate(%)": 100 * hits[at].sum() / sizes[at].sum() for k, at in kinds.items() if sizes[at].sum()}
    return rates if code.hardware.memory.l2_size else {}
