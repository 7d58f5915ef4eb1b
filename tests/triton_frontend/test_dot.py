import numpy as np
import pytest

from npusim.checks import check
from npusim.isa.program import SyncRules
from tests.triton_frontend.support import counts, launch_cleanly, tl, triton

rng = np.random.default_rng(0)


@triton.jit
def matmul(a, b, c, M, N, K, b_row, b_column, BLOCK: tl.constexpr, RELU: tl.constexpr, WRAP: tl.constexpr = False):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), tl.int32 if a.dtype.element_ty.is_int() else tl.float32)
    for first in range(0, K, 32):
        k = first + tl.arange(0, 32)
        if WRAP:
            left = tl.load(a + (rows % M)[:, None] * K + k[None, :], k[None, :] < K, 0)
        else:
            left = tl.load(a + rows[:, None] * K + k[None, :], (rows[:, None] < M) & (k[None, :] < K), 0)
        right = tl.load(b + k[:, None] * b_row + columns[None, :] * b_column, (k[:, None] < K) & (columns < N), 0)
        total += tl.dot(left, right)
    if RELU:
        total = tl.maximum(total, 0)
    tl.store(c + rows[:, None] * N + columns[None, :], total, (rows[:, None] < M) & (columns[None, :] < N))


def multiply(m, n, k, dtype=np.float16, order="C", hardware="ascend910b2", **constants):
    a, b = rng.integers(-4, 5, (m, k)).astype(dtype), rng.integers(-4, 5, (k, n)).astype(dtype, order=order)
    c = np.zeros((m, n), np.int32 if dtype is np.int8 else dtype)
    grid, strides = (-(-m // 48), -(-n // 48)), [step // b.itemsize for step in b.strides]
    result = launch_cleanly(matmul, grid, a, b, c, m, n, k, *strides, 48, hardware=hardware, **constants)
    product = a.astype(np.int64) @ b.astype(np.int64)
    np.testing.assert_array_equal(c, np.maximum(product, 0) if constants["RELU"] else product)
    return result


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int8])
@pytest.mark.parametrize(("m", "n", "k", "order"), [(96, 48, 64, "C"), (49, 50, 33, "F"), (1, 49, 70, "C")])
def test_a_plain_product_stays_on_the_cube_even_at_its_edges(m, n, k, order, dtype):
    found = counts(multiply(m, n, k, dtype, order, RELU=False))
    assert found["l0c_to_gm"] == -(-m // 48) * -(-n // 48)
    assert "gm_to_ub" not in found


@pytest.mark.parametrize("hardware", ["ascend910b2", "ascend910", "ascend950pr", "textbook"])
def test_an_epilogue_and_wrapped_rows_pass_through_the_vector_core(hardware):
    assert counts(multiply(50, 50, 100, hardware=hardware, RELU=True, WRAP=True))["ub_to_gm"] >= 4


@triton.jit
def attention(q, k, v, out, length, HEAD: tl.constexpr, BLOCK: tl.constexpr):
    first = tl.program_id(0) * BLOCK
    queries = tl.load(tl.make_block_ptr(q, (length, HEAD), (HEAD, 1), (first, 0), (BLOCK, HEAD), (1, 0)))
    keys = tl.make_block_ptr(k, (length, HEAD), (HEAD, 1), (0, 0), (BLOCK, HEAD), (1, 0))
    values = tl.make_block_ptr(v, (length, HEAD), (HEAD, 1), (0, 0), (BLOCK, HEAD), (1, 0))
    peak, weight = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.float32)
    total = tl.zeros([BLOCK, HEAD], tl.float32)
    for _ in range(0, length, BLOCK):
        scores = tl.dot(queries, tl.trans(tl.load(keys))) * HEAD**-0.5
        higher = tl.maximum(peak, tl.max(scores, 1))
        powers, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        total = tl.dot(powers.to(tl.float16), tl.load(values), total * fade[:, None])
        peak, weight = higher, weight * fade + tl.sum(powers, 1)
        keys, values = tl.advance(keys, (BLOCK, 0)), values.advance((BLOCK, 0))
    target = tl.make_block_ptr(out, (length, HEAD), (HEAD, 1), (first, 0), (BLOCK, HEAD), (1, 0))
    tl.store(target, (total / weight[:, None]).to(out.dtype.element_ty))


def test_attention_passes_tiles_both_ways_without_a_race():
    q, k, v, out = (rng.standard_normal((160, 32)).astype(np.float16) for _ in range(4))
    result = launch_cleanly(attention, (5,), q, k, v, out, 160, HEAD=32, BLOCK=32)
    powers = np.exp(q.astype(float) @ k.T / 32**0.5)
    np.testing.assert_allclose(out, powers / powers.sum(1, keepdims=True) @ v, atol=2e-3)
    result.program.launches[0].rules = SyncRules()  # hold the workspace's flags to the general check
    assert check(result.program) == []


@triton.jit
def batched(a, b, c):
    lanes = tl.arange(0, 2 * 16 * 16).reshape(2, 16, 16)
    tl.atomic_add(c + lanes, tl.dot(tl.load(a + lanes), tl.load(b + lanes)))


def test_a_batch_of_products_adds_atomically():
    a, b, c = (rng.integers(-3, 4, (2, 16, 16)).astype(np.float32) for _ in range(3))
    expected = c + 3 * a @ b
    launch_cleanly(batched, (3,), a, b, c)
    np.testing.assert_array_equal(c, expected)
