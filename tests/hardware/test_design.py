"""The Cube's shape, energy and area, against hand calculations."""

import csv

import pytest
from pytest import approx

import npusim
from npusim.hardware import load_hardware
from npusim.hardware.area import area_by_part
from tests.support.examples import PROGRAMS

ENERGY = {
    "mac_pj": {"fp16": 0.5, "any": 9},
    "vector_pj_per_byte": 2,
    "instruction_pj": 10,
    "sram_pj_per_byte": 1,
    "sram_size": "64KB",
    "sram_exponent": 0.5,
    "network_pj_per_byte": 3,
    "hbm_pj_per_byte": 40,
    "idle_w_per_mm2": 0.1,
    "clock_mhz": 250,
    "clock_exponent": 0.5,
}
SMALL = {
    "base": "textbook",
    "cube_cores": 2,
    "buffers": {"l1": "1MB", "l0a": "64KB", "l0b": "64KB", "l0c": "256KB", "ub": "256KB", "bt": 0, "fb": 0},
    "memory": {"l2_gbps": 2000, "hbm_gbps": 1000},
    "energy": ENERGY,
}


def product(m, k, n, **chip):
    shapes = {"l0a": [m, k], "l0b": [k, n], "l0c": [m, n]}
    tensors = {
        s: {"space": s, "shape": shape, "dtype": "fp32" if s == "l0c" else "fp16"} for s, shape in shapes.items()
    }
    streams = {"core0": [{"op": "mmad", "dst": "l0c", "a": "l0a", "b": "l0b"}]}
    return npusim.run(
        {"hardware": {"base": "textbook", **chip}, "tensors": tensors, "streams": streams}, timing_only=True
    )


@pytest.mark.parametrize(("side", "whole", "ragged"), [(8, 8 * 4 * 8, 5 * 3 * 3), (16, 64, 3 * 3 * 2), (32, 16, 2 * 3)])
def test_the_cube_takes_a_cycle_for_each_step(side, whole, ragged):
    chip = {"cube.m": side, "cube.n": side}
    assert product(64, 64, 64, **chip).cycles == whole
    edges = product(40, 33, 24, **chip)
    assert edges.cycles == ragged
    assert edges.rates["cube"].peak == approx(32 * side * 16 * side * 2 / 1000)
    assert edges.cube_utilisation == approx(40 * 33 * 24 / (32 * ragged * side * 16 * side))


def test_m_counts_rows_and_n_columns():
    assert product(8, 16, 64, **{"cube.m": 8, "cube.n": 32}).cycles == 2


def test_area_by_hand():
    # The 17 types need 2 × 32 + 2 × 16 + 6 × 8 + 4 × 6 + 3 × 4 = 180 multiply-adds of 16 bits, and the widest 32.
    expected = {
        "cube": 2 * 256 * (32 + 0.01 * 148) * 600e-6,
        "vector": 2 * 1024 * 2500e-6,
        "scalar": 2 * (0.04 + 32 * 200e-6),
        "l1": 2,
        "l0a": 0.125,
        "l0b": 0.125,
        "l0c": 0.5,
        "ub": 0.5,
        "l2": 0,
        "ports": 2 * 16 * 64 * 400e-6,
        "network": 2 * 2,
        "hbm": 8,
        "rest": 0,
    }
    assert area_by_part(load_hardware(SMALL)) == approx(expected)


def test_energy_of_a_product_by_hand():
    """Two tiles of 8 KB go to L1 and on to L0, the Cube takes 64 steps, and 16 KB leave."""
    result = npusim.run(PROGRAMS / "stream_matmul.yaml", overrides={"hardware": SMALL})
    voltage = 2  # four times the clock of the coefficients
    picojoules = {
        "cube": 64**3 * 0.5 * voltage,
        "scalar": result.instructions * 10 * voltage,
        "l1": 4 * 8192 * 4 * voltage,
        "l0a": (8192 + 64 * 512) * voltage,
        "l0b": (8192 + 64 * 512) * voltage,
        "l0c": 2 * 16384 * 2 * voltage,
        "vector": 0,
        "ub": 0,
        "l2": 0,
        "network": 32768 * 3,
        "hbm": 32768 * 40,
        "idle": 0.1 * result.area_mm2 * result.cycles * 1000,
    }
    assert result.energy_by_part == approx({part: pj / 1e6 for part, pj in picojoules.items()})
    assert result.energy_uj == approx(sum(picojoules.values()) / 1e6)
    assert result.power_w == approx(result.energy_uj / result.time_us)
    assert result.hbm_bytes == 32768


def test_energy_of_the_vector_unit_by_hand():
    tensors = {"t": {"space": "ub", "shape": [4096], "dtype": "fp16"}}
    streams = {"core0": [{"op": "add", "dst": "t", "a": "t", "b": "t"}]}
    result = npusim.run({"hardware": SMALL, "tensors": tensors, "streams": streams}, timing_only=True)
    assert result.energy_by_part["vector"] == approx(8 * 1024 * 2 * 2 / 1e6)
    assert result.energy_by_part["ub"] == approx(3 * 8192 * 2 * 2 / 1e6)
    assert result.bound == "vector"


@pytest.mark.parametrize(
    "key",
    [
        *("cube_cores", "vector_cores_per_cube", "cube.m", "cube.n", "cube.k_per_cycle.fp32", "buffers.l0b"),
        *("vector.bytes_per_repeat", "paths.l1_to_l0a.bytes_per_cycle", "paths.gm_to_ub.outstanding"),
        *("fixpipe.elements_per_cycle", "scalar.queue_depth", "memory.l2_size", "memory.l2_gbps", "memory.hbm_gbps"),
    ],
)
def test_no_resource_is_free(key):
    value = load_hardware().model_dump()
    for name in key.split("."):
        value = value[name]
    before, after = (sum(area_by_part(load_hardware(spec)).values()) for spec in (None, {key: 2 * value}))
    assert after > before


def test_a_chip_without_coefficients_has_no_estimates():
    chip = {"base": "ascend910b2", "energy": None, "area": None}
    result = npusim.run(PROGRAMS / "stream_double.yaml", overrides={"hardware": chip})
    said = result.to_dict()
    assert [said[key] for key in ("energy_uj", "power_w", "area_mm2", "energy_by_part", "area_by_part")] == [None] * 5
    assert result.measured and "estimates" not in result.summary()


def test_steps_add_up_and_are_saved(tmp_path):
    result = npusim.run(PROGRAMS / "quantized_linear.yaml", timing_only=True)
    assert sum(step.energy_uj for step in result.steps) == approx(result.energy_uj)
    assert sum(step.hbm_bytes for step in result.steps) == result.hbm_bytes
    result.save(tmp_path)
    rows = list(csv.DictReader((tmp_path / "steps.csv").read_text().splitlines()))
    assert [(row["name"], row["bound"], float(row["energy_uj"])) for row in rows] == [
        (step.name, step.bound, step.energy_uj) for step in result.steps
    ]


def test_a_910b2_has_its_published_size_and_power():
    result = npusim.run({"kernel": "matmul", "params": {"m": 4096, "n": 4096, "k": 4096}}, timing_only=True)
    assert 250 < result.power_w < 450
    assert result.area_mm2 == approx(665.6, rel=0.15)
    assert result.bound == "cube"


@pytest.mark.parametrize(("size", "bound"), [(16, "latency"), (4096, "mte2")])
def test_copies_that_wait_for_each_other_are_bound_by_latency_while_they_are_short(size, bound):
    @npusim.kernel
    def fetch(core, x):
        tile = core.ub.alloc(size, "fp32")
        for _ in range(8):
            core.copy(tile, x)
            core.abs(tile, tile)

    fetch.tensors(lambda: {"x": npusim.Input(size, "fp32")})
    assert npusim.run({"hardware": "textbook_latency", "kernel": fetch, "cores": 1}).bound == bound  # 1 or 256, and 64
