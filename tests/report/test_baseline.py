"""Regression tests on cycles: `run --baseline`, and the pytest fixture."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from npusim.cli import main
from tests.support.examples import PROGRAMS, ROOT

RUN = ["run", str(PROGRAMS / "stream_matmul.yaml")]
SLOWER_STORE = ["--set", "hardware.paths.l0c_to_gm.bytes_per_cycle=32"]


@pytest.fixture
def saved(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main([*RUN, "--json"]) == 0
    Path("result.json").write_text(text := capsys.readouterr().out)
    return json.loads(text)


def test_a_slower_run_fails_and_says_what_changed(saved, capsys):
    assert main([*RUN, "--baseline", "result.json", "--tolerance", "0"]) == 0
    assert main([*RUN, *SLOWER_STORE, "--baseline", "result.json", "--tolerance", "37%"]) == 0
    capsys.readouterr()
    assert main([*RUN, *SLOWER_STORE, "--baseline", "result.json"]) == 1
    said = " ".join(capsys.readouterr().out.split())
    assert "36.36% slower than the saved run (960 cycles against 704)" in said
    assert "paths.l0c_to_gm.bytes_per_cycle was the preset's, and is 32" in said
    assert "704 960 +256" in said and "core.fix 256 512 +256" in said and "version changed" not in said


def test_a_slower_clock_is_slower_though_its_cycles_are_the_same(saved):
    assert main([*RUN, "--set", "hardware.clock_mhz=900", "--baseline", "result.json"]) == 1
    assert main([*RUN, "--set", "hardware.clock_mhz=2000", *SLOWER_STORE, "--baseline", "result.json"]) == 0


def test_another_version_is_named(saved, capsys):
    Path("result.json").write_text(json.dumps(saved | {"version": "0.9", "cycles": 640}))
    assert main([*RUN, "--baseline", "result.json", "--json"]) == 1
    verdict = json.loads(capsys.readouterr().out)["baseline"]
    assert (verdict["change"], verdict["passed"]) == (0.1, False) and "version changed from 0.9" in verdict["message"]


def test_a_result_of_release_1_is_a_baseline(capsys):
    folder = ROOT / "tests/compatibility/version_1"
    main(["run", str(folder / "streams.yaml"), "--baseline", str(folder / "streams.result.json")])
    assert "baseline: the same as the saved run (136 cycles against 136)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        ("{\n,", [], "result.json:2"),
        ('{"hardware": "textbook", "cycles": null}', [], "no valid 'cycles'"),
        (None, ["--tolerance", "2"], "such as 2%"),
        (None, ["--save", "."], "would replace the baseline"),
    ],
)
def test_mistakes_are_named(saved, text, words, message, capsys):
    if text:
        Path("result.json").write_text(text)
    assert main([*RUN, "--baseline", "result.json", *words]) == 2
    assert message in capsys.readouterr().err


def test_the_fixture_in_another_project(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        f"""
import os, sys

def test_nothing_is_loaded_before_it_is_used():
    assert "numpy" not in sys.modules and "npusim.runner" not in sys.modules

def test_cycles(cycle_baseline):
    import npusim
    for rate in (64, int(os.environ["RATE"])):
        changes = {{"hardware.paths.l0c_to_gm.bytes_per_cycle": rate}}
        cycle_baseline(npusim.run({RUN[1]!r}, overrides=changes, timing_only=True))
"""
    )

    def run(rate, *words):
        command = [sys.executable, "-m", "pytest", "-q", "-p", "npusim.pytest_plugin", *words]
        env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(ROOT), "RATE": str(rate)}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout

    assert "there is no baseline" in run(60)
    assert "2 passed" in run(60, "--update-cycles")
    names = sorted(path.name for path in (tmp_path / "baselines").iterdir())
    assert names == ["test_mine.test_cycles.2.json", "test_mine.test_cycles.json"]
    said = run(32)
    assert "1 failed, 1 passed" in said and "960 cycles against 722" in said and "The chip changed" in said
