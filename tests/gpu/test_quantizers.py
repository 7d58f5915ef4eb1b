import numpy as np
import pytest

from npusim import gpu
from tests.support.mirror import FLOATS, host, needs_gpu, numpy_codes, packed, random, same_bits, tensor, torch

pytestmark = pytest.mark.usefixtures("guard_bytes")
both_widths = pytest.mark.parametrize("bits", [8, 4])


def check(x, bits, transposed=False, dtype=torch.float32):
    """Holds a quantizer, and the way back, to the definition in NumPy."""
    q, absmax = (gpu.quantize_global_transpose if transposed else gpu.quantize_global)(x, bits)
    codes, largest = numpy_codes(host(x.mT if transposed else x), bits)
    assert q.is_contiguous()
    np.testing.assert_array_equal(host(q), packed(codes) if bits == 4 else codes, strict=True)
    np.testing.assert_array_equal(host(absmax), np.array([largest]), strict=True)
    codes = np.atleast_1d(codes) if bits == 4 else codes
    back = gpu.dequantize_global(q, absmax, dtype=dtype, columns=codes.shape[-1] if codes.ndim else None)
    with np.errstate(all="ignore"):
        expected = codes.astype(np.float32) * largest / np.float32(127 if bits == 8 else 7)
    np.testing.assert_array_equal(host(back), host(tensor(expected, dtype)), strict=True)
    return q, absmax


@both_widths
@pytest.mark.parametrize("shape", [(), (1,), (0, 3), (3, 0), (8193,), (9, 1), (17, 33), (2, 3, 5, 6)])
def test_any_shape(shape, bits):
    check(random(shape), bits)


@both_widths
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(1, 7), (131, 129), (3, 5, 18)])
def test_transposed_in_every_type(shape, dtype, bits):
    check(random(shape, dtype), bits, transposed=True, dtype=dtype)


@needs_gpu
@both_widths
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(4096, 2048), (3001, 2999)])
def test_enough_tiles_to_fill_a_card(shape, dtype, bits):
    for transposed in (False, True):
        check(random(shape, dtype), bits, transposed, dtype)


def test_codes_worked_by_hand():
    q, absmax = gpu.quantize_global(tensor([[8, -8, 1], [-3, 0, 5]]), bits=4)
    assert q.tolist() == [[0x97, 0x01], [0x0D, 0x04]]  # 7, -7, 1, pad; -3, 0, 4, pad
    assert absmax.tolist() == [8]


def test_scenario_18_ties_go_to_even():
    q, _ = check(tensor([127, 0.5, 1.5, 2.5, -2.5, -0.5, 126.5]), 8)
    assert q.tolist() == [127, 0, 2, 2, -2, 0, 126]


@both_widths
def test_values_that_a_fused_multiply_add_or_a_plain_division_would_move(bits):
    levels, absmax = 2 ** (bits - 1) - 1, np.float32(3.1)
    ties = ((np.arange(-levels, levels) + 0.5) * absmax / levels).astype(np.float32)
    x = np.concatenate([[absmax], ties, np.nextafter(ties, 9), np.nextafter(ties, -9)])
    codes, _ = numpy_codes(x, bits)
    assert (np.rint(levels * (x * (1 / absmax)).astype(np.float64)) != codes).any()
    assert (np.rint(levels * (x / absmax)) != codes).any()
    check(tensor(x), bits)


@both_widths
@pytest.mark.parametrize("transposed", [False, True])
def test_scenario_17_zeros(bits, transposed):
    q, absmax = check(tensor(np.zeros((5, 6))), bits, transposed)
    assert not q.any() and absmax.tolist() == [0]
    assert not gpu.dequantize_global(q, absmax).any()
    x = random((5, 6))
    x[2] = 0
    check(x, bits, transposed)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("special", [np.nan, -np.inf])
def test_one_special_value_in_a_late_tile_is_reported_and_zeroes_the_codes(special, dtype):
    x = random(9000, dtype)
    x[8500] = special
    assert not check(x, 8)[0].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("largest", "code"), [(2.0**-127, 0), (2.0**-126, 127), (2.0**127 * 1.5, 127)])
def test_the_ends_of_the_range(largest, code, dtype):
    assert check(tensor([largest, -largest / 4, 0], dtype), 8)[0][0] == code


def test_more_tiles_than_partial_maxima(monkeypatch):
    monkeypatch.setattr("npusim.gpu.quantizers.PARTIALS", 2)
    x = random(5 * 8192 - 3)
    x[-1] = -50
    assert check(x, 8)[1].item() == 50


@both_widths
@pytest.mark.parametrize("seed", range(8))
def test_scenario_20_random_views_give_the_bytes_of_a_copy(seed, bits):
    rng = np.random.default_rng(seed)
    x = random(rng.integers(2, 9, rng.integers(2, 5)), torch.float16, seed)
    x = x[tuple(slice(rng.integers(2), None, rng.integers(1, 3)) for _ in x.shape)].permute(*rng.permutation(x.ndim))
    x = x.expand(3, *x.shape).movedim(0, int(rng.integers(x.ndim + 1))) if seed % 2 else x
    check(x, bits)
    q, absmax = check(x, bits, transposed=True)
    for view in (q.mT, q[::2], q[..., ::2]):
        assert same_bits(gpu.dequantize_global(view, absmax), gpu.dequantize_global(view.contiguous(), absmax))
    assert same_bits(gpu.transpose(x), x.mT)


def test_every_tuned_tile_across_two_groups(monkeypatch):
    from npusim.gpu.launch import TRANSPOSING

    assert len(set(TRANSPOSING)) == len(TRANSPOSING)
    for tile in TRANSPOSING:
        monkeypatch.setattr("npusim.gpu.launch.TRANSPOSING", [tile])
        x = random((tile.columns + 1, tile.group * tile.rows + 1), torch.float16)
        q, _ = gpu.quantize_global_transpose(x, 4)
        np.testing.assert_array_equal(host(q), packed(numpy_codes(host(x).T, 4)[0]))


def test_columns_may_be_a_numpy_integer():
    q, absmax = gpu.quantize_global(random((2, 5)), bits=4)
    assert same_bits(*(gpu.dequantize_global(q, absmax, columns=count) for count in (5, np.int64(5))))
