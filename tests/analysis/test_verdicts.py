"""`explain` and `compare` check what they recommend, and every output says how far it can be trusted."""

import json
import re

import pytest

import npusim as npu
from npusim.cli import main
from tests.support.examples import PROGRAMS, ROOT

KERNEL = """
import npusim as npu

@npu.kernel
def double(core, x, y, size=5000, tile=1000, warn=False):
    t = core.ub.alloc(tile, x.dtype)
    for i in range(size // tile):  # drops the tail, unless the tile divides the size
        part = slice(i * tile, (i + 1) * tile)
        core.copy(t, x[part]); core.add(t, t, t); core.copy(y[part], t)

@double.tensors
def _(size): return {"x": npu.Input(size, "fp32"), "y": npu.Output(size, "fp32", initial=0)}
"""
REFERENCE = '\n@double.reference\ndef _(x): return {"y": 2 * x}\n'
SLOW_START = "{base: textbook, paths.gm_to_ub.startup: 200}"


def write_run(folder, source=KERNEL + REFERENCE, hardware=SLOW_START):
    (folder / "tail.py").write_text(source)
    (folder / "tail.yaml").write_text(f'{{hardware: {hardware}, kernel: "tail.py:double", cores: 1}}')
    return str(folder / "tail.yaml")


def answer(capsys, *words, status=0):
    assert main([*map(str, words), "--json"]) == status
    return json.loads(capsys.readouterr().out)


def text(capsys, *words, status=0):
    assert main(list(map(str, words))) == status
    return capsys.readouterr().out


@pytest.mark.parametrize("source", [KERNEL + REFERENCE, KERNEL], ids=["a reference", "no reference"])
def test_a_tile_that_drops_the_tail_is_not_advised(tmp_path, capsys, source):
    """From 625, the tiles tried are 156, 312, 1250, 2500 and 10000. The last computes nothing."""
    why = answer(capsys, "explain", write_run(tmp_path, source), "--set", "params.tile=625")
    assert [each["change"] for each in why["advice"] if each["topic"] == "tile shape"] == ["set tile=2500"]
    assert why["checked"]["hazards"]


def test_with_timing_only_the_advice_is_called_unchecked(tmp_path, capsys):
    file = write_run(tmp_path)
    assert "advice, each simulated on its own, and not checked" in text(capsys, "explain", file, "--timing-only")
    assert not answer(capsys, "explain", file, "--timing-only")["checked"]["hazards"]


def test_a_setting_that_races_is_not_advised_and_one_that_warns_says_so(tmp_path, capsys):
    source = """
import npusim as npu

@npu.kernel(sync="manual")
def double(core, x, y, guard="both"):
    t = core.ub.alloc(64, "fp32")
    core.copy(t, x)
    if guard != "none":
        core.set_flag("mte2", "v", 0); core.wait_flag("mte2", "v", 0)
    core.add(t, t, t)
    if guard == "both":
        core.barrier("v")
    core.mul(t, t, 1.0)
    core.set_flag("v", "mte3", 0); core.wait_flag("v", "mte3", 0)
    core.copy(y, t)

double.tensors(lambda: {"x": npu.Input(64, "fp32"), "y": npu.Output(64, "fp32")})
double.tunable(lambda: {"guard": ["both", "flag", "none"]})
"""
    file = write_run(
        tmp_path, source + REFERENCE, "{base: textbook, sync.unordered_pipes: [v], sync.barrier_cycles: 9}"
    )
    (advice,) = answer(capsys, "explain", file)["advice"]
    assert advice["change"] == 'set guard="flag"'
    assert [(each["kind"], each["severity"]) for each in advice["warnings"]] == [("race", "warning")]
    assert advice["warnings"][0]["message"].splitlines()[0] in text(capsys, "explain", file)


def test_a_wrong_run_is_explained_with_its_errors_and_no_advice(tmp_path, capsys):
    words = "explain", write_run(tmp_path), "--set", "params.tile=4096"
    why = answer(capsys, *words, status=1)
    assert (why["check"]["passed"], why["advice"], why["diagnostics"][0]["kind"]) == (False, [], "mismatch")
    assert "No change was tried, since the run has errors" in text(capsys, *words, status=1)


@pytest.mark.parametrize(("a", "b", "wrong"), [(1000, 4096, "B has"), (4096, 1000, "A has"), (4096, 3000, "Both have")])
def test_a_wrong_side_is_not_ranked(tmp_path, capsys, a, b, wrong):
    words = "compare", write_run(tmp_path), "--set", f"params.tile={a}", "--set-b", f"params.tile={b}"
    shown = text(capsys, *words, status=1)
    assert f"{wrong} errors" in shown and "FAILED" in shown and "times as" not in shown
    assert answer(capsys, *words, status=1)["speedup"] is None
    assert "times as" in (unchecked := text(capsys, *words, "--timing-only")) and "timing only" in unchecked


def test_a_racing_side_is_not_ranked_and_a_warning_is_kept(capsys):
    race, in_pipe = PROGRAMS / "faults" / "race.yaml", PROGRAMS / "faults" / "race_in_pipe.yaml"
    shown = text(capsys, "compare", race, "--set", "sync=auto", "--set-b", "sync=manual", status=1)
    assert "B has errors" in shown and "B: error:" in shown and "A: error:" not in shown
    assert "warning:" in text(capsys, "compare", in_pipe) and "warning:" in text(capsys, "explain", in_pipe)


SMALL = {"kernel": "elementwise", "params": {"size": 64}}


@pytest.mark.parametrize(
    ("hardware", "base", "changes", "measured"),
    [
        ("ascend910b2", "ascend910b2", {}, True),
        ("ascend950dt", "ascend950dt", {}, False),
        ({"base": "ascend910b2", "memory.hbm_gbps": 9000}, "ascend910b2", {"memory.hbm_gbps": 9000}, False),
        ({"base": "ascend910b3", "name": "mine"}, "ascend910b3", {}, True),
        ({"base": "ascend910b2", "cube.k_per_cycle.int4": None}, "ascend910b2", {"cube.k_per_cycle.int4": None}, False),
    ],
)
def test_a_result_says_what_chip_it_is_of(hardware, base, changes, measured):
    result = npu.run(SMALL | {"hardware": hardware}, timing_only=True)
    wanted = {"version": npu.__version__, "hardware_base": base, "hardware_changes": changes, "measured": measured}
    assert {key: getattr(result, key) for key in wanted} == {key: result.to_dict()[key] for key in wanted} == wanted


def test_changes_are_followed_through_files_and_found_in_a_whole_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "one.yaml").write_text("{base: ascend910b4, clock_mhz: 1000}")
    result = npu.run(SMALL | {"hardware": "one.yaml"}, overrides={"hardware.cube_cores": 2}, timing_only=True)
    assert (result.hardware_base, result.hardware_changes) == ("ascend910b4", {"clock_mhz": 1000, "cube_cores": 2})
    assert main(["copy", "ascend950pr", "two.yaml"]) == 0
    result = npu.run(SMALL | {"hardware": "two.yaml"}, overrides={"hardware.cube_cores": 2}, timing_only=True)
    assert (result.hardware_base, result.hardware_changes) == ("ascend950pr", {"cube_cores": 2})


@pytest.mark.parametrize("command", ["run", "explain", "compare"])
def test_every_text_carries_the_caveats(tmp_path, capsys, command):
    (file := tmp_path / "a.yaml").write_text("{kernel: matmul, params: {m: 16, n: 16, k: 16, dtype: bf16}}")
    assert "do not cover bf16 products on the Cube" in text(capsys, command, file)
    assert "note" not in text(capsys, command, file, "--set", "params.dtype=fp16")
    shown = text(capsys, command, file, "--set", "hardware.memory.hbm_gbps=9000", "--timing-only")
    assert "memory.hbm_gbps=9000" in shown and "has not been compared with measurements" in shown
    assert "neither values nor races" in shown


def test_an_output_without_a_reference_makes_a_run_partly_checked(tmp_path):
    source = KERNEL.replace("x, y,", "x, y, z,").replace(
        "initial=0)}", 'initial=0), "z": npu.Output(8, "fp32", initial=0)}'
    )
    result = npu.run(write_run(tmp_path, source + REFERENCE))
    assert result.to_dict()["checked"] == {
        "hazards": True,
        "outputs": ["y"],
        "unchecked": ["z"],
        "random_inputs": ["x"],
    }
    assert re.search(r"check +partly checked", result.summary()) and "passed" not in result.summary()
    assert "partly checked" in json.dumps(result.to_dict())


@pytest.mark.parametrize("name", ["tail.yaml", "pto/softmax.yaml", "faults/race.yaml"])
def test_no_written_file_holds_an_absolute_path_and_the_report_can_send_nothing(tmp_path, name):
    file = write_run(tmp_path) if name == "tail.yaml" else str(PROGRAMS / name)
    out = tmp_path / "out"
    main(["run", file, "--save", str(out)])
    main(["explain", file, "--no-advice", "--html", str(out / "report.html"), "--graph", str(out / "graph.dot")])
    for path in filter(lambda path: path.is_file(), out.rglob("*")):
        for folder in (tmp_path, ROOT):
            assert not re.search(str(folder).replace("/", r"(/|\\u002f)").encode(), path.read_bytes()), path
    page = (out / "report.html").read_text(encoding="utf-8")
    assert page.index("Content-Security-Policy\" content=\"default-src 'none'") < page.index("<script")
