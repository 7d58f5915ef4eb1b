"""Branches, addresses, arrays, the data cache and flags between cores."""

import numpy as np
import pytest

from npusim.errors import InputError, ProgramError
from tests.pto.test_kernels import CUBE_PART, SQUARE, SQUARES, TILE, VECTOR_PART, VIEWS, XY, XYZ, X, result_of
from tests.support.pto import function, run_text

OUT = "%y: !pto.ptr<i32>"


def stored(folder, body, size):
    result = run_text(folder, function(OUT, body), args=[{"name": "y", "shape": [size], "init": "zeros"}])
    assert not result.diagnostics
    return result.tensors["y"].tolist()


def test_branches_carry_values_and_go_back(tmp_path):
    body = """cf.br ^loop(%i0, %i1 : i32, i32)
      ^loop(%at: i32, %power: i32 loc("power")):
        pto.store_scalar %power, %y[%at]
        %next = arith.addi %at, %i1 : i32
        %more = arith.muli %power, %i3 : i32
        %done = arith.cmpi eq, %next, %i4 : i32
        cf.cond_br %done, ^exit, ^loop(%next, %more : i32, i32)
      ^exit:"""
    assert stored(tmp_path, body, 4) == [1, 3, 9, 27]
    with pytest.raises(InputError, match=r"k.pto:9: there is no label \^exit"):
        stored(tmp_path, body.replace("^exit:", "^end:"), 4)


def test_an_address_as_an_integer(tmp_path):
    body = """pto.set_ffts %y : !pto.ptr<i32> %raw = pto.ptrtoint %y : !pto.ptr<i32> -> i64
        %later = arith.addi %raw, %c8 : i64
        %p = pto.inttoptr %later : i64 -> !pto.ptr<i32> pto.store_scalar %i7, %p[%c1]"""
    assert stored(tmp_path, body, 4) == [0, 0, 0, 7]
    with pytest.raises(ProgramError, match="0x8 lies in no argument"):
        stored(tmp_path, body.replace("inttoptr %later", "inttoptr %c8"), 4)


def test_an_argument_that_is_an_address_takes_a_tensor(tmp_path):
    body = """%later = arith.addi %y, %c8 : i64
        %p = pto.inttoptr %later : i64 -> !pto.ptr<i32> pto.store_scalar %i7, %p[%c1]"""
    y = {"name": "y", "shape": [4], "init": "zeros"}
    assert run_text(tmp_path, function("%y: i64", body), args=[y]).tensors["y"].tolist() == [0, 0, 0, 7]
    offset = function(f"{OUT}, %at: i64", "%raw = pto.ptrtoint %y " + body.replace("%y, %c8", "%raw, %at"))
    assert run_text(tmp_path, offset, args=[y, 4]).tensors["y"].tolist() == [0, 0, 7, 0]


@pytest.mark.parametrize(
    ("kind", "value", "steps", "expected"),
    [
        ("i32", 2**31 - 1, "%r = arith.addi %v, %i1 : i32", -(2**31)),
        ("i32", -(2**31), "%d = arith.subi %v, %i1 : i32 %r = arith.cmpi sgt, %d, %i0 : i32", 1),
        ("i32", 65537, "%p = arith.muli %v, %v : i32 %r = arith.divsi %p, %i2 : i32", 65536),
        ("i8", 100, "%s = arith.addi %v, %v : i8 %r = arith.extsi %s : i8 to i32", -56),
        ("i64", 2**32 - 5, "%r = arith.trunci %v : i64 to i32", -5),
        ("i64", 2**32 + 5, "%x = arith.index_cast %v : i64 to index %r = arith.index_cast %x : index to i32", 5),
        ("i32", 1, "%t = arith.cmpi eq, %v, %i1 : i32 %r = arith.extsi %t : i1 to i32", -1),
        ("f32", 0.0, "%n = arith.divf %v, %v : f32 %r = arith.cmpf one, %n, %v : f32", 0),
        ("f16", 2048.0, "%s = arith.addf %v, %f1 : f16 %r = arith.fptosi %s : f16 to i32", 2048),
    ],
)
def test_arithmetic_on_a_loaded_value_keeps_to_its_type(tmp_path, kind, value, steps, expected):
    body = f"""%k = arith.constant {value} : {kind} %t = pto.alloc_tile : !pto.tile_buf<vec, 1x32x{kind}>
        pto.tsetval ins(%c0, %k) outs(%t) %v = pto.tgetval ins(%t, %c0) {steps} pto.store_scalar %r, %y[%c0]"""
    assert stored(tmp_path, body, 1) == [expected]


def test_row_plus_one_moves_only_a_window(tmp_path):
    body = f"""{VIEWS} %t = pto.alloc_tile : {TILE[:-1]}, compact=2> pto.tload ins(%x_gm) outs(%t)
        %w = pto.subview %t[%c0, %c8] sizes [4, 8] : !pto.tile_buf<vec, 4x8xf32> pto.tstore ins(%t) outs(%y_gm)"""
    np.testing.assert_array_equal(result_of(tmp_path, body).tensors["y_ptr"], X)
    (fault,) = run_text(tmp_path, function(XY, body.replace("%t[%c0", "%t[%c4"))).diagnostics
    assert "4 elements late" in fault.message


def test_arrays_on_the_stack(tmp_path):
    body = """%m = pto.declare_local_array -> !pto.local_array<2x3xi32> pto.local_array_set %m[%c1, %c2], %i9
        %v = pto.local_array_get %m[%c1, %c2] : !pto.local_array<2x3xi32> -> i32 pto.store_scalar %v, %y[%c0]"""
    assert stored(tmp_path, body, 1) == [9]
    unwritten = run_text(tmp_path, function(OUT, body.replace("set %m[%c1", "set %m[%c0")))
    assert [each.kind for each in unwritten.diagnostics] == ["uninitialised"]
    with pytest.raises(ProgramError, match=r"\[2, 2\] is out of bounds"):
        stored(tmp_path, body.replace("%c1,", "%c2,"), 1)


def test_flags_with_computed_ids(tmp_path, capsys):
    body = f"""{VIEWS} %t = pto.alloc_tile : {TILE} %ids = pto.declare_eventid_array -> !pto.eventid_array<17>
        %rows = pto.tile_valid_rows %t %columns = pto.tile_valid_cols %t %pitch = pto.get_tensor_view_stride %x_all, %c0
        %seven = arith.subi %rows, %c1 : index pto.eventid_array_set %ids[%columns], %seven
        %id = pto.eventid_array_get %ids[%pitch] pto.tprefetch ins(%x_gm) outs(%t)
        pto.set_flag_dyn [<PIPE_MTE2>, <PIPE_MTE3>, %id] pto.wait_flag_dyn [<PIPE_MTE2>, <PIPE_MTE3>, %c7]
        pto.tstore ins(%t) outs(%y_gm) pto.tprint ins(%t)"""
    np.testing.assert_array_equal(result_of(tmp_path, body).tensors["y_ptr"], X)
    assert "127" in capsys.readouterr().out


@pytest.mark.parametrize("clean", ["all #pto.address_space<gm>", "%y_gm single_cache_line"])
def test_a_scalar_load_after_a_tile_store_needs_the_cache_emptied(tmp_path, clean):
    body = f"""{VIEWS} %t = pto.alloc_tile : {TILE} %old = pto.load_scalar %y_ptr[%c0] pto.texpands ins(%old) outs(%t)
        pto.tstore ins(%t) outs(%y_gm) pto.fence.barrier_all #pto.fence_scope<gm> {{}}
        %new = pto.load_scalar %y_ptr[%c1] pto.texpands ins(%new) outs(%t)"""
    assert run_text(tmp_path, function(XY, body.format(""))).diagnostics
    result_of(tmp_path, body.format(f"pto.cmo.cacheinvalid {clean}"))


def test_a_cube_core_signals_its_vector_cores(tmp_path):
    body = f"""{SQUARES} pto.section.cube {{ {CUBE_PART} pto.sync.set <PIPE_FIX>, 3 }}
        pto.section.vector {{ pto.sync.wait <PIPE_MTE2>, 3
            %lane = pto.get_subblock_idx scf.if %lane {{ {VECTOR_PART} }} }}"""
    result = result_of(tmp_path, body, XYZ, inputs={"x_ptr": SQUARE})
    np.testing.assert_array_equal(result.tensors["y_ptr"], -SQUARE @ SQUARE)


@pytest.mark.parametrize(("op", "reason"), [("comm.tput", "between chips"), ("vlds", "vpto"), ("vmi.add", "vmi")])
def test_other_dialects_are_refused_by_name(tmp_path, op, reason):
    with pytest.raises(InputError, match=f"k.pto:3: 'pto.{op}' .*{reason}"):
        run_text(tmp_path, function("", f"pto.{op} %c0"))
