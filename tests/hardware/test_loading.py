"""Presets, hardware files and changes to them."""

import pytest

from npusim.errors import InputError
from npusim.files.documents import Document, load_yaml
from npusim.hardware import load_hardware, preset_names, presets

KB = 1024
# Cube and vector cores, and dense fp16 TFLOPS as the vendor's figures give them.
PUBLISHED = {
    "ascend910": (32, 32, 262),
    "ascend910b1": (24, 48, 364),
    "ascend910b2": (24, 48, 354),
    "ascend910b3": (20, 40, 295),
    "ascend910b4": (20, 40, 246),
    "ascend910c": (24, 48, 364),
    "ascend950dt": (32, 64, 433),
    "ascend950pr": (32, 64, 433),
    "textbook": (32, 32, 262),
    "textbook_latency": (32, 32, 262),
}


@pytest.fixture
def load(tmp_path):
    """Write files, and load the hardware of the first as a run file."""

    def load(run, **others):
        for name, text in {"run": run, **others}.items():
            (tmp_path / f"{name}.yaml").write_text(text)
        document = load_yaml(tmp_path / "run.yaml")
        return load_hardware(document.data["hardware"], document, ("hardware",))

    return load


def test_presets_have_their_published_cores_and_peak():
    assert preset_names() == list(PUBLISHED)
    for name, chip in presets().items():
        tflops = chip.cube_cores * 16 * 16 * chip.cube.k_per_cycle["fp16"] * 2 * chip.clock_mhz / 1e6
        assert (chip.name, chip.cube_cores, chip.vector_cores, round(tflops)) == (name, *PUBLISHED[name])


def test_textbook_can_be_worked_by_hand():
    chip = load_hardware("textbook")
    assert {(path.bytes_per_cycle, path.startup, path.latency) for path in chip.paths.values()} == {(64, 0, 0)}
    assert {cycles for op in chip.vector.ops.values() for cycles in op.cycles.values()} == {1}
    assert set(chip.cube.k_per_cycle.values()) == {16}
    assert [chip.buffers[space] // KB for space in ("l1", "l0a", "l0b", "l0c", "ub")] == [1536, 128, 128, 256, 256]
    assert (chip.vector.bytes_per_repeat, chip.sync.flag_ids, chip.scalar.queue_depth) == (256 * 4, 8, 32)
    assert (chip.memory.l2_size, chip.memory.hbm_gbps, chip.launch.cycles) == (0, None, 0)


def test_generations_differ_in_paths_and_casts():
    a2, a5 = load_hardware(), load_hardware("Ascend950PR")
    assert (a2.path("l0c", "ub"), a5.path("gm", "l0a"), a5.path("l0c", "ub").pipe) == (None, None, "fix")
    assert "int8" not in a2.vector.casts["fp32"]
    assert "int4" in a2.cube.k_per_cycle and "int4" not in a5.cube.k_per_cycle


@pytest.mark.parametrize(
    "spec",
    ["{base: ascend910b2, buffers: {l1: 1MB}}", "{base: ASCEND910B2, buffers.L1: 1024 KiB}", "{buffers.l1: '1048576'}"],
)
def test_a_change_keeps_the_rest_and_drops_the_claim_to_be_measured(load, spec):
    base = load_hardware("ascend910b2")
    expected = base.model_copy(update={"buffers": {**base.buffers, "l1": 1024 * KB}, "measured": False})
    assert load(f"hardware: {spec}") == expected
    assert base.measured and base.buffers["l1"] == 512 * KB


def test_a_change_that_changes_nothing_is_still_the_preset():
    assert load_hardware({"base": "ascend910b2", "buffers.l1": "512KB"}) == load_hardware("ascend910b2")


def test_null_removes_an_entry_and_makes_a_bandwidth_unlimited():
    chip = load_hardware({"paths.gm_to_l0a": None, "cube.k_per_cycle.Float16": None, "memory.hbm_gbps": None})
    assert (chip.path("gm", "l0a"), chip.cube.k_per_cycle.get("fp16"), chip.memory.hbm_gbps) == (None, None, None)


def test_changing_one_operation_leaves_those_that_share_its_anchor():
    ops = load_hardware({"base": "textbook", "vector.ops.add.cycles.fp16": 3}).vector.ops
    assert (ops["add"].cycles["fp16"], ops["add"].cycles["fp32"], ops["sub"].cycles["fp16"]) == (3, 1, 1)


def test_files_build_on_files_beside_them(load):
    chip = load("hardware: {base: mine.yaml, cube_cores: 3}", mine="base: low.yaml", low="base: textbook\nclock_mhz: 5")
    assert (chip.name, chip.cube_cores, chip.clock_mhz, chip.coupled) == ("mine", 3, 5, True)


def test_a_whole_chip_needs_no_base():
    assert load_hardware(load_hardware("ascend910").model_dump()) == load_hardware("ascend910")


def test_set_wins_over_a_dotted_key_of_the_file():
    document = Document.from_dict({"hardware": {"buffers": {"ub": 64}, "buffers.l1": 32}})
    document = document.override("hardware.buffers.l1", 96)
    assert load_hardware(document.data["hardware"], document, ("hardware",)).buffers["l1"] == 96


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("clock_mz: 1", "unknown key 'clock_mz'. Did you mean 'clock_mhz'?"),
        ("buffers: {l0cc: 1KB}", "unknown key 'buffers.l0cc'. Did you mean 'l0c'?"),
        ("memory.hbm_gbps: 0", "memory.hbm_gbps must be at least 0.001, but is 0"),
        ("buffers.ub: 0", "buffers.ub must be from 1 byte to 1 GB, but is 0"),
        ("cube_cores: -4", "cube_cores must be more than 0, but is -4"),
        ("cube.startup:", "cube.startup must be a number, but is empty"),
        ("paths.ub_to_ubb: {pipe: v, bytes_per_cycle: 1}", "Did you mean 'ub_to_ub'?"),
        ("paths.gm_to_ubb: null", "Did you mean 'gm_to_ub'?"),
        ("vector.ops.exps: {cycles: {fp16: 1}}", "Did you mean 'exp'?"),
        ("atomic_types: [bf61]", "atomic_types.0 cannot be 'bf61'. Did you mean 'bf16'?"),
        ("buffers: {l1: 1MB, L1: 2MB}", "'buffers.l1' is given twice"),
    ],
)
def test_a_mistake_is_placed_in_the_file_that_holds_it(load, lines, message):
    with pytest.raises(InputError) as raised:
        load("hardware: {base: chip.yaml, cube_cores: 2}", chip=f"base: textbook\n\n{lines}\n")
    (diagnostic,) = raised.value.diagnostics
    assert diagnostic.where == ("chip.yaml:3",)
    assert message in diagnostic.message


@pytest.mark.parametrize("key", ["memory.min_request", "paths.gm_to_ub.outstanding"])
def test_a_cost_for_each_request_needs_a_size_of_request(key):
    with pytest.raises(InputError, match=f"memory.line is 1, so {key} would count every byte"):
        load_hardware({"base": "ascend910", key: 64})
    for size in ("memory.line", "memory.max_request"):
        assert load_hardware({"base": "ascend910", key: 64, size: "1KB"}).memory.requests(2049) == 3


@pytest.mark.parametrize(("key", "value"), [("launch.cycles", 1e300), ("paths.gm_to_ub.bytes_per_cycle", 1e-300)])
def test_a_figure_that_would_make_times_endless_is_refused(key, value):
    with pytest.raises(InputError, match=key):
        load_hardware({key: value})


def test_a_line_holds_at_least_a_byte():
    with pytest.raises(InputError, match=r"memory\.line must be more than 0"):
        load_hardware({"base": "textbook", "memory.line": 0})


def test_a_misspelt_preset_gets_the_nearest(load):
    with pytest.raises(InputError, match=r"run.yaml:2: unknown hardware 'acsend950pr'. Did you mean 'ascend950pr'"):
        load("seed: 0\nhardware: acsend950pr")


def test_a_forgotten_base_or_an_empty_value_is_named(load):
    with pytest.raises(InputError, match=r"chip.yaml:1: a file without 'base'.* 'base: ascend910b2'"):
        load("hardware: chip.yaml", chip="clock_mhz: 5")
    with pytest.raises(InputError, match=r"run.yaml:1: hardware must be .* but is empty"):
        load("hardware:")


def test_a_circle_of_bases_is_refused(load):
    with pytest.raises(InputError, match=r"b.yaml:1: .* a.yaml -> b.yaml -> a.yaml"):
        load("hardware: a.yaml", a="base: b.yaml", b="base: a.yaml")


def test_a_range_of_times_that_runs_backwards_is_refused():
    with pytest.raises(InputError, match="lower factor first"):
        load_hardware({"time_range.own_long": [1.3, 0.9]})
