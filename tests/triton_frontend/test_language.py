"""Values, against NumPy and hand calculation."""

import math

import numpy as np
import pytest

import npusim
from tests.triton_frontend.support import counts, launch, launch_cleanly, line_of, tl, triton

rng = np.random.default_rng(0)
extension, libdevice = tl.extra.cann.extension, tl.extra.ascend.libdevice


@triton.jit
def through(x, out, function: tl.constexpr, SHAPE: tl.constexpr, SIZE: tl.constexpr):
    result = function(tl.load(x + tl.arange(0, SIZE).reshape(SHAPE)))
    tl.store(out + tl.arange(0, result.numel).reshape(result.shape), result)


def applied(function, x, like):
    out = np.zeros_like(like, order="C")
    launch_cleanly(through, (1,), x, out, function, x.shape, x.size)
    return out


@triton.jit
def affine(a, b, c, d):
    return a * c, b * c + d


FLOATS = rng.uniform(0.1, 0.9, (3, 5, 6)).astype(np.float32)
INTEGERS = rng.integers(-50, 50, (4, 6)).astype(np.int32)
X, N = FLOATS.astype(float), INTEGERS.astype(np.int64)
CASES = {
    "sum of all": (FLOATS, lambda x: tl.sum(x), X.sum()),
    "sum kept": (FLOATS, lambda x: x.sum(1, keep_dims=True) + x, X.sum(1, keepdims=True) + X),
    "argmin": (FLOATS, lambda x: tl.argmin(x, -1), X.argmin(-1)),
    "max with index": (FLOATS, lambda x: tl.max(x, 0, return_indices=True)[1], X.argmax(0)),
    "cumsum backwards": (FLOATS, lambda x: tl.cumsum(x, 1, reverse=True), X[:, ::-1].cumsum(1)[:, ::-1]),
    "cumprod": (FLOATS, lambda x: tl.cumprod(x, 2), X.cumprod(2)),
    "permute": (FLOATS, lambda x: tl.permute(x, (2, 0, 1)), X.transpose(2, 0, 1)),
    "reshape": (FLOATS, lambda x: x.reshape(9, 10).T * 2, X.reshape(9, 10).T * 2),
    "split and join": (FLOATS, lambda x: tl.join(*tl.split(x.reshape(45, 2))[::-1]), X.reshape(45, 2)[:, ::-1]),
    "interleave": (FLOATS, lambda x: tl.interleave(x, -x), np.stack([X, -X], -1).reshape(3, 5, 12)),
    "slice": (FLOATS, lambda x: extension.extract_slice(x, (1, 1, 1), (2, 2, 3), (1, 2, 2)), X[1:, 1:4:2, 1::2]),
    "element": (FLOATS, lambda x: x - extension.get_element(x, (2, 1, 3)), X - X[2, 1, 3]),
    "erf": (FLOATS, tl.math.erf, np.vectorize(math.erf)(X)),
    "pow": (FLOATS, lambda x: libdevice.pow(x, 3) + libdevice.tanh(x), X**3 + np.tanh(X)),
    "softmax": (FLOATS[0, 0], tl.softmax, np.exp(X[0, 0]) / np.exp(X[0, 0]).sum()),
    "division truncates": (INTEGERS, lambda x: x // 7 * 100 + x % -7, np.trunc(N / 7) * 100 + np.fmod(N, 7)),
    "narrow integers wrap": (INTEGERS, lambda x: x.to(tl.int8) * 9, (N * 9 + 128) % 256 - 128),
    "or saturate": (INTEGERS, lambda x: (x * 9.0).to(tl.int8, overflow_mode="saturate"), np.clip(N * 9, -128, 127)),
    "unsigned shift": (INTEGERS, lambda x: x.to(tl.uint32) >> 28, N % 2**32 >> 28),
    "bitcast": (FLOATS, lambda x: x.to(tl.int32, bitcast=True), FLOATS.view(np.int32)),
    "bf16 rounds": (np.float32([1 + 2**-8, 1 + 3 * 2**-8]), lambda x: x.to(tl.bfloat16), np.array([1, 1 + 2**-6])),
    "bf16 and an integer meet in fp32": (INTEGERS, lambda x: x.to(tl.bfloat16) * (x * 99), N * N * 99),
    "cdiv rounds up": (INTEGERS, lambda x: tl.cdiv(x, 7), -(-N // 7)),
    "sort": (INTEGERS, lambda x: tl.sort(x, descending=True), -np.sort(-N)),
    "gather": (INTEGERS, lambda x: tl.gather(x, tl.abs(x) % 4, 0), np.take_along_axis(N, abs(N) % 4, 0)),
    "histogram": (INTEGERS, lambda x: tl.histogram(x.ravel() & 7, 8), np.bincount(N.ravel() & 7, minlength=8)),
    "xor_sum": (INTEGERS, lambda x: tl.xor_sum(x, 1), np.bitwise_xor.reduce(N, 1)),
    # The first vector of Random123's known answers for Philox 4x32-10.
    "philox": (np.zeros(2, np.int32), lambda x: tl.randint(0, x), np.full(2, 0x6627E8D5)),
}


@pytest.mark.parametrize("name", CASES)
def test_an_operation(name):
    x, function, expected = CASES[name]
    like = np.asarray(expected, np.float32 if np.asarray(expected).dtype.kind == "f" else np.int64)
    np.testing.assert_allclose(applied(function, x, like), expected, rtol=2e-6 * (like.dtype.kind == "f"), atol=1e-7)


def test_a_combining_function_need_not_commute():
    states = np.zeros((3, 5, 6), np.float32)
    for step in range(5):
        states[:, step] = states[:, step - 1] * FLOATS[:, step] + 1 - FLOATS[:, step]
    scanned = applied(lambda x: tl.associative_scan((x, 1 - x), 1, affine)[1], FLOATS, states)
    np.testing.assert_allclose(scanned, states, rtol=1e-6)
    np.testing.assert_allclose(
        applied(lambda x: tl.reduce((x, 1 - x), 1, affine)[1], FLOATS, states[:, 4]), states[:, 4], rtol=1e-6
    )


@triton.jit
def statements(counts, out, bias, flag, MODE: tl.constexpr = "odd"):
    at = tl.program_id(0) + 2 * tl.program_id(2)
    count = tl.load(counts + at)
    if count < 0 or (bias is not None and tl.load(bias) > 0):
        return
    total = 0
    for i in range(min(count, 5)):
        if MODE == "odd" and flag and i % 2:
            total += i.to(tl.int32)
    while count > 10:
        count //= 2
    seven = -7
    lanes = tl.arange(0, 3)
    tl.store(out + 3 * at + lanes, total * 100 + count + seven // 2, mask=lanes > 0 and not lanes == 1)  # noqa: SIM201


def test_python_statements_mean_what_they_do_in_triton():
    out = np.full((4, 3), -1, np.int32)
    launch_cleanly(statements, (2, 1, 2), np.int32([3, -1, 45, 0]), flag=True, bias=None, out=out, num_warps=4)
    assert out.tolist() == [[-1, -1, 100], [-1, -1, -1], [-1, -1, 402], [-1, -1, -3]]


@triton.jit
def moved(x, out, source: tl.constexpr, target: tl.constexpr, mask: tl.constexpr):
    i, j = tl.arange(0, 6)[:, None], tl.arange(0, 20)[None, :]
    tl.store(out + target(i, j), tl.load(x + source(i, j), mask(i, j), -1), mask(j % 7, i + j))


PATTERNS = {
    "rows": lambda i, j: i * 50 + j + 3,
    "columns": lambda i, j: i + j * 7,
    "strided": lambda i, j: i * 70 + j * 3,
    "backwards": lambda i, j: 400 - i * 20 - j,
    "wrapped": lambda i, j: (i + 4) % 6 * 20 + (j + 13) % 20,
    "tiled": lambda i, j: j // 8 * 100 + i * 8 + j % 8,
}
MASKS = [lambda i, j: i + j >= 0, lambda i, j: (i > 0) & (j > 2) & (j < 17), lambda i, j: (i + j) % 3 > 0]


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("name", PATTERNS)
def test_any_pattern_of_addresses(name, mask):
    x, out, pattern = np.arange(420, dtype=np.float16), np.zeros(420, np.float16), PATTERNS[name]
    i, j = np.indices((6, 20))
    expected, stored = out.copy(), mask(j % 7, i + j)
    expected[pattern(i, j)[stored]] = np.where(mask(i, j), x[pattern(i, j) // 2 * 2], -1)[stored]
    launch_cleanly(moved, (1,), x, out, lambda i, j: pattern(i, j) // 2 * 2, pattern, mask)
    np.testing.assert_array_equal(out, expected)
    expected[pattern(i, j)[stored]] = np.where(mask(i, j), x[pattern(i, j)], -1)[stored]
    launch_cleanly(moved, (1,), x, out, pattern, pattern, mask)
    np.testing.assert_array_equal(out, expected)


@triton.jit
def lookup(table, rows, out, WIDTH: tl.constexpr):
    i, j = tl.arange(0, 4), tl.arange(0, WIDTH)
    tl.store(out + i[:, None] * WIDTH + j, tl.load(table + tl.load(rows + i)[:, None] * WIDTH + j))


@pytest.mark.parametrize(("width", "copies"), [(8, 1 + 4), (7, 1)])
def test_indirect_rows_move_together_only_if_they_fill_blocks(width, copies):
    table, rows, out = rng.random((9, width), np.float32), np.int64([0, 1, 2, 3]), np.zeros((4, width), np.float32)
    assert counts(launch_cleanly(lookup, (1,), table, rows, out, width))["gm_to_ub"] == copies
    np.testing.assert_array_equal(out, table[rows])


@triton.jit
def tally(keys, sums, bits, tickets):
    lanes = tl.program_id(0) * 8 + tl.arange(0, 8)
    key = tl.load(keys + lanes)
    tl.store(tickets + lanes, tl.atomic_add(sums + key, 1))
    tl.atomic_or(bits + key, 1 << lanes)


def test_atomics_take_turns_within_a_tile_and_between_programs():
    keys = rng.integers(0, 3, 24).astype(np.int32)
    sums, bits, tickets = (np.zeros(n, np.int32) for n in (3, 3, 24))
    launch_cleanly(tally, (3,), keys, sums, bits, tickets)
    for key in range(3):
        lanes = np.flatnonzero(keys == key)
        assert (sums[key], bits[key]) == (len(lanes), (1 << lanes).sum())
        assert sorted(tickets[lanes]) == list(range(len(lanes)))


@triton.jit
def locked(lock, total):
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total, tl.load(total) + tl.program_id(0))
    tl.atomic_xchg(lock, 0)


def test_a_lock_orders_programs_and_one_that_is_never_free_is_refused():
    total = np.zeros(1, np.int32)
    launch_cleanly(locked, (5,), np.zeros(1, np.int32), total)
    assert total[0] == 10
    with pytest.raises(npusim.ProgramError, match=f"{line_of(locked, 'while')}: this loop never ends"):
        launch(locked, (1,), np.ones(1, np.int32), total)


def test_an_assignment_drops_the_values_that_it_has_no_names_for():
    @triton.jit
    def kernel(out, a, b):
        x, y = a, b, a + b
        tl.store(out, x * 10 + y)

    out = np.zeros(1, np.int32)
    launch_cleanly(kernel, (1,), out, 2, 3)
    assert out[0] == 23
