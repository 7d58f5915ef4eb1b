"""Huge offsets, bad arguments, and what only a card can show."""

import numpy as np
import pytest

from npusim import gpu
from tests.support.mirror import DEVICE, host, needs_gpu, random, same_bits, torch


@pytest.fixture
def far_apart(tmp_path):
    """Makes 3 × 5 views whose last row starts past element 2³¹, though each stride fits in 32 bits."""

    def make(dtype):
        stride = 2**30 + 16
        if DEVICE == "cuda":
            memory = torch.empty(2 * stride + 5, dtype=dtype, device=DEVICE)
        else:  # a sparse file, so that untouched pages cost nothing
            memory = torch.from_numpy(
                np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=(2 * stride + 5) * dtype.itemsize)
            )
        return memory.view(dtype).as_strided((3, 5), (stride, 1)).copy_(random((3, 5), dtype))

    yield make
    (tmp_path / "sparse").unlink(missing_ok=True)


def test_scenario_19_float_offsets_past_2_to_the_31(far_apart):
    x = far_apart(torch.float16)
    x[-1, -1] = -9
    for view in (x, x.T):
        for quantizer in (gpu.quantize_global, gpu.quantize_global_transpose):
            q, absmax = quantizer(view)
            assert absmax.item() == 9 and q[-1, -1] == -127
            assert same_bits(q, quantizer(view.contiguous())[0])
        assert same_bits(gpu.transpose(view), view.T)


def test_scenario_19_integer_offsets_past_2_to_the_31(far_apart):
    q, absmax = far_apart(torch.int8), random(1).abs()
    for view in (q, q.T):
        assert same_bits(gpu.dequantize_global(view, absmax), gpu.dequantize_global(view.contiguous(), absmax))
        np.testing.assert_array_equal(host(gpu.matmul(view, view.T)), host(view).astype(np.int32) @ host(view).T)


X, Q = random((4, 6)), random((4, 6), torch.int8)
ONE = random(1)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: gpu.quantize_global(np.ones(3)), TypeError, "x must be a torch.Tensor, not ndarray"),
        (lambda: gpu.quantize_global(X.double()), TypeError, "not torch.float64"),
        (lambda: gpu.quantize_global(X.to_sparse()), TypeError, "dense"),
        (lambda: gpu.quantize_global(X, bits=3), ValueError, "bits must be 8 or 4, not 3"),
        (lambda: gpu.quantize_global(X.to("meta")), RuntimeError, "x is on meta"),
        (lambda: gpu.quantize_global_transpose(X[0]), ValueError, r"two axes to transpose, but its shape is \(6,\)"),
        (lambda: gpu.transpose(X[0]), ValueError, "two axes"),
        (lambda: gpu.dequantize_global(Q, X), ValueError, "absmax must hold one value"),
        (lambda: gpu.dequantize_global(Q, ONE, bits=4), TypeError, "q with 4 bits must be torch.uint8"),
        (lambda: gpu.dequantize_global(Q.byte(), ONE, columns=10), ValueError, "6 bytes do not hold 10 codes"),
        (lambda: gpu.matmul(X, X), ValueError, r"they are \[4, 6\] and \[4, 6\]"),
        (lambda: gpu.matmul(X, Q.T), TypeError, "b must be torch.float32, not torch.int8"),
        (lambda: gpu.matmul(X, X.T.to("meta")), ValueError, "b is on meta"),
        (lambda: gpu.matmul(Q, Q.T, scale_a=X[0]), ValueError, r"scale_a must have the shape \[4\] or \[1\]"),
        (lambda: gpu.matmul(Q, Q.T, scale_a=ONE, out_dtype=torch.int32), TypeError, "out_dtype must be"),
    ],
)
def test_bad_arguments_are_named(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_a_parameter_is_read_as_its_values():
    assert same_bits(gpu.quantize_global(torch.nn.Parameter(X))[0], gpu.quantize_global(X)[0])


@needs_gpu
def test_scenario_19_more_than_2_to_the_31_elements():
    x = torch.zeros((2**16 + 1, 2**15), dtype=torch.float16, device="cuda")
    x[-1] = -3
    q, absmax = gpu.quantize_global(x)
    assert absmax.item() == 3 and (q[-1] == -127).all() and not q[0].any()
    assert (gpu.quantize_global_transpose(x)[0][:, -1] == -127).all()


@needs_gpu
def test_once_tuned_nothing_waits_for_the_gpu():
    x = random((1000, 520), torch.float16)

    def work():
        (a, _), (b, absmax) = gpu.quantize_global(x), gpu.quantize_global_transpose(x)
        return gpu.matmul(a, b, scale_a=absmax / 127, scale_b=absmax / 127), gpu.dequantize_global(a, absmax)

    expected = work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # capture fails on any synchronisation
        captured = work()
    graph.replay()
    assert all(map(same_bits, captured, expected))
