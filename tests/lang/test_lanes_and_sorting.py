"""Masks, reductions, gathers and sorting against plain NumPy, on seeded values with ties and NaN."""

from math import ceil

import numpy as np
import pytest

import npusim as npu
from npusim.analysis.delays import critical_path, stalls
from npusim.errors import NpusimError
from npusim.files.documents import parse_value
from npusim.frontends.streams.dump import dump_program
from npusim.hardware import load_hardware
from npusim.isa.shuffle import PATTERNS

A2, A950 = "ascend910b2", "ascend950pr"
FLOATS = pytest.mark.parametrize("dtype", [np.float16, np.float32])


@pytest.fixture
def rng():
    return np.random.default_rng(21)


def awkward(rng, shape, dtype=np.float32, rare=0.02):
    """Small whole numbers, which tie and add exactly, with a few NaN, infinities and negative zeros."""
    special = rng.choice([np.nan, np.inf, -np.inf, -0.0], shape)
    return np.where(rng.random(shape) < rare, special, rng.integers(-6, 7, shape)).astype(dtype)


def launch(compute, arrays, hardware=A2, **keys):
    """Run `compute(core, *tiles)` on copies of the arrays in UB, and store every tile again."""
    names = "abcde"[: len(arrays)]

    @npu.kernel
    def kernel(core, a, b=None, c=None, d=None, e=None):
        in_gm = (a, b, c, d, e)[: len(arrays)]
        tiles = [core.ub.alloc(each.shape, each.dtype, name=f"t{n}") for n, each in enumerate(in_gm)]
        for tile, each in zip(tiles, in_gm, strict=True):
            core.copy(tile, each)
        compute(core, *tiles)
        for tile, each in zip(tiles, in_gm, strict=True):
            core.copy(each, tile)

    declared = {n: npu.Output(x.shape, x.dtype.name, initial=x) for n, x in zip(names, arrays, strict=True)}
    kernel.tensors(lambda: dict.fromkeys("bcde") | declared)
    return npu.run({"hardware": hardware, "kernel": kernel, "cores": 1, **keys})


def outputs(compute, *arrays, hardware=A2):
    """The arrays afterwards. The run must be clean, and its dump must take as long and give the same bytes."""
    result = launch(compute, arrays, hardware)
    assert result.diagnostics == []
    streams = parse_value("\n".join(dump_program(result.program, {}, chained=False)))
    again = npu.run({"hardware": hardware, **streams, "inputs": dict(zip("abcde", arrays, strict=False))})
    found = [result.tensors[name] for name in "abcde"[: len(arrays)]]
    assert (again.cycles, again.diagnostics) == (result.cycles, [])
    assert [again.tensors[name].tobytes() for name in "abcde"[: len(arrays)]] == [each.tobytes() for each in found]
    return found


def same(found, expected):
    np.testing.assert_array_equal(found, expected)


def lane_masks(rng, lanes):
    """Each mask as it is passed, and as an array."""
    count, bits = int(rng.integers(1, lanes)), rng.random(lanes) < 0.4
    bits[8:32] = False
    alternate = np.arange(lanes) % 2 == 1
    return [(count, np.arange(lanes) < count), (bits, bits), ([0, 1] * (lanes // 2), alternate)]


@FLOATS
@pytest.mark.parametrize("shape", [(333,), (3, 40), (2, 200)])
def test_masked_lanes_keep_their_bytes(rng, dtype, shape):
    lanes = 256 // np.dtype(dtype).itemsize
    for mask, on in lane_masks(rng, lanes):
        y, z = (rng.integers(0, 256, (*shape, 256 // lanes), np.uint8).view(dtype)[..., 0] for _ in range(2))
        a, on = awkward(rng, shape, dtype), on[np.arange(shape[-1]) % lanes]

        def compute(core, y, z, a, mask=mask):
            core.sub(y, a, 1, lanes=mask)
            core.copy(z, a, lanes=mask)

        new_y, new_z, _ = outputs(compute, y, z, a)
        same(new_y[..., on], a[..., on] - 1)
        assert new_y[..., ~on].tobytes() == y[..., ~on].tobytes()
        assert new_z.tobytes() == np.where(on, a, z).tobytes()


def test_lanes_count_through_strided_blocks(rng):
    for mask, on in lane_masks(rng, 64):
        y, a = np.zeros((3, 8, 8), np.float32), awkward(rng, (3, 16, 8))
        sums, where = np.zeros(3, np.float32), np.zeros(3, np.int32)

        def compute(core, y, a, sums, where, mask=mask):
            core.abs(y, a[:, ::2], lanes=mask)
            core.reduce_sum(sums, a[:, ::2], lanes=mask)
            core.argmin(where, a[:, ::2], lanes=mask)

        y, _, sums, where = outputs(compute, y, a, sums, where)
        rows = a[:, ::2].reshape(3, 64)
        same(y.reshape(3, 64), np.where(on, abs(rows), 0))
        same(where, np.flatnonzero(on)[rows[:, on].argmin(1)])
        with np.errstate(invalid="ignore"):
            same(sums, rows[:, on].sum(1))


@pytest.mark.parametrize(("read", "faults"), [([1, 0] * 32, []), ([1, 0] * 31 + [1, 1], ["uninitialised"])])
def test_masked_lanes_are_neither_read_nor_written(read, faults):
    def compute(core, y):
        half = core.ub.alloc(64, "fp32")
        core.fill(half, 2, lanes=[1, 0] * 32)
        core.reduce_max(y[:1], half, lanes=read)

    assert [each.kind for each in launch(compute, [np.zeros(8, np.float32)]).diagnostics] == faults


@FLOATS
@pytest.mark.parametrize("name", ["block_sum", "block_max", "block_min", "pair_sum"])
@pytest.mark.parametrize("hardware", [A2, A950])
def test_blocks_and_pairs(rng, dtype, name, hardware):
    lanes = 256 // np.dtype(dtype).itemsize
    width, function = 2 if name == "pair_sum" else lanes // 8, name[-3:]
    identity = {"sum": 0, "max": -np.inf, "min": np.inf}[function]
    cases = [(None, np.ones(lanes, bool)), *lane_masks(rng, lanes)[:2]]
    for (mask, on), shape in zip(cases, [(2, 301), (301,), (3, lanes)], strict=True):
        x, on = awkward(rng, shape, dtype), on[np.arange(shape[-1]) % lanes]
        starts = range(0, shape[-1], width)
        y = np.full((*shape[:-1], len(starts)), 77, dtype)
        found, _ = outputs(lambda core, y, x, m=mask: getattr(core, name)(y, x, lanes=m), y, x, hardware=hardware)
        for number, start in enumerate(starts):
            group = x[..., start : start + width][..., on[start : start + width]]
            if group.size or hardware == A950:
                with np.errstate(invalid="ignore"):
                    y[..., number] = getattr(np, function)(group, axis=-1, initial=identity)
        same(found, y)


@FLOATS
@pytest.mark.parametrize("shape", [(5,), (300, 33), (7, 129), (2, 1000), (1, 17000)])
@pytest.mark.parametrize("name", ["max", "min"])
def test_the_first_extreme_and_its_index(rng, dtype, shape, name):
    x = awkward(rng, shape, dtype, rare=1 / shape[-1])
    x[..., shape[-1] * 2 // 3 :] *= 2
    rows = x.reshape(-1, shape[-1])

    def compute(core, where, values, x):
        getattr(core, f"arg{name}")(where, x, core.ub.alloc(1024, "fp32"), values=values)

    where, values, _ = outputs(compute, np.zeros(len(rows), np.int32), np.zeros(len(rows), dtype), x)
    same(where, getattr(rows, f"arg{name}")(1))
    same(values, getattr(rows, name)(1))


def test_an_index_beside_its_value_skips_masked_ties():
    def compute(core, pairs, x):
        core.argmax(pairs.reinterpret("uint16")[1::2], x, values=pairs[::2], lanes=[0, 0, 1, 1])

    pairs, _ = outputs(compute, np.zeros(4, np.float16), np.array([[-np.inf] * 4, [9, 9, 1, 2]], np.float16))
    assert (pairs[::2].tolist(), pairs.view(np.uint16)[1::2].tolist()) == ([-np.inf, 2], [2, 3])


def descending(scores):
    """Positions from NaN down, the earlier of equals first."""
    return sorted(range(len(scores)), key=lambda i: (0, 0) if np.isnan(scores[i]) else (1, -scores[i]))


def as_records(scores, indices):
    records = np.zeros(len(scores), {"names": ["s", "i"], "formats": [scores.dtype, "u4"], "offsets": [0, 4]})
    records["s"], records["i"] = scores, indices
    return records.view(scores.dtype)


@FLOATS
def test_sorting_and_merging_give_a_stable_order(rng, dtype):
    x, step = awkward(rng, 512, dtype, rare=0.1), 8 // np.dtype(dtype).itemsize

    def compute(core, groups, whole, indices, x):
        core.iota(indices)
        core.sort(groups, x, indices)
        quarters = core.ub.alloc((4, 128 * step), x.dtype)
        core.merge(quarters, *groups.reshape(4, 4, -1).transpose(1, 0, 2))
        core.merge(whole, *quarters)
        core.gather_mask(indices, whole.reinterpret("int32"), (0, 1))

    empty = np.ones(512 * step, dtype)
    groups, whole, indices, _ = outputs(compute, empty, empty, np.zeros(512, np.int32), x)
    order = [start + i for start in range(0, 512, 32) for i in descending(x[start : start + 32])]
    assert groups.tobytes() == as_records(x[order], order).tobytes()
    assert whole.tobytes() == as_records(x[descending(x)], descending(x)).tobytes()
    same(indices, descending(x))


@pytest.mark.parametrize("lengths", [(5, 1), (4, 0, 3), (9, 30, 2), (17, 4, 40, 11)])
@pytest.mark.parametrize(("until_empty", "is_sorted"), [(False, True), (True, True), (False, False)])
def test_a_merge_takes_the_best_head_each_time(rng, lengths, until_empty, is_sorted):
    lists = [awkward(rng, length, rare=0.1) for length in lengths]
    lists = [each[descending(each)] if is_sorted else each for each in lists]
    scores, starts = np.concatenate(lists), np.cumsum([0, *lengths]).tolist()
    heads, order = starts[:-1], []
    while left := [n for n in range(len(lists)) if heads[n] < starts[n + 1]]:
        if until_empty and len(left) < np.count_nonzero(lengths):
            break
        best = left[descending([scores[heads[n]] for n in left])[0]]
        order.append(heads[best])
        heads[best] += 1

    def compute(core, y, x, taken):
        core.merge(y, *(x[2 * starts[n] : 2 * starts[n + 1]] for n in range(len(lists))), until_empty=until_empty)
        for n in range(len(lists) * until_empty):
            core.store(taken[n], core.vector_count(n))

    before = np.ones(2 * len(scores), np.float32)
    y, _, taken = outputs(compute, before, as_records(scores, range(len(scores))), np.zeros(len(lists), np.int32))
    assert y.tobytes() == as_records(scores[order], order).tobytes() + before[2 * len(order) :].tobytes()
    same(taken, np.subtract(heads, starts[:-1]) * until_empty)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_fixed_patterns_start_again_in_each_row(rng, pattern):
    x = awkward(rng, (3, 131), np.float16)
    chosen = x[:, np.resize(pattern, 131) == 1]

    def compute(core, packed, rows, x):
        core.gather_mask(packed, x, pattern)
        core.gather_mask(rows, x, pattern)

    packed, rows, _ = outputs(compute, np.ones(400, np.float16), np.ones_like(chosen), x)
    same(packed, [*chosen.flat, *[1] * (400 - chosen.size)])
    same(rows, chosen)


@pytest.mark.parametrize("shape", [(203,), (3, 70)])
def test_logic_on_masks_chooses_what_is_packed_and_counted(rng, shape):
    def compute(core, y, count, x):
        low, high, odd = (core.ub.alloc(shape, "bit") for _ in range(3))
        core.compare(low, x, -3, "gt")
        core.compare(high, x, 2, "lt")
        core.compare(odd, x, 5, "le")
        core.bit_and(low, low, high)
        core.bit_not(odd, odd)
        core.bit_or(low, low, odd)
        core.gather_mask(y, x, low)
        core.store(count[0], core.vector_count())

    x = awkward(rng, shape, rare=0.1)
    y, count, _ = outputs(compute, np.full(x.size, 77, np.float32), np.zeros(1, np.int32), x)
    chosen = x[(x > -3) & (x < 2) | ~(x <= 5)]
    same(count, [len(chosen)])
    same(y, [*chosen, *[77] * (x.size - len(chosen))])


@pytest.mark.parametrize("in_bytes", [False, True])
@FLOATS
def test_scatter_and_gather_undo_each_other(rng, dtype, in_bytes):
    x, where = awkward(rng, (3, 70), dtype), rng.permutation(300)[:210].reshape(3, 70).astype(np.uint32)

    def compute(core, y, back, x, where):
        core.scatter(y, x, where, in_bytes=in_bytes)
        core.gather(back, y, where, in_bytes=in_bytes)

    y = np.full(300, 77, dtype)
    found, back, *_ = outputs(compute, y, np.ones_like(x), x, where * (x.itemsize if in_bytes else 1), hardware=A950)
    y[where] = x
    same(found, y)
    same(back, x)


@pytest.mark.parametrize("in_bytes", [False, True])
def test_whole_blocks_are_gathered(rng, in_bytes):
    x, where = awkward(rng, (9, 16), np.float16), rng.integers(0, 9, 2100, np.uint32)

    def compute(core, y, spaced, x, where):
        core.gather_blocks(y, x, where, in_bytes=in_bytes)
        core.gather_blocks(spaced[:, ::2], x, where[:16], in_bytes=in_bytes)

    y, spaced = np.ones(2100 * 16, np.float16), np.ones((2, 16, 16), np.float16)
    y, spaced, *_ = outputs(compute, y, spaced, x, where * (32 if in_bytes else 1))
    same(y, x[where].ravel())
    same(spaced.reshape(16, 2, 16), np.stack([x[where[:16]], np.ones((16, 16))], axis=1))


def test_a_product_of_operands_that_were_filled_in_place():
    shapes = {"l1": [32, 16], "l0a": [16, 32], "l0b": [32, 16]}
    tensors = {space: {"space": space, "shape": shape, "dtype": "fp16"} for space, shape in shapes.items()}
    tensors |= {space: {"space": space, "shape": [16, 16], "dtype": "fp32"} for space in ("l0c", "gm")}
    lines = [
        {"op": "fill", "dst": "l1", "value": 3},
        {"op": "fill", "dst": "l1[20:]", "value": 0},
        {"op": "fill", "dst": "l0a", "value": 0.5},
        {"op": "copy", "dst": "l0b", "src": "l1"},
        {"op": "mmad", "dst": "l0c", "a": "l0a", "b": "l0b"},
        {"op": "copy", "dst": "gm", "src": "l0c"},
    ]
    result = npu.run({"hardware": "textbook", "tensors": tensors, "streams": {"core0": lines}})
    same(result.tensors["gm"], np.full((16, 16), 20 * 3 * 0.5))
    assert (result.cycles, result.diagnostics) == ((1024 + 384 + 1024) // 64 + 2 + 1024 // 64, [])
    with pytest.raises(NpusimError, match="no fill of L0A"):
        npu.run({"hardware": A950, "tensors": tensors, "streams": {"cube0": lines}})


def test_registers_shift_and_flip_as_integers_do(rng):
    def compute(core, y, x):
        a, b = core.load(x[0]), core.load(x[1])
        for place, value in zip(y, [a << b, a >> b, 3 << b, -99 >> b, a ^ b, ~a], strict=True):
            core.store(place, value)

    for a, b in zip(rng.integers(-(2**31), 2**31, 3).tolist(), (0, 5, 31), strict=True):
        y, _ = outputs(compute, np.zeros(6, np.int64), np.array([a, b], np.int32))
        same(y, [a << b, a >> b, 3 << b, -99 >> b, a ^ b, ~a])


@pytest.mark.parametrize("name", ["block_sum", "pair_sum", "sort", "gather_mask"])
def test_default_tolerances_follow_the_values(rng, name):
    x, width = rng.standard_normal(256).astype(np.float16), {"block_sum": 16, "pair_sum": 2}.get(name, 1)
    exact = np.exp(x.astype(float)) / 3
    exact = -np.sort(-exact.reshape(8, 32)).ravel() if name == "sort" else exact.reshape(-1, width).sum(1)

    def compute(core, y, x):
        made, records, labels = core.ub.alloc(256, "fp16"), core.ub.alloc(1024, "fp16"), core.ub.alloc(256, "int32")
        core.exp(made, x, lanes=[1] * 128)
        core.div(made, made, 3)
        if name == "sort":
            core.iota(labels)
            core.sort(records, made, labels)
            core.gather_mask(y, records, (1, 0, 0, 0))
        else:
            getattr(core, name)(y, made, *[(1,)] * (name == "gather_mask"))

    arrays = [np.zeros(256 // width, np.float16), x]
    assert launch(compute, arrays, expect={"a": exact, "b": x}).check.passed
    assert launch(compute, arrays, expect={"a": exact * 1.03, "b": x}).check.passed is False


@pytest.mark.parametrize(
    ("message", "compute"),
    [
        ("has 64 lanes, but its mask is for 65", lambda core, x, y, i: core.add(x, x, 1, lanes=65)),
        ("a 0 or a 1 for each lane", lambda core, x, y, i: core.add(x, x, 1, lanes=[0, 2, 4])),
        ("rows of at most 64", lambda core, x, y, i: core.reduce_sum(y[:1], x, lanes=3)),
        ("at least 128 bytes", lambda core, x, y, i: core.argmax(i[:1], x)),
        ("integers of 16 or 32 bits", lambda core, x, y, i: core.argmax(y[:1], x[:64])),
        ("Pad its rows", lambda core, x, y, i: core.sort(y[:80], x[:40], i[:40])),
        ("whole records", lambda core, x, y, i: core.merge(y, x[:3], x[8:16])),
        ("has the patterns", lambda core, x, y, i: core.gather_mask(y, x, (1, 1, 0))),
        ("no vector count 0", lambda core, x, y, i: core.vector_count()),
        ("different values to element 2", lambda core, x, y, i: core.scatter(y, x, i)),
        ("not a multiple of 4", lambda core, x, y, i: core.gather(y, x, i, in_bytes=True)),
        ("out of bounds", lambda core, x, y, i: core.scatter(y[:2], x, i)),
        ("needs one type", lambda core, x, y, i: core.add(y, x, i.reinterpret("bit")[:128])),
        ("unknown kind of scalar work", lambda core, x, y, i: core.scalar_work("loops")),
    ],
)
def test_misuse_is_refused_at_its_line(message, compute):
    x = np.arange(128, dtype=np.float32)
    with pytest.raises(NpusimError, match=message) as refusal:
        launch(compute, [x, x, np.full(128, 2, np.int32)], A950)
    assert f".py:{compute.__code__.co_firstlineno}" in str(refusal.value)


@pytest.mark.parametrize(
    "compute",
    [
        lambda core, x, y, i: core.sort(x, x[:64], i[:64]),
        lambda core, x, y, i: core.merge(x, x[:64], y[:64]),
        lambda core, x, y, i: core.scatter(x, x, i),
        lambda core, x, y, i: core.gather_blocks(x, x, i[:16]),
        lambda core, x, y, i: core.gather_mask(x[64:], x, (1, 0)),
        lambda core, x, y, i: core.pair_sum(x[64:], x),
        lambda core, x, y, i: core.argmax(i[:2], x.reshape(2, 64), values=i.reinterpret("fp32")[:2]),
        lambda core, x, y, i: core.abs(x[8:], x[:120], lanes=[1, 0] * 32),
        lambda core, x, y, i: core.fma(x, *[x.reinterpret("fp16")[:128]] * 2),
    ],
)
def test_a_result_that_would_overtake_its_source_is_refused(compute):
    with pytest.raises(NpusimError, match="overwrites its own source"):
        launch(compute, [np.zeros(128, np.float32)] * 2 + [np.arange(128, dtype=np.int32) % 16], A950)


def test_packing_may_work_in_place(rng):
    def compute(core, x, y):
        core.gather_mask(x, x, (0, 1))
        core.pair_sum(y[:256], y)

    before = awkward(rng, 512, rare=0)
    x, y = outputs(compute, before, before)
    same([x[:256], y[:256]], [before[1::2], before[::2] + before[1::2]])


def test_only_the_950_scatters():
    with pytest.raises(NpusimError, match=r"no vector scatter.*ascend950pr"):
        launch(lambda core, y, x: core.scatter(y, x, x), [np.zeros(8, np.int32)] * 2)


def cycles(*lines, **changes):
    return timed(*lines, **changes).cycles


def timed(*lines, **changes):
    """On the 910B2's vector unit, with no start-up, latency or issue time."""
    ops = load_hardware(A2).vector.model_dump(exclude={"startup", "latency", "casts"})
    ops["ops"] = {name: {"cycles": entry["cycles"]} for name, entry in ops["ops"].items()}
    ops["banks"] |= changes.pop("banks", {})
    shapes = {"x": ([4096], "fp32", 0), "y": ([8192], "fp32", 65536), "i": ([4096], "int32", 131072)}
    tensors = {name: {"space": "ub", "shape": s, "dtype": t, "addr": at} for name, (s, t, at) in shapes.items()}
    hardware = {"base": "textbook", "vector": ops, **changes}
    run = {"hardware": hardware, "tensors": tensors, "streams": {"core0": list(lines)}}
    return npu.run(run, timing_only=True)


def test_rates_are_the_manuals_elements_a_cycle():
    assert cycles({"op": "sort", "dst": "y", "src": "x", "indices": "i"}) == 4096 / 2
    assert cycles({"op": "merge", "dst": "y", "a": "x[:128]", "b": "x[128:]"}) == 2048 / 2
    assert cycles({"op": "gather_mask", "dst": "y", "src": "x", "mask": [1, 0]}) == 4096 / 32
    assert cycles({"op": "pair_sum", "dst": "y[:2048]", "src": "x"}) == 4096 / 64
    assert cycles({"op": "abs", "dst": "y[:4096]", "src": "x", "lanes": 1}) == 4096 / 64


@pytest.mark.parametrize("shuffles", [False, True])
def test_blocks_in_one_bank_group_slow_a_shuffle_only_if_the_chip_says_so(shuffles):
    crowded = {"shape": [4, 8, 8], "strides": [8, 128, 1]}
    lines = [
        ({"op": "block_sum", "dst": "y[:32]", "src": {"tensor": "x", **crowded}}, 1),
        ({"op": "argmax", "dst": "i[:4]", "src": {"tensor": "x", **crowded}}, 7),
        ({"op": "broadcast", "dst": "y.reshape(64, 128)[:32, :8]", "src": "x[:32]"}, 1),
    ]
    for line, rate in lines:
        assert cycles(line, banks={"shuffles": shuffles}) == ceil(4 * (8 if shuffles else rate))


def test_the_scalar_unit_waits_for_a_count():
    pack, work = {"op": "gather_mask", "dst": "y", "src": "x", "mask": [1]}, {"op": "scalar_work", "kind": "loop"}
    scalar = {"work": {"loop": 100}}
    assert cycles(pack, work, scalar=scalar) == 128
    result = timed(pack, {"op": "vector_count"}, work, scalar=scalar)
    assert result.cycles == 128 + 100
    assert {part.op: part.cycles for part in critical_path(result.timing)} == {"gather_mask": 128, "scalar_work": 100}
    assert [(stall.pipe, stall.cycles) for stall in stalls(result.timing)] == [("core.s", 128)]


def test_scalar_work_holds_up_issue_by_its_kind():
    lines = {"op": "scalar_work", "kind": "element", "count": 10}, {"op": "fill", "dst": "x", "value": 0}
    assert cycles(*lines) == 64
    assert cycles(*lines, scalar={"work": {"element": 2.5, "v": 7, "mte2": 1000}}) == 25 + 7 + 64
