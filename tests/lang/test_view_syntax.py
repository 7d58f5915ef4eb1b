"""Operands of stream files mean what they mean in NumPy."""

import random

import numpy as np
import pytest

from npusim.dtypes import as_dtype
from npusim.errors import NpusimError
from npusim.frontends.streams.view_syntax import read_view, spell_view
from npusim.isa.views import Tensor

ARRAY = np.zeros((4, 6, 32), np.float16)
TENSORS = {name: Tensor(name, "gm", ARRAY.shape, as_dtype("fp16")).view for name in ("x", "step.x", "输入")}


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("x", ARRAY),
        (" x [ 1 , 2:5 ] ", ARRAY[1, 2:5]),
        ("x[-1, ..., :-2]", ARRAY[-1, ..., :-2]),
        ("x[::2, 1::2]", ARRAY[::2, 1::2]),
        ("x[2][1:].T", ARRAY[2][1:].T),
        ("step.x.reshape(-1)[40:90]", ARRAY.reshape(-1)[40:90]),
        ("输入.reshape((24, 32))[3]", ARRAY.reshape((24, 32))[3]),
        ("x.transpose(2, 0, 1)", ARRAY.transpose(2, 0, 1)),
        ("x.reinterpret(FLOAT32)[1, 2]", ARRAY.view(np.float32)[1, 2]),
        ({"tensor": "x", "offset": 64, "shape": [4, 32], "strides": [192, 1]}, ARRAY[:, 1]),
    ],
)
def test_an_operand_names_the_bytes_that_numpy_would(written, expected):
    view = read_view(written, TENSORS)
    strides = tuple(stride * view.dtype.bits // 8 for stride in view.strides)
    offset = expected.ctypes.data - ARRAY.ctypes.data
    assert (view.offset, view.shape, strides) == (offset, expected.shape, expected.strides)


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("xx[0]", "unknown tensor 'xx'. Did you mean 'x'?"),
        ("x[0", "cannot read '[0'"),
        ("x[2*3]", "a plain whole number, not '2*3'"),
        ("x[print(1)]", "a plain whole number"),
        ("x.__class__", "a tensor has no '.__class__'"),
        ("x[0, :7]", "out of bounds"),
        ({"tensor": "x", "shape": [4], "stride": [1]}, "Did you mean 'strides'?"),
        ({"tensor": "x", "shape": [4], "strides": [1000]}, "out of bounds"),
    ],
)
def test_a_bad_operand_is_refused(written, message):
    with pytest.raises(NpusimError) as raised:
        read_view(written, TENSORS)
    assert message in str(raised.value)


def test_plain_slices_are_spelt_as_slices():
    for text in ("x[1, 2:5]", "x[:, :, 0:16]", "x.T[3]", "x.reshape(-1)[20:90]", "x.reinterpret(int8)[0, 0, 4:60]"):
        assert spell_view(read_view(text, TENSORS), "x") == text


def test_any_view_is_read_back_as_itself():
    rng, tried = random.Random(0), 0
    for _ in range(4000):
        shape = tuple(rng.choice([1, 3, 16, 40, 64]) for _ in range(rng.randint(1, 3)))
        space, layout = rng.choice(["gm", "ub", "l1", "l0c"]), rng.choice(["row", "row", "col", "nz", "zz", "zn"])
        try:
            tensor = Tensor("t", space, shape, as_dtype(rng.choice(["fp16", "fp32", "int4"])), layout)
            view = rng.choice([lambda v: v, lambda v: v.T, lambda v: v.reinterpret("int16")])(tensor.view)
            starts = [rng.choice([0, 1, 2, 16, 32]) % extent for extent in view.shape]
            cuts = [slice(at, rng.randint(at + 1, end)) for at, end in zip(starts, view.shape, strict=True)]
            view = view[tuple(rng.choice([cut, cut, cut.start, slice(None, None, 2)]) for cut in cuts)]
        except NpusimError:
            continue
        tried += 1
        assert read_view(spell_view(view, "t"), {"t": tensor.view}) is view
    assert tried > 1000
