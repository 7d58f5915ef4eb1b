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


@pytest.mark.parametrize(
    ("name", "types", "expected"),
    [
        ("add_relu", "eee", lambda y, a, b: np.maximum(a + b, 0)),
        ("sub_relu", "fff", lambda y, a, b: np.maximum(a - b, 0)),
        ("mul_add", "eee", lambda y, a, b: y * a + b),
        ("fma", "fee", lambda y, a, b: y + a * b),
        ("fma", "fe", lambda y, a, b: y + a * b),
        ("leaky_relu", "ff", lambda y, a, b: np.maximum(a, a * b)),
        ("dequantize", "ei", lambda y, a, b: a * b),
    ],
)
def test_fused_operations_round_once(name, types, expected):
    """`types` are NumPy's letters for dst and the tensors. The last source is otherwise a scalar."""
    scales = {"e": 3, "f": 3, "i": 70000}
    arrays = [(normal(3, 150) * scales[letter]).astype(letter) for letter in types]
    arrays[0][0, :3] = arrays[-1][1, :3] = (np.nan, np.inf, -0.0) if "i" not in types else 0

    def compute(core, y, start, *sources):
        core.copy(y, start)
        getattr(core, name)(y, *(*sources, 0.125)[:2])

    result = in_ub(compute, ((3, 150), arrays[0].dtype.name), **dict(zip("abc", arrays, strict=False)))
    exact = expected(*[*(each.astype(float) for each in arrays), 0.125][:3])
    np.testing.assert_array_equal(result.tensors["y"], exact.astype(types[0]))


def on_the_cube(lines, arrays, tensors, hardware="textbook"):
    """Run a stream. Each array is loaded into the L1 tensor of its name, and `tensors` are (space, shape, dtype)."""
    tensors = tensors | {f"{name}_gm": ("gm", *tensors[name][1:]) for name in arrays}
    declared = {name: dict(zip(("space", "shape", "dtype", "layout"), t, strict=False)) for name, t in tensors.items()}
    loads = [{"op": "copy", "dst": name, "src": f"{name}_gm"} for name in arrays]
    streams = {"core0" if hardware == "textbook" else "cube0": loads + lines}
    inputs = {f"{name}_gm": x for name, x in arrays.items()}
    result = npu.run({"hardware": hardware, "tensors": declared, "streams": streams, "inputs": inputs})
    assert result.diagnostics == []
    return result.tensors["y"]


def product_tensors(m, k, n, dtype, accumulator, result):
    operands = {"l0a": ("l0a", (m, k), dtype), "l0b": ("l0b", (k, n), dtype), "b": ("l1", (k, n), dtype)}
    return operands | {"l0c": ("l0c", (m, n), accumulator), "y": ("gm", (m, n), result)}


PRODUCT = [{"op": "copy", "dst": "l0b", "src": "b"}, {"op": "mmad", "dst": "l0c", "a": "l0a", "b": "l0b"}]
STORE = {"op": "copy", "dst": "y", "src": "l0c"}


@pytest.mark.parametrize(("pad", "transposed"), [(None, False), (-2.5, True)])
def test_windows_of_an_image_with_its_channels_in_groups(pad, transposed):
    image = normal(2, 5, 6, 16, dtype=np.float16)
    padded = np.pad(image, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=pad or 0)
    windows = np.array([padded[:, r : r + 3, c : c + 3].ravel() for r in range(5) for c in range(6)])
    expected = windows[7:27, 128:176].T if transposed else windows[7:27, 128:176]
    m, k = expected.shape
    unroll = {"op": "im2col", "dst": "l0a", "src": "x", "window": 3, "across": 6, "padding": 1}
    unroll |= {"first_tap": 128, "first_window": 7, "pad": pad, "transposed": transposed}
    tensors = product_tensors(m, k, k, "fp16", "fp32", "fp32") | {"x": ("l1", image.shape, "fp16", "row")}
    assert np.array_equal(on_the_cube([unroll, *PRODUCT, STORE], {"x": image, "b": np.eye(k)}, tensors), expected)


def test_the_chips_own_scale_words():
    columns = [(0.5, 0, -3, True), (2.0, 0, 255, False), (1.0, 2, 7, True), (-0.25, 0, -256, True)]
    words = [
        int(np.float32(scale).view(np.uint32)) | (shift and (16 + shift - 1) << 32) | (offset % 512) << 37 | sign << 46
        for scale, shift, offset, sign in columns
    ]
    a = RNG.integers(-128, 128, (16, 4), np.int8)
    tensors = product_tensors(16, 4, 4, "int8", "int32", "int8") | {"a": ("l1", (16, 4), "int8")}
    tensors |= {"words": ("l1", (4,), "int64"), "fb": ("fb", (4,), "int64")}
    lines = [{"op": "copy", "dst": "l0a", "src": "a"}, {"op": "copy", "dst": "fb", "src": "words"}, *PRODUCT]
    arrays = {"a": a, "b": np.eye(4, dtype=np.int8), "words": np.array(words)}
    y = on_the_cube([*lines, STORE | {"scale": "fb"}], arrays, tensors, "ascend910b2")
    for found, column, (scale, shift, offset, sign) in zip(y.T, a.T.astype(int), columns, strict=True):
        expected = np.clip(np.rint((column >> shift) * scale) + offset, *((-128, 127) if sign else (0, 255)))
        assert np.array_equal(found if sign else found.view(np.uint8), expected)


def test_scales_may_come_before_or_after_their_operand():
    shapes = {"a": (16, 64), "b": (64, 16), "sa": (16, 2), "sb": (2, 16)}
    arrays = {name: RNG.choice([0.5, 1.0, 2.0, 4.0], shape) for name, shape in shapes.items()}
    tensors = product_tensors(16, 64, 16, "fp8_e4m3", "fp32", "fp32") | {"a": ("l1", (16, 64), "fp8_e4m3")}
    tensors |= {"sa": ("l1", (16, 2), "e8m0", "zz"), "sb": ("l1", (2, 16), "e8m0", "nn")}
    lines = [
        {"op": "copy", "dst": "l0a", "src": "a"},
        {"op": "load_scales", "dst": "l0a", "scales": "sa"},
        {"op": "load_scales", "dst": "l0b", "scales": "sb"},
        PRODUCT[0],
        PRODUCT[1] | {"scaled": True},
        STORE,
    ]
    a, b, sa, sb = arrays.values()
    assert np.array_equal(
        on_the_cube(lines, arrays, tensors, "ascend950pr"), (a * sa.repeat(32, 1)) @ (b * sb.repeat(32, 0))
    )


def test_a_tile_in_l0_is_read_through_other_views_of_its_bytes():
    """A is loaded whole, and its L1 tile then refilled. Its top rows are replaced, and C is read in two halves."""

    @npu.kernel(units="cube")
    def product(core, x, other, w, y):
        a1, b1 = core.l1.alloc((32, 16), "fp16"), core.l1.alloc((16, 16), "fp16")
        a, b, c = core.l0a.alloc((32, 16), "fp16"), core.l0b.alloc((16, 16), "fp16"), core.l0c.alloc((32, 16), "fp32")
        for tile, source in ((a1, x), (a, a1), (a1, other), (a[:16], a1[16:]), (b1, w), (b, b1)):
            core.copy(tile, source)
        core.mmad(c, a, b)
        core.copy(y[:16], c[:16])
        core.copy(y[16:], c[16:])

    shapes = {"x": (32, 16), "other": (32, 16), "w": (16, 16)}
    product.tensors(lambda: {**{n: npu.Input(s, "fp16") for n, s in shapes.items()}, "y": npu.Output((32, 16), "fp32")})
    given = {n: np.random.default_rng(len(n)).integers(-4, 5, s).astype(np.float16) for n, s in shapes.items()}
    result = npu.run({"kernel": product, "cores": 1, "inputs": given})
    assert (result.tensors["y"] == np.vstack([given["other"][16:], given["x"][16:]]) @ given["w"]).all()
