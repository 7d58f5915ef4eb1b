import random

import numpy as np
import pytest

from npusim import ProgramError
from npusim.dtypes import as_dtype
from npusim.isa.cells import Cells
from npusim.isa.views import Tensor
from npusim.values.machine import ArrayForm

R, C = 48, 64
OFFSETS = {  # of element (i, j), with c elements in 32 bytes, from the vendor's definitions
    "row": lambda i, j, c: i * C + j,
    "col": lambda i, j, c: j * R + i,
    "nz": lambda i, j, c: j // c * R * c + i * c + j % c,
    "zz": lambda i, j, c: i // 16 * 16 * C + j // c * 16 * c + i % 16 * c + j % c,
    "zn": lambda i, j, c: i // c * C * c + j * c + i % c,
}


def stored(view, values):
    data, window = np.zeros(view.tensor.nbytes, np.uint8), ArrayForm(view)
    window.write(window.over(data, view.offset), values)
    return data


def loaded(view, data):
    window = ArrayForm(view)
    return window.read(window.over(data, view.offset))


@pytest.mark.parametrize("layout", OFFSETS)
@pytest.mark.parametrize("dtype", ["int16", "int32"])
def test_layouts_hold_the_real_bytes(layout, dtype):
    tensor, values = Tensor("t", "l1", (R, C), as_dtype(dtype), layout), np.arange(R * C, dtype=dtype).reshape(R, C)
    data = stored(tensor.view, values)
    assert (data.view(dtype)[OFFSETS[layout](*np.indices((R, C)), 32 // values.itemsize)] == values).all()
    assert (loaded(tensor.view[16:41, 32:59], data) == values[16:41, 32:59]).all()
    assert (loaded(tensor.view.T, data) == values.T).all()


def test_l0c_fractals_are_16_by_16():
    values = np.arange(R * C, dtype=np.int32).reshape(R, C)
    data = stored(Tensor("t", "l0c", (R, C), as_dtype("int32"), "nz").view, values)
    assert (data.view(np.int32)[OFFSETS["nz"](*np.indices((R, C)), 16)] == values).all()


def test_four_bit_rows_are_packed_low_nibble_first_and_padded():
    view = Tensor("t", "gm", (2, 3), as_dtype("int4")).view
    assert stored(view, np.array([[1, 2, 3], [4, 5, 6]], np.uint8)).tolist() == [0x21, 0x03, 0x54, 0x06]


def random_index(draw, shape):
    def item(extent):
        start = draw.randrange(extent)
        return draw.choice(
            [start, start - extent, slice(start, draw.randint(start + 1, extent), draw.choice([1, 1, 2]))]
        )

    return (*map(item, shape[:-1]), slice(draw.randrange(shape[-1]), None))


@pytest.mark.parametrize("seed", range(20))
def test_indices_mean_what_they_do_in_numpy(seed):
    draw, values = random.Random(seed), np.arange(6 * 8 * 12, dtype=np.int32).reshape(6, 8, 12)
    view, data = Tensor("t", "gm", values.shape, as_dtype("int32")).view, values.reshape(-1).view(np.uint8)
    index = random_index(draw, values.shape)
    assert np.array_equal(loaded(view[index], data), values[index])
    assert np.array_equal(loaded(view[1:5, :, :8].reshape(2, -1, 2, 4), data), values[1:5, :, :8].reshape(2, -1, 2, 4))


@pytest.mark.parametrize("index", [slice(0, 9), 8, -9, slice(9, None), (0, 0, 0)])
def test_a_slice_past_the_end_is_refused_not_clipped(index):
    with pytest.raises(ProgramError) as refusal:
        Tensor("t", "gm", (8, 8), as_dtype("fp16")).view[index]
    assert refusal.value.diagnostics[0].kind == "bounds"


@pytest.mark.parametrize("space", ["gm", "ub"])
@pytest.mark.parametrize("seed", range(30))
def test_views_share_a_cell_exactly_when_they_share_a_byte(space, seed):
    draw, whole = random.Random(seed), Tensor("t", space, (12, 32), as_dtype("uint8")).view

    def any_view():
        start, top = draw.randrange(200), draw.randrange(11)
        kinds = [
            whole[top : draw.randint(top + 1, 12), start % 20 : 21 + start % 11],
            whole.reshape(-1)[start : start + 90],
        ]
        kinds += [whole.tensor.window(start, (3, 20), (32, 1)), whole[random_index(draw, whole.shape)]]
        return draw.choice(kinds[: 3 + seed % 2])

    views = [any_view() for _ in range(8)]
    cells, covered = Cells(views), {view: stored(view, 1).astype(bool) for view in views}
    for one in views:
        for other in views:
            shared = set(cells.of[one]) & set(cells.of[other])
            assert sum(cells.sizes[cell] for cell in shared) == (covered[one] & covered[other]).sum()


def test_shapes_and_orders_are_taken_as_numpy_takes_them():
    view = Tensor("t", "gm", (2, 3), as_dtype("fp32")).view
    assert view.transpose((1, 0)) is view.transpose(1, 0) is view.as_strided([3, 2], [1, 3])
    assert view.broadcast_to([4, 2, 3]).strides == (0, 3, 1)
