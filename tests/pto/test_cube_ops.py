import numpy as np
import pytest

from npusim.errors import ProgramError
from tests.support.pto import NZ, ZN, ZZ, Tile, function, run_text, run_tiles, tile_type, window

RNG = np.random.default_rng(1)
A, B = (RNG.integers(-4, 5, shape).astype(np.float16) for shape in ((20, 64), (64, 40)))
PRODUCT = A.astype(np.float32) @ B.astype(np.float32)
MOVES = "pto.tmov ins(%a) outs(%left) pto.tmov ins(%b) outs(%right) "


def in_l1(values, size, layout=NZ):
    return Tile(values, size, layout, "mat")


def in_l0c(values):
    return Tile(values, (32, 64), NZ + ", fractal=1024, compact=1", "acc")


def operands(element="f16", k=64):
    return {
        "left": tile_type("left", (32, 64), element, f"valid=20x{k}, {ZZ}, compact=1"),
        "right": tile_type("right", (64, 64), element, f"valid={k}x40, {ZN}, compact=1"),
    }


def inputs(dtype=np.float16, layout_b=NZ):
    return {"a": in_l1(A.astype(dtype), (32, 64)), "b": in_l1(B.astype(dtype), (64, 64), layout_b)}


@pytest.mark.parametrize("layout_b", [NZ, ZN])
@pytest.mark.parametrize(("dtype", "element"), [(np.float16, "f16"), (np.float32, "f32"), (np.int8, "i8")])
def test_matmul(tmp_path, dtype, element, layout_b):
    expected = in_l0c(PRODUCT.astype(np.int32 if element == "i8" else np.float32))
    body = MOVES + "pto.tmatmul ins(%left, %right) outs(%d)"
    run_tiles(tmp_path, body, inputs(dtype, layout_b), {"d": expected}, operands(element))


def test_the_cubes_layout_is_the_chips_own(tmp_path):
    body = MOVES + "pto.tmatmul ins(%left, %right) outs(%d)"
    run_tiles(tmp_path, body, inputs(), {"d": in_l0c(PRODUCT)}, operands(), hardware="ascend950pr")


def test_extract_then_accumulate(tmp_path):
    body = """
        pto.textract ins(%a, %c0, %c0) outs(%left) pto.textract ins(%b, %c0, %c0) outs(%right)
        pto.tmatmul ins(%left, %right) outs(%d)
        pto.textract ins(%a, %c0, %c32) outs(%left) pto.textract ins(%b, %c32, %c0) outs(%right)
        pto.tmatmul.acc ins(%d, %left, %right) outs(%d)"""
    run_tiles(tmp_path, body, inputs(), {"d": in_l0c(PRODUCT)}, operands(k=32))


def test_sizes_come_from_the_sources_and_not_from_the_result(tmp_path):
    body = "pto.set_validshape %d, %c0, %c1 pto.tmatmul ins(%left, %right) outs(%d) pto.set_validshape %d, %c20, %c40"
    run_tiles(tmp_path, MOVES + body, inputs(), {"d": in_l0c(PRODUCT)}, operands())


def test_a_tail_of_k_that_only_one_operand_is_told_of(tmp_path):
    body = MOVES + "pto.set_validshape %right, %c50, %c40 pto.tmatmul ins(%left, %right) outs(%d)"
    with pytest.raises(AssertionError, match=r"sums over the 64 valid columns .* only 50 valid rows"):
        run_tiles(tmp_path, body, inputs(), {"d": in_l0c(PRODUCT)}, operands())


def test_bias(tmp_path):
    bias = RNG.integers(-9, 9, (1, 40)).astype(np.float32)
    spare = operands() | {"table": tile_type("bias", (1, 64), "f32", "valid=1x40")}
    body = MOVES + "pto.tmov ins(%bias) outs(%table) pto.tmatmul.bias ins(%left, %right, %table) outs(%d)"
    run_tiles(tmp_path, body, inputs() | {"bias": in_l1(bias, (1, 64), "")}, {"d": in_l0c(PRODUCT + bias)}, spare)


def test_a_result_returns_to_l1_narrowed_and_rectified(tmp_path):
    body = """pto.tmatmul ins(%left, %right) outs(%sum)
        pto.tmov ins(%sum) outs(%d) {reluPreMode = #pto<relu_pre_mode normal_relu>}"""
    expected = in_l1(np.maximum(PRODUCT, 0).astype(np.float16), (32, 64))
    run_tiles(tmp_path, MOVES + body, inputs(), {"d": expected}, operands() | {"sum": in_l0c(PRODUCT).type})


def test_a_second_tile_at_the_same_address_transposes_l1(tmp_path):
    body = f"""{window("x", (16, 32))} {window("y", (16, 16))}
        %x = pto.alloc_tile addr = %c0 : {tile_type("mat", (16, 32), "f16", NZ)}
        %turned = pto.alloc_tile addr = %c0 : {tile_type("mat", (32, 16), "f16", ZN)}
        %left = pto.alloc_tile addr = %c0 : {tile_type("left", (16, 32), "f16", ZZ)}
        %right = pto.alloc_tile addr = %c0 : {tile_type("right", (32, 16), "f16", ZN)}
        %sum = pto.alloc_tile addr = %c0 : {tile_type("acc", (16, 16), "f32", NZ)}
        pto.tload ins(%x_gm) outs(%x)
        pto.tmov ins(%x) outs(%left) pto.tmov ins(%turned) outs(%right)
        pto.tmatmul ins(%left, %right) outs(%sum)
        %half_plus_3 = arith.constant {0x3F000000 + (3 << 37)} : i64
        pto.tstore ins(%sum, %half_plus_3) outs(%y_gm)"""
    x = A[:16, :32]
    result = run_text(tmp_path, function("%x_ptr: !pto.ptr<f16>, %y_ptr: !pto.ptr<i8>", body), inputs={"x_ptr": x})
    assert not result.diagnostics
    np.testing.assert_array_equal(result.tensors["y_ptr"], np.clip(np.rint(x @ x.T / 2) + 3, -128, 127))


def test_accumulating_from_another_tile_is_refused(tmp_path):
    body = MOVES + "pto.tmatmul ins(%left, %right) outs(%sum) pto.tmatmul.acc ins(%sum, %left, %right) outs(%d)"
    with pytest.raises(ProgramError, match="accumulates in place"):
        run_tiles(tmp_path, body, inputs(), {"d": in_l0c(PRODUCT)}, operands() | {"sum": in_l0c(PRODUCT).type})


@pytest.mark.parametrize("loose", ["left", "right", "d"])
def test_a_tile_with_room_to_spare_must_be_compact(tmp_path, loose):
    spare = operands(k=32)
    result = Tile(A[:, :32].astype(np.float32) @ B[:32], (64, 64), NZ + ", compact=1" * (loose != "d"), "acc")
    spare = {name: kind.replace(", compact=1", "") if name == loose else kind for name, kind in spare.items()}
    op = "tstore" if loose == "d" else "tmatmul"
    with pytest.raises(AssertionError, match=f"pto.{op} takes the fractals of '{loose}'"):
        run_tiles(tmp_path, MOVES + "pto.tmatmul ins(%left, %right) outs(%d)", inputs(), {"d": result}, spare)


ROW_TIMES_MATRIX = f"""{window("x", (1, 256))} {window("w", (256, 16))} {window("y", (1, 16))} {window("b", (1, 16))}
    %x = pto.alloc_tile : {tile_type("mat", (1, 256), "f16")}
    %w = pto.alloc_tile : {tile_type("mat", (256, 16), "f16", NZ)}
    %b = pto.alloc_tile : {tile_type("mat", (1, 16), "f32")}
    %bias = pto.alloc_tile : {tile_type("bias", (1, 16), "f32")}
    %left = pto.alloc_tile : {tile_type("left", (1, 256), "f16", ZZ)}
    %right = pto.alloc_tile : {tile_type("right", (256, 16), "f16", ZN)}
    %sum = pto.alloc_tile : {tile_type("acc", (16, 16), "f32", "valid=1x16, " + NZ)}
    pto.tload ins(%x_gm) outs(%x) pto.tload ins(%w_gm) outs(%w) pto.tload ins(%b_gm) outs(%b)
    pto.tmov ins(%x) outs(%left) pto.tmov ins(%w) outs(%right) pto.tmov ins(%b) outs(%bias)"""


@pytest.mark.parametrize(
    ("first", "biased"), [("pto.tgemv ins(%left, %right)", 0), ("pto.tgemv.bias ins(%left, %right, %bias)", 1)]
)
def test_a_row_times_a_matrix_in_phases(tmp_path, first, biased):
    body = f"""{ROW_TIMES_MATRIX} {first} outs(%sum) {{accPhase = #pto<acc_phase partial>}}
        pto.tgemv.acc ins(%sum, %left, %right) outs(%sum) {{accPhase = #pto<acc_phase final>}}
        pto.tstore ins(%sum) outs(%y_gm)"""
    parameters = "%x_ptr: !pto.ptr<f16>, %w_ptr: !pto.ptr<f16>, %b_ptr: !pto.ptr<f32>, %y_ptr: !pto.ptr<f32>"
    x, w, b = (np.float32(RNG.integers(-4, 5, shape)) for shape in ((1, 256), (256, 16), (1, 16)))
    given = {"x_ptr": x, "w_ptr": w, "b_ptr": b}
    result = run_text(tmp_path, function(parameters, body + " {stPhase = #pto<st_phase final>}"), inputs=given)
    assert not result.diagnostics
    np.testing.assert_array_equal(result.tensors["y_ptr"], 2 * x @ w + biased * b)
    assert [each.kind for each in run_text(tmp_path, function(parameters, body), inputs=given).diagnostics] == ["flag"]


@pytest.mark.parametrize(("shape", "strides"), [("%c1, %c2", "%c1024, %c512"), ("%c2, %c1", "%c512, %c512")])
def test_a_view_of_five_axes_holds_fractals(tmp_path, shape, strides):
    body = f"""%x = pto.make_tensor_view %x_ptr, shape = [{shape}, %c2, %c16, %c16],
            strides = [{strides}, %c256, %c16, %c1]
        {window("y", (32, 32))} %t = pto.alloc_tile : {tile_type("mat", (32, 32), "f16", NZ)}
        pto.tload ins(%x) outs(%t) pto.tstore ins(%t) outs(%y_gm)"""
    packed = B[:32, :32].reshape(32, 2, 16).transpose(1, 0, 2).ravel()
    result = run_text(
        tmp_path, function("%x_ptr: !pto.ptr<f16>, %y_ptr: !pto.ptr<f16>", body), inputs={"x_ptr": packed}
    )
    assert not result.diagnostics
    np.testing.assert_array_equal(result.tensors["y_ptr"], B[:32, :32])


@pytest.mark.parametrize(
    "bind", ["", "pto.tget_scale_addr ins(%left) outs(%of_a) pto.tget_scale_addr ins(%right) outs(%of_b)"]
)
@pytest.mark.parametrize("first", ["pto.tmatmul.mx ins({})", "pto.tmatmul.mx.bias ins({}, %table)"])
def test_products_with_mx_scales(tmp_path, bind, first):
    a, b = (RNG.integers(-4, 5, shape).astype(np.float32) for shape in ((16, 128), (128, 16)))
    of_a, of_b, bias = (np.float32(2.0 ** RNG.integers(-2, 3, shape)) for shape in ((16, 4), (4, 16), (1, 16)))
    fp8, e8m0, nn = "f8E4M3FN", "!pto.f8E8M0", "blayout=col_major, slayout=col_major"
    loaded = {
        "a": Tile(a, None, NZ, "mat", fp8),
        "b": Tile(b, None, NZ, "mat", fp8),
        "sa": Tile(of_a, None, ZZ, "mat", e8m0),
        "sb": Tile(of_b, None, nn, "mat", e8m0),
        "bias": in_l1(bias, None, ""),
    }
    spare = {
        "left": tile_type("left", a.shape, fp8, NZ),
        "right": tile_type("right", b.shape, fp8, ZN),
        "of_a": tile_type("scaling", (16, 4), e8m0, ZZ),
        "of_b": tile_type("scaling", (4, 16), e8m0, nn),
        "table": tile_type("bias", (1, 16), "f32"),
    }
    factors = "%left, %of_a, %right, %of_b"
    body = f"""{bind} {MOVES} pto.tmov ins(%sa) outs(%of_a) pto.textract ins(%sb, %c0, %c0) outs(%of_b)
        pto.tmov ins(%bias) outs(%table) {first.format(factors)} outs(%d)
        pto.tmatmul.mx.acc ins(%d, {factors}) outs(%d)"""
    expected = 2 * (a * of_a.repeat(32, 1)) @ (b * of_b.repeat(32, 0)) + bias * ("bias" in first)
    run_tiles(tmp_path, body, loaded, {"d": Tile(expected, None, NZ, "acc")}, spare, hardware="ascend950pr")
