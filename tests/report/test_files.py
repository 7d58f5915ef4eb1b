import csv
import io
import json

import numpy as np
import pytest
from matplotlib.colors import to_hex, to_rgb
from matplotlib.image import imread

import npusim as npu
from npusim.cli import main
from npusim.explore.sweep_plots import plot_lines
from npusim.report import trace
from npusim.report.lanes import PIPE_COLOURS, all_cores, lanes_of, occupancy
from tests.support.examples import PROGRAMS, timed


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, result = tmp_path_factory.mktemp("saved"), timed("matmul.yaml")
    result.save(folder)
    return folder, result


def rows_of(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def test_lanes_hold_exactly_the_busy_and_stalled_cycles():
    timing = timed("quantize_transpose.yaml").timing
    core, edges = all_cores(timing)[0], np.linspace(0, timing.cycles, 8)
    for lane in lanes_of(timing, [core]):
        assert (lane.start[1:] >= lane.end[:-1]).all()
        drawn = [occupancy(lane, edges, busy).mean() * timing.cycles for busy in (True, False)]
        assert drawn == pytest.approx(timing.launches[0].core_pipes(core)[lane.pipe])


def test_the_picture_has_a_lane_for_each_pipe(saved):
    folder, result = saved
    axes = result.plot("cube3", window=(20000, 30000)).axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == [
        f"cube3 {pipe}" for pipe in ("S", "MTE2", "MTE1", "M", "FIX")
    ]
    assert axes.get_xlim() == (20000, 30000)
    assert (folder / "timeline.png").read_bytes().startswith(b"\x89PNG")
    assert "data:image/png" in result._repr_html_()
    with pytest.raises(npu.InputError, match="Did you mean 'cube"):
        result.plot("cub3")


def test_a_notebook_can_show_the_figure_without_pyplot(saved):
    assert saved[1].plot()._repr_png_().startswith(b"\x89PNG")


def test_an_instruction_far_shorter_than_a_pixel_still_shows():
    chip = {"base": "textbook", "paths.gm_to_ub.bytes_per_cycle": 1}
    params = {"op": "relu", "size": 20 * 1024, "tile": 1024, "dtype": "fp32"}
    result = npu.run({"hardware": chip, "kernel": "elementwise", "params": params, "cores": 1}, timing_only=True)
    red, green, blue, _ = imread(io.BytesIO(result.plot()._repr_png_())).transpose(2, 0, 1)
    vector_columns = ((green - red > 0.1) & (green > blue))[: -len(red) // 8].any(axis=0)  # above the legend
    assert np.count_nonzero(np.diff(vector_columns.astype(int)) == 1) == 20


@pytest.mark.parametrize(("launch", "more"), [(0, []), (100, ["launch"])])
def test_the_legend_has_only_what_is_drawn(launch, more):
    chip = {"base": "textbook", "launch.cycles": launch}
    figure = npu.run({"hardware": chip, "kernel": "elementwise", "params": {"size": 4096}}, timing_only=True).plot()
    legend = figure.axes[-1].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["busy", "stalled", "idle", *more]
    assert to_hex(legend.get_patches()[0].get_facecolor()) == PIPE_COLOURS["mte2"].lower()


def test_a_short_kernel_is_enlarged_beside_its_launch():
    chip = {"base": "textbook", "launch.cycles": 5000}
    result = npu.run({"hardware": chip, "kernel": "elementwise", "params": {"size": 4096}}, timing_only=True)
    assert [axes.get_xlim() for axes in result.plot().axes] == [(0, result.cycles), (5000, result.cycles)]


def test_an_empty_run_is_drawn_explained_and_compared(tmp_path, capsys):
    empty = tmp_path / "empty.yaml"
    empty.write_text("hardware: textbook\nstreams: {core0: []}\n")
    assert list(npu.run(empty).plot().axes[0].get_xticks()) == [0, 1]
    assert main(["explain", str(empty)]) == 0
    assert "The run has nothing to do.\n\ncheck: none" in capsys.readouterr().out
    assert main(["compare", str(empty), str(PROGRAMS / "stream_double.yaml")]) == 0
    assert "B is slower than A." in capsys.readouterr().out


def test_a_comparison_lists_the_hardware_keys_that_differ(capsys):
    file = str(PROGRAMS / "stream_double.yaml")
    assert main(["compare", file, "--set", "hardware.buffers.l1=1MB", "--set-b", "hardware.buffers.l1=2MB"]) == 0
    assert "hardware A B buffers.l1 1048576 2097152 A: note" in " ".join(capsys.readouterr().out.split())


def test_the_trace_has_every_instruction_and_an_arrow_from_each_set_to_its_wait(saved):
    folder, result = saved
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert len(slices) == result.instructions
    assert max(event["ts"] + event["dur"] for event in slices) == pytest.approx(result.time_us, abs=1e-3)
    free_from = {}
    for event in sorted(slices, key=lambda event: (event["ts"], event["dur"])):
        start, length = round(event["ts"] * 1000), round(event["dur"] * 1000)  # as Perfetto keeps them
        assert not length or start >= free_from.get(event["tid"], 0)
        free_from[event["tid"]] = max(start + length, free_from.get(event["tid"], 0))
    starts, ends = ({event["id"]: event for event in events if event["ph"] == phase} for phase in "sf")
    assert len(starts) == sum(event["name"] == "set_flag" for event in slices)
    assert all(starts[flow]["ts"] <= ends[flow]["ts"] and starts[flow]["tid"] != ends[flow]["tid"] for flow in starts)


def test_a_long_trace_says_what_it_leaves_out(saved, monkeypatch):
    monkeypatch.setattr(trace, "MOST_INSTRUCTIONS", 100)
    found = trace.trace_events(saved[1].timing)
    assert sum(event["ph"] == "X" for event in found["traceEvents"]) == 100
    assert found["otherData"]["instructions_left_out"] == saved[1].instructions - 100


def test_the_profilers_files_agree_with_the_result(saved):
    folder, result = saved
    (basic,) = rows_of(folder / "profile" / "OpBasicInfo.csv")
    assert (basic["Op Name"], basic["Block Dim"], basic["Pid"]) == ("matmul", "24", "NA")
    assert float(basic["Task Duration(us)"]) == pytest.approx(result.time_us)
    pipes = rows_of(folder / "profile" / "PipeUtilization.csv")
    cube_us = np.mean([float(row["aic_cube_time(us)"]) for row in pipes])
    assert cube_us * result.hardware.clock_mhz == pytest.approx(result.pipes["cube.m"].busy, rel=1e-5)
    assert {row["aiv_time(us)"] for row in pipes} == {row["aic_icache_miss_rate"] for row in pipes} == {"NA"}
    flops = sum(int(row["aic_cube_fops"]) for row in rows_of(folder / "profile" / "ArithmeticUtilization.csv"))
    assert flops == 2 * result.params["m"] * result.params["n"] * result.params["k"]


def test_the_profiler_counts_binary_gigabytes(tmp_path):
    tensors = {
        "x": {"space": "gm", "shape": [65536], "dtype": "int8"},
        "t": {"space": "ub", "shape": [65536], "dtype": "int8"},
    }
    npu.run(
        {"tensors": tensors, "streams": {"vector0": [{"op": "copy", "dst": "t", "src": "x"}]}}, timing_only=True
    ).save(tmp_path)
    (row,) = rows_of(tmp_path / "profile" / "Memory.csv")
    assert float(row["aiv_gm_to_ub_bw(GB/s)"]) * float(row["aiv_time(us)"]) / 1e6 == pytest.approx(2**-14, rel=1e-4)


def test_explain_and_compare_answer_in_json(capsys, tmp_path):
    file = str(PROGRAMS / "elementwise.yaml")
    assert main(["explain", file, "--json", "--no-advice", "--graph", str(tmp_path / "g.dot")]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert sum(leg["cycles"] for leg in answer["critical_path"]) == answer["cycles"]
    assert (tmp_path / "g.dot").read_text().startswith("digraph")
    assert main(["compare", file, "--set-b", "l2=warm", "--json"]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert sum(row["change"] for row in answer["critical_path"]) == answer["b"]["cycles"] - answer["a"]["cycles"] < 0


def test_curves_of_a_sweep_that_coincide_are_both_visible():
    points = [(seed, cores) for seed in (1, 2) for cores in (1, 2, 4)]
    rows = [{"seed": s, "cores": n, "status": "ok", "measured": True, "checked": "", "t": 8 / n} for s, n in points]
    figure = plot_lines(rows, ["cores", "seed"], "run", ("t", "time"), None)
    figure.axes[0].get_legend().remove()
    pixels = imread(io.BytesIO(figure._repr_png_()))[..., :3]
    for line in figure.axes[0].lines[:2]:
        assert (abs(pixels - to_rgb(line.get_color())).max(axis=2) < 0.1).sum() > 200
