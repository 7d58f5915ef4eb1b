"""A `.pto` file is never run in a way that hides its faults."""

import numpy as np
import pytest

import npusim
from npusim.files.reading import PROGRAMS
from npusim.runner import load_plan
from tests.pto.test_kernels import CUBE_PART, SQUARES, TILE, VECTOR_PART, VIEWS, XY, XYZ, X
from tests.support.pto import function, run_text, tile_type, window

SOFTMAX = (PROGRAMS / "pto/softmax.pto").read_text()
FIXED_BLOCKS = SOFTMAX.replace("pto.get_block_num", "arith.constant 8 : i64")


def errors(result):
    return [each.kind for each in result.diagnostics if each.severity == "error"]


@pytest.mark.parametrize("keys", [{}, {"cores": 1}, {"args": [{"name": "x"}, {"name": "y"}]}])
def test_rows_that_no_block_writes_are_reported(tmp_path, keys):
    late = SOFTMAX.replace("scf.for %row = %first", "%late = arith.addi %first, %c8 : index scf.for %row = %late")
    assert "left partly unwritten" in str(run_text(tmp_path, late, **keys).diagnostics[0])


def test_the_number_of_blocks_is_asked_for(tmp_path):
    with pytest.raises(npusim.InputError, match=r"how many blocks(.|\n)*cores: VALUE"):
        run_text(tmp_path, FIXED_BLOCKS)
    assert [errors(run_text(tmp_path, FIXED_BLOCKS, cores=n)) for n in (1, 7, 8)] == [[], ["uninitialised"], []]
    assert errors(run_text(tmp_path, FIXED_BLOCKS.replace("%ys, offsets = [%row", "%ys, offsets = [%c0"), cores=8))


@pytest.mark.parametrize(
    ("rows", "start", "stated", "severities"),
    [
        ("%c8", "%n", {}, []),
        ("%c8", "%c4", {}, ["warning"]),
        ("%c8", "%c4", {"shape": [8, 16]}, ["error"]),
        ("%n", "%c0", {}, ["error"]),
    ],
)
def test_only_a_part_that_the_caller_chooses_may_be_left_unwritten(tmp_path, rows, start, stated, severities):
    body = f"""%all = pto.make_tensor_view %y, shape = [{rows}, %c16], strides = [%c16, %c1]
        %part = pto.partition_view %all, offsets = [{start}, %c0], sizes = [%c1, %c16]
        %t = pto.alloc_tile : {tile_type("vec", (1, 16), "f32")}
        pto.texpands ins(%f1) outs(%t) pto.tstore ins(%t) outs(%part)"""
    result = run_text(tmp_path, function("%y: !pto.ptr<f32>, %n: index", body), args=[{"name": "y", **stated}, 4])
    assert [each.severity for each in result.diagnostics] == severities


def test_a_count_in_memory_is_asked_for(tmp_path):
    body = f"""{VIEWS} %t = pto.alloc_tile : {TILE} %n = pto.load_scalar %count[%c0] : !pto.ptr<i32> -> i32
        scf.for %i = %c0 to %n step %c1 {{ pto.tstore ins(%t) outs(%y_gm) }}"""
    text = function(f"{XY}, %count: !pto.ptr<i32>", body)
    with pytest.raises(npusim.InputError, match="'count' holds indices or counts") as refusal:
        run_text(tmp_path, text)
    (tmp_path / "run.yaml").write_text(str(refusal.value).partition("\n\n")[2].replace("VALUES", "[2]"))
    assert errors(npusim.run(tmp_path / "run.yaml")) == ["uninitialised"]


@pytest.mark.parametrize(("accumulate", "is_input"), [(0, False), (1, True)])
def test_roles_follow_from_the_code_that_runs(tmp_path, accumulate, is_input):
    body = f"""{VIEWS} %t = pto.alloc_tile : {TILE} %old = pto.alloc_tile : {TILE} pto.tload ins(%x_gm) outs(%t)
        scf.if %accumulate {{ pto.tload ins(%y_gm) outs(%old) pto.tadd ins(%t, %old) outs(%t) }}
        pto.tstore ins(%t) outs(%y_gm)"""
    (tmp_path / "k.pto").write_text(function(f"{XY}, %accumulate: i32", body))
    plan = load_plan({"kernel": tmp_path / "k.pto", "args": [{"name": "x"}, {"name": "y"}, accumulate]})
    assert [tensor.role for tensor in plan.trace().tensors] == ["input", "input" if is_input else "output"]


@pytest.mark.parametrize(("addr", "rows", "severity"), [(256, 8, "error"), (0, 4, "error"), (0, 8, "warning")])
def test_overwriting_a_live_tile_is_an_error_unless_by_an_exact_alias(tmp_path, addr, rows, severity):
    body = f"""{VIEWS} %a = pto.alloc_tile addr = %c0 : {TILE}
        %b = pto.alloc_tile addr = %c{addr} : {tile_type("vec", (rows, 16), "f32")}
        pto.tload ins(%x_gm) outs(%a)
        pto.texpands ins(%f7) outs(%b)
        pto.tstore ins(%a) outs(%y_gm)"""
    result = run_text(tmp_path, function(XY, body), inputs={"x_ptr": X})
    lost = (addr // 4 <= X) & (addr // 4 + rows * 16 > X)
    np.testing.assert_array_equal(result.tensors["y_ptr"], np.where(lost, 7, X))
    assert [(each.severity, sorted(each.where)) for each in result.diagnostics] == [(severity, ["k.pto:6", "k.pto:7"])]


def test_extracting_a_row_onto_its_own_bytes_overwrites_nothing(tmp_path):
    row, half = (tile_type("vec", (1, columns), "f32") for columns in (16, 8))
    body = f"""{window("x", (1, 16))} {window("y", (1, 16))}
        %a = pto.alloc_tile addr = %c0 : {row} %b = pto.alloc_tile addr = %c0 : {half}
        pto.tload ins(%x_gm) outs(%a) pto.textract ins(%a, %c0, %c0) outs(%b) pto.tstore ins(%a) outs(%y_gm)"""
    assert not run_text(tmp_path, function(XY, body), args=[{"name": "x"}, {"name": "y", "init": "zeros"}]).diagnostics


def test_a_tensor_changed_in_place_is_an_output_and_steers_a_later_step(tmp_path):
    (tmp_path / "set.pto").write_text(function("%n: !pto.ptr<i32>", "pto.store_scalar %i1, %n[%c0]"))
    (tmp_path / "use.pto").write_text(
        function("%n: !pto.ptr<i32>", "%m = pto.load_scalar %n[%c0] scf.if %m { pto.store_scalar %m, %n[%c1] }")
    )
    steps = [{"kernel": tmp_path / f"{name}.pto", "bind": {"n": "n"}} for name in ("set", "use")]
    assert npusim.run({"steps": steps[:1], "inputs": {"n": [0]}}).checked["unchecked"] == ["n"]
    assert npusim.run({"steps": steps, "inputs": {"n": [0, 0]}}).tensors["n"].tolist() == [1, 1]


@pytest.mark.parametrize("pipes", ["<PIPE_V>, <PIPE_MTE2>", "<PIPE_M>, <PIPE_FIX>", "<PIPE_FIX>, <PIPE_V>"])
def test_a_kernel_without_sections_keeps_its_flags(tmp_path, pipes):
    text = function(XYZ, f"{SQUARES} {CUBE_PART} pto.wait_flag[{pipes}, <EVENT_ID0>] {VECTOR_PART}")
    with pytest.raises(npusim.ProgramError):
        run_text(tmp_path, text)


def test_a_float_that_overflows_its_argument_is_refused(tmp_path):
    with pytest.raises(npusim.InputError, match="%s is a scalar of type f16, which cannot be 70000"):
        run_text(tmp_path, function("%s: f16", ""), args=[70000])
    assert run_text(tmp_path, function("%s: f16", ""), args=[float("inf")]).instructions == 0


def test_lines_may_end_in_cr(tmp_path):
    (tmp_path / "k.pto").write_bytes(SOFTMAX.replace("pto.texp", "pto.tadd").replace("\n", "\r").encode())
    with pytest.raises(npusim.InputError, match=r"k\.pto:34: pto\.tadd takes 3 to 4 operands"):
        npusim.run(tmp_path / "k.pto")


@pytest.mark.parametrize(("element", "kinds"), [("c0", []), ("c1", ["uninitialised"])])
def test_scratch_space_that_is_written_first_starts_unwritten(tmp_path, element, kinds):
    body = f"pto.store_scalar %f7, %s[%c0] %v = pto.load_scalar %s[%{element}] pto.store_scalar %v, %y[%c0]"
    result = run_text(tmp_path, function("%s: !pto.ptr<f32>, %y: !pto.ptr<f32>", body))
    assert ([each.kind for each in result.diagnostics], result.checked["random_inputs"]) == (kinds, [])
