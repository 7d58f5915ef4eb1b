"""Importing this skips a test module without torch and Triton, and selects the interpreter without a GPU."""

import os

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="the mirror needs the gpu extra")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"
pytest.importorskip("triton", reason="the mirror needs the gpu extra")

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="there is no GPU")


def tensor(values, dtype=torch.float32):
    return torch.as_tensor(values).to(dtype).to(DEVICE)


def random(shape, dtype=torch.float32, seed=0):
    rng = np.random.default_rng(seed)
    return tensor(rng.standard_normal(shape) if dtype.is_floating_point else rng.integers(-128, 128, shape), dtype)


def host(values):
    return (values.float() if values.dtype == torch.bfloat16 else values).cpu().numpy()


def same_bits(first, second):
    bits = [values.contiguous().reshape(-1).view(torch.uint8).cpu() for values in (first, second)]
    return first.shape == second.shape and first.dtype == second.dtype and torch.equal(*bits)


def numpy_codes(x, bits):
    """The definition of global quantization: the codes, one to an element, and absmax."""
    x = np.asarray(x, np.float32)
    absmax = np.abs(x).max(initial=np.float32(0))
    if not np.finfo(np.float32).tiny <= absmax < np.inf:
        return np.zeros(x.shape, np.int8), absmax
    return np.rint(np.float32(127 if bits == 8 else 7) * (x * (np.float32(1) / absmax))).astype(np.int8), absmax


def packed(codes):
    codes = np.atleast_1d(codes)
    nibbles = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)]).astype(np.uint8) & 15
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4
