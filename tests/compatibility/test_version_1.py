"""Files of format version 1 keep their meaning. The samples are never edited."""

import json
from pathlib import Path

import pytest

import npusim as npu
from npusim.cli import main

SAMPLES = Path(__file__).with_name("version_1")


def test_a_run_file_and_its_hardware_file():
    result = npu.run(SAMPLES / "run.yaml")
    assert result.cycles == 128 + 8 + 128
    assert result.time_us == pytest.approx(264 / 2000)
    assert (result.hardware.name, result.hardware.buffers["ub"]) == ("sample", 128 * 1024)
    assert result.check.passed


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


def test_a_later_version_is_refused():
    with pytest.raises(npu.InputError, match="format_version"):
        npu.run(SAMPLES / "run.yaml", overrides={"format_version": 2})
