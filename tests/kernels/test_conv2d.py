"""Convolution, and the image-to-column load."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import npusim as npu
from tests.support import checked

CHIPS = "ascend910b2", "ascend950pr", "textbook", "ascend910"


def correlate(x, w, stride, padding, dilation):
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *((each, each) for each in padding)])
    reach = [(side - 1) * gap + 1 for side, gap in zip(w.shape[2:], dilation, strict=True)]
    windows = sliding_window_view(padded, reach, (2, 3))[
        :, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]
    ]
    return np.einsum("nchwrs,fcrs->nfhw", windows, w.astype(np.float64), optimize=True)


@pytest.mark.parametrize("seed", range(40))
def test_any_geometry_is_exact_on_small_whole_numbers(seed):
    pick = np.random.default_rng(seed)
    hardware = CHIPS[seed % 4]
    dtype = pick.choice(["fp16", "int8"] + ["fp32"] * (hardware != "ascend910"))
    window, stride, dilation, padding = (pick.integers(low, 4, 2).tolist() for low in (1, 1, 1, 0))
    sides = [(side - 1) * gap + int(pick.integers(1, 14)) for side, gap in zip(window, dilation, strict=True)]
    sides[1] += 600 * (seed % 7 == 0)
    batch, channels, filters = pick.integers(1, [3, 40, 150]).tolist()
    carrier = {"fp16": np.float16, "fp32": np.float32, "int8": np.int8}[dtype]
    x, w = (
        pick.integers(-2, 3, shape).astype(carrier)
        for shape in ([batch, channels, *sides], [filters, channels, *window])
    )
    params = {"stride": stride, "padding": padding, "dilation": dilation}
    extra = {"channels_per_load": 7} if seed % 3 == 0 else {}
    source = {
        "hardware": hardware,
        "kernel": "conv2d",
        "params": params | extra,
        "inputs": {"x": x, "w": w},
        "cores": 3,
    }
    result = npu.run(source)
    assert not result.diagnostics and result.check.passed
    assert np.array_equal(result.tensors["y"], correlate(x, w, **params))


@pytest.mark.parametrize("hardware", CHIPS[:2])
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_more_channels_than_l1_holds(hardware, dtype):
    params = {"shape": [1, 700, 7, 7], "filter_shape": [130, 700, 3, 3], "padding": 1, "dtype": dtype}
    result = npu.run({"hardware": hardware, "kernel": "conv2d", "params": params, "cores": 1})
    assert not result.diagnostics and result.check.passed and result.params["channels_per_load"] < 700


def test_a_tile_that_sees_only_padding_is_zero():
    inputs = {"x": np.float16([[[[3]]]]), "w": np.float16([[[[2]]]])}
    y = npu.run({"kernel": "conv2d", "params": {"padding": 2, "tile": [1, 1, 2]}, "inputs": inputs}).tensors["y"]
    assert y[0, 0].tolist() == np.pad([[6]], 2).tolist()


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"filter_shape": [2, 4, 3, 3]}, "x has 3 channels, but the filters w have 4"),
        ({"dilation": 4}, "a filter covers 9×9, but the padded x is 8×8"),
        ({"stride": 0}, "stride"),
        ({"tile": [2, 2, 2]}, "needs all 6 columns"),
    ],
)
def test_refusals(params, message):
    with pytest.raises(npu.InputError, match=message):
        npu.run({"kernel": "conv2d", "params": {"shape": [1, 3, 8, 8], "filter_shape": [2, 3, 3, 3], **params}})


def unroll(first_tap=0):
    """The 2×2 windows of a 2×3 image that has a column of padding on its left, one to a row of L0A."""

    def body(core, x, eye, y):
        image, a = core.l1.alloc(x.shape, "fp16", layout="row"), core.l0a.alloc((3, 4), "fp16")
        b, c = core.l0b.alloc((4, 4), "fp16"), core.l0c.alloc((3, 4), "fp32")
        core.copy(image, x)
        core.copy(staged := core.l1.alloc((4, 4), "fp16"), eye)
        core.copy(b, staged)
        core.im2col(a, image, window=2, across=3, padding=(0, 1), first_tap=first_tap)
        core.mmad(c, a, b)
        core.copy(y, c)

    tensors = {"x": npu.Input((1, 2, 3), "fp16"), "eye": npu.Input((4, 4), "fp16"), "y": npu.Output((3, 4), "fp32")}
    inputs = {"x": np.float16([[[1, 2, 3], [4, 5, 6]]]), "eye": np.eye(4, dtype=np.float16)}
    return checked.run(body, tensors, units="cube", sync="auto", inputs=inputs, hardware="textbook")


def test_im2col_by_hand():
    result = unroll()
    assert result.tensors["y"].tolist() == [[0, 1, 0, 4], [1, 2, 4, 5], [2, 3, 5, 6]]
    assert result.pipes["core.mte1"].busy == 2 * 512 / 64  # a fractal each for B and for the windows


def test_im2col_past_the_last_tap():
    with pytest.raises(npu.ProgramError, match=r"takes taps 1\.\.4, but a window .* has 4"):
        unroll(first_tap=1)
