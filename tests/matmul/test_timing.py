"""Each policy pays where it should, and each format costs the bytes that it occupies."""

import pytest

import npusim as npu
from npusim.files.reading import CONFIGS, PROGRAMS
from npusim.runner import load_plan
from tests.support.matmuls import cycles

TILE = {"l1_tile": [128, 256, 256]}
LARGE = {"m": 4096, "n": 4096, "k": 4096}
UNPACKING = str(CONFIGS / "examples" / "unpacking_cube.yaml")


def traced(params, hardware="ascend910b2", **keys):
    return load_plan({"hardware": hardware, "kernel": "matmul", "params": params, **keys}).trace()


def bytes_moved(program, path):
    counts = program.launches[0].counts
    moves = zip(counts, program.launches[0].instructions, strict=True)
    return sum(count * each.nbytes for count, each in moves if getattr(each, "path_name", None) == path)


def mmad_steps(program):
    counts = program.launches[0].counts
    pairs = zip(counts, program.launches[0].instructions, strict=True)
    return sum(count * each.steps(program.hardware) for count, each in pairs if each.op == "mmad")


def test_one_tile_by_hand():
    # Each operand is 2 KB, or 32 cycles on any path. B reaches L1 at 64 and L0B at 96, as A's second leg overlaps
    # B's first. Then come 2 × 2 × 2 Cube steps, and 32 cycles to store 2 KB.
    params = {"m": 32, "n": 32, "k": 32, "l1_tile": [32, 32, 32], "unit_flag": False}
    assert cycles(params, hardware="textbook") == 96 + 8 + 32


def test_the_defaults_keep_the_cube_busy_and_single_buffers_do_not():
    result = npu.run({"kernel": "matmul", "params": LARGE}, timing_only=True)
    assert result.pipes["cube.m"].busy >= 0.7 * result.cycles
    assert cycles(LARGE | {"l1_stages": 1, "l0_stages": 1}) > 1.4 * result.cycles


def test_automatic_sync_is_within_five_percent_of_hand_placed_flags():
    kernel = f"{PROGRAMS / 'matmul' / 'hand_flags.py'}:matmul"
    by_hand = cycles(LARGE, kernel)
    assert cycles(LARGE, kernel, sync="auto") == pytest.approx(by_hand, rel=0.05)


def test_stream_k_pays_when_the_last_round_is_nearly_empty():
    one_over = {"m": 5 * 128, "n": 5 * 256, "k": 8192, **TILE}
    assert cycles(one_over | {"stream_k": True}, l2="warm") < 0.8 * cycles(one_over, l2="warm")
    full_round = one_over | {"m": 4 * 128, "n": 6 * 256}
    assert cycles(full_round | {"stream_k": True}) == pytest.approx(cycles(full_round), rel=0.05)


def test_split_k_pays_with_few_tiles_and_a_long_k_only():
    few = {"m": 128, "n": 512, "k": 16384, **TILE}
    assert cycles(few | {"split_k": 12}, l2="warm") < 0.3 * cycles(few, l2="warm")
    many = {"m": 1536, "n": 1024, "k": 512, **TILE}
    assert cycles(many | {"split_k": 2}) > cycles(many)


@pytest.mark.parametrize("switch", ["preload", "unit_flag"])
def test_what_hides_the_gap_between_tiles_pays_most_with_a_short_k(switch):
    def gain(k):
        params = {"m": 2048, "n": 1536, "k": k, **TILE}
        return cycles(params | {switch: False}, l2="warm") / cycles(params | {switch: True}, l2="warm")

    assert gain(256) > 1.05
    assert gain(256) > gain(4096)


def test_repacking_pays_when_the_rows_of_b_are_unaligned():
    params = {"m": 2048, "n": 2047, "k": 1024, **TILE}
    assert cycles(params | {"repack_b": True}) < 0.8 * cycles(params)


def test_repacking_pays_when_the_rows_of_a_are_unaligned():
    params = {"m": 2048, "n": 2048, "k": 1023, **TILE}
    assert cycles(params | {"repack_a": True}) < 0.8 * cycles(params)


def test_twice_the_cores_can_cut_k_as_the_preset_does():
    params = {"m": 12, "n": 360, "k": 5015}
    assert cycles(params, hardware={"base": "ascend910b2", "cube_cores": 48}) <= 1.01 * cycles(params)


def test_the_cube_starts_while_weights_are_still_being_widened():
    params = {"m": 16, "n": 1024, "k": 4096, "dtype_b": "int8", "l1_tile": [16, 256, 256]}
    result = npu.run({"kernel": "matmul", "params": params, "cores": 4, "l2": "warm"}, timing_only=True)
    in_turn = result.pipes["vector.mte3"].busy + result.pipes["cube.mte2"].busy
    assert result.cycles < in_turn


@pytest.mark.parametrize("hardware", ["ascend910b2", "ascend950pr", "ascend910"])
@pytest.mark.parametrize(("m", "n", "k"), [(1000, 1536, 777), (300, 500, 2000), (1500, 1001, 640)])
def test_the_default_tile_is_near_the_best_of_the_usual_ones(hardware, m, n, k):
    sizes = {"m": m, "n": n, "k": k}
    tiles = [128, 256, 256], [256, 128, 256], [64, 512, 128], [512, 64, 128], [128, 64, 256]
    best = min(cycles(sizes | {"l1_tile": tile}, hardware=hardware) for tile in tiles)
    assert cycles(sizes, hardware=hardware) < 1.05 * best


def test_shuffle_k_stays_on_where_only_one_address_is_contended():
    run = {"hardware": {"memory.l2_gbps": None}, "kernel": "matmul", "params": {"m": 256, "n": 256, "k": 512}}
    assert npu.run(run, timing_only=True).steps[0].params["shuffle_k"]


def test_shuffle_k_starts_each_core_at_its_own_step():
    launch = traced({"m": 128, "n": 1024, "k": 768, **TILE, "shuffle_k": True}, cores=4).launches[0]
    assert [stream.places[0].offset for stream in launch.streams.values()] == [0, 512, 1024, 0]


@pytest.mark.parametrize(("operand", "m", "n"), [("a", 128, 1024), ("b", 1024, 128)])
def test_full_load_reads_its_operand_once(operand, m, n):
    params = {"m": m, "n": n, "k": 512, "l1_tile": [128, 128, 128]}
    tile = 128 * 512 * 2
    assert bytes_moved(traced(params, cores=2), "gm_to_l1") == (8 + 8) * tile
    assert bytes_moved(traced(params | {"full_load": operand}, cores=2), "gm_to_l1") == (2 + 8) * tile


def test_a_and_b_are_loaded_at_their_own_depths():
    program = traced({"m": 128, "n": 256, "k": 1024, "l1_tile": [128, 256, 512], "l1_k_b": 256}, cores=1)
    (stream,) = program.launches[0].streams.values()
    assert [place.tensor.name for place in stream.places] == list("abbabbc")


def test_the_matrix_vector_mode_loads_one_row_and_not_a_fractal():
    params = {"m": 1, "n": 64, "k": 512, "l1_tile": [16, 64, 256]}
    assert bytes_moved(traced(params), "l1_to_l0a") == 512 * 2
    assert bytes_moved(traced(params | {"vector_mode": False}), "l1_to_l0a") == 16 * 512 * 2


def test_sparse_weights_halve_the_cube_steps():
    params = {"m": 64, "n": 64, "k": 512, "dtype": "int8", "l1_tile": [64, 64, 256]}
    dense, sparse = traced(params), traced(params | {"sparse": True})
    assert (mmad_steps(dense), mmad_steps(sparse)) == (4 * 4 * 16, 4 * 4 * 8)
    assert bytes_moved(sparse, "gm_to_l1") == 64 * (512 + 256 + 64)


def test_mx_scales_are_fetched_and_add_to_the_load_into_l0():
    params = {"m": 64, "n": 64, "k": 256, "dtype": "mxfp4_e2m1", "l1_tile": [64, 64, 256]}
    program = traced(params, "ascend950pr")
    assert bytes_moved(program, "gm_to_l1") == 2 * 64 * (256 // 2 + 256 // 32)
    load = next(each for each in program.launches[0].instructions if each.op == "load_mx")
    startup = program.hardware.path("l1", "l0a").startup
    assert load.cost(program.hardware).hold == pytest.approx(startup + 64 * 128 / 256 + 64 * 8 / 32)


def test_an_unpacking_cube_saves_gm_traffic_but_no_buffer_space_or_steps():
    params = {"m": 128, "n": 128, "k": 512, "layout_b": "col", "l1_tile": [128, 128, 256]}
    wide = traced(params | {"dtype": "fp8_e4m3"}, UNPACKING)
    narrow = traced(params | {"dtype": "fp6_e3m2", "dtype_b": "fp4_e2m1"}, UNPACKING)
    assert (bytes_moved(wide, "gm_to_l1"), bytes_moved(narrow, "gm_to_l1")) == (128 * 512 * 2, 128 * 512 * 10 // 8)
    assert narrow.launches[0].buffer_peaks() == wide.launches[0].buffer_peaks()
    assert mmad_steps(narrow) == mmad_steps(wide) == 8 * 8 * 512 // 32


def test_an_unpacking_cube_needs_aligned_rows_and_addresses():
    params = {"m": 128, "n": 128, "k": 192, "dtype": "fp4_e2m1"}
    with pytest.raises(npu.ProgramError, match=r"leading dimension .* is 192 elements.* multiple of 128"):
        traced(params, UNPACKING)
    with pytest.raises(npu.ProgramError, match=r"k of l1_tile is 32.* multiple of 64"):
        traced(params | {"k": 128, "l1_tile": [128, 128, 32]}, UNPACKING)

    @npu.kernel(units="cube")
    def load_off_a_block(core, a):
        core.copy(core.l1.alloc((16, 64), a.dtype, layout="nz"), a[:, 32:96])

    tensors = {"a": {"shape": [16, 128], "dtype": "fp4_e2m1", "init": "zeros"}}
    with pytest.raises(npu.ProgramError, match=r"starts at byte 16.* multiple of 32"):
        npu.run({"hardware": UNPACKING, "kernel": load_off_a_block, "tensors": tensors, "cores": 1})
