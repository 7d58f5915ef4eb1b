import csv
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import npusim
from npusim.cli import main
from npusim.explore.sweeping import Sweep, Workload
from npusim.explore.trials import Point
from npusim.files.documents import Document
from tests.support.ascendc import HEAD, needs_compiler
from tests.support.tunable import SOURCE, write_run

FAULTS = Path(__file__).parents[2] / "programs/faults"


@pytest.fixture(autouse=True)
def run_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_run(tmp_path, "size: 8192")


@pytest.fixture
def start():
    """Starts Python processes, and ends them afterwards."""
    started = []

    def python(*words, **options):
        started.append(subprocess.Popen([sys.executable, *words], stderr=subprocess.PIPE, text=True, **options))
        return started[-1]

    yield python
    for process in started:
        process.kill()
        process.communicate()


def sweep(*words, out="table.txt", status=0):
    assert main(["sweep", "double.yaml", *words, "--out", out]) == status
    return read(out) if os.path.exists(out) else None


def read(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def wait_for(find):
    deadline = time.monotonic() + 120
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def test_kernel_and_hardware_keys_with_a_point_that_does_not_fit(run_file, capsys):
    rows = sweep("--over", "params.tile=1024,8192", "--over", "hardware.buffers.ub=16KB, 32KB", out="table.csv")
    assert [(row["params.tile"], row["hardware.buffers.ub"], row["status"]) for row in rows] == [
        ("1024", "16KB", "ok"),
        ("1024", "32KB", "ok"),
        ("8192", "16KB", "capacity"),
        ("8192", "32KB", "ok"),
    ]
    assert (rows[3]["cycles"], rows[3]["time_us"]) == ("1056", "1.056")  # 512 in, 32 to add, 512 out
    assert rows[0]["cycles"] == str(npusim.run(run_file, overrides={"params.tile": 1024}).cycles)
    assert rows[2]["cycles"] == "" and "double.py:" in rows[2]["message"]
    assert {row["params.stages"] for row in rows} == {"1"}
    assert Path("table.png").read_bytes().startswith(b"\x89PNG") and not Path("table.csv.journal").exists()
    assert "1,056" in capsys.readouterr().out


def test_values_are_checked_unless_it_is_told_otherwise(capsys):
    over = ("--over", "params.skip=false,true")
    for words in ([], ["--timing-only", "--values"], ["--tune", "--budget", "2"]):
        rows = sweep(*over, *words)
        assert [row["status"] for row in rows] == ["ok", "mismatch"]
        assert json.loads(rows[0]["checked"])["outputs"] == ["y"] and "hazards, values" in capsys.readouterr().out
    assert [(row["status"], json.loads(row["checked"])["hazards"]) for row in sweep(*over, "--timing-only")] == [
        ("ok", False)
    ] * 2
    assert "nothing" in capsys.readouterr().out


def test_a_tuned_point_is_never_a_faster_wrong_one():
    (row,) = sweep("--over", "cores=1", "--set", "params.tile=4096", "--tune")
    assert (row["status"], row["params.skip"]) == ("ok", "false")


def test_races_fail_and_warnings_are_kept(capsys):
    assert main(["sweep", str(FAULTS / "race.yaml"), "--over", "params.tile=4096,8192", "--json"]) == 1
    assert [row["status"] for row in json.loads(capsys.readouterr().out)["rows"]] == ["race", "race"]
    assert main(["sweep", str(FAULTS / "race_in_pipe.yaml"), "--over", "seed=1,2", "--out", "table.txt"]) == 0
    assert capsys.readouterr().out.count("warning: ") == 1
    assert all("warning: " in row["warnings"] for row in read("table.txt"))


def test_rows_say_which_chips_are_measured():
    chips = "hardware=ascend910b2,ascend910,{base: ascend910b2, memory.hbm_gbps: 9000}"
    rows = sweep("--over", chips)
    assert [row["measured"] for row in rows] == ["true", "false", "false"]
    assert json.loads(rows[2]["hardware_changes"]) == {"memory.hbm_gbps": 9000}


def test_the_table_holds_no_absolute_path(tmp_path):
    rows = sweep("--over", "inputs={},{x: missing.npy}")
    assert "missing.npy" in rows[1]["message"] and str(tmp_path) not in Path("table.txt").read_text()


def test_files_that_the_user_never_named_stay():
    for _ in range(2):
        sweep("--over", "seed=1", out="table.csv")
    Path("table.png").write_text("mine")
    Path("table.csv.journal").write_text("mine")
    sweep("--over", "seed=1", out="table.csv", status=2)
    sweep("--over", "seed=1", "--plot", "other.svg", out="table.csv")
    assert Path("table.png").read_text() == Path("table.csv.journal").read_text() == "mine"


@pytest.mark.parametrize("changed", [None, "pk/__init__.py", "factor.txt", "chip.yaml"])
def test_points_outlive_a_crash_and_another_sweep_but_not_a_change(changed, capsys, tmp_path):
    files = {"pk/__init__.py": "N = 1", "factor.txt": "1", "chip.yaml": "base: textbook\nclock_mhz: 1"}
    Path("pk").mkdir()
    for name, text in files.items():
        Path(name).write_text(text)
    repeats = "for _ in range(N * int(Path(__file__).with_name('factor.txt').read_text())):"
    Path("double.py").write_text("from pk import N" + SOURCE.replace("if not skip:", repeats))
    words = ("--over", "params.note=fine,die", "--set", "hardware=chip.yaml", "--timing-only", "--workers", "1")
    before = sweep(*words, status=1)[0]["time_us"]
    assert str(tmp_path) not in Path("table.txt.journal").read_text()
    sweep("--over", "seed=1")
    if changed:
        Path(changed).write_text(files[changed][:-1] + "9")
    capsys.readouterr()
    same = sweep(*words, status=1)[0]["time_us"] == before
    assert same == ("Resumed: 1 " in capsys.readouterr().err) == (changed is None)


@needs_compiler
def test_points_of_an_ascend_c_kernel_are_kept_until_a_header_changes(monkeypatch, capsys):
    Path("common").mkdir()
    Path("common/outer.h").write_text('#include "inner.h"')
    body = "TPipe p; TBuf<> b; p.InitBuffer(b, 65536); Duplicate(b.Get<float>(), 0.0f, N);"
    Path("k.cpp").write_text(f'{HEAD}#include "outer.h"\n__global__ __aicore__ void k() {{ {body} }}')
    Path("double.yaml").write_text("{kernel: k.cpp, include: [common]}")
    monkeypatch.setattr(Path, "unlink", lambda *_, **__: None)  # the journal stays, as after a crash
    cycles = []
    for size in (64, None, 16384):
        if size:
            Path("common/inner.h").write_text(f"constexpr int N = {size};")
        cycles += [int(row["cycles"]) for row in sweep("--over", "seed=1", "--timing-only", "--workers", "1")]
    assert cycles[0] == cycles[1] < cycles[2] and capsys.readouterr().err.count("Resumed") == 1


def test_text_stays_text_and_a_crash_is_one_row():
    rows = sweep("--over", 'params.note="=1+1", die, "a,\\"b\\"\\n核"', status=1)
    assert [(row["params.note"], row["status"]) for row in rows] == [
        ("'=1+1", "ok"),
        ("die", "crash"),
        ('a,"b"\n核', "ok"),
    ]


def test_lists_as_values_and_json(capsys):
    Path("mm.yaml").write_text("kernel: matmul\nparams: {m: 128, n: 128, k: 128}\n")
    assert main(["sweep", "mm.yaml", "--over", "params.l1_tile=[64,64,64],[128,128,128]", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["params.l1_tile"] for row in rows] == [[64] * 3, [128] * 3]
    assert all(row["status"] == "ok" and row["params.l0_tile"] for row in rows)


def test_each_point_is_tuned_as_tune_would(capsys):
    fixed = ("--set", "params.skip=false", "--budget", "6")
    rows = sweep("--over", "hardware.buffers.ub=2KB,256KB", "--tune", *fixed)
    for row in rows:
        capsys.readouterr()
        main(["tune", "double.yaml", "--set", f"hardware.buffers.ub={row['hardware.buffers.ub']}", *fixed, "--json"])
        best = json.loads(capsys.readouterr().out)["best"]
        assert (int(row["cycles"]), int(row["params.tile"])) == (best["cycles"], best["params"]["tile"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--over", "params.tlie=1,2"], "Did you mean 'tile'?"),
        (["--over", "hardware.clock=1,2"], "Did you mean 'clock_mhz'?"),
        (["--over", "params.tile"], "--over takes KEY=A,B"),
        (["--over", "params.tile=[1,2"], "--over params.tile"),
        (["--over", "seed=1", "--over", "seed=2"], "names seed twice"),
        (["--over", "seed=1", "--plot", "x.gif"], "--plot must end in"),
        (["--over", "params.tile=1,024"], "a number without one"),
        (["--over", "seed=1", "--budget", "3"], "add --tune"),
    ],
)
def test_a_mistake_is_named_and_an_earlier_table_is_kept(words, message, capsys):
    Path("table.txt").write_text("old\n1\n")
    assert sweep(*words, status=2) == [{"old": "1"}]
    assert message in capsys.readouterr().err


def test_ctrl_c_keeps_finished_points_and_the_same_command_resumes(start, tmp_path, capsys):
    words = ["--over", 'params.gate="",gate', "--over", "params.tile=512,1024", "--workers", "1"]
    command = ["-m", "npusim", "sweep", "double.yaml", *words, "--out", "table.txt"]
    process = start(*command, start_new_session=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    wait_for(lambda: list(tmp_path.glob("gate.*")))
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait() == 130 and "Traceback" not in process.stderr.read()
    kept = read("table.txt")
    assert [row["status"] for row in kept] == ["ok", "ok"]

    Path("gate").touch()
    journal = Path("table.txt.journal").read_text() + '\n["cut sho'
    Path("table.txt.journal").write_text(journal)
    rows = sweep(*words)
    assert rows[:2] == kept and len(rows) == 4 and "Resumed: 2 finished points" in capsys.readouterr().err

    Path("table.txt.journal").write_text(journal)
    Path("double.py").write_text(Path("double.py").read_text().replace("stages=1", "stages=2 "))
    assert int(sweep(*words)[0]["cycles"]) < int(kept[0]["cycles"])  # an edited kernel is run again


def test_ctrl_c_leaves_an_earlier_table_whole(start, tmp_path):
    Path("table.txt").write_text("old\n1\n")
    command = ["-m", "npusim", "sweep", "double.yaml", "--over", 'params.gate="",gate', "--workers", "1"]
    process = start(*command, "--out", "table.txt", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    wait_for(lambda: list(tmp_path.glob("gate.*")))
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130 and read("table.txt") == [{"old": "1"}]
    assert '"ok"' in Path("table.txt.journal").read_text()


def test_the_plot_cannot_replace_the_table(capsys):
    assert sweep("--over", "seed=1", "--plot", "both.png", out="both.png", status=2) is None
    assert "both named 'both.png'" in capsys.readouterr().err
    assert sweep("--over", "seed=1", out="table.xlsx", status=2) is None
    assert "--out writes CSV" in capsys.readouterr().err


def test_dask_gives_the_same_table_though_a_worker_is_killed_midway(start, tmp_path):
    pytest.importorskip("distributed", reason="this needs the cluster extra")
    gate, elsewhere, contact = tmp_path / "gate", tmp_path / "elsewhere", tmp_path / "scheduler.json"
    elsewhere.mkdir()
    loopback = [
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
        "--scheduler-file",
        contact,
    ]
    scheduler = start("-m", "distributed.cli.dask_scheduler", "--port", "0", *loopback, cwd=elsewhere)
    alone = ["--nthreads", "1", "--no-nanny", "--local-directory", elsewhere]
    address = json.loads(wait_for(lambda: contact.exists() and contact.read_text()))["address"]

    words = ["--over", f'params.gate="","{gate}"', "--over", "params.tile=256,512,1024,2048,4096,8192,131072"]
    remote = start("-m", "npusim", "sweep", "double.yaml", *words, "--scheduler", address, "--out", "dask.txt")
    assert "Waiting for workers" in remote.stderr.readline()
    workers = [start("-m", "distributed.cli.dask_worker", *alone, *loopback, cwd=elsewhere) for _ in range(2)]
    # The victim holds a point that it cannot finish, and other points are already done.
    wait_for(lambda: list(tmp_path.glob("gate.*")) and '"ok"' in Path("dask.txt.journal").read_text())
    next(worker for worker in workers if Path(f"{gate}.{worker.pid}").exists()).kill()
    gate.touch()
    assert remote.wait(timeout=120) == 0, remote.stderr.read()
    assert [row["status"] for row in sweep(*words)] == (["ok"] * 6 + ["capacity"]) * 2
    assert Path("dask.txt").read_bytes() == Path("table.txt").read_bytes()

    words = ["--over", f'params.gate="","{gate}2"', "--scheduler", address, "--out", "cut.txt"]
    remote = start("-m", "npusim", "sweep", "double.yaml", *words)
    wait_for(lambda: list(tmp_path.glob("gate2.*")))
    scheduler.kill()
    assert remote.wait(timeout=120) == 2
    assert "lost the connection" in (said := remote.stderr.read()) and "Traceback" not in said


@pytest.mark.parametrize("scheme", ["tcp", "tls", "http"])
def test_an_address_that_is_no_scheduler_is_refused(scheme, capsys, monkeypatch):
    pytest.importorskip("distributed", reason="this needs the cluster extra")
    monkeypatch.setattr("npusim.runner.pool.CONNECT_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        sweep("--over", "seed=1", "--scheduler", f"{scheme}://127.0.0.1:{silent.getsockname()[1]}", status=2)
    assert "there is no Dask scheduler" in capsys.readouterr().err


def test_the_plot_has_a_line_for_each_other_setting_and_marks_failures():
    grid = Sweep([Workload("run", Document({}))], {"params.note": ["$\\bad$", "b"], "params.m": [64, 16, 32]})
    grid.points = {at: Point("ok", cycles=at + 1, time_us=at + 1.0) for at in range(5)} | {5: Point("capacity")}
    figure = grid.table().plot()
    figure.draw_without_rendering()
    (axes,), legend = figure.axes, figure.axes[0].get_legend()
    assert axes.get_xlabel() == "params.m" and axes.lines[0].get_xydata().tolist() == [[16, 2], [32, 3], [64, 1]]
    assert [text.get_text() for text in legend.texts] == ["note = $\\bad$", "note = b", "failed"]
    assert axes.collections[0].get_offsets()[:, 0].tolist() == [32]


@pytest.mark.parametrize("function", ["", ":softmax"])
def test_a_pto_file_is_swept_and_tuned_by_itself(function, capsys):
    kernel = os.path.relpath(Path(__file__).parents[2] / "programs/pto/softmax.pto") + function
    assert main(["sweep", kernel, "--workers", "1", "--over", "hardware=textbook", "--out", "table.txt"]) == 0
    cycles = npusim.run({"kernel": kernel, "hardware": "textbook"}).cycles
    assert [row["cycles"] for row in read("table.txt")] == [str(cycles)]
    assert main(["tune", kernel, "--workers", "1", "--set", "hardware=textbook"]) == 0
    assert re.search(rf"as given +{cycles} cycles", capsys.readouterr().out)
    assert not Path("softmax.tuned.yaml").exists()  # there is nothing to search


def test_a_list_that_is_too_short_fails_its_point_and_says_how_long_it_must_be():
    Path("double.yaml").write_text("{kernel: matmul, params: {m: 16, n: 16, k: 16}}")
    good, short = sweep("--workers", "1", "--over", "params.l1_tile=[16,16,16],[16,16]")
    assert (good["status"], short["status"]) == ("ok", "input")
    assert short["message"].endswith("params.l1_tile has too few items: it takes 3")
