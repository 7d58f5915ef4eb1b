"""Number formats against gfloat, an independent implementation, and against values worked by hand."""

import gfloat
import numpy as np
import pytest
from gfloat import formats as oracle

from npusim.dtypes import as_dtype
from npusim.errors import InputError
from npusim.isa import formats
from npusim.isa.views import Tensor
from npusim.kernels.formats import mx_quantize, widen

pytestmark = pytest.mark.filterwarnings("error:::npusim")

NARROW = {
    "fp8_e4m3": oracle.format_info_ocp_e4m3,
    "fp8_e5m2": oracle.format_info_ocp_e5m2,
    "fp6_e3m2": oracle.format_info_ocp_e3m2,
    "fp6_e2m3": oracle.format_info_ocp_e2m3,
    "fp4_e2m1": oracle.format_info_ocp_e2m1,
}
WIDE = {"fp16": oracle.format_info_binary16, "bf16": oracle.format_info_bfloat16, "fp32": oracle.format_info_binary32}
FLOATS = NARROW | WIDE
MODES = {
    "rint": gfloat.RoundMode.TiesToEven,
    "round": gfloat.RoundMode.TiesToAway,
    "floor": gfloat.RoundMode.TowardNegative,
    "ceil": gfloat.RoundMode.TowardPositive,
    "trunc": gfloat.RoundMode.TowardZero,
}


def every_value(info):
    return np.array([gfloat.decode_float(info, code).fval for code in range(2**info.k)])


def ties_and_neighbours(info):
    """Codes, the midpoints between them, values just beside both, and values past the largest."""
    if info.k <= 8:
        codes = np.arange(info.code_of_max)
    else:
        codes = np.r_[0:40, np.random.default_rng(0).integers(0, info.code_of_max, 100), info.code_of_max - 1]
    low, high = gfloat.decode_ndarray(info, codes), gfloat.decode_ndarray(info, codes + 1)
    points = np.r_[low, high, (low + high) / 2, info.max + (high[-1] - low[-1]) / 2, info.max * 3]
    points = np.outer(points, [1, 1 - 2**-23, 1 + 2**-23, 1 - 2**-40, 1 + 2**-40]).ravel()
    return np.r_[points, -points]


@pytest.mark.parametrize(("name", "info"), [*NARROW.items(), ("e8m0", oracle.format_info_ocp_e8m0)])
def test_every_code_decodes_as_gfloat_does_and_encodes_back(name, info):
    codes, expected = np.arange(2**info.k, dtype=np.uint8), every_value(info)
    values, number = formats.decode(codes, name), ~np.isnan(expected)
    np.testing.assert_array_equal(values, expected)
    np.testing.assert_array_equal(np.signbit(values[number]), np.signbit(expected[number]))
    np.testing.assert_array_equal(formats.encode(values, name)[number], codes[number])
    assert (formats.largest(name), formats.smallest(name)) == (info.max, info.smallest)


@pytest.mark.parametrize("saturate", [False, True])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", FLOATS)
def test_ties_and_their_neighbours_round_as_gfloat_does(name, mode, saturate):
    info = FLOATS[name]
    wide = ties_and_neighbours(info)
    for values in (wide, wide[np.abs(wide) < 3e38].astype(np.float32)):
        sat = saturate or info.num_nans == 0
        expected = [gfloat.round_float(info, float(value), MODES[mode], sat) for value in values]
        np.testing.assert_array_equal(formats.decode(formats.encode(values, name, mode, saturate), name), expected)


def test_e8m0_rounds_as_gfloat_does():
    info = oracle.format_info_ocp_e8m0
    values = np.outer(every_value(info)[1:-2], [1, 1.25, 1.5, 1.75]).ravel()
    for mode, rounding in MODES.items():
        expected = [gfloat.round_float(info, value, rounding) for value in values]
        np.testing.assert_array_equal(formats.round_to(values, "e8m0", mode), expected)


@pytest.mark.parametrize("name", ["fp32", "bf16", "fp8_e4m3", "int8", "int4", "int32"])
def test_the_fp16_table_gives_what_the_arithmetic_does(name):
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    values = values[~np.isnan(values)]
    np.testing.assert_array_equal(formats.round_to(values, name), formats.round_to(values.astype(float), name))


@pytest.mark.parametrize("special", [0, 0x7C00, 0xFC00, 0x7C01, 0xFFFF])
def test_long_arrays_of_fp16_widen_as_in_numpy(special):
    finite = np.arange(0x7C00)
    values = np.r_[finite, finite | 0x8000, [special] * 256].astype(np.uint16).view(np.float16).reshape(-1, 256)
    for each in (values, values.T, values[::2, 3:99], values[:2]):
        assert formats.encode(each, "fp32").tobytes() == each.astype(np.float32).tobytes()
        assert widen(each, np.float32).tobytes() == each.astype(np.float32).tobytes()


def test_long_arrays_become_fp16_as_in_numpy():
    exact = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = np.r_[(exact[1:] + exact[:-1]) / 2, np.float32(65520)]
    values = np.r_[exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)]
    values = np.r_[values, -values]
    with np.errstate(over="ignore"):
        assert formats.encode(values, "fp16").tobytes() == values.astype(np.float16).tobytes()


@pytest.mark.parametrize(
    ("mode", "expected"),
    {
        "rint": [0, 2, 2, -2, 0],
        "round": [1, 2, 3, -3, 0],
        "floor": [0, 1, 2, -3, 0],
        "ceil": [1, 2, 3, -2, 1],
        "trunc": [0, 1, 2, -2, 0],
        "odd": [1, 1, 3, -3, 1],
    }.items(),
)
def test_scenario_16_integer_ties(mode, expected):
    values = np.float32([0.5, 1.5, 2.5, -2.5, np.nextafter(np.float32(0.5), 0)])
    for name in ("int4", "int8", "int32"):
        assert formats.round_to(values, name, mode).tolist() == expected


def test_scenario_16_saturation_on_and_off():
    values = np.float32([200.7, -200.7, np.nan, np.inf])
    assert formats.encode(values, "int8").tolist() == [127, -128, 0, 127]
    assert formats.encode(values, "int8", saturate=False).tolist() == [201 - 256, 256 - 201, 0, 0]
    assert formats.encode(np.float32([2**31, -(2**32)]), "int32").tolist() == [2**31 - 1, -(2**31)]
    assert formats.encode([2.0**63, -1e30], "int64").tolist() == [2**63 - 1, -(2**63)]
    assert formats.round_to(np.uint8([200, 3]), "int4").tolist() == [7, 3]


def test_infinity_and_nan():
    values = np.float32([np.inf, -np.inf, np.nan])
    np.testing.assert_array_equal(formats.round_to(values, "bf16"), values)
    np.testing.assert_array_equal(formats.round_to(values, "fp8_e5m2"), values)
    assert np.isnan(formats.round_to(values, "fp8_e4m3")).all()
    assert formats.round_to(values, "fp4_e2m1").tolist() == [6, -6, 0]
    assert formats.encode(values, "fp16", saturate=True).tolist() == [65504, -65504, 0]


def test_round_to_odd_keeps_inexactness():
    assert formats.round_to([1, 1 + 2**-20, 1 + 2**-9, 1e9], "fp16", "odd").tolist() == [
        1,
        1 + 2**-10,
        1 + 2**-9,
        65504,
    ]


def test_long_integers_are_rounded_once():
    just_past_a_tie = np.int64([2**60 + 2**52 + 1, -(2**60) - 2**52 - 1])
    assert formats.round_to(just_past_a_tie, "bf16").tolist() == [2**60 + 2**53, -(2**60) - 2**53]


def test_hf32_rounds_ties_to_even():
    values = np.float32([1 + 2**-11, 1 + 3 * 2**-11, np.inf, np.nan])
    np.testing.assert_array_equal(formats.round_hf32(values, 10), [1, 1 + 2**-9, np.inf, np.nan])
    np.testing.assert_array_equal(formats.round_hf32(values, 11), values)


@pytest.mark.parametrize("bits", [1, 4, 6])
@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 17, 64])
def test_packing_puts_low_bits_first(bits, count):
    codes = np.random.default_rng(count).integers(0, 2**bits, (3, count), dtype=np.uint8)
    rows = [sum(int(code) << bits * index for index, code in enumerate(row)) for row in codes]
    packed = formats.pack(codes, bits)
    assert [row.tobytes() for row in packed] == [row.to_bytes(-(-bits * count // 8), "little") for row in rows]
    np.testing.assert_array_equal(formats.unpack(packed, bits, count), codes)


def test_an_unknown_mode_names_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'floor'"):
        formats.encode([1.0], "int8", "flor")


@pytest.mark.parametrize(("rule", "scale_byte", "value"), [("floor", 118, 112), ("round_up", 119, 128)])
def test_scenario_21_scale_rules(rule, scale_byte, value):
    elements, scales = mx_quantize(np.float32([127.99999] + [1] * 31), as_dtype("fp8_e5m2"), rule)
    assert formats.encode(scales, "e8m0").tolist() == [scale_byte]
    assert elements[0] * scales[0] == value


@pytest.mark.parametrize("name", ["bf16", "fp4_e2m1", "int4"])
def test_a_large_array_of_any_strides_is_rounded_as_its_rows_are(name):
    values = np.random.default_rng(0).standard_normal((20000, 15), np.float32).T
    np.testing.assert_array_equal(formats.round_to(values, name), [formats.round_to(row, name) for row in values])


def test_scenario_21_fp4_ties():
    assert formats.round_to([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], "fp4_e2m1").tolist() == [0, 1, 1, 2, 2, 4, 4]


@pytest.mark.parametrize("name", NARROW)
def test_mx_blocks_agree_with_gfloat(name):
    values = np.random.default_rng(1).standard_normal((6, 32)) * 10.0 ** np.arange(-3, 3)[:, None]
    block_format = gfloat.BlockFormatInfo(name, NARROW[name], 32, oracle.format_info_ocp_e8m0)
    expected = [gfloat.quantize_block(block_format, row, gfloat.compute_scale_amax) for row in values]
    np.testing.assert_array_equal(np.multiply(*mx_quantize(values, as_dtype(name), "floor")), expected)


def test_scenario_17_an_mx_block_of_zeros_has_a_finite_scale():
    elements, scales = mx_quantize(np.float32([0] * 32 + [3] * 32), as_dtype("fp4_e2m1"), "floor")
    assert scales.tolist() == [2.0**-127, 0.5]
    assert elements.tolist() == [0] * 32 + [6] * 32


def test_mx_scales_lie_in_fractals_of_16_by_2():
    for shape, layout in (((32, 4), "zz"), ((4, 32), "nn")):
        scales = Tensor("scales", "l1", shape, as_dtype("e8m0"), layout).view
        scales = scales if layout == "zz" else scales.T
        assert (scales.tensor.nbytes, scales[16:, 2:].offset) == (128, 16 * 4 + 32)
        assert scales.axes[1] == (16, 2)
