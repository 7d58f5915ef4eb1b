"""Each call of the kernel language against NumPy, on shapes that make it lower to several instructions."""

import numpy as np
import pytest

import npusim as npu

RNG = np.random.default_rng(0)


def simulate(body, outputs, units="vector", hardware="ascend910b2", **inputs):
    """Run `body(core, *inputs, *outputs)` on one core. Outputs are given as (shape, dtype)."""

    @npu.kernel(units=units)
    def kernel(core, a=None, b=None, c=None, y=None):
        body(core, *(view for view in (a, b, c, y) if view is not None))

    declared = {name: npu.Input(array.shape, array.dtype.name) for name, array in inputs.items()}
    kernel.tensors(lambda: dict.fromkeys("abc") | declared | {"y": npu.Output(*outputs)})
    result = npu.run({"hardware": hardware, "kernel": kernel, "cores": 1, "inputs": inputs})
    assert result.diagnostics == []
    return result


def in_ub(compute, output, **inputs):
    def body(core, *tensors):
        tiles = [core.ub.alloc(tensor.shape, tensor.dtype) for tensor in tensors]
        for tile, tensor in zip(tiles[:-1], tensors, strict=False):
            core.copy(tile, tensor)
        compute(core, tiles[-1], *tiles[:-1])
        core.copy(tensors[-1], tiles[-1])

    return simulate(body, output, **inputs)


def normal(*shape, dtype=np.float32):
    return RNG.standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("shape", [(1,), (63,), (16321,), (300, 33), (3, 1000), (2, 5, 70)])
def test_tails_and_long_tiles(shape):
    a, b = normal(*shape), normal(shape[-1])
    result = in_ub(lambda core, y, a, b: core.sub(y, a, b), (shape, "fp32"), a=a, b=b)
    assert np.array_equal(result.tensors["y"], a - b)
    assert all(
        each.repeats(result.hardware) <= 255 for each in result.program.launches[0].instructions if each.op == "sub"
    )


@pytest.mark.parametrize("name", ["sum", "max", "min"])
@pytest.mark.parametrize("shape", [(1, 1), (9, 8), (300, 50), (5, 65), (3, 3001)])
def test_reductions(name, shape):
    a = RNG.integers(-99, 99, shape).astype(np.float32)
    result = in_ub(lambda core, y, a: getattr(core, f"reduce_{name}")(y, a, a), (shape[0], "fp32"), a=a)
    assert np.array_equal(result.tensors["y"], getattr(a, name)(axis=1))


def test_an_fp16_sum_overflows_in_its_tree_as_on_the_chip():
    a = np.array([[60000, 60000, -60000, -30000]], np.float16)
    assert np.isnan(in_ub(lambda core, y, a: core.reduce_sum(y, a), (1, "fp16"), a=a).tensors["y"][0])


def test_a_value_for_each_row_goes_through_broadcast():
    def scale(core, y, a, b):
        blocks = core.ub.alloc((20, 8), "fp32")
        core.broadcast(blocks, b)
        core.mul(y, a, blocks)

    a, b = normal(20, 150), normal(20)
    assert np.array_equal(in_ub(scale, (a.shape, "fp32"), a=a, b=b).tensors["y"], a * b[:, None])


def test_compare_and_select():
    def larger(core, y, a, b):
        mask = core.ub.alloc(a.shape, "bit")
        core.compare(mask, a, b, "gt")
        core.select(y, mask, a, -1.0)

    a, b = normal(7, 131), normal(7, 131)
    assert np.array_equal(in_ub(larger, (a.shape, "fp32"), a=a, b=b).tensors["y"], np.where(a > b, a, -1))


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("rint", [0, 2, 2, -2, 127]),
        ("round", [1, 2, 3, -3, 127]),
        ("floor", [0, 1, 2, -3, 127]),
        ("ceil", [1, 2, 3, -2, 127]),
        ("trunc", [0, 1, 2, -2, 127]),
    ],
)
def test_round_modes(mode, expected):
    a = np.array([0.5, 1.5, 2.5, -2.5, 200.7], np.float16)
    assert in_ub(lambda core, y, a: core.cast(y, a, mode), (5, "int8"), a=a).tensors["y"].tolist() == expected


def test_a_cast_that_the_chip_lacks_is_refused_by_name():
    with pytest.raises(npu.ProgramError, match=r"test_instructions\.py.*ascend910b2 has no cast from fp32 to int8"):
        in_ub(lambda core, y, a: core.cast(y, a), (8, "int8"), a=normal(8))


def test_gather_and_iota():
    def reverse(core, y, a):
        indices = core.ub.alloc(100, "int32")
        core.iota(indices, 99, -1)
        core.gather(y, a, indices)

    a = normal(100)
    assert np.array_equal(in_ub(reverse, (100, "fp32"), a=a).tensors["y"], a[::-1])


def test_scalars_keep_their_values_while_registers_are_reused():
    def running(core, y, a):
        values = [core.load(a[i]) for i in range(6)]
        for i in range(6):
            core.store(y[i], core.compute("max", values[i] * 2 - values[5 - i], 0.0) + (values[i] > 0))

    a = normal(6)
    expected = np.maximum(a * 2 - a[::-1], 0) + (a > 0)
    assert np.array_equal(in_ub(running, (6, "fp32"), a=a).tensors["y"], expected)


def test_an_input_may_steer_the_trace():
    def pick(core, a, b, y):
        tile = core.ub.alloc(8, "fp32")
        for row, source in enumerate(core.peek(b).tolist()):
            core.copy(tile, a[source])
            core.copy(y[row], tile)

    a, b = normal(5, 8), np.array([4, 0, 4], np.int32)
    assert np.array_equal(simulate(pick, ((3, 8), "fp32"), a=a, b=b).tensors["y"], a[b])


def test_fixpipe_applies_relu_then_a_scale_of_ten_fraction_bits():
    def product(core, a, b, y):
        operands = []
        for source, buffer in ((a, core.l0a), (b, core.l0b)):
            staged, operand = core.l1.alloc(source.shape, "int8"), buffer.alloc(source.shape, "int8")
            core.copy(staged, source)
            core.copy(operand, staged)
            operands.append(operand)
        total = core.l0c.alloc(y.shape, "int32")
        core.mmad(total, *operands)
        core.copy(y, total, relu=True, scale=0.1, offset=-100)

    a, b = (RNG.integers(-20, 20, shape).astype(np.int8) for shape in ((17, 40), (40, 33)))
    result = simulate(product, ((17, 33), "int8"), "cube", a=a, b=b)
    scale = 1638 / 16384  # 0.1 is 1638.4 / 2¹⁴, and the rest is dropped
    expected = np.minimum(np.rint(np.maximum(a.astype(int) @ b, 0) * scale), 255) - 100
    assert np.array_equal(result.tensors["y"], np.minimum(expected, 127))


def test_elements_that_lie_apart_are_loaded_into_a_column():
    def column(core, a, y):
        blocks = core.ub.alloc((5, 8), "fp32")
        core.copy(blocks[:, 0], a[:, 3], pad=0)
        core.copy(y, blocks[:, 0])

    a = normal(5, 7)
    assert np.array_equal(simulate(column, (5, "fp32"), a=a).tensors["y"], a[:, 3])


def test_rounding_within_fp32_keeps_the_sign_of_zero():
    a = np.float32([-0.25, 0.25, -1.5, 3e9, -np.inf])
    y = in_ub(lambda core, y, a: core.cast(y, a), (5, "fp32"), a=a).tensors["y"]
    assert y.tobytes() == np.float32([-0.0, 0.0, -2, 3e9, -np.inf]).tobytes()


def test_lines_that_differ_only_in_an_equal_number_keep_their_own():
    def reciprocals(core, y, a):
        core.fill(y, 0.0)
        core.fill(y, -0.0)
        core.div(y, a, y)

    assert in_ub(reciprocals, (1, "fp32"), a=np.float32([1])).tensors["y"][0] == -np.inf


def test_a_number_may_stand_on_the_left_of_a_register():
    def reflected(core, y, a):
        five = core.load(a[0])
        for place, value in enumerate((17 // five, 17 % five, 6 & five, 2 | five)):
            core.store(y[place], value)

    assert in_ub(reflected, (4, "int32"), a=np.int32([5])).tensors["y"].tolist() == [3, 2, 4, 7]


def test_tasks_and_flag_ids_may_come_from_numpy():
    def pick(core, a, b, y):
        row = core.ub.alloc(8, "fp32")
        for which in core.my_tasks(core.peek(b)):
            core.signal(which, scope="all")
            core.wait(which, scope="all")
            core.copy(row, a[which])
            core.copy(y, row)

    a = normal(4, 8)
    assert np.array_equal(simulate(pick, (8, "fp32"), a=a, b=np.int32([2])).tensors["y"], a[2])


@pytest.mark.parametrize("pad", [None, 0])
@pytest.mark.parametrize("size", [4, 10, 44, 4000])
def test_a_row_of_six_bit_codes_may_end_off_a_block(size, pad):
    @npu.kernel
    def through_ub(core, x, y):
        t = core.ub.alloc(x.shape, x.dtype)
        core.copy(t, x, pad=pad)
        core.copy(y, t)

    through_ub.tensors(lambda: {"x": npu.Input((3, size), "fp6_e3m2"), "y": npu.Output((3, size), "fp6_e3m2")})
    result = npu.run({"hardware": "textbook", "kernel": through_ub, "cores": 1})
    assert result.diagnostics == []
    assert np.array_equal(result.tensors["y"], result.tensors["x"])
