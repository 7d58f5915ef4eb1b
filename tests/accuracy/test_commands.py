import json
from pathlib import Path

import pytest

import npusim as npu
from npusim.cli import main
from npusim.explore.accuracy.measurements import read_measurements
from npusim.explore.accuracy.prediction import Prediction, RowToTime, predict
from npusim.explore.accuracy.scoring import Scored, Scores
from npusim.explore.plots import plot_scores
from npusim.files.reading import CONFIGS
from npusim.hardware import load_hardware

HEADER = "id,source,kernel,cores,params,time_us\n"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(text, name="mine.csv"):
    with open(name, "w", encoding="utf-8", newline="") as file:
        file.write(text)
    return name


def reply(capsys, *words):
    status = main([*words, "--workers", "1", "--json"])
    return status, json.loads(capsys.readouterr().out)


def timings(hardware):
    """Of copies from two sources, on a chip whose figures the test knows."""
    lines = [HEADER]
    for number, (cores, size) in enumerate([(1, 4096), (8, 2**18), (2, 2**14), (16, 2**19)]):
        params = {"op": "relu", "size": size, "tile": 4096}
        run = {"hardware": hardware, "kernel": "elementwise", "cores": cores, "params": params}
        time = npu.run(run, timing_only=True).time_us
        lines.append(f'r{number},lab{number // 2},elementwise,{cores},"{params}",{time}\n')
    return save("".join(lines))


def test_the_presets_predict_the_quick_published_rows(capsys, tmp_path):
    status, found = reply(capsys, "validate", "--quick", "--only", "matmul", "vector", "moe_decode_matmul")
    assert status == 0
    assert found["sets"]["vector, complete"]["mean"] <= 0.05
    assert found["sets"]["matmul, complete"]["mean"] <= 0.05
    assert found["sets"]["operator, partial"]["mean"] <= 0.12
    assert found["sets"]["every row"]["rows"] >= 25
    assert found["order"]["misordered"] == []
    assert (tmp_path / "validate.png").read_bytes().startswith(b"\x89PNG")


def test_the_presets_predict_larger_rows_and_their_pipes(capsys):
    names = ["ptodsl_pr73-006", "ptodsl_step4-002", "devkit_mx_a5-004", "devkit_add_a2.case5", "devkit_copy_l1_950.s5"]
    _, found = reply(capsys, "validate", "--plot", "none", "--only", *names)
    assert found["sets"]["every row"]["rows"] == len(names)
    assert found["sets"]["every row"]["mean"] <= 0.05
    assert max(found["busy_time"][f"matmul, cube.{pipe}"]["mean"] for pipe in ("m", "mte1", "mte2")) <= 0.1


def test_every_published_row_has_its_source():
    assert all(row.source.count("/") == 1 and row.reference for row in read_measurements())


def test_calibrate_finds_a_known_chip_and_its_file_gives_the_times(capsys, tmp_path):
    truth = {"memory.hbm_gbps": 200, "launch.cycles": 500}
    file = timings({"base": "textbook", **truth})
    keys = ["memory.hbm_gbps=400", "launch.cycles=200", "cube.latency=30"]
    status, found = reply(capsys, "calibrate", file, "--hardware", "textbook", "--fit", *keys, "--out", "a b/chip.yaml")
    chip = load_hardware(tmp_path / "a b/chip.yaml")
    assert (status, chip.measured) == (0, True)
    assert (chip.memory.hbm_gbps, chip.launch.cycles) == pytest.approx((200, 500), rel=0.02)
    assert (chip.cube.latency, found["figures"][2]["influence"]) == (30, 0)
    _, checked = reply(capsys, "validate", file, "--hardware", "a b/chip.yaml", "--plot", "none")
    assert checked["rows"] == found["rows"]


def test_a_source_that_is_left_out_has_no_say_in_its_own_prediction(capsys):
    """On textbook the launch is the only unknown, so each source is predicted with the other's."""
    rows = 'a,one,elementwise,1,"{op: relu, size: 512}",1.033\nb,two,elementwise,1,"{op: relu, size: 512}",2.033\n'
    words = ["--hardware", "textbook", "--fit", "launch.cycles=1500", "--leave-one-out"]
    _, found = reply(capsys, "calibrate", save(HEADER + rows), *words)
    assert [row["time_us"] for row in found["rows"]] == pytest.approx([2.033, 1.033], rel=0.01)


def test_rows_that_cannot_run_are_listed_with_the_reason(capsys):
    text = "id,kernel,params,time_us,skip\ngood,elementwise,{size: 64},3,\nbad,matmul,{m: 1},3,\nodd,,,3,no such unit\n"
    status, found = reply(capsys, "validate", save(text), "--plot", "none")
    assert (status, [row["id"] for row in found["rows"]]) == (1, ["good"])
    assert found["left_out"]["odd"] == "no such unit"
    assert "mine.csv:3" in found["left_out"]["bad"]


def test_a_row_may_name_a_run_file_and_override_it(tmp_path):
    """1 KB in, a repeat, and 1 KB out are 33 cycles."""
    (tmp_path / "lab").mkdir()
    save("hardware: textbook\nkernel: elementwise\ncores: 1\nparams: {op: relu, size: 64}\n", "lab/relu.yaml")
    (row,) = read_measurements(save("run,params,clock_mhz,time_us\nrelu.yaml,{size: 512},500,1\n", "lab/mine.csv"))
    assert predict(RowToTime(row))[0].time_us == pytest.approx(33 / 500)


@pytest.mark.parametrize("above", ["", "Timings, March\n\n", "# kernel, time_us: as profiled\n", "sep=;\n"])
@pytest.mark.parametrize("mark", ",;\t")
def test_titles_delimiters_and_other_columns_change_nothing(above, mark, capsys):
    params, time = ('"{m: 1, n: 2}"', "1.5") if mark == "," else ("{m: 1, n: 2}", "1,5")
    lines = [["", "kernel", "params", "Time us", "operator"], ["# warm-up"], ["0", "matmul", params, time, "Li"]]
    (row,) = read_measurements(save(above + "\n".join(map(mark.join, lines))))
    assert (row.kernel, row.params, row.time_us, row.line) == ("matmul", {"m": 1, "n": 2}, 1.5, above.count("\n") + 3)
    assert "not read: operator" in capsys.readouterr().err


@pytest.mark.parametrize(("time", "cause"), [(0.009, "as short"), (9000, "as long"), (0.2, "the fit failed")])
def test_a_failed_fit_is_refused_and_asks_about_units(capsys, time, cause):
    file = save(f"kernel,params,time_us\nelementwise,{{size: 1e3}},{time}\n")
    status, found = reply(capsys, "calibrate", file, "--fit", "memory.hbm_gbps", "--out", "chip.yaml")
    message = found["diagnostics"][0]["message"]
    assert status == 2 and cause in message and "microseconds" in message and not Path("chip.yaml").exists()


def test_a_hand_written_chip_and_a_picture_that_was_never_named_stay(capsys):
    file = save("kernel,params,time_us\nelementwise,{size: 1e3},9\n")
    chip, picture = save("{base: ascend910b2, buffers: {ub: 256KB}}", "mine.yaml"), save("mine", "validate.png")
    assert reply(capsys, "calibrate", file, "--fit", "launch.cycles", "--out", chip)[0] == 2
    assert reply(capsys, "validate", file)[0] == 2
    assert "256KB" in Path(chip).read_text() and Path(picture).read_text() == "mine"


def test_a_spreadsheets_file_reads_like_a_clean_one():
    clean = read_measurements(save('id,kernel,params,time_us,complete\na,matmul,"{m: 1, n: 2}",1500,no\n'))
    saved = '\ufeffID, Kernel, Params, Time_us, Complete,\r\na, matmul , "{m: 1, n: 2}",1.5e3,FALSE,\r\n,,,,,\r\n'
    assert read_measurements(save(saved)) == clean


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        ("kernel,time\nmatmul,3\n", [], "no line names a column 'time_us'"),
        ("kernel,core,time_us\nmatmul,2,3\n", [], "Did you mean 'cores'?"),
        ("kernel;time_us\nmatmul;1,234\n", [], "no mark between thousands"),
        ("kernel,time_us\nmatmul,-3\n", [], "mine.csv:2"),
        ("kernel,params,time_us\nmatmul,{m: 1, n: 2},3\n", [], "double quotes"),
        ("id,kernel,time_us\na,matmul,3\na,matmul,4\n", [], "two rows have the id 'a'"),
        ("time_us\n3\n", [], "needs a 'kernel' or a 'run'"),
        ("kernel,time_us\nmatmul,3\n", ["--fit", "memory.max_request"], "Set it in a hardware file"),
        ("", [], "no measurements"),
        ("kernel,time_us\nmatmul,3\n", ["--fit", "memory.hbm_gbs"], "memory.hbm_gbps"),
        ("kernel,time_us\nmatmul,3\n", ["--fit", "cube_cores"], "not a rate or a time"),
        ("kernel,time_us\nmatmul,3\n", ["--hardware", "textbook"], "a start above zero"),
        ("kernel,time_us\nmatmul,3\n", ["--out", "mine.csv"], "would replace"),
        ("kernel,time_us\nmatmul,3\n", [], "cannot be timed"),
        ("kernel,hardware,time_us\nmatmul,textbook,3\nmatmul,ascend910,3\n", [], "changes one chip"),
    ],
)
def test_bad_input_is_named(capsys, text, words, message):
    assert main(["calibrate", save(text), "--workers", "1", "--fit", "launch.cycles", *words]) == 2
    assert message in capsys.readouterr().err


def lab():
    """Rows that reach one chip in three ways. Each is 33 cycles of work after a launch of 1,000."""
    Path("lab/runs").mkdir(parents=True)
    save("base: textbook\n", "lab/root.yaml")
    save("base: root.yaml\nlaunch.cycles: 700\n", "lab/chip.yaml")
    save("hardware: ../chip.yaml\nkernel: elementwise\nparams: {op: relu, size: 512}\n", "lab/runs/relu.yaml")
    save("from npusim.kernels.elementwise import elementwise as mine\n", "lab/own.py")
    rows = ["runs/relu.yaml,,", ",elementwise,./chip.yaml", ",own.py:mine,chip.yaml"]
    lines = "".join(f'{row},1,"{{op: relu, size: 512}}",1.033\n' for row in rows)
    return save("run,kernel,hardware,cores,params,time_us\n" + lines, "lab/mine.csv")


def test_a_chip_is_the_same_however_a_row_names_it(capsys):
    assert reply(capsys, "calibrate", lab(), "--fit", "launch.cycles", "--out", "fit.yaml")[0] == 0
    assert load_hardware("fit.yaml").launch.cycles == pytest.approx(1000, rel=0.01)
    assert "base: lab/chip.yaml" in Path("fit.yaml").read_text(encoding="utf-8")


def test_a_chip_described_in_a_run_file_is_not_silently_replaced(capsys):
    file = lab()
    save("hardware: {base: textbook, clock_mhz: 5}\nkernel: elementwise\n", "lab/runs/relu.yaml")
    assert main(["calibrate", file, "--fit", "launch.cycles"]) == 2
    assert "describes its chip in place" in capsys.readouterr().err


@pytest.mark.parametrize("out", ["own.py", "runs/relu.yaml", "chip.yaml", "root.yaml", "mine.csv/fit.yaml"])
def test_a_fit_that_could_not_be_saved_or_would_replace_an_input_never_starts(capsys, out):
    assert main(["calibrate", lab(), "--fit", "launch.cycles", "--out", f"lab/{out}"]) == 2
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "would replace" in printed.err or "is not a folder" in printed.err


def test_a_fit_never_replaces_a_preset(capsys):
    """The row cannot run, so a fault here writes nothing."""
    assert main(["calibrate", save("kernel,time_us\nmatmul,3\n"), "--presets", "--out", str(CONFIGS)]) == 2
    assert "would replace" in capsys.readouterr().err


def test_presets_writes_only_the_chips_that_it_fitted(capsys):
    chips = {"default": "", "capitals": "Ascend910B3", "unfitted": "ascend910c"}
    rows = "".join(f"{name},{chip},elementwise,{{size: 64}},3\n" for name, chip in chips.items())
    file = save("id,hardware,kernel,params,time_us\n" + rows)
    _, found = reply(capsys, "calibrate", file, "--presets", "--steps", "1", "--out", "out")
    assert sorted(path.name for path in Path("out").iterdir()) == ["ascend910b2.yaml", "ascend910b3.yaml"]
    assert list(found["left_out"]) == ["unfitted"]


def test_a_slow_library_kernel_does_not_slow_the_chip(capsys):
    params = {"m": 16, "n": 256, "k": 512}
    time = npu.run({"kernel": "matmul", "params": params}, timing_only=True).time_us + 1
    file = save(f'kernel,params,complete,time_us\nmatmul,"{params}",no,{time}\n')
    _, found = reply(capsys, "calibrate", file, "--presets", "--steps", "1")
    assert [figure["keys"] for figure in found["figures"] if figure["influence"]] == [["scalar.work.tiling"]]


def test_a_row_may_be_a_model_or_a_collective(capsys):
    """Each of two exchanges sends 1 MB at 10 GB/s, after 5 µs."""
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    save(json.dumps({"model_type": "llama", "num_attention_heads": 1, **sizes}), "tiny.json")
    save("{base: textbook, link: {gbps: 10, latency_us: 5}}", "chip.yaml")
    rows = ',tiny.json,"{prompt: 4, decode_steps: 3}",1\nall_reduce,,"{size: 1000000, dtype: fp16, ranks: 2}",1\n'
    file = save("kernel,model,params,time_us\n" + rows)
    _, found = reply(capsys, "validate", file, "--hardware", "chip.yaml", "--plot", "none")
    whole = npu.model("tiny.json", hardware="chip.yaml", prompt=4).to_dict()
    time = 1000 * (whole["prefill"]["time_ms"] + 3 * whole["decode"]["time_ms"])
    assert [row["time_us"] for row in found["rows"]] == pytest.approx([time, 210])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('all_reduce,,"{size: -5, dtype: fp16, ranks: 2}",', "params.size"),
        ('all_reduce,,"{size: 5, dtype: fp16, ranks: 1}",', "2 ranks or more"),
        (',tiny.json,"{decode_steps: -3}",', "params.decode_steps"),
        (",tiny.json,,4", "takes no cores"),
        ("matmul,tiny.json,,", "takes no kernel"),
    ],
)
def test_a_faulty_row_of_a_model_or_a_collective_is_not_timed(capsys, row, cause):
    assert main(["validate", str(save(f"kernel,model,params,cores,time_us\n{row},1\n")), "--plot", "none"])
    said = "".join(capsys.readouterr())
    assert cause in said and ":2: " in said


def test_names_of_rows_and_pipes_may_be_in_any_letter_case(capsys):
    """1 KB take 16 cycles to load."""
    row = 'Relu,textbook,elementwise,1,"{op: relu, size: 512}",{Core.MTE2: 0.016},0.033\n'
    file = save("id,hardware,kernel,cores,params,busy_us,time_us\n" + row)
    _, found = reply(capsys, "validate", file, "--only", "RELU", "--plot", "none")
    assert found["rows"][0]["busy_us"] == {"core.mte2": 0.016}


@pytest.mark.parametrize("times", [(3, 3), (11, 12), (2, 60), (10, 50), (2, 900), (0.03, 1e6)])
def test_the_plot_numbers_its_axes_over_any_range(times):
    rows = read_measurements(save("kernel,group,time_us\n" + "".join(f"matmul,{'g' * 300},{t}\n" for t in times)))
    left, right = plot_scores(Scores([Scored(row, Prediction(row.time_us, {}, False)) for row in rows], {})).axes
    low, high = left.get_xlim()
    assert 2 <= sum(low <= tick <= high for tick in left.get_xticks()) <= 10
    assert len(right.get_yticklabels()[0].get_text()) == 40


def test_a_shortened_run_is_marked_and_stays_close():
    params = "{m: 32768, n: 512, k: 256, l1_tile: [128, 256, 128], swizzle: [1, 0]}"
    (row,) = read_measurements(save(f'kernel,cores,params,time_us\nmatmul,2,"{params}",1\n'))
    (whole,), (cut,) = predict(RowToTime(row)), predict(RowToTime(row, limit=70_000))
    assert (whole.shortened, cut.shortened) == (False, True)
    assert cut.time_us == pytest.approx(whole.time_us, rel=0.03)


def test_a_fitted_chip_has_a_range_that_holds_the_errors_of_its_fit(capsys):
    """A run of 33 cycles after a launch of 967 takes 1 µs. The 95th percentile of 1, 1 and 1.5 is 1.45."""
    ranges = "{own_short: [0.5, 1.1], own_long: [0.9, 1.1]}"
    save(f"{{base: textbook, launch.cycles: 900, time_range: {ranges}}}", "chip.yaml")
    save(HEADER + "".join(f',,elementwise,1,"{{op: relu, size: 512, tile: 512}}",{time}\n' for time in (1, 1, 1.5)))
    words = "calibrate mine.csv --hardware chip.yaml --fit launch.cycles --out fitted.yaml"
    assert reply(capsys, *words.split())[0] == 0
    found = load_hardware("fitted.yaml").time_range
    assert found == {"own_short": [0.5, pytest.approx(1.45, rel=0.02)], "own_long": [0.9, 1.1]}


def test_a_bad_start_is_blamed_on_its_option(capsys):
    assert main(["calibrate", timings("textbook"), "--fit", "memory.hbm_gbps=0"]) == 2
    assert capsys.readouterr().err.startswith("error: --fit: memory.hbm_gbps must be")
