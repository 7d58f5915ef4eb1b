"""Where the PTO library gives a wrong result or does not compile, npusim says so at the op."""

import numpy as np
import pytest

from npusim.errors import ProgramError
from tests.pto.test_kernels import TILE, VIEWS, XY, X
from tests.support.pto import BY_COLUMNS, Tile, function, run_text, run_tiles, tile_type, window

A2, A5 = "ascend910b2", "ascend950pr"


def findings(folder, body, parameters=XY, **keys):
    try:
        found = run_text(folder, function(parameters, body), **keys).diagnostics
    except ProgramError as refusal:
        found = refusal.diagnostics
    return [(each.severity, each.kind, each.where[0]) for each in found]


@pytest.mark.parametrize(
    ("statement", "element", "result", "faulty_on"),
    [
        ("tands ins(%a, %i3)", "i32", "8x16xi32", [A2]),
        ("txor ins(%a, %b)", "i32", "8x16xi32", [A2]),
        ("tdivs ins(%f3, %a)", "f32", "8x16xf32", [A2]),
        ("tdivs ins(%a, %f3)", "f32", "8x16xf32", []),
        ("trem ins(%b, %a)", "f32", "8x16xf32", [A2]),
        ("tprelu ins(%a, %b)", "f32", "8x16xf32", [A2]),
        ("tgather ins(%a, %b)", "i32", "8x16xi32", [A2, A5]),
        ("tconcat ins(%a, %b)", "f32", "8x32xf32", [A2, A5]),
        ("tcvt ins(%a)", "f16", "8x16xf32", [A2, A5]),
        ("tcvt ins(%a)", "f32", "8x16xf16", []),
        ("ttrans ins(%a)", "f32", "16x8xf32", [A5]),
    ],
)
def test_a_result_on_its_own_source(tmp_path, statement, element, result, faulty_on):
    source = tile_type("vec", (8, 16), element)
    body = f"""%a = pto.alloc_tile addr = %c0 : {source} %b = pto.alloc_tile addr = %c2048 : {source}
        %d = pto.alloc_tile addr = %c{{}} : !pto.tile_buf<vec, {result}>
        pto.texpands ins(%i1) outs(%a) pto.texpands ins(%i1) outs(%b)
        pto.{statement} outs(%d)"""
    for chip in (A2, A5):
        expected = [("error", "race", "k.pto:6")] * (chip in faulty_on)
        assert findings(tmp_path, body.format(0), "", hardware=chip) == expected
    assert findings(tmp_path, body.format(4096), "") == []


def test_types_and_layouts_that_the_library_lacks(tmp_path):
    body = "%a = pto.alloc_tile : {} pto.texpands ins(%i1) outs(%a)\n pto.{} ins(%a, %a) outs(%a)"
    whole, column = tile_type("vec", (8, 16), "i32"), tile_type("vec", (8, 1), "f32", BY_COLUMNS)
    assert findings(tmp_path, body.format(whole, "tdiv"), "") == [("error", "unsupported", "k.pto:4")]
    assert findings(tmp_path, body.format(whole, "tdiv"), "", hardware=A5) == []
    assert findings(tmp_path, body.format(column, "tadd"), "") == [("error", "unsupported", "k.pto:4")]


def test_a_row_broadcast_without_scratch_overwrites_the_end_of_ub(tmp_path):
    body = f"""{VIEWS} %live = pto.alloc_tile addr = %c{{}} : {TILE} %t = pto.alloc_tile addr = %c0 : {TILE}
        %s = pto.alloc_tile addr = %c512 : {tile_type("vec", (8, 1), "f32", BY_COLUMNS)}
        pto.tload ins(%x_gm) outs(%live) pto.texpands ins(%f2) outs(%s) pto.texpands ins(%f2) outs(%t)
        pto.trowexpandmul ins(%t, %s) outs(%t)
        pto.tstore ins(%live) outs(%y_gm)"""
    assert [severity for severity, *_ in findings(tmp_path, body.format(184 * 1024))] == ["error"]
    assert findings(tmp_path, body.format(184 * 1024 - 512)) == []
    assert findings(tmp_path, body.format(184 * 1024), hardware=A5) == []


@pytest.mark.parametrize(
    ("valid", "sizes", "faulty_on"),
    [
        ("8x16", "%c8, %c8", [A2, A5]),
        ("8x16", "%c9, %c16", [A2, A5]),
        ("8x8", "%c8, %c16", [A2]),
        ("4x16", "%c8, %c16", []),
    ],
)
def test_a_view_that_differs_from_its_tile(tmp_path, valid, sizes, faulty_on):
    body = f"""{window("x", (16, 16))} %part = pto.partition_view %x_all, offsets = [%c0, %c0], sizes = [{sizes}]
        %t = pto.alloc_tile : {tile_type("vec", (8, 16), "f32", f"valid={valid}")}
        pto.tload ins(%part) outs(%t)"""
    for chip in (A2, A5):
        expected = [("error", "bounds", "k.pto:5")] * (chip in faulty_on)
        assert findings(tmp_path, body, "%x_ptr: !pto.ptr<f32>", hardware=chip) == expected


def test_a_store_takes_its_rows_from_the_view(tmp_path):
    body = f"""{VIEWS} %t = pto.alloc_tile : {TILE} pto.tload ins(%x_gm) outs(%t) pto.set_validshape %t, %c2, %c16
        pto.tstore ins(%t) outs(%y_gm)"""
    result = run_text(tmp_path, function(XY, body), inputs={"x_ptr": X})
    np.testing.assert_array_equal(result.tensors["y_ptr"], X)
    assert [(each.severity, each.where) for each in result.diagnostics] == [("warning", ("k.pto:4",))]


@pytest.mark.parametrize(
    ("chip", "scratch", "expected"), [(A2, "", 2**31 - 1), (A2, ", %spare", 3e9 - 2**32), (A5, "", 3e9 - 2**32)]
)
def test_satmode_counts_only_where_the_library_reads_it(tmp_path, chip, scratch, expected):
    tiles = {"a": np.full((1, 8), 3e9, np.float32)}, {"d": np.full((1, 8), expected, np.int32)}
    run_tiles(tmp_path, f"pto.tcvt ins(%a{scratch}) outs(%d)", *tiles, {"spare": TILE}, hardware=chip)


@pytest.mark.parametrize(
    ("chip", "relation", "test"), [(A2, "ne", np.not_equal), (A5, "lt", np.less), (A2, "lt", None)]
)
def test_integers_compare_only_for_equality_on_a2(tmp_path, chip, relation, test):
    a = np.arange(64, dtype=np.int32)[None]
    body = f"pto.tcmps ins(%a, %i9 {{cmpMode = #pto<cmp {relation}>}}) outs(%m) pto.tsels ins(%m, %a, %i99) outs(%d)"
    arguments = {"a": a}, {"d": np.where((test or np.equal)(a, 9), a, 99)}, {"m": tile_type("vec", (1, 32), "ui8")}
    if test:
        run_tiles(tmp_path, body, *arguments, hardware=chip)
    else:
        with pytest.raises(AssertionError, match="takes 'lt' as 'eq'"):
            run_tiles(tmp_path, body, *arguments, hardware=chip)


def test_a_widening_cast_ignores_satmode(tmp_path):
    tiles = {"a": np.int16([[-9, 9] * 8])}, {"d": Tile(np.uint32([[0, 9] * 8]), element="ui32")}
    run_tiles(tmp_path, "pto.tcvt ins(%a) outs(%d)", *tiles, hardware=A5)


def test_a_file_for_the_other_library_gets_a_note(tmp_path):
    text = f'module attributes {{pto.target_arch = "a5"}} {{ {function("", "")} }}'
    assert ["written for a5" in run_text(tmp_path, text, hardware=chip).summary() for chip in (A2, A5)] == [True, False]


def test_division_in_place_goes_through_a_rounded_reciprocal(tmp_path):
    a = np.float16(np.arange(1, 65))[None]
    expected = a * np.float16(1 / 3)
    assert (expected != a / np.float16(3)).any()
    run_tiles(tmp_path, "pto.tdivs ins(%a, %f3) outs(%a)", {"a": a}, {"a": expected})


@pytest.mark.parametrize(
    ("constant", "expected"), [("70000 : i32", np.int16(4464)), ("1.0e30 : f32", np.float16("inf"))]
)
def test_a_scalar_converts_to_its_tiles_type_as_in_c(tmp_path, constant, expected):
    body = f"%value = arith.constant {constant} pto.texpands ins(%value) outs(%d)"
    run_tiles(tmp_path, body, {}, {"d": Tile(np.full((1, 16), expected))})


@pytest.mark.parametrize(
    ("statement", "result"),
    [
        ("tsel ins(%m, %s, %s, %t)", "16x16xf32"),
        ("tsels ins(%m, %s, %t, %f1)", "16x16xf32"),
        ("trsqrt ins(%s, %t)", "16x16xf32"),
        ("ttrans ins(%s, %t)", "16x16xf32"),
        ("tcvt ins(%s, %t)", "16x16xi16"),
        ("tci ins(%i1, %t)", "1x16xi32"),
    ],
)
def test_a_scratch_tile_on_a_tile_that_is_still_needed(tmp_path, statement, result):
    def faults(addr):
        tiles = {"a": (0, "16x16xf32"), "s": (1024, "16x16xf32"), "m": (2048, "16x32xui8"), "d": (3072, result)}
        lines = [
            f"%{name} = pto.alloc_tile addr = %c{at} : !pto.tile_buf<vec, {kind}>"
            for name, (at, kind) in (tiles | {"t": (addr, "16x16xf32")}).items()
        ]
        body = f"""{" ".join(lines)} pto.texpands ins(%f1) outs(%a) pto.texpands ins(%f1) outs(%s)
            pto.tcmps ins(%s, %f1) outs(%m) pto.{statement} outs(%d)
            {window("y", (16, 16))} pto.tstore ins(%a) outs(%y_gm)"""
        return [each[:2] for each in findings(tmp_path, body, "%y_ptr: !pto.ptr<f32>")]

    assert (faults(0), faults(4096)) == ([("error", "uninitialised")], [])


@pytest.mark.parametrize(("first", "words"), [(12, None), (16, "runs 4 columns past")])
def test_a_partition_that_runs_into_the_next_row(tmp_path, first, words):
    body = f"""%all = pto.make_tensor_view %x, shape = [%c4, %c20], strides = [%c20, %c1]
        %part = pto.partition_view %all, offsets = [%c0, %c{first}], sizes = [%c2, %c8]
        %t = pto.alloc_tile : !pto.tile_buf<vec, 2x8xf32> {window("y", (2, 8))}
        pto.tload ins(%part) outs(%t) pto.tstore ins(%t) outs(%y_gm)"""
    found = run_text(tmp_path, function("%x: !pto.ptr<f32>, %y_ptr: !pto.ptr<f32>", body)).diagnostics
    assert [(each.severity, words in each.message) for each in found] == [("warning", True)] * bool(words)
