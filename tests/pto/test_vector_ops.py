"""Each vector op against NumPy. They run without automatic sync, so a lowering must order its own instructions."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.pto import BY_COLUMNS, Tile, run_tiles, tile_type

RNG = np.random.default_rng(0)
SIZE = (8, 160)
A, B, C = (RNG.uniform(-2, 2, (7, 150)).astype(np.float32) for _ in range(3))
POSITIVE = np.abs(A) + np.float32(0.5)
WHOLE, SHIFTS = RNG.integers(-999, 999, A.shape, np.int32), RNG.integers(0, 8, A.shape, np.int32)
COLUMN, ROW = B[:, :1].copy(), B[:1].copy()
BYTES, NEAR_LIMITS = WHOLE.astype(np.int8), np.int32([[20, -20, 6, 2**31 - 2, 3 - 2**31, 0, 0, 0]])
HALVES, DIVISORS = np.float32(WHOLE // 16 / 2), RNG.choice(np.float32([-7, -2, 1, 3, 4]), A.shape)
BASES, EXPONENTS = np.float32([[-2, -2, -2, 0, 0, 4, 4, 3]]), np.float32([[3, 2, 0.5, 0, 2, 0.5, -1, 0]])
POWERS = np.float32([[-8, 4, np.nan, 1, 0, 2, 0.25, 1]])
SPARE = {"spare": tile_type("vec", SIZE, "f32")}
COMBINERS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
}
BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "shl": np.left_shift, "shr": np.right_shift}
REDUCTIONS = {"sum": np.sum, "max": np.max, "min": np.min}

CASES = {
    **{f"t{name} ins(%a, %b)": (f(A, B), A, B) for name, f in COMBINERS.items()},
    **{f"t{name}s ins(%a, %f3)": (f(A, np.float32(3)), A) for name, f in COMBINERS.items()},
    **{f"t{name} ins(%a, %b)": (f(WHOLE, SHIFTS), WHOLE, SHIFTS) for name, f in BITWISE.items()},
    **{f"t{name}s ins(%a, %i3)": (f(WHOLE, 3), WHOLE) for name, f in BITWISE.items()},
    **{f"trowexpand{name} ins(%a, %b)": (f(A, COLUMN), A, COLUMN) for name, f in COMBINERS.items()},
    **{f"tcolexpand{name} ins(%a, %b)": (f(A, ROW), A, ROW) for name, f in COMBINERS.items()},
    **{f"trow{name} ins(%a, %spare)": (f(A, axis=1, keepdims=True), A) for name, f in REDUCTIONS.items()},
    **{f"tcol{name} ins(%a)": (f(A, axis=0, keepdims=True), A) for name, f in REDUCTIONS.items()},
    "trowsum ins(%a)": (A.sum(axis=1, keepdims=True), A),
    "tcolsum ins(%a, %spare {isBinary = true})": (A.sum(axis=0, keepdims=True), A),
    "trowexpandsub ins(%a, %b, %spare)": (COLUMN - A, COLUMN, A),
    "trowexpandmul ins(%a, %b, %spare)": (A * COLUMN, A, COLUMN.repeat(8, axis=1)),
    "trowexpand ins(%a)": (COLUMN.repeat(150, axis=1), COLUMN),
    "tcolexpand ins(%a)": (ROW.repeat(7, axis=0), ROW),
    "tdivs ins(%f3, %a)": (3 / A, A),
    "tneg ins(%a)": (-A, A),
    "tabs ins(%a)": (np.abs(A), A),
    "texp ins(%a)": (np.exp(A), A),
    "tlog ins(%a)": (np.log(POSITIVE), POSITIVE),
    "tsqrt ins(%a)": (np.sqrt(POSITIVE), POSITIVE),
    "trsqrt ins(%a)": (POSITIVE**-0.5, POSITIVE),
    "trsqrt ins(%a, %spare)": (POSITIVE**-0.5, POSITIVE),
    "trecip ins(%a)": (1 / A, A),
    "trelu ins(%a)": (np.maximum(A, 0), A),
    "tnot ins(%a)": (~WHOLE, WHOLE),
    "texpands ins(%f3)": (np.full_like(A, 3),),
    "taddc ins(%a, %b, %c)": (A + B + C, A, B, C),
    "tsubc ins(%a, %b, %c)": (A - B + C, A, B, C),
    "tlrelu ins(%a, %f3)": (np.where(A > 0, A, 3 * A), A),
    "tprelu ins(%a, %b, %spare)": (np.where(A > 0, A, A * B), A, B),
    "tmov ins(%a)": (A, A),
    "tcvt ins(%a)": (A.astype(np.float16), A),
    "tadds ins(%a, %f2)": (COLUMN + 2, COLUMN),
    "taddrelu ins(%a, %b)": (np.maximum(A + B, 0), A, B),
    "taddsc ins(%a, %f3, %b)": (A + 3 + B, A, B),
    "tsubsc ins(%a, %f3, %b)": (A - 3 + B, A, B),
    "txor ins(%a, %b)": (WHOLE ^ SHIFTS, WHOLE, SHIFTS),
    "txors ins(%a, %i3)": (WHOLE ^ 3, WHOLE),
    "tand ins(%b, %a)": (BYTES & BYTES[::-1], BYTES, BYTES[::-1]),
    "tors ins(%a, %i5)": (BYTES | 5, BYTES),
    "texpands ins(%i9)": (np.full((7, 149), 9, np.int8),),
    "trem ins(%a, %b)": (np.remainder(HALVES, DIVISORS), HALVES, DIVISORS),
    "trem ins(%a, %b, %spare)": (WHOLE % np.int32(DIVISORS), WHOLE, np.int32(DIVISORS)),
    "trems ins(%a, %f3)": (np.remainder(HALVES, 3), HALVES),
    "tfmod ins(%a, %b)": (np.fmod(HALVES, DIVISORS), HALVES, DIVISORS),
    "tfmods ins(%a, %f3)": (np.fmod(HALVES, 3), HALVES),
    "tpow ins(%a, %b)": (POWERS, BASES, EXPONENTS),
    "tpows ins(%a, %f3)": (A**3, A),
    "tdivs ins(%a, %i7)": (np.int32([[2, -2, 0, 306783378, -306783377] + [0] * 3]), NEAR_LIMITS),
    "tdivs ins(%i7, %a)": (np.int32([[7, -3, 2, -1, 1, 0, 0, -7]]), np.int32([[1, -2, 3, -4, 7, 8, -8, -1]])),
    "trowexpandexpdif ins(%a, %b)": (np.exp(A - COLUMN), A, COLUMN),
    "tcolexpandexpdif ins(%a, %b)": (np.exp(A - ROW), A, ROW),
    "tcolprod ins(%a)": (A.prod(axis=0, keepdims=True), A),
    "trowprod ins(%a, %spare)": ((WHOLE | 1).prod(axis=1, keepdims=True, dtype=np.int32), WHOLE | 1),
    "trowmin ins(%a)": (WHOLE.min(axis=1, keepdims=True), WHOLE),
    "trowargmax ins(%a)": (np.int32(HALVES.argmax(axis=1, keepdims=True)), HALVES),
    "trowargmin ins(%a, %spare)": (np.int32(SHIFTS.argmin(axis=1, keepdims=True)), SHIFTS),
    "tcolargmax ins(%a, %spare)": (np.int32(DIVISORS.argmax(axis=0, keepdims=True)), DIVISORS),
    "tcolargmin ins(%a)": (np.int32(DIVISORS.argmin(axis=0, keepdims=True)), DIVISORS),
    "tdequant ins(%a, %b, %c)": ((BYTES - COLUMN[::-1]) * COLUMN, BYTES, COLUMN, COLUMN[::-1].copy()),
    "ttri ins(%i2)": (np.tril(np.ones_like(A), 2),),
    "ttri ins(%i2 {upperOrLower = 1 : i32})": (np.triu(np.ones_like(A), 2),),
}


def padded(values):
    """In a tile that is larger than its valid part."""
    size = [full if extent in (7, 149, 150) else extent for full, extent in zip(SIZE, values.shape, strict=True)]
    return Tile(values, tuple(size))


@pytest.fixture
def check(tmp_path):
    return partial(run_tiles, tmp_path, manual=True)


OWN_WAY_ON_THE_950 = ("trem", "tshl ", "trsqrt", "trowmin", "trowexpandmul", "tors")


@pytest.mark.parametrize(
    ("statement", "chip"),
    [
        *((each, "ascend910b2") for each in CASES),
        *((each, "ascend950pr") for each in CASES if each.startswith(OWN_WAY_ON_THE_950)),
    ],
)
def test_against_numpy(check, statement, chip):
    expected, *sources = map(padded, CASES[statement])
    check(f"pto.{statement} outs(%d)", dict(zip("abc", sources, strict=False)), {"d": expected}, SPARE, hardware=chip)


def test_only_the_valid_part_is_written(check):
    body = "pto.set_validshape %a, %c2, %c9 pto.texpands ins(%f3) outs(%a) pto.set_validshape %a, %c7, %c150"
    expected = A.copy()
    expected[:2, :9] = 3
    check(body, {"a": padded(A)}, {"a": padded(expected)})


@pytest.mark.parametrize("source", [B, B.astype(np.float16)])
def test_axpy_adds_to_its_result(check, source):
    expected = A + 3 * source.astype(np.float32)
    check("pto.taxpy ins(%b, %f3) outs(%a)", {"a": padded(A), "b": padded(source)}, {"a": padded(expected)})


@pytest.mark.parametrize(
    ("mode", "expected"),
    {
        "RINT": [-2, -2, -1, 0, 0, 1, 2, 2],
        "NONE": [-2, -2, -1, 0, 0, 1, 2, 2],
        "ROUND": [-3, -2, -1, -1, 1, 1, 2, 3],
        "FLOOR": [-3, -2, -1, -1, 0, 0, 1, 2],
        "CEIL": [-2, -1, 0, 0, 1, 1, 2, 3],
        "TRUNC": [-2, -1, 0, 0, 0, 0, 1, 2],
    }.items(),
)
def test_round_modes(check, mode, expected):
    values = np.array([[-2.5, -1.5, -0.75, -0.5, 0.5, 0.75, 1.5, 2.5]], np.float32)
    check(f"pto.tcvt ins(%a {{rmode = #pto<round_mode {mode}>}}) outs(%d)", {"a": values}, {"d": np.int32([expected])})


@pytest.mark.parametrize(("attribute", "expected"), [("", 44), ("{satmode = #pto<saturation_mode ON>}", 127)])
def test_saturation_is_off_unless_asked_for(check, attribute, expected):
    inputs, outputs = {"a": np.full((1, 32), 300, np.float16)}, {"d": np.full((1, 32), expected, np.int8)}
    check(f"pto.tcvt ins(%a) outs(%d) {attribute}", inputs, outputs)


def test_compare_and_select(check):
    body = """
        pto.tcmp ins(%a, %b {cmpMode = #pto<cmp lt>}) outs(%mask) pto.barrier <PIPE_V>
        pto.tsel ins(%mask, %a, %c, %spare) outs(%d) pto.barrier <PIPE_V>
        pto.tcmps ins(%a, %f1 {cmpMode = #pto<cmp ge>}) outs(%mask) pto.barrier <PIPE_V>
        pto.tsels ins(%mask, %b, %spare, %f3) outs(%e)"""
    outputs = {"d": padded(np.where(A < B, A, C)), "e": padded(np.where(A >= 1, B, np.float32(3)))}
    spare = SPARE | {"mask": tile_type("vec", (8, 32), "i8")}
    check(body, {"a": padded(A), "b": padded(B), "c": padded(C)}, outputs, spare)


@pytest.mark.parametrize("op", ["tfillpad", "tfillpad_expand", "tfillpad_inplace"])
@pytest.mark.parametrize(("pad", "value"), [(1, 0), (2, np.inf), (3, -np.inf)])
def test_fill_padding(check, op, pad, value):
    expected = Tile(np.pad(A, ((0, 1), (0, 10)), constant_values=value), options=f"pad={pad}")
    if op == "tfillpad_inplace":
        body = f"%same = pto.treshape %a : {expected.type} pto.{op} ins(%a) outs(%same) pto.barrier <PIPE_V>"
        check(body + " pto.tmov ins(%same) outs(%d)", {"a": padded(A)}, {"d": expected})
    else:
        check(f"pto.{op} ins(%a) outs(%d)", {"a": padded(A)}, {"d": expected})


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 48), st.integers(1, 48), st.sampled_from([np.float32, np.float16]))
def test_any_valid_shape(tmp_path_factory, rows, columns, dtype):
    values = np.random.default_rng(rows).integers(-9, 9, (rows, columns)).astype(dtype)
    square = partial(Tile, size=(48, 48))
    outputs = {
        "turned": square(values.T),
        "filled": square(np.pad(values, ((0, 48 - rows), (0, 48 - columns))), options="pad=1"),
        "sums": Tile(values.sum(axis=1, keepdims=True), (48, 1)),
        "scaled": square(values * values.sum(axis=1, keepdims=True)),
    }
    body = """
        pto.ttrans ins(%a, %spare) outs(%turned)
        pto.tfillpad ins(%a) outs(%filled)
        pto.trowsum ins(%a, %spare) outs(%sums)
        pto.trowexpandmul ins(%a, %sums) outs(%scaled)"""
    spare = {"spare": square(values).type}
    run_tiles(tmp_path_factory.mktemp("k"), body, {"a": square(values)}, outputs, spare)


def test_transpose_of_whole_blocks_may_be_in_place(check):
    values = RNG.standard_normal((32, 32)).astype(np.float16)
    check("pto.ttrans ins(%a, %spare) outs(%a)", {"a": values}, {"a": values.T}, {"spare": Tile(values).type})


@pytest.mark.parametrize("width", [16, 13])
def test_concatenate(check, width):
    inputs = {"a": Tile(A[:, :width], (8, 16)), "b": Tile(B[:, :20], (8, 24))}
    check("pto.tconcat ins(%a, %b) outs(%d)", inputs, {"d": Tile(np.hstack([A[:, :width], B[:, :20]]), (8, 40))})


def test_extract_and_insert_within_ub(check):
    expected = A.copy()
    expected[4:6, 32:48] = A[1:3, 8:24]
    body = "pto.textract ins(%a, %c1, %c8) outs(%d) pto.barrier <PIPE_V> pto.tinsert ins(%d, %c4, %c32) outs(%a)"
    check(body, {"a": padded(A)}, {"d": A[1:3, 8:24], "a": padded(expected)})


def test_gather_by_index(check):
    table, indices = A[:4, :32], RNG.integers(0, 128, (2, 80), np.int32)
    check("pto.tgather ins(%a, %b, %spare) outs(%d)", {"a": table, "b": indices}, {"d": table.ravel()[indices]}, SPARE)


@pytest.mark.parametrize(("pattern", "first", "step"), [("0101", 0, 2), ("1010", 1, 2), ("0100", 2, 4), ("1111", 0, 1)])
def test_gather_by_pattern(check, pattern, first, step):
    body = f'pto.tgather ins(%a, {{maskPattern = #pto.mask_pattern<P{pattern}>}}, "row") outs(%d)'
    check(body, {"a": A[:, :64]}, {"d": A[:, first:64:step]})


@pytest.mark.parametrize(("tail", "step", "pipe"), [(")", 1, "s"), (", %spare) {descending = true}", -1, "v")])
def test_consecutive_integers(check, tail, step, pipe):
    result = check(f"pto.tci ins(%i5{tail} outs(%d)", {}, {"d": np.int32([5 + step * np.arange(24)])}, SPARE)
    assert ("vector.v" in result.pipes) == (pipe == "v")


def test_quantize(check):
    factor, offset = Tile(POSITIVE[:, :1] * 50, (8, 1), BY_COLUMNS), Tile(np.full((7, 1), 100, np.float32), (8, 1))
    signed = np.clip(np.rint(A * factor.values), -128, 127).astype(np.int8)
    unsigned = np.clip(np.rint(A * factor.values + 100), 0, 255).astype(np.uint8)
    body = "pto.tquant ins(%a, %b) outs(%d, %spare) {quant_type = #pto<quant_type INT8_SYM>}"
    check(body, {"a": padded(A), "b": factor}, {"d": padded(signed)}, SPARE)
    body = "pto.tquant ins(%a, %b, %c) outs(%d) {quant_type = #pto<quant_type INT8_ASYM>}"
    check(body, {"a": padded(A), "b": factor, "c": offset}, {"d": padded(unsigned)})


def test_single_elements_pass_through_registers(check):
    body = """
        %x = pto.tgetval ins(%a, %c161) outs : f32
        %y = arith.mulf %x, %f2 : f32
        %small = arith.cmpf olt, %y, %f9 : f32
        %z = arith.select %small, %y, %f0 : f32
        pto.tsetval ins(%c3, %z) outs(%a)
        pto.set_flag[<PIPE_S>, <PIPE_V>, <EVENT_ID0>] pto.wait_flag[<PIPE_S>, <PIPE_V>, <EVENT_ID0>]
        pto.tadds ins(%a, %x) outs(%d)"""
    expected = A.copy()
    expected[0, 3] = 2 * A[1, 1]
    check(body, {"a": padded(A)}, {"d": padded(expected + A[1, 1])})


@pytest.mark.parametrize("op", ["tpartadd", "tpartmul", "tpartmax", "tpartmin"])
def test_a_smaller_source_counts_only_where_it_is_valid(check, op):
    expected = A.copy()
    expected[:3, :21] = COMBINERS[op[-3:]](A, B)[:3, :21]
    check(f"pto.{op} ins(%a, %b) outs(%d)", {"a": Tile(B[:3, :21], SIZE), "b": padded(A)}, {"d": padded(expected)})


def test_where_neither_source_is_valid_the_result_is_neutral(check):
    expected = np.full((4, 20), -np.inf, np.float32)
    expected[:2], expected[:, :5] = A[:2, :20], B[:4, :5]
    expected[:2, :5] = np.maximum(A, B)[:2, :5]
    inputs = {"a": Tile(A[:2, :20], (4, 24)), "b": Tile(B[:4, :5], (4, 24))}
    check("pto.tpartmax ins(%a, %b) outs(%d)", inputs, {"d": Tile(expected, (4, 24))})


@pytest.mark.parametrize(("op", "beats"), [("tpartargmax", np.greater), ("tpartargmin", np.less)])
def test_the_better_value_brings_its_index(check, op, beats):
    first = beats(DIVISORS, DIVISORS[::-1])
    inputs = dict(zip("abce", map(padded, (DIVISORS, DIVISORS[::-1], WHOLE, SHIFTS)), strict=True))
    outputs = {"d": padded(np.where(first, DIVISORS, DIVISORS[::-1])), "at": padded(np.where(first, WHOLE, SHIFTS))}
    check(f"pto.{op} ins(%a, %b, %c, %e) outs(%d, %at)", inputs, outputs)
