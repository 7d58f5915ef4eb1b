"""Ops whose values choose their places, against NumPy, with no automatic sync."""

from functools import partial

import numpy as np
import pytest

from npusim.errors import ProgramError
from tests.support.pto import Tile, function, run_text, run_tiles, tile_type, window

RNG = np.random.default_rng(2)
TABLE = RNG.standard_normal((6, 16)).astype(np.float32)


@pytest.fixture
def check(tmp_path):
    return partial(run_tiles, tmp_path, manual=True)


def records(scores, indices):
    """Sorted by falling score, with ties in their first order."""
    order = np.argsort(-scores, kind="stable")
    return np.stack([scores[order], indices[order].view(np.float32)], axis=1).reshape(1, -1)


def same_bits(result, expected):
    np.testing.assert_array_equal(result.tensors["d_out_ptr"].view(np.int32), expected.view(np.int32))


@pytest.mark.parametrize("count", [64, 45])
def test_each_32_scores_are_sorted(check, count):
    scores, indices = np.float32(RNG.integers(-9, 9, count)), np.arange(count, dtype=np.int32)
    expected = np.hstack([records(scores[at : at + 32], indices[at : at + 32]) for at in (0, 32)])
    inputs = {"a": Tile(scores[None], (1, 64)), "b": Tile(indices[None], (1, 64))}
    same_bits(check("pto.tsort32 ins(%a, %b) outs(%d)", inputs, {"d": Tile(expected, (1, 128))}), expected)


def test_merges(check):
    scores, indices = np.float32(RNG.integers(-99, 99, 128)), np.arange(128, dtype=np.int32)
    runs = [records(scores[at : at + 32], indices[at : at + 32]) for at in range(0, 128, 32)]
    merged, best = records(scores, indices), records(scores[:64], indices[:64])[:, :48]
    same_bits(check("pto.tmrgsort ins(%a, %i64) outs(%d)", {"a": np.hstack(runs)}, {"d": merged}), merged)
    body = """%counts = arith.constant dense<0> : vector<4xi16>
        pto.tmrgsort ins(%a, %b, %spare {exhausted = false}) outs(%d, %counts)"""
    spare = {"spare": tile_type("vec", (1, 128), "f32")}
    same_bits(check(body, {"a": runs[0], "b": runs[1]}, {"d": best}, spare), best)


@pytest.mark.parametrize("chip", ["ascend910b2", "ascend950pr"])
def test_scatter_clears_what_no_index_reaches(check, chip):
    indices, expected = np.int32(RNG.permutation(96)[:32].reshape(2, 16)), np.zeros_like(TABLE)
    expected.flat[indices] = TABLE[:2]
    check("pto.tscatter ins(%a, %b) outs(%d)", {"a": TABLE[:2], "b": indices}, {"d": expected}, hardware=chip)


def test_scatter_by_pattern(check):
    expected = np.zeros((6, 32), np.float32)
    expected[:, 1::2] = TABLE
    check("pto.tscatter ins(%a, {maskPattern = #pto.mask_pattern<P1010>}) outs(%d)", {"a": TABLE}, {"d": expected})


def test_gather_blocks(check):
    blocks = np.int32(RNG.integers(0, 12, (1, 8)))
    expected = TABLE.reshape(12, 8)[blocks[0]].reshape(1, 64)
    check("pto.tgatherb ins(%a, %b) outs(%d)", {"a": TABLE, "b": 32 * blocks}, {"d": expected})


def test_concatenate_with_a_count_for_each_row(check):
    sizes = Tile(np.int32([[32], [12]]), (2, 8)), Tile(np.int32([[32], [64]]), (2, 8))
    expected = np.stack([np.r_[TABLE[0, :8], TABLE[2, :8]], np.r_[TABLE[1, :3], TABLE[3, :13]]])
    inputs = dict(zip("abce", (TABLE[:2], TABLE[2:4], *sizes), strict=True))
    check("pto.tconcatidx ins(%a, %b, %c, %e) outs(%d)", inputs, {"d": expected})


def through_gm(folder, statement, indices, source, result):
    body = f"""{window("x", source.shape)} {window("y", result.shape)} {window("at", indices.shape)}
        %at = pto.alloc_tile : {Tile(indices, (len(indices), 16)).type}
        %t = pto.alloc_tile : {Tile(result if "mgather" in statement else source).type}
        pto.tload ins(%at_gm) outs(%at) {statement}"""
    text = function("%x_ptr: !pto.ptr<f32>, %y_ptr: !pto.ptr<f32>, %at_ptr: !pto.ptr<i32>", body)
    done = run_text(folder, text, inputs={"x_ptr": source, "y_ptr": np.zeros_like(result), "at_ptr": indices})
    assert not done.diagnostics
    np.testing.assert_allclose(done.tensors["y_ptr"], result, rtol=1e-6)


@pytest.mark.parametrize(("remedy", "row"), [("clamp", TABLE[5]), ("wrap", TABLE[1]), ("zero", 0 * TABLE[0])])
def test_rows_from_gm(tmp_path, remedy, row):
    statement = "pto.mgather ins(%x_gm, %at) outs(%t) {} pto.tstore ins(%t) outs(%y_gm)"
    operands = np.int32([[4, 7, 0]]), TABLE, np.stack([TABLE[4], row, TABLE[0]])
    through_gm(tmp_path, statement.format(f"{{gatherOob = #pto<gather_oob {remedy}>}}"), *operands)
    with pytest.raises(ProgramError, match="the index 7, which is out of bounds for 6 places"):
        through_gm(tmp_path, statement.format(""), *operands)


def test_elements_from_gm(tmp_path):
    indices = np.int32(RNG.integers(0, 96, (2, 16)))
    statement = "pto.mgather ins(%x_gm, %at) outs(%t) {coalesce = #pto<coalesce elem>} pto.tstore ins(%t) outs(%y_gm)"
    through_gm(tmp_path, statement, indices, TABLE, TABLE.flat[indices])


@pytest.mark.parametrize("by_rows", [True, False])
def test_adding_into_gm(tmp_path, by_rows):
    indices = np.int32([[3, 0, 3]] if by_rows else RNG.integers(0, 96, (3, 16)))
    expected = np.zeros_like(TABLE)
    np.add.at(expected if by_rows else expected.reshape(-1), indices[0] if by_rows else indices, TABLE[:3])
    statement = """pto.tload ins(%x_gm) outs(%t)
        pto.mscatter ins(%t, %at) outs(%y_gm) {scatterAtomicOp = #pto<scatter_atomic_op add>}"""
    through_gm(tmp_path, statement, indices, TABLE[:3], expected)
