"""Tables of layers in SCALE-Sim's format, steps picked by name, and equal steps."""

import pytest

import npusim
from npusim.lang.trace import Tracer
from npusim.runner.sources import load_document
from tests.support.examples import PROGRAMS

HEADER = "Layer name, IFMAP Height, IFMAP Width, Filter Height, Filter Width, Channels, Num Filter, Strides,\n"
CLEAN = HEADER + "a, 9, 11, 3, 3, 16, 32, 2,\nb, 8, 8, 1, 1, 4, 4, 1,\n"


@pytest.fixture
def read(tmp_path):
    def load(text):
        (tmp_path / "net.csv").write_bytes(text.encode())
        return load_document(tmp_path / "net.csv")

    return load


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r").replace(" ", "\u00a0"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",\n", "\n\n,,,,\nA title,\n"),
        CLEAN.replace("2,\n", "2,#dw, or so\n"),
        CLEAN.replace("1,\n", "1, 1:1,\n").replace("2,\n", "2, 1,\n"),
        CLEAN.removeprefix(HEADER),
        CLEAN.replace("Strides,", "Strides,,,Eh").replace("2,\n", "2,,,4\n"),
        CLEAN.replace("Num Filter", "# Filters").replace("a,", '"a",'),
    ],
)
def test_a_table_as_people_save_it_reads_as_a_clean_one(read, text):
    assert read(text).data == read(CLEAN).data


@pytest.mark.parametrize(
    ("text", "kernel", "macs"),
    [
        (HEADER + "remainder, 10, 10, 3, 3, 2, 5, 2,", "conv2d", 5 * 5 * 9 * 2 * 5),  # ceil((10 - 3 + 2) / 2) = 5
        (HEADER + "DP1, 6, 6, 3, 3, 4, 2, 1,", "conv2d", 4 * (4 * 4 * 9 * 2)),
        (HEADER + "rows, 20, 48, 1, 48, 1, 7, 1,", "matmul", 20 * 48 * 7),
        (HEADER + "whole, 3, 3, 3, 3, 8, 7, 2,", "matmul", 72 * 7),
        (HEADER.strip() + " Batch Size\nthree, 4, 4, 1, 1, 8, 8, 1, 3", "conv2d", 3 * 16 * 64),
        ("Layer, M, N, K, Sparsity,\ng, 3, 5, 16, 2:4,", "matmul", 240),
    ],
)
def test_a_layer_does_the_products_that_scale_sim_counts(read, text, kernel, macs):
    result = npusim.run(read(text))
    assert (result.steps[0].kernel, result.work.macs, result.check.passed) == (kernel, macs, True)
    assert ("sparsity" in " ".join(result.notes)) == ("2:4" in text)


def test_gemm_columns_are_m_n_k_and_names_are_made_distinct(read):
    steps = read("L,M,N,K\ng,2,3,4\ng,2,3,4").data["steps"]
    assert [(step["name"], *map(step["params"].get, "mnk")) for step in steps] == [("g", 2, 3, 4), ("g_2", 2, 3, 4)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "\na, 1, B, 1, 1, H, H, 1,", "net.csv:3: input width must be a positive whole number, but is 'B'"),
        (HEADER + "a, 9, 9, 3,", "net.csv:2: this row ends before its filter width"),
        (HEADER + "a, 2, 2, 3, 3, 1, 1, 1,", "larger than the input"),
        (HEADER + "a, 9, 9, 1, 1, 1,600, 64, 1,", "'1' follows the sizes"),
        (CLEAN + "c 9 9 1 1 4 4 1", "net.csv:4: this row cannot be read"),
        ("Layer, M, K, N\ng, 1, 2, 3", "net.csv:1: columns go by position"),
        (CLEAN.replace("Channels, Num Filter", "Num Filter, Channels"), "net.csv:1: columns go by position"),
        ("9, 9, 3, 3, 4, 4, 1", "ends before its stride"),
        (HEADER, "no layers"),
        ("L,M,N,K\ng,#DIV/0!,2,3\nh,1,2,3", "net.csv:2: M must be a positive whole number"),
        ("L,M,N,K\ng,1,2.000,3", "net.csv:2: N must be a positive whole number"),
        ("L,M,N,K\ng,1,2,3\nTotal,1,2,3", "net.csv:3: 'Total' seems to add up"),
    ],
)
def test_a_row_that_cannot_be_understood_is_refused_with_its_line(read, text, message):
    with pytest.raises(npusim.InputError, match=message):
        read(text)


def test_onnx_is_refused_by_name():
    with pytest.raises(npusim.InputError, match="does not read ONNX"):
        npusim.run("model.onnx")


def test_equal_layers_are_traced_once_and_run_as_if_each_were(monkeypatch):
    traced, launch = [], Tracer.launch
    monkeypatch.setattr(
        Tracer, "launch", lambda self, name, *a, **k: traced.append(name) or launch(self, name, *a, **k)
    )
    reused = npusim.run(PROGRAMS / "layers.csv")
    assert traced == ["stem", "body_1", "classes"] and reused.check.passed and not reused.diagnostics
    monkeypatch.setattr("npusim.runner.plan.trace_key", lambda *_: None)
    assert npusim.run(PROGRAMS / "layers.csv").to_dict() == reused.to_dict()


CHAIN = {
    "steps": [
        {"name": "q.proj", "kernel": "matmul", "params": {"m": 1}},
        {"kernel": "softmax", "params": {"shape": [2, 2]}},
        {"kernel": "softmax"},
        {"name": "q", "kernel": "mine.py:f", "params": {"m": 1}, "cores": 2},
    ]
}


@pytest.mark.parametrize(
    ("key", "changed"),
    [
        ("steps.q.proj.params.m", [0]),
        ("steps.q.params.m", [3]),
        ("steps.softmax2.params.dtype", [2]),
        ("steps.*.params.m", [0, 3]),
        ("steps.*.params.dtype", [0, 1, 2]),
        ("steps.*.cores", [3]),
        ("steps.*.sync", [0, 1, 2, 3]),
    ],
)
def test_steps_are_picked_by_name_or_all_at_once(key, changed):
    steps = load_document(CHAIN, {key: 8}).data["steps"]
    assert [number for number, step in enumerate(steps) if step != CHAIN["steps"][number]] == changed


@pytest.mark.parametrize(
    ("key", "message"), [("steps.sofmax.cores", "mean 'softmax'"), ("steps.*.params.z", "no step")]
)
def test_a_key_that_reaches_no_step_is_refused(key, message):
    with pytest.raises(npusim.InputError, match=message):
        load_document(CHAIN, {key: 8})


def test_a_name_cannot_send_codes_to_the_terminal(read):
    assert read(CLEAN.replace("a, 9", "a\x1b[2J, 9")).data["steps"][0]["name"] == "a [2J"
