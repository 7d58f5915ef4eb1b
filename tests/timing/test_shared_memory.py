"""Each mechanism of the memory model, switched on alone over `textbook` and worked by hand."""

import random

import pytest

import npusim as npu
from npusim.dtypes import as_dtype
from npusim.isa.views import Tensor
from npusim.runner.plan import load_plan
from npusim.timing import Timer
from npusim.timing.cache import ABSENT, Cache, lines_of
from npusim.timing.memory import straddling

KB = 1024
L2 = {"memory.l2_size": 64 * KB}


def run(changes, streams, shape=(64, 4096), l2="cold"):
    tensors = {
        "x": {"space": "gm", "shape": list(shape), "dtype": "int8", "init": "zeros"},
        "y": {"space": "gm", "shape": list(shape), "dtype": "int8"},
        "t": {"space": "ub", "shape": [32, 4096], "dtype": "int8"},
        "fractals": {"space": "l1", "shape": [16, 512], "dtype": "int8"},
    }
    streams = {f"core{number}": stream for number, stream in enumerate(streams)}
    run_file = {"hardware": {"base": "textbook", **changes}, "tensors": tensors, "streams": streams}
    return npu.run({**run_file, "sync": "manual", "l2": l2}, timing_only=True)


def load(row, **options):
    """4 KB, which take 64 cycles through a port."""
    return {"op": "copy", "dst": "t[0]", "src": f"x[{row}]", **options}


def store(row):
    return {"op": "copy", "dst": f"y[{row}]", "src": "t[0]"}


def tile(rows, start, width):
    return {"op": "copy", "dst": f"t[:{rows}, :{width}]", "src": f"x[:{rows}, {start}:{start + width}]"}


def traffic(result):
    return result.timing.launches[0].hbm_bytes


DRAIN = {"op": "barrier", "pipe": "all"}


def test_cores_share_bandwidth_under_their_own_port_limit():
    four = [[load(core)] for core in range(4)]
    assert run({}, four).cycles == 64
    assert run({"memory.hbm_gbps": 1000}, four).cycles == 64
    assert run({"memory.hbm_gbps": 32}, four).cycles == 4 * 4096 // 32
    assert run({**L2, "memory.l2_gbps": 128}, four, l2="warm").cycles == 4 * 4096 // 128


def test_latency_overlaps_on_one_pipe():
    slow = {"paths.gm_to_ub.latency": 100, "memory.hbm_latency": 50}
    assert run(slow, [[load(0), load(1), load(2)]]).cycles == 3 * 64 + 150
    assert run(slow, [[load(0), DRAIN, load(1)]]).cycles == 2 * (64 + 150)


def test_a_second_read_hits_unless_it_bypasses():
    chip = {**L2, "memory.hbm_latency": 50}
    assert run(chip, [[load(0), DRAIN, load(0)]]).cycles == 64 + 50 + 64
    assert run(chip, [[load(0, bypass=True), DRAIN, load(0)]]).cycles == 2 * (64 + 50)
    assert run(chip, [[load(0)]], l2="warm").cycles == 64


@pytest.mark.parametrize(("rows", "fetched"), [(16, 16), (17, 34)])
def test_a_loop_one_row_larger_than_l2_never_hits(rows, fetched):
    assert traffic(run(L2, [[load(row) for row in range(rows)] * 2])) == (fetched * 4 * KB, 0)


def test_written_data_goes_to_hbm_only_when_evicted():
    assert traffic(run(L2, [[store(row) for row in range(16)]])) == (0, 0)
    result = run({**L2, "memory.hbm_gbps": 8}, [[store(row) for row in range(18)]])
    assert traffic(result) == (0, 2 * 4 * KB)
    assert result.cycles == 16 * 64 + 2 * 4096 // 8


@pytest.mark.parametrize(("share", "expected"), [(1, (16, 4)), (0.25, (8, 4))])
def test_written_data_beyond_its_share_leaves_first(share, expected):
    """8 rows are read, 12 written, and the 8 read again. Plain LRU has dropped each just before it is wanted."""
    reads = [load(row) for row in range(8)]
    stream = [*reads, DRAIN, *map(store, range(12)), DRAIN, *reads]
    assert traffic(run({**L2, "memory.written_share": share}, [stream])) == tuple(4 * KB * rows for rows in expected)


def test_requests_in_flight_limit_a_core():
    chip = {**L2, "memory.line": 512, "memory.hbm_latency": 200, "paths.gm_to_ub.outstanding": 4}
    assert run(chip, [[load(0)]]).cycles == 64 + 8 * 200 // 4 + 200


def test_a_hit_on_a_line_in_flight_waits_for_it():
    result = run({**L2, "memory.hbm_gbps": 8}, [[load(0)], [load(0), load(0)]])
    assert (result.cycles, traffic(result)) == (4096 // 8 + 64, (4096, 0))


def test_a_miss_fetches_whole_lines_that_the_next_tiles_hit():
    chip = {**L2, "memory.line": 512}
    assert traffic(run(chip, [[tile(8, 0, 128)]])) == (8 * 512, 0)
    assert traffic(run(chip, [[tile(8, start, 128) for start in range(0, 640, 128)]])) == (8 * 1024, 0)


@pytest.mark.parametrize(("outstanding", "hold"), [(4, 8 * 200 // 4), (32, 64)])
def test_hits_too_come_no_faster_than_a_window_for_each_latency(outstanding, hold):
    chip = {**L2, "memory.line": 512, "paths.gm_to_ub": {"latency": 200, "outstanding": outstanding}}
    assert run(chip, [[load(0)]], l2="warm").cycles == hold + 200


def test_a_short_request_costs_as_much_as_the_smallest():
    chip = {"memory.line": 512, "memory.min_request": 128}
    assert [run(chip, [[tile(16, 0, width)]]).cycles for width in (64, 128, 256)] == [32, 32, 64]
    assert run({**chip, "memory.hbm_gbps": 16}, [[tile(16, 0, 64)]]).cycles == 16 * 128 // 16


@pytest.mark.parametrize(("width", "requests"), [(128, 4), (256, 4), (512, 8)])
def test_a_request_may_move_several_lines(width, requests):
    """Each request holds the pipe for half of its own 100 cycles, and half of the miss's 60."""
    memory = {"l2_size": 64 * KB, "line": 128, "max_request": 256, "hbm_latency": 60}
    result = run({"memory": memory, "paths.gm_to_ub": {"latency": 100, "outstanding": 2}}, [[tile(4, 0, width)]])
    assert (result.cycles, traffic(result)) == (requests * (50 + 30) + 160, (4 * width, 0))


def test_each_short_request_past_l2_waits_for_hbm():
    chip = {**L2, "memory.line": 512, "memory.hbm_latency": 200, "paths.gm_to_ub.outstanding": 4}
    assert run(chip, [[tile(8, 0, 64) | {"bypass": True}]]).cycles == 8 + 8 * 200 // 4 + 200


@pytest.mark.parametrize(
    ("page", "width", "added"), [(4096, 512, 100), (8192, 512, 50), (4096, 2048, 25), (4096, 4096, 0), (0, 512, 0)]
)
def test_the_first_line_of_a_burst_may_have_to_open_a_page(page, width, added):
    chip = {**L2, "memory.line": 512, "memory.hbm_page": page, "memory.hbm_page_latency": 100}
    assert run(chip, [[tile(4, 0, width)]]).cycles == 4 * width // 64 + added
    assert run(chip, [[tile(4, 0, width)]], l2="warm").cycles == 4 * width // 64


def test_loads_of_the_same_bytes_take_turns_only_while_they_overlap():
    chip = {**L2, "memory.same_address_latency": 30}
    assert run(chip, [[load(0)]] * 3, l2="warm").cycles == 64 + 2 * 30
    assert run(chip, [[load(core)] for core in range(3)], l2="warm").cycles == 64
    assert run(chip, [[load(0), load(1)], [load(1), load(0)]], l2="warm").cycles == 2 * 64


def test_a_burst_across_a_line_boundary_costs_another_line():
    chip = {"memory.line": 512, "memory.straddle_cost": 1, "memory.hbm_gbps": 16}
    assert [run(chip, [[tile(4, start, 512)]]).cycles for start in (512, 32)] == [128, 256]


@pytest.mark.parametrize(("start", "width"), [(0, 544), (32, 512), (0, 1024)])
def test_a_miss_pays_once_for_each_line_that_it_touches(start, width):
    chip = {**L2, "memory.line": 512, "memory.straddle_cost": 1, "memory.hbm_gbps": 16}
    assert run(chip, [[tile(4, start, width)]]).cycles == 4 * 1024 // 16


def test_conversion_asks_by_the_row_and_is_slower_if_rows_are_unaligned():
    """At a pitch of 512 the rows join up, and would be 8 requests if they were not converted."""
    chip = {"memory.line": 1024, "memory.min_request": 1024, "paths.gm_to_l1.unaligned_nd_to_nz": 16}
    stream = [[{"op": "copy", "dst": "fractals", "src": "x[:16, :512]"}]]
    assert [run(chip, stream, (16, pitch)).cycles for pitch in (512, 544, 513)] == [16 * 16, 16 * 16, 8192 // 16]


def test_cores_that_bypass_to_one_address_collide():
    chip = {**L2, "memory.hbm_gbps": 32, "paths.gm_to_ub.bypass_conflict": 0.5}
    assert [run(chip, [[load(0, bypass=True)], [load(row, bypass=True)]]).cycles for row in (1, 0)] == [256, 320]


@pytest.mark.parametrize(("pitch", "load_felt"), [(4096 + 32, 0.25), (4096, 0.25 * (1 + (7 / 8) ** 2))])
def test_latency_grows_with_load_and_with_bursts_in_one_channel(pitch, load_felt):
    """The first core's 4 KB are 64 cycles of HBM in a window of 256, and the second core feels that load."""
    memory = {"hbm_gbps": 64, "line": 512, "load_window": 256, "hbm_queueing": 1600}
    memory |= {"channel_span": 4096, "hbm_conflict": 1}
    cycles = run({"memory": memory}, [[tile(8, 0, 512)], [tile(8, 512, 512)]], (8, pitch)).cycles
    assert cycles == pytest.approx(128 + 1600 * load_felt**2, abs=1)


def test_the_memory_clock_keeps_a_load_as_long_in_time():
    chip = {"memory.clock_mhz": 1000, "memory.hbm_latency": 36}
    assert [run({**chip, "clock_mhz": mhz}, [[load(0)]]).cycles for mhz in (500, 1000, 2000)] == [50, 100, 200]


def test_the_memory_clock_counts_the_launch_too():
    chip = {"memory.clock_mhz": 1000, "launch.cycles": 136}
    assert [run({**chip, "clock_mhz": mhz}, [[load(0)]]).cycles for mhz in (500, 1000, 2000)] == [100, 200, 400]


def test_a_cold_launch_costs_more():
    chip = {"launch": {"cycles": 100, "cycles_per_core": 10, "cold_cycles": 1000, "cold_cycles_per_core": 200}}
    assert [run(chip, [[load(0)], [load(1)]], l2=l2).cycles for l2 in ("warm", "cold")] == [184, 1584]


def test_straddling_agrees_with_counting_lines():
    rng = random.Random(0)
    for _ in range(300):
        width = rng.choice([16, 24, 64, 80, 128, rng.randint(1, 200)])
        pitch, start = width + rng.choice([8, 16, 48, rng.randint(1, 99)]), rng.choice([0, 16, rng.randint(0, 99)])
        view = Tensor("x", "gm", (65 * 400,), as_dtype("int8")).window(start, (64, width), (pitch, 1))
        lines = sum((at + width - 1) // 64 - at // 64 + 1 for at in range(start, start + 64 * pitch, pitch))
        assert straddling(view.pattern, view.offset, 64) == pytest.approx(lines / 64 / max(1, width / 64) - 1)


def test_with_no_limit_on_written_data_the_cache_is_plain_lru():
    rng = random.Random(1)
    rows = [lines_of(row, 64) for row in Tensor("x", "gm", (20, 64), as_dtype("int8")).view]
    cache, resident = Cache(8 * 64, 1), {}
    cache.add(rows)
    for _ in range(2000):
        row, write = rng.choice(rows), rng.random() < 0.3
        (cell,) = cache.cells[row]
        assert (cache.arrival[cell] != ABSENT) == (row in resident)
        resident[row] = resident.pop(row, False) or write
        written_back = 64 * resident.pop(next(iter(resident))) if len(resident) > 8 else 0
        assert cache.touch((cell,), 0.0, write) == written_back


def test_lines_that_come_later_keep_what_is_resident_with_its_age_and_its_dirt():
    x, y, z = (Tensor(name, "gm", (4, 64), as_dtype("int8")).view for name in "xyz")
    cache = Cache(8 * 64, 1)
    cache.add([lines_of(x, 64), lines_of(y, 64)])
    cache.touch(cache.cells[lines_of(x, 64)], 5.0, True)
    cache.touch(cache.cells[lines_of(y, 64)], 7.0, False)
    rows = [lines_of(row, 64) for row in (*x, *z)]
    cache.add(rows)
    assert [cache.arrival[cell] for row in rows for cell in cache.cells[row]] == [5.0] * 4 + [ABSENT] * 4
    # The rows of x are the oldest, so each new row writes one of them back, and y stays.
    assert [cache.touch(cache.cells[row], 9.0, False) for row in rows[4:]] == [64] * 4
    assert [cache.arrival[cell] for cell in cache.cells[lines_of(y, 64)]] == [7.0]


def test_launches_that_are_submitted_one_by_one_share_l2():
    steps = [
        {"kernel": "elementwise", "params": {"op": "relu", "size": 2**16, "tile": tile}, "bind": {"x": x, "z": z}}
        for tile, x, z in ((4096, "a", "b"), (1024, "b", "c"), (2048, "a", "d"))
    ]
    plan, whole = load_plan({"steps": steps}), npu.run({"steps": steps}, timing_only=True)
    timed = list(map(Timer(plan.hardware).run, plan.launches()))
    assert [each.hbm_bytes for each in timed] == [(2**17, 0), (0, 0), (0, 0)]
    assert [each.cycles for each in timed] == [step.cycles for step in whole.steps]


def test_a_running_model_has_its_activations_in_l2_and_its_weights_in_hbm():
    def fetched(l2):
        params = {"m": 16, "n": 256, "k": 512}
        result = npu.run({"kernel": "matmul", "params": params, "l2": l2}, timing_only=True)
        return result.timing.launches[0].hbm_bytes[0]

    a, b = 16 * 512 * 2, 512 * 256 * 2
    assert [fetched(l2) for l2 in ("cold", "running", "warm")] == [a + b, b, 0]


def test_a_running_launch_does_not_write_back_what_the_last_one_wrote():
    """L2 holds the second half of x, which the first then evicts. So both are fetched."""
    tensors = {
        "x": {"shape": [2, 1024], "dtype": "int8", "init": "random"},
        "t": {"space": "ub", "shape": [1024], "dtype": "int8"},
    }
    streams = {"core0": [{"op": "copy", "dst": "t", "src": f"x[{half}]"} for half in (0, 1)]}
    chip = {"base": "textbook", "memory.l2_size": 1024}
    result = npu.run({"hardware": chip, "tensors": tensors, "streams": streams, "l2": "running"}, timing_only=True)
    assert result.timing.launches[0].hbm_bytes == (2048, 0)


@pytest.mark.parametrize(("l2", "written"), [("cold", 0), ("warm", 0), ("running", 1024)])
def test_a_running_launch_pays_once_for_writing_back_its_output(l2, written):
    tensors = {"y": {"shape": [1024], "dtype": "int8"}, "t": {"space": "ub", "shape": [1024], "dtype": "int8"}}
    store = {"op": "copy", "dst": "y", "src": "t"}
    run_file = {"hardware": {"base": "textbook", **L2}, "tensors": tensors, "streams": {"core0": [store] * 2}, "l2": l2}
    for steady in (False, True):
        result = npu.run(run_file, overrides={"hardware.memory.steady_write_back": steady}, timing_only=True)
        assert result.timing.launches[0].hbm_bytes == (0, written * steady)


def test_a_run_file_can_mark_a_weight():
    def fetched(weight):
        tensors = {
            "x": {"shape": [1024], "dtype": "int8", "init": "random", "weight": weight},
            "t": {"space": "ub", "shape": [1024], "dtype": "int8"},
        }
        streams = {"core0": [{"op": "copy", "dst": "t", "src": "x"}]}
        run_file = {"hardware": {"base": "textbook", **L2}, "tensors": tensors, "streams": streams, "l2": "running"}
        return npu.run(run_file, timing_only=True).timing.launches[0].hbm_bytes[0]

    assert (fetched(False), fetched(True)) == (0, 1024)


@pytest.mark.parametrize(("l2", "overheads"), [("cold", [1100, 100]), ("warm", [100, 100]), ("running", [100, 100])])
def test_only_the_first_launch_of_a_cold_run_fetches_code(l2, overheads):
    chip = {"base": "textbook", "launch": {"cycles": 100, "cold_cycles": 1000}}
    step = {"kernel": "elementwise", "params": {"size": 64}, "cores": 1}
    launches = npu.run({"hardware": chip, "steps": [step, step], "l2": l2}, timing_only=True).timing.launches
    assert [next(iter(each.cores.values())).begin - each.begin for each in launches] == overheads
