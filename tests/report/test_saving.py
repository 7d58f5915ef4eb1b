"""What `--save` does to the files that are already in its folder."""

import numpy as np
import pytest

import npusim as npu
from npusim.report import saving

RELU = {"hardware": "textbook", "kernel": "elementwise", "params": {"op": "relu", "size": 4, "dtype": "fp16"}}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_interrupted_save_changes_none_of_the_earlier_files(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    npu.run(RELU).save(tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr(saving, "profile_files", interrupt)
    with pytest.raises(KeyboardInterrupt):
        npu.run(RELU, overrides={"params.size": 900}).save(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("keys", [{"inputs": {"x": "x.npy"}}, {"expect": {"z": "z.npy"}}], ids=str)
def test_a_rounded_input_or_a_wrong_output_does_not_replace_the_users_file(tmp_path, keys):
    for name in ("x", "z"):
        np.save(name, np.full(4, 0.1))
    before = contents(tmp_path)
    with pytest.raises(npu.InputError, match="would replace a file that the run reads"):
        npu.run(RELU | keys).save(tmp_path)
    assert contents(tmp_path) == before


def test_saved_files_can_be_the_next_runs_inputs(tmp_path):
    npu.run(RELU).save(tmp_path)
    before = contents(tmp_path)
    npu.run(RELU | {"inputs": {"x": "x.npy"}, "expect": {"z": "z.npy"}}).save(tmp_path)
    assert np.load("z.npy").tolist() == np.load("x.npy").clip(0).tolist()
    assert (tmp_path / "x.npy").read_bytes() == before[tmp_path / "x.npy"]


@pytest.mark.filterwarnings("error")
def test_long_chinese_names_are_drawn_without_warnings(tmp_path):
    steps = [{"name": "输出" * 100, "kernel": "elementwise", "params": RELU["params"]}, {"streams": {"core0": []}}]
    npu.run({"hardware": {"base": "textbook", "name": "芯片"}, "steps": steps}).save(tmp_path)
    assert (tmp_path / "timeline.png").read_bytes().startswith(b"\x89PNG")
