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
    return Tile(values, (32, 64), NZ + ", fractal=1024", "acc")


def operands(element="f16", k=64):
    return {
        "left": tile_type("left", (32, 64), element, f"valid=20x{k}, {ZZ}"),
        "right": tile_type("right", (64, 64), element, f"valid={k}x40, {ZN}"),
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
