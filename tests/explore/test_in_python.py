"""`sweep`, `tune`, `explain` and `compare` as functions, Pareto fronts, and the pictures."""

import csv
import json
import pickle
import random
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.text import Text

import npusim
from npusim.cli import main
from npusim.explore.sweeping import Workload
from npusim.files.documents import Document
from npusim.frontends.user_code import load_module
from npusim.report.text import table
from tests.support.examples import PROGRAMS
from tests.support.tunable import write_run

STREAM = PROGRAMS / "stream_matmul.yaml"  # 640 cycles of copies, and 64 on a Cube of 16 × 16
SIDES = {"hardware.cube.m": [8, 16, 64, 128], "hardware.cube.n": np.array([16, 32])}


def test_a_sweep_is_a_list_of_dicts_with_its_front():
    rows = npusim.sweep(STREAM, SIDES, pareto=["time_us", "area_mm2"], timing_only=True)
    assert isinstance(rows, list) and json.loads(json.dumps(rows)) == rows
    assert [row["cycles"] - 640 for row in rows] == [128, 64, 64, 32, 16, 8, 16, 8]
    assert [row["pareto"] for row in rows] == [True] * 6 + [False] * 2  # 128 rows gain nothing on a tile of 64
    result = npusim.run(STREAM, timing_only=True)
    for key in ("energy_uj", "power_w", "area_mm2", "cube_utilisation", "hbm_bytes", "bound", "measured"):
        assert rows[2][key] == getattr(result, key)
    assert "pareto" in str(rows) and rows._repr_html_().count("<tr>") == 9
    assert rows.heatmap("cycles").axes[0].images[0].get_array().tolist() == [
        [768, 704],
        [704, 672],
        [656, 648],
        [656, 648],
    ]
    assert len(rows.front().axes[0].lines[0].get_xdata()) == 6


def scores(document, timing_only):
    rng = random.Random(document.data["seed"])
    return {"cycles": 1, **{key: rng.randint(1, 5) for key in ("time_us", "area_mm2", "cube_utilisation")}}


def test_the_front_of_any_workload_is_what_nothing_dominates():
    workload = Workload("scores", Document({}), scores)
    rows = npusim.sweep(workload, {"seed": range(60)}, pareto="time_us, area_mm2, cube_utilisation")
    costs = [np.array([row["time_us"], row["area_mm2"], -row["cube_utilisation"]]) for row in rows]
    assert [row["pareto"] for row in rows] == [not any(all(b <= a) and any(b < a) for b in costs) for a in costs]


def test_each_workload_has_its_own_front_and_a_failed_point_is_on_none(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path, "size: 8192, tile: 4096")
    files = ["double.yaml", str(STREAM)]
    words = ["--over", "hardware.buffers.ub=1KB,64KB,1MB", "--pareto", "time_us,area_mm2", "--workers", "1"]
    assert main(["sweep", *files, *words, "--timing-only", "--out", "t.csv"]) == 0
    rows = list(csv.DictReader(Path("t.csv").read_text().splitlines()))
    assert [row["file"] for row in rows] == [files[0]] * 3 + [files[1]] * 3
    assert [row["pareto"] for row in rows] == ["false", "true", "false", "true", "false", "false"]
    assert Path("t.png").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pareto": "time_us,area"}, "Did you mean 'area_mm2'"),
        ({"pareto": "time_us"}, "two or more"),
        ({"over": {"hardware": "textbook"}}, "must be a list"),
        ({"over": {"seed": []}}, "0 points"),
        ({"workers": 0}, "positive"),
        ({"over": ["seed"]}, "over maps"),
        ({"overrides": ["seed=1"]}, "overrides maps"),
        ({"tune": True, "budget": 2.5}, "whole number"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(npusim.InputError, match=message):
        npusim.sweep(STREAM, **options)


def test_a_kernel_object_is_swept_and_tuned_in_this_process(tmp_path):
    @npusim.kernel
    def move(core, x, y, tile=64):
        buffer = core.ub.alloc(tile, x.dtype)
        for part in core.my_tiles(x.size, tile):
            core.copy(buffer, x[part])
            core.copy(y[part], buffer)

    move.tensors(lambda: {"x": npusim.Input(256, "fp32"), "y": npusim.Output(256, "fp32")})
    move.tunable(lambda: {"tile": [64, 256]})
    run = {"hardware": "textbook_latency", "kernel": move, "cores": 1}
    # Each tile is loaded and then stored, and each of those takes its bytes over 64, and 64 more.
    assert [row["cycles"] for row in npusim.sweep(run, {"params.tile": [64, 256]})] == [8 * (4 + 64), 2 * (16 + 64)]
    best = npusim.tune(run)
    assert (best.params, best.cycles, npusim.run(best.document).cycles) == ({"tile": 256}, 160, 160)
    assert "3.40 times as fast" in repr(best)
    with pytest.raises(npusim.InputError, match="cannot be sent to other processes"):
        npusim.tune(run, workers=2)
    with pytest.raises(npusim.InputError, match="cannot name move"):
        best.save(tmp_path / "best.yaml")


def test_a_tuned_dict_is_saved_as_a_run_file_that_means_the_same(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path)
    np.save("x.npy", np.arange(512, dtype=np.float32))
    chip = npusim.run(STREAM, timing_only=True, overrides={"hardware.clock_mhz": 500}).hardware
    module = load_module(Path("double.py"), None)
    run = {"kernel": module.double, "hardware": chip, "inputs": {"x": Path("x.npy")}}
    (best := npusim.tune(run, budget=3, overrides={"hardware.cube_cores": 1})).save("tuned/best.yaml")
    again = npusim.run("tuned/best.yaml")
    assert (again.time_us, again.tensors["y"][5]) == (best.cycles / 500, 10)
    halves = npusim.tune({"kernel": "softmax", "inputs": {"x": np.ones((1, 8), np.float16)}}, budget=1)
    with pytest.raises(npusim.InputError, match=r"float16 array of inputs\.x"):
        halves.save("halves.yaml")


def test_saving_never_replaces_what_was_read_and_names_no_folder(tmp_path):
    path = write_run(tmp_path, "size: 256")
    (chip := tmp_path / "chip.yaml").write_text("base: textbook")
    rows = npusim.sweep(path, {"hardware": ["chip.yaml", "missing.yaml"]}, timing_only=True)
    for answer, file in ((npusim.tune(path, budget=1), path), (rows, path), (rows, chip)):
        with pytest.raises(npusim.InputError, match="a file that the run reads"):
            answer.save(file)
    assert "missing.yaml" in rows[1]["message"] and str(tmp_path) not in str(rows)


@pytest.mark.parametrize(("x", "style"), [("area_mm2", "steps-post"), ("cube_utilisation", "steps-pre")])
def test_the_steps_of_a_front_promise_no_more_than_its_points(x, style):
    rows = npusim.sweep(Workload("scores", Document({}), scores), {"seed": range(9)}, pareto=["time_us", x])
    assert rows.front().axes[0].lines[0].get_drawstyle() == style


def test_sensitivity_by_hand(capsys):
    main(["explain", str(STREAM), "--sensitivity", "--no-advice", "--timing-only", "--json"])
    found = json.loads(capsys.readouterr().out)["sensitivity"]
    assert [each["gain"] for each in found] == sorted((each["gain"] for each in found), reverse=True)
    saved = {each["key"]: round(704 * each["gain"]) for each in found if each["gain"]}
    paths = {"l0c_to_gm": 128, "gm_to_l1": 64, "l1_to_l0b": 64}  # with quicker loads, MTE1 is the next in the way
    expected = {"clock_mhz": 352, "cube.m": 32, "cube.n": 32, "cube.k_per_cycle.fp16": 32}
    assert saved == expected | {f"paths.{name}.bytes_per_cycle": cycles for name, cycles in paths.items()}


def test_explain_and_compare_show_their_summaries():
    why = npusim.explain(STREAM, timing_only=True, advice=False, sensitivity=True)
    assert why.result.cycles == 704 and "doubling" in str(why) and why.bottleneck[:40] in repr(why)
    both = npusim.compare(why.result, STREAM, overrides_b={"hardware": "textbook_latency"}, timing_only=True)
    assert both.b.cycles == 704 + 3 * 64 + 128 and "times as slow" in both._repr_html_()


@pytest.fixture(scope="module")
def chain():
    sizes = ({"m": 16 * (1 + number % 3), "n": 32, "k": 32} for number in range(54))
    steps = [{"name": f"layer_{number}", "kernel": "matmul", "params": size} for number, size in enumerate(sizes)]
    return npusim.run({"hardware": {"base": "textbook", "cube_cores": 1}, "steps": steps}, timing_only=True)


@pytest.mark.parametrize("picture", ["plot", "roofline"])
def test_54_steps_stay_readable_in_a_column_of_a_paper(chain, picture):
    with rc_context({"font.size": 8, "font.family": "serif"}):
        figure = Figure((3.4, 2.6), layout="constrained")
        axes = figure.subplots()
        assert getattr(chain, picture)(ax=axes) is figure and figure.axes == [axes]
        figure.draw_without_rendering()
        texts = [text for text in figure.findobj(Text) if text.get_visible() and text.get_text()]
        assert all(6.5 < text.get_size() <= 8 and text.get_family() == ["serif"] for text in texts)
        assert axes.bbox.width > figure.bbox.width / 2
        ticks = [tick for tick in axes.get_xticklabels() if tick.get_position()[0] <= axes.get_xlim()[1]]
        boxes = [text.get_window_extent() for text in (*ticks, *axes.texts, axes.get_legend(), axes.xaxis.label)]
        assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))


def test_the_roofline_has_a_point_for_each_step(chain):
    points = np.vstack([dots.get_offsets() for dots in chain.roofline().axes[0].collections])
    first = chain.steps[0]
    operations, moved = 2 * 16 * 32 * 32, first.hbm_bytes
    assert len(points) == 54
    assert np.isclose(points, [operations / moved, operations / first.time_us / 1e6]).all(axis=1).sum() == 18


def test_an_edit_while_a_sweep_runs_stops_it(tmp_path):
    (tmp_path / "size.py").write_text("N = 8\n")
    (tmp_path / "k.py").write_text(
        f"""import npusim as npu
from size import N

@npu.kernel
def k(core, x, turn=0):
    core.fill(core.ub.alloc(N, "fp32"), 0)
    if turn == 1:
        open({str(tmp_path / "size.py")!r}, "w").write("N = 8000")

k.tensors(lambda: {{"x": npu.Input(1, "fp32")}})
"""
    )
    with pytest.raises(npusim.InputError, match=r"size\.py' changed while"):
        npusim.sweep({"kernel": f"{tmp_path}/k.py:k", "cores": 1}, {"params.turn": [0, 1, 2]})


def test_compare_lists_what_differs_in_a_chain():
    run = {"steps": [{"name": "up", "kernel": "cast", "params": {"size": 64, "out_dtype": "fp32"}, "cores": 1}]}
    keys = {"l2": "warm", "steps.up.cores": 2, "steps.up.params.stages": 2}
    found = npusim.compare(run, overrides_b=keys, timing_only=True).params
    assert found == {"l2": ("cold", "warm"), "up.cores": (1, 2), "up.stages": (3, 2)}


def test_a_result_can_be_pickled():
    result = npusim.run(STREAM)
    again = pickle.loads(pickle.dumps(result))
    assert str(again) == str(result) and np.array_equal(again.tensors["c"], result.tensors["c"])


@pytest.mark.parametrize("options", [{"cores": 0}, {"cores": [0]}, {"window": (5, None)}, {"window": (0, np.inf)}])
def test_a_picture_refuses_what_it_cannot_draw(chain, options):
    with pytest.raises(npusim.InputError, match=r"core0|window"):
        chain.plot(**options)


def test_a_table_stays_aligned_with_chinese_names():
    assert table([("输出层", "1"), ("e\u0301", "22")], "<>") == ["输出层   1", "e\u0301       22"]
