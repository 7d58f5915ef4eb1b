"""Files of format version 1 keep their meaning. The samples are never edited."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import npusim as npu
from npusim.cli import main
from tests.support.pages import run_examples

SAMPLES = Path(__file__).with_name("version_1")
MANUAL = dict(page.split("\n", 1) for page in (SAMPLES / "manual.txt").read_text("utf-8").split("\n# Page ")[1:])


def test_a_run_file_and_its_hardware_file():
    result = npu.run(SAMPLES / "run.yaml")
    assert result.cycles == 128 + 8 + 128
    assert result.time_us == pytest.approx(264 / 2000)
    assert (result.hardware.name, result.hardware.buffers["ub"]) == ("sample", 128 * 1024)
    assert result.check.passed


@pytest.mark.parametrize(("chip", "preset"), [("a2.yaml", "ascend910b2"), ("a5.yaml", "ascend950pr")])
def test_a_whole_chip_is_described_by_the_preset_that_it_was(chip, preset):
    run = {"hardware": str(SAMPLES / chip), "kernel": "elementwise", "params": {"size": 64}}
    assert f"the chip is {preset} with" in npu.run(run, timing_only=True).summary()


def assert_holds(found, kept, path="result"):
    """Keys may be added and messages reworded, but what was there keeps its place and its value."""
    if isinstance(kept, dict):
        for key, value in kept.items():
            assert key in found, f"{path}.{key}"
            if key != "message":
                assert_holds(found[key], value, f"{path}.{key}")
    elif isinstance(kept, list):
        for index, (item, value) in enumerate(zip(found, kept, strict=True)):
            assert_holds(item, value, f"{path}[{index}]")
    else:
        assert found == (pytest.approx(kept) if isinstance(kept, float) else kept), path


@pytest.mark.parametrize(("name", "status"), [("run", 0), ("streams", 1)])
def test_the_result(name, status, capsys):
    assert main(["run", str(SAMPLES / f"{name}.yaml"), "--json"]) == status
    kept = json.loads((SAMPLES / f"{name}.result.json").read_text(encoding="utf-8"))
    assert_holds(json.loads(capsys.readouterr().out), kept)


def product(tensors):
    return tensors["a"].astype(float) @ tensors["b"].astype(float) + tensors["bias"]


def softmax(tensors):
    powers = np.exp(tensors["x"].astype(float))
    return powers / powers.sum(axis=1, keepdims=True)


@pytest.mark.parametrize(("chip", "kernel", "output"), [("a2", product, "c"), ("a5", softmax, "y")])
def test_a_dump_on_a_whole_saved_chip(chip, kernel, output):
    """Release 1.0.0 copied the chip, wrote the dump and ran it. Whatever the presets are now, the times stand."""
    (dump,) = SAMPLES.glob(f"{chip}_*.dump.yaml")
    result = npu.run(dump, overrides={"hardware": str(SAMPLES / f"{chip}.yaml")})
    kept = json.loads(dump.with_suffix(".json").read_text(encoding="utf-8"))
    assert_holds(result.to_dict(), {key: kept[key] for key in ("cycles", "time_us", "pipes", "diagnostics")})
    np.testing.assert_allclose(result.tensors[output], kernel(result.tensors), rtol=2e-3, atol=1e-4)
    assert not npu.run(dump).failed


def test_a_tuned_run():
    result = npu.run(SAMPLES / "m.tuned.yaml")
    assert result.check.passed
    assert (list(result.params["l0_tile"]), list(result.params["swizzle"])) == ([48, 112, 48], [1, 0])


def test_a_half_finished_sweep_starts_afresh(tmp_path, capsys):
    for name in ("m.yaml", "a2.yaml", "depths.csv.journal"):
        shutil.copy(SAMPLES / name, tmp_path)
    table = tmp_path / "depths.csv"
    arguments = ["--over", "params.k=64,128", "--workers", "1", "--out", str(table)]
    assert main(["sweep", str(tmp_path / "m.yaml"), *arguments]) == 0
    assert "Resumed" not in capsys.readouterr().err
    assert table.read_text(encoding="utf-8").count(",ok,") == 2


@pytest.mark.parametrize("page", MANUAL)
def test_code_that_follows_its_manual(page, tmp_path, capsys):
    run_examples(MANUAL[page], page, capsys, tmp_path)


def test_a_later_version_is_refused():
    with pytest.raises(npu.InputError, match="format_version"):
        npu.run(SAMPLES / "run.yaml", overrides={"format_version": 2})
