"""What `--save` does to the files that are already in its folder."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import npusim as npu
from npusim.cli import main
from npusim.files.folders import LIST, SavedFolder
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


def cli(*words, run=RELU, folder="out"):
    Path("a.yaml").write_text(run if isinstance(run, str) else json.dumps(run))
    return main(["run", "a.yaml", "--save", folder, *words])


def names(folder="out"):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.suffix != ".csv"} - {LIST}


REPORTS = {"result.json", "timeline.png", "trace.json", "profile"}
WAIT = {"op": "wait_flag", "from": "v", "to": "mte3", "id": 0}
HANG = {"hardware": "textbook", "sync": "manual", "streams": {"core0": [WAIT]}}
TRIPLE = """import numpy as np, npusim as npu

@npu.kernel
def triple(core, x, y, factor=3.0):
    t = core.ub.alloc(8, x.dtype)
    core.copy(t, x); core.mul(t, t, factor); core.copy(y, t)

@triple.tensors
def _(): return {"x": npu.Input(8, "fp32"), "y": npu.Output(8, "fp32")}
"""
GOLDEN = '@triple.reference\ndef _(): return {"y": np.load("y.npy")}\n'


@pytest.fixture
def undrawn(monkeypatch):
    """Drawing is most of a save's time."""
    monkeypatch.setattr(saving, "plot", lambda result: result)
    monkeypatch.setattr(saving, "render", lambda result, **_: str(result.cycles).encode())


@pytest.mark.parametrize("saved_by_npusim", [False, True])
def test_saving_cannot_turn_a_failing_check_into_a_pass(undrawn, saved_by_npusim):
    run = {"hardware": "textbook", "kernel": "k.py:triple", "cores": 1, "inputs": {"x": "x.npy"}}
    np.save("x.npy", np.arange(8, dtype=np.float32))
    Path("k.py").write_text(TRIPLE)
    if saved_by_npusim:
        assert cli(run=run, folder=".") == 0
    else:
        np.save("y.npy", 3 * np.load("x.npy"))
    Path("k.py").write_text(TRIPLE + GOLDEN)
    assert cli("--set", "params.factor=2", run=run, folder=".") == 2
    assert main(["run", "a.yaml", "--set", "params.factor=2"]) == 1
    assert cli(run=run, folder=".") == cli("--timing-only", run=run, folder=".") == 0
    assert np.load("y.npy").tolist() == [0, 3, 6, 9, 12, 15, 18, 21]


@pytest.mark.parametrize("name", ["x.npy", "result.json", "trace.json", "timeline.png", "profile/Memory.csv"])
def test_a_users_file_stops_the_save(undrawn, capsys, name):
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).write_text("mine")
    assert cli() == 2
    printed = capsys.readouterr()
    assert name in printed.err and ("cycles" in printed.out) == name.startswith("profile")  # the others before the run
    with pytest.raises(npu.InputError, match="nothing was saved"):
        npu.run(RELU).save("out")
    assert contents(Path("out")) == {Path("out", name): b"mine"}


def test_a_folder_holds_one_run_and_the_users_files(undrawn):
    assert cli() == 0 and names() == {*REPORTS, "x.npy", "z.npy"}
    Path("out/notes.txt").write_text("mine")
    assert cli("--timing-only", "--set", "params.size=128") == 0 and names() == {*REPORTS, "notes.txt"}
    step = {"kernel": "elementwise", "params": RELU["params"]}
    assert cli("--timing-only", run={"steps": [step | {"name": "a"}, step | {"name": "b"}]}) == 0
    assert names() == {*REPORTS, "notes.txt", "profile/1-a", "profile/2-b"} and not list(Path().glob("out/*/*.csv"))
    assert cli(run=HANG) == 1 and names() == {"result.json", "notes.txt"}
    stopped = json.loads(Path("out/result.json").read_text())
    assert (stopped["check"], stopped["diagnostics"][0]["kind"]) == (None, "deadlock")
    assert cli() == 0 and names() == {*REPORTS, "x.npy", "z.npy", "notes.txt"}


def test_a_saved_array_that_the_user_replaced_is_neither_replaced_nor_removed(undrawn):
    cli()
    np.save("out/z.npy", np.float16([1, 2, 3, 4]))
    assert (cli(), cli("--timing-only"), cli(run=HANG), cli()) == (2, 0, 1, 2)
    assert np.load("out/z.npy").tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("run", "left"),
    [
        (RELU | {"input": {"x": "out/x.npy"}}, {"x.npy"}),
        (RELU | {"params": {"size": -1}}, set()),
        ("inputs: {x: out/x.npy", {"x.npy", "z.npy"}),
    ],
)
def test_a_mistake_in_the_run_file_ends_the_old_verdict_but_costs_no_input(undrawn, run, left):
    cli()
    assert cli(run=run) == 2 and names() == {"result.json", *left}
    assert json.loads(Path("out/result.json").read_text())["diagnostics"][0]["kind"] == "input"
    assert cli("--set", "seed=1") == 0


def test_a_folder_without_a_list_gives_up_only_its_reports_and_equal_arrays(undrawn):
    def as_release_1_saved_it():
        assert cli() == 0
        Path("out", LIST).unlink()

    as_release_1_saved_it()
    before = contents(Path("out"))
    assert cli("--set", "seed=1") == 2 and contents(Path("out")) == before
    assert cli() == cli("--set", "seed=1") == 0
    as_release_1_saved_it()
    assert cli(run=HANG) == 1 and names() == {"result.json", "x.npy", "z.npy"}


@pytest.mark.parametrize("listed", ['{"files": {"../mine": null, "link": null, "a\\u0000": null}}', "[1]", "{", ""])
def test_a_damaged_list_removes_nothing(listed):
    Path("mine").write_text("mine")
    Path("out").mkdir()
    Path("out/link").symlink_to("../mine")
    Path("out", LIST).write_text(listed)
    SavedFolder(Path("out"), []).save([])
    assert Path("out/link").read_text() == "mine"


FULL_DISK = """import resource, numpy, pathlib
from npusim.files.folders import SavedFolder
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
SavedFolder(pathlib.Path("out"), []).save([("x.npy", numpy.zeros(2**17))])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_full_disk_is_told_with_the_file_and_the_cause():
    SavedFolder(Path("out"), []).save([("x.npy", np.ones(2))])
    before = contents(Path("out"))
    failed = subprocess.run([sys.executable, "-c", FULL_DISK], capture_output=True, text=True)
    assert failed.stderr.endswith("cannot write 'out/x.npy': file too large\n")
    assert contents(Path("out")) == before


@pytest.mark.parametrize("reference", ['lambda: {n: np.load(n + ".np" + "y") for n in "y"}', "giving(GOLD)"])
def test_a_golden_file_stays_though_its_name_is_computed(undrawn, reference):
    run = {"hardware": "textbook", "kernel": "k.py:triple", "cores": 1}
    Path("k.py").write_text(TRIPLE)
    assert cli(run=run, folder=".") == 0
    golden = np.load("y.npy")
    early = 'GOLD = np.load("y" + ".npy")\ngiving = lambda y: lambda: {"y": y}\n' * ("GOLD" in reference)
    Path("k.py").write_text(f"{TRIPLE}{early}triple.reference({reference})\n")
    assert cli("--set", "params.factor=2", run=run, folder=".") == 2
    with pytest.raises(npu.InputError, match="a file that the run reads"):
        npu.run(run | {"params": {"factor": 2}}).save(".")
    assert np.array_equal(np.load("y.npy"), golden) and open.__name__ == "open"


def test_an_input_stays_though_the_working_directory_has_changed(undrawn, tmp_path, monkeypatch):
    npu.run(RELU).save("out")
    result = npu.run(RELU | {"inputs": {"x": [9] * 4}, "expect": {"z": "out/z.npy"}})
    monkeypatch.chdir("out")
    with pytest.raises(npu.InputError, match="a file that the run reads"):
        result.save(".")


def test_an_empty_path_is_refused(capsys):
    assert cli(folder="") == 2 and "the path is empty" in capsys.readouterr().err
