"""How defaults are chosen: a sketch's arithmetic, the choice among candidates, and what it gains the library."""

import pytest

import npusim as npu
from npusim.frontends.python.choosing import as_felt
from npusim.hardware import load_hardware
from npusim.runner import load_plan


def timed(kernel, params, **keys):
    return npu.run({"kernel": kernel, "params": params, **keys}, timing_only=True)


@pytest.mark.parametrize(("stages", "cycles"), [(1, 4 * (128 + 64)), (2, 4 * 128 + 64)])
def test_a_sketch_overlaps_what_has_two_buffers(stages, cycles):
    """Four tiles of 8 KB at 64 bytes a cycle, each with 64 repeats. A sixteenth of the other pipe's rest shows."""
    sketch = npu.Sketch(load_hardware("textbook"), cores=2)
    sketch.loop(8)
    sketch.ring(stages, sketch.copy("gm", "ub", 8192), sketch.vector(64 * sketch.chip.vector.bytes_per_repeat))
    assert sketch.cycles() == cycles + 3 * 64 / 16


def doubling(claims):
    """A kernel whose sketches claim so many repeats for each tile size. Small tiles are really slower."""

    @npu.kernel
    def double(core, x, y, tile: int):
        buffer = core.ub.alloc(tile, x.dtype)
        for part in core.my_tiles(x.size, tile):
            core.copy(buffer, x[part])
            core.add(buffer, buffer, buffer)
            core.copy(y[part], buffer)

    double.tensors(lambda: {"x": npu.Input(16384, "fp32"), "y": npu.Output(16384, "fp32")})

    @double.candidates
    def candidates(chip, cores):
        for tile, repeats in claims.items():
            sketch = npu.Sketch(chip, cores)
            sketch.loop(2)
            sketch.vector(chip.vector.bytes_per_repeat * repeats, instructions=tile.bit_length())
            yield {"tile": tile}, sketch

    return double


@pytest.mark.parametrize(
    ("claims", "params", "tile"),
    [
        ({8192: 90_000, 256: 50_000}, {}, 256),  # far apart, so the sketches are believed
        ({8192: 51_000, 256: 50_000}, {}, 8192),  # close, so both are timed
        ({2**20: 50_000, 8192: 51_000}, {}, 8192),  # the first does not fit
        ({8192: 50_000, 256: 90_000}, {"tile": 256}, 256),
        ({8192: 50_000}, {"tile": 512}, 512),
    ],
)
def test_a_users_kernel_gets_the_quickest_candidate_unless_it_is_told_otherwise(claims, params, tile):
    result = timed(doubling(claims), params)
    assert result.params["tile"] == tile and len(result.program.launches[0].streams) == 2


def test_tune_is_offered_the_candidates_in_order():
    job = load_plan({"kernel": doubling({8192: 90_000, 256: 50_000})}).steps[0].job
    assert list(job.candidates()) == [{"tile": 256}, {"tile": 8192}]


def test_a_hook_that_yields_nothing_is_refused():
    with pytest.raises(npu.InputError, match="must yield at least one"):
        timed(doubling({}), {})


def test_a_tiny_kernel_in_a_model_takes_one_core_and_under_two_microseconds():
    params = {"size": 4, "dtype": "int32"}
    assert 1.2 < timed("elementwise", params, l2="running").time_us < 2
    assert len(timed("elementwise", params, cores=48).program.launches[0].streams) == 48


@pytest.mark.parametrize(
    ("kernel", "params"),
    [
        ("matmul", {"m": 16, "n": 16, "k": 16384}),
        ("matmul", {"m": 40, "n": 70, "k": 50}),
        ("conv2d", {"shape": [4, 64, 7, 7], "filter_shape": [32, 64, 1, 1]}),
        ("flash_attention", {"seq": 40, "dim": 24}),
        ("rmsnorm", {"shape": [3, 5000]}),
    ],
)
def test_giving_the_chosen_parameters_gives_the_same_run(kernel, params):
    first = timed(kernel, params)
    again = timed(kernel, first.params)
    assert (again.cycles, again.params) == (first.cycles, first.params)


def test_k_is_cut_by_default_but_not_under_a_tile_of_the_users():
    sizes = {"m": 16, "n": 16, "k": 32768}
    chosen, given = timed("matmul", sizes), timed("matmul", sizes | {"l1_tile": [16, 16, 512]})
    assert given.params["split_k"] == 1 and not given.params["stream_k"] and 2 * chosen.cycles < given.cycles


def test_a_larger_l1_does_not_slow_a_convolution():
    params = {"shape": [1, 1024, 7, 7], "filter_shape": [1024, 1024, 1, 1]}
    small, large = (timed("conv2d", params, hardware={"buffers.l1": size}).cycles for size in ("128KB", "512KB"))
    assert large <= 1.05 * small


@pytest.mark.parametrize(
    ("kernel", "params"),
    [("layernorm", {"shape": [9100, 128]}), ("matmul", {"m": 35, "n": 1024, "k": 4998})],
    ids=["cores that queue for gamma", "cores that wait for HBM"],
)
def test_twice_the_cores_do_not_slow_a_launch_unless_they_are_asked_for(kernel, params):
    chip = {"launch.cycles_per_core": 0, "launch.cold_cycles_per_core": 0}
    few, many = (timed(kernel, params, l2="running", hardware=chip | {"cube_cores": count}) for count in (24, 48))
    assert many.cycles <= 1.05 * few.cycles
    asked = load_plan({"kernel": kernel, "params": params, "hardware": chip | {"cube_cores": 48}, "cores": 48})
    assert max(core.index for core in asked.steps[0].job.cores) >= 47


def test_a_sketch_prices_unaligned_rows_that_join_up_as_the_simulator_does():
    def cycles(width, pitch):
        sketch = npu.Sketch(load_hardware("ascend950pr"), cores=1)
        sketch.loop(100)
        sketch.copy("gm", "l1", width, 128, pitch=pitch, fractals=True)
        return sketch.cycles("warm")

    assert cycles(144, 144) <= cycles(160, 160) < cycles(144, 176)


def test_chips_share_a_trial_only_if_it_cannot_tell_them_apart():
    def felt(size, **keys):
        return as_felt(load_hardware({"base": "ascend910b2", **keys}), {"x": npu.Input(size, "int8")})

    small = {"memory.l2_size": "24MB"}
    assert felt(2**20) == felt(2**20, cube_cores=8, **small) != felt(2**20, **{"cube.m": 8})
    assert felt(2**23) != felt(2**23, **small) and felt(1) != felt(1, **{"memory.l2_size": 0})


def test_tiles_follow_the_sides_of_the_cube():
    chip = {"base": "textbook", "cube.m": 48, "cube.n": 80}
    m, n, _ = (
        load_plan({"kernel": "matmul", "params": {"m": 1920, "n": 1920, "k": 1024}, "hardware": chip})
        .steps[0]
        .job.params["l0_tile"]
    )
    assert (m % 48, n % 80) == (0, 0)


def test_rows_too_far_apart_for_one_load_each_cost_a_start_up():
    def load(n):
        tensors = {
            "b": {"shape": [32, n], "dtype": "fp16", "init": "zeros"},
            "tile": {"space": "l1", "shape": [32, 64], "dtype": "fp16"},
        }
        streams = {"core0": [{"op": "copy", "dst": "tile", "src": "b[:, :64]"}]}
        chip = {"base": "textbook", "paths.gm_to_l1.startup": 10}
        return npu.run({"hardware": chip, "tensors": tensors, "streams": streams}, timing_only=True).cycles

    assert load(65536) - load(65520) == 31 * 10


@pytest.mark.parametrize("keys", [64, 128, 256, 512])
def test_attention_keeps_its_tallest_block_with_fewer_keys(keys):
    params = {"seq": 256, "seq_kv": keys, "dim": 128, "block_q": 128, "block_kv": keys}
    assert timed("flash_attention", params, cores=1).buffers["ub"].used <= 192 * 1024
