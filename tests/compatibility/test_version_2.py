"""What release 2.0.0 stored and 1.0.0 did not. That release wrote the samples, which are never edited."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import npusim as npu
from npusim.cli import main
from tests.compatibility.test_version_1 import assert_holds

ON_ITS_CHIP = ["run", "ops.dump.yaml", "--set", "hardware=a2.yaml"]


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("version_2"), tmp_path / "samples"))


def test_a_dump_of_the_new_ops_keeps_its_values_and_on_a_saved_chip_its_time_energy_and_area():
    result = npu.run("ops.dump.yaml", overrides={"hardware": "a2.yaml"})
    kept = json.loads(Path("saved/result.json").read_text(encoding="utf-8"))
    figures = ("cycles", "pipes", "diagnostics", "rates", "energy_by_part", "area_by_part", "checked", "buffers")
    assert_holds(result.to_dict(), {key: kept[key] for key in figures})
    assert kept.keys() <= result.to_dict().keys() and kept["steps"][0].keys() <= result.to_dict()["steps"][0].keys()
    scores = np.load("saved/x.npy") + np.tile([100, 0], 32)
    for tensors in (result.tensors, npu.run("ops.dump.yaml").tensors):
        assert tensors["best"].tolist() == np.argsort(-scores)[:4].tolist() and tensors["count"][0] == 64
        assert tensors["sums"].tolist() == np.maximum(scores, scores / 2).reshape(-1, 2).sum(axis=1).tolist()


@pytest.mark.parametrize("baseline", ["ops.baseline.json", "saved/result.json"])
def test_a_baseline(baseline, capsys):
    assert main([*ON_ITS_CHIP, "--baseline", baseline, "--tolerance", "0"]) == 0
    assert "baseline: the same as the saved run" in capsys.readouterr().out
    assert main([*ON_ITS_CHIP, "--set", "l2=cold", "--baseline", baseline]) == 1


def test_a_saved_folder_is_known_as_npusims_own():
    assert main([*ON_ITS_CHIP, "--set", "expect.best=saved/best.npy", "--timing-only", "--save", "saved"]) == 0
    assert [path.name for path in Path("saved").glob("*.npy")] == ["best.npy"]


def test_a_tuned_run_opens_and_is_known_as_npusims_own():
    result = npu.run("m.tuned.yaml")
    assert result.check.passed and list(result.params["swizzle"]) == [3, 1]
    Path("m.yaml").write_text("{hardware: textbook, kernel: elementwise, params: {size: 64}}")
    assert main(["tune", "m.yaml", "--budget", "1", "--workers", "1"]) == 0
    assert "elementwise" in Path("m.tuned.yaml").read_text()


def test_a_layer_that_model_saved():
    result = npu.run("decode.yaml")
    assert result.check.passed and not result.diagnostics and len(result.steps) == 16
