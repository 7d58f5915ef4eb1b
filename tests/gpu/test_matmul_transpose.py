from contextlib import suppress

import numpy as np
import pytest

from npusim import gpu
from tests.support.mirror import FLOATS, host, needs_gpu, random, same_bits, tensor, torch

pytestmark = pytest.mark.usefixtures("guard_bytes")


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(8, 8), (17, 33), (1, 5), (0, 4), (2, 130, 3)])
def test_transpose_keeps_every_bit(shape, dtype):
    x = random((*shape, dtype.itemsize), torch.int8).reshape(-1).view(dtype).reshape(shape)
    y = gpu.transpose(x)
    assert y.is_contiguous() and same_bits(y, x.mT)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (130, 17, 131), (3, 260, 128), (4, 5, 0), (0, 5, 4)])
def test_small_integers_multiply_exactly_and_round_once(m, n, k, dtype):
    a, b = (random(shape, torch.int8, seed) // 8 for seed, shape in enumerate([(m, k), (k, n)]))
    exact = host(a).astype(np.int64) @ host(b).astype(np.int64)
    c = gpu.matmul(a.to(dtype), b.to(dtype))
    assert same_bits(c, tensor(exact, torch.int32 if dtype == torch.int8 else dtype))


@needs_gpu
@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8])
@pytest.mark.parametrize(("m", "n", "k"), [(4096, 4096, 2048), (3001, 2999, 1001)])
def test_enough_tiles_to_fill_a_card(m, n, k, dtype):
    a, b = (random(shape, torch.int8, seed) // 8 for seed, shape in enumerate([(m, k), (k, n)]))
    c = gpu.matmul(a.to(dtype), b.to(dtype))
    assert same_bits(c, (a.double() @ b.double()).to(c.dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_products_accumulate_in_full_fp32(dtype):
    a, b, bias = random((33, 300), dtype), random((300, 20), dtype, seed=1), random(20, dtype, seed=2)
    c = gpu.matmul(a, b, bias=bias, out_dtype=torch.float32)
    np.testing.assert_allclose(host(c), host(a).astype(np.float64) @ host(b) + host(bias), atol=2e-4, rtol=0)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (19, 21)])
def test_the_dequantizing_epilogue(rows, columns, dtype):
    a, b, bias = random((19, 70), torch.int8), random((70, 21), torch.int8, seed=1), random(21, torch.int32)
    scale_a, scale_b = random(2 * rows, seed=2)[::2] / 64, random(columns, seed=3) / 64
    exact = host(a).astype(np.int32) @ host(b) + host(bias)
    expected = exact.astype(np.float32) * host(scale_b) * host(scale_a)[:, None]
    c = gpu.matmul(a, b, bias=bias, scale_a=scale_a, scale_b=scale_b, out_dtype=dtype)
    assert same_bits(c, tensor(expected, dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
def test_scenario_20_strided_operands(dtype, monkeypatch):
    monkeypatch.setattr("npusim.gpu.gemm.REPACK_FROM", 16)
    x = random((40, 40), torch.int8).to(dtype) // 16
    for a, b in [(x.T, x), (x[::2], x.T), (x[:, ::2], x[1::2, 3:]), (x[:1].expand(5, 40), x[:, ::3])]:
        np.testing.assert_array_equal(host(gpu.matmul(a, b)), host(a).astype(np.int32) @ host(b).astype(np.int32))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int8])
@pytest.mark.parametrize(("a_by_rows", "b_by_rows"), [(True, True), (True, False), (False, True), (False, False)])
def test_ragged_views_of_aligned_lines(a_by_rows, b_by_rows, dtype):
    """These go through Hopper's copy engine, which must not read what lies beside the view."""
    x, y = (random((272, 272), torch.int8, seed).to(dtype) // 16 for seed in range(2))
    a, b = (x if a_by_rows else x.T)[:130, :133], (y if b_by_rows else y.T)[:133, :259]
    np.testing.assert_array_equal(host(gpu.matmul(a, b, out_dtype=torch.float32)), host(a.float()) @ host(b.float()))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float32])
@pytest.mark.parametrize(("n", "k"), [(65, 20), (80, 32)])
def test_every_tuned_tile(n, k, dtype, monkeypatch):
    from npusim.gpu.gemm import TILES
    from npusim.gpu.launch import OutOfResources

    tiles = TILES[dtype.itemsize]
    assert len(set(tiles)) == len(tiles)
    a, b = random((257, k), torch.int8) // 16, random((k, n), torch.int8, seed=1) // 16
    for tile in tiles:
        monkeypatch.setitem(TILES, dtype.itemsize, [tile])
        with suppress(*[OutOfResources] * (tile is not tiles[-1])):  # only the last must fit every card
            c = gpu.matmul(a.to(dtype), b.to(dtype))
            np.testing.assert_array_equal(host(c), host(a).astype(np.int32) @ host(b))
