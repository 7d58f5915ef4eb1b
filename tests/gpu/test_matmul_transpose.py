from collections import defaultdict

import numpy as np
import pytest

from npusim import gpu
from tests.support.mirror import FLOATS, host, random, same_bits, tensor, torch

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


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float32])
def test_every_autotuned_tile(dtype, monkeypatch):
    from npusim.gpu.gemm import CONFIGS

    choices = CONFIGS[dtype.itemsize]
    assert len({str(choice) for choice in choices}) == len(choices)
    a, b = random((257, 20), torch.int8) // 16, random((20, 65), torch.int8, seed=1) // 16
    for choice in choices:
        monkeypatch.setitem(CONFIGS, dtype.itemsize, [choice])
        np.testing.assert_array_equal(host(gpu.matmul(a.to(dtype), b.to(dtype))), host(a).astype(np.int32) @ host(b))


def test_a_tile_tuned_on_ragged_operands_is_not_reused_on_aligned_ones(monkeypatch):
    # On sm_89, which has 99 KB of shared memory, one tile takes 64 KB at 4097³ and 144 KB at 4096³.
    from npusim.gpu import launch

    tunings = []

    def autotune(configs, key):
        tunings.append(configs)
        return lambda kernel: defaultdict(lambda: lambda *args, **constants: None)

    monkeypatch.setattr(launch.triton, "autotune", autotune)
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(launch, "check_device", lambda name, tensor: None)
    monkeypatch.setattr(launch, "_tuners", {})

    def tunings_after(side, start=0):
        a = torch.zeros(start + side * side, dtype=torch.float16)[start:].view(side, side)
        gpu.matmul(a, a)
        return len(tunings)

    assert [tunings_after(33), tunings_after(35), tunings_after(32), tunings_after(48)] == [1, 1, 2, 2]
    assert tunings_after(32, start=1) == 3
