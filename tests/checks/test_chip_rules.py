"""Rules of the vendor's manuals: each faulty program is caught, and its correct twin is clean."""

from contextlib import nullcontext

import numpy as np
import pytest

import npusim as npu
from tests.support.checked import flag, run, titles

A2, A5 = "ascend910b2", "ascend950pr"


def refusal(body, units="vector", **keys):
    """The message that stops a kernel, or None."""
    kernel = npu.kernel(units=units)(body)
    kernel.tensors(dict)
    try:
        npu.run({"kernel": kernel, "cores": 1, **keys}, timing_only=True)
    except npu.ProgramError as fault:
        return str(fault)
    return None


def halves(t, size):
    return t.reinterpret("fp16")[:size]


OVERLAPS = {
    "in place": (True, lambda core, t, n: core.mul(t[:n], t[:n], 2)),
    "trailing by a repeat": (True, lambda core, t, n: core.mul(t[:n], t[64 : n + 64], 2)),
    "trailing by a block": (False, lambda core, t, n: core.mul(t[:n], t[8 : n + 8], 2)),
    "leading by a block": (False, lambda core, t, n: core.mul(t[8 : n + 8], t[:n], 2)),
    "leading by a repeat": (False, lambda core, t, n: core.copy(t[64 : n + 64], t[:n])),
    "leading by all but a repeat": (False, lambda core, t, n: core.abs(t[n - 64 : 2 * n - 64], t[:n])),
    "interleaved rows": (True, lambda core, t, n: core.abs(t[:n].reshape(-1, 16)[:, :8], t[:n].reshape(-1, 16)[:, 8:])),
    "its own first block": (False, lambda core, t, n: core.sub(t[:n], t[:n], t[:8])),
    "masked in place": (True, lambda core, t, n: core.add(t[:n], t[:n], 1, lanes=5)),
    "masked and leading": (False, lambda core, t, n: core.add(t[64 : n + 64], t[:n], 1, lanes=5)),
    "narrowing": (True, lambda core, t, n: core.cast(halves(t, n), t[:n])),
    "widening": (False, lambda core, t, n: core.cast(t[:n], halves(t, n))),
    "widening from its upper half": (True, lambda core, t, n: core.cast(t[:n], halves(t, 2 * n)[n:])),
    "widening from its middle": (False, lambda core, t, n: core.cast(t[:n], halves(t, 2 * n)[n - 16 : 2 * n - 16])),
    "a mask on its source": (True, lambda core, t, n: core.compare(t.reinterpret("bit")[:n], t[:n], 0, "lt")),
    "sums at the start": (True, lambda core, t, n: core.reduce_sum(t[: n // 64], t[:n].reshape(-1, 64))),
    "sums on the last row": (False, lambda core, t, n: core.reduce_sum(t[n - 8 :][: n // 64], t[:n].reshape(-1, 64))),
    "shifted scratch": (False, lambda core, t, n: core.reduce_max(t[-1:], t[:n], t[8 : n + 8])),
    "broadcast": (False, lambda core, t, n: core.broadcast(t[:n], t[: n // 8])),
    "gather": (False, lambda core, t, n: core.gather(t[:n], t[:n], t[n : 2 * n].reinterpret("int32"))),
    "gather_mask": (True, lambda core, t, n: core.gather_mask(t[: n // 2], t[:n], (1, 0))),
    "merge": (False, lambda core, t, n: core.merge(t[:128], t[:64], t[64:128])),
    "one block transposed": (True, lambda core, t, n: core.transpose(*[halves(t, 256).reshape(16, 16)] * 2)),
    "four blocks transposed": (False, lambda core, t, n: core.transpose(*[halves(t, 1024).reshape(32, 32)] * 2)),
}


@pytest.mark.parametrize("name", OVERLAPS)
def test_an_overlap_gets_one_verdict_at_any_size(name):
    legal, call = OVERLAPS[name]
    for size in (128, 256 * 64):  # one instruction, and two
        found = refusal(lambda core: call(core, core.ub.alloc(2 * 256 * 64, "fp32"), size))  # noqa: B023
        assert found is None if legal else "overwrites its own source" in found, size


@pytest.mark.parametrize("lanes", [None, 40])
def test_a_sum_into_a_row_of_stride_zero_goes_repeat_by_repeat(lanes):
    def body(core, x, y):
        rows, total = core.ub.alloc((8, 64), "fp32"), core.ub.alloc(64, "fp32")
        core.copy(rows, x)
        core.fill(total, 0)
        core.add(total.broadcast_to((8, 64)), rows, total.broadcast_to((8, 64)), lanes=lanes)
        core.copy(y, total)

    x = np.arange(512, dtype=np.float32).reshape(8, 64)
    result = run(body, {"x": npu.Input((8, 64), "fp32"), "y": npu.Output(64, "fp32")}, sync="auto", inputs={"x": x})
    assert titles(result) == []
    assert np.array_equal(result.tensors["y"], x.sum(0) * (np.arange(64) < (lanes or 64)))


def test_only_the_second_source_may_take_up_a_result():
    def body(core):
        rows, total = core.ub.alloc((8, 64), "fp32"), core.ub.alloc(64, "fp32").broadcast_to((8, 64))
        core.add(total, total, rows)

    assert "overwrites its own source" in refusal(body)


@pytest.mark.parametrize(
    ("flagged", "sync", "races"), [("v", "manual", 0), ("mte3", "manual", 1), (None, "manual", 1), (None, "auto", 0)]
)
def test_a_scalar_store_needs_a_flag_to_its_reader(flagged, sync, races):
    def body(core):
        t = core.ub.alloc(1, "fp32")
        core.store(t, 1)
        if flagged:
            flag(core, "s", flagged)
        core.abs(t, t)

    found = run(body, sync=sync).diagnostics
    assert ["Nothing orders S before V" in each.message for each in found] == [True] * races


@pytest.mark.parametrize(("used", "races"), [("before", 0), ("by it", 0), ("after", 1)])
def test_a_scalar_load_is_complete_once_its_value_is_used(used, races):
    def body(core):
        t, other = core.ub.alloc(8, "fp32"), core.ub.alloc(8, "fp32")
        core.fill(t, 1)
        flag(core, "v", "s")
        value = core.load(t[0])
        if used == "before":
            core.fill(other, value)
        core.fill(t, value if used == "by it" else 2)
        core.store(core.ub.alloc(1, "fp32"), value)

    assert titles(run(body)) == ["error: race on UB bytes 0..3 (tensor t), core vector0"] * races


WORDS = {"w": npu.Workspace(32, "int32", initial=0)}


@pytest.mark.parametrize(
    ("cleaned", "sync", "stale"), [(None, "manual", 1), (16, "manual", 1), (3, "manual", 0), (None, "auto", 0)]
)
def test_a_copy_sees_a_scalar_store_only_once_its_line_is_cleaned(cleaned, sync, stale):
    def body(core, w):
        core.store(w[1], 7)
        if cleaned:
            core.clean_cache(w[cleaned:])
        core.barrier("all")
        core.copy(core.ub.alloc(8, "int32"), w[:8])

    assert (
        titles(run(body, WORDS, sync=sync)) == ["error: stale read of GM bytes 4..7 (tensor w), core vector0"] * stale
    )


@pytest.mark.parametrize("by_copy", [False, True])
@pytest.mark.parametrize(("fetched", "cleaned", "stale"), [(False, False, 0), (True, False, 1), (True, True, 0)])
def test_a_fetched_line_hides_what_another_core_writes(by_copy, fetched, cleaned, stale):
    def body(core, w):
        if core.index == 0 and fetched:
            core.load(w[9])
        core.sync_all()
        if core.index == 1 and by_copy:
            t = core.ub.alloc(8, "int32")
            core.fill(t, 7)
            core.copy(w[:8], t)
        elif core.index == 1:
            core.store(w[1], 7)
            core.clean_cache()
        core.sync_all()
        if core.index == 0:
            if cleaned:
                core.clean_cache()
            core.load(w[1])

    found = run(body, WORDS, sync="auto", cores=2).diagnostics
    assert [each.message.endswith("clean_cache() before the load.") for each in found] == [True] * stale


@pytest.mark.parametrize(("cleaned", "faults"), [(False, 1), (True, 0)])
def test_cores_may_take_turns_at_a_line_if_each_cleans_it(cleaned, faults):
    def body(core, w):
        for turn in range(2):
            if core.index == turn:
                core.store(w[turn], 1)
                if cleaned:
                    core.clean_cache()
            core.sync_all()

    assert ["scalar stores share the cache line" in each for each in titles(run(body, WORDS, cores=2))] == [
        True
    ] * faults


@pytest.mark.parametrize(("element", "warnings"), [(15, 1), (16, 0)])
def test_a_scalar_store_and_a_copy_should_not_share_a_line(element, warnings):
    def body(core, w):
        t = core.ub.alloc(8, "int32")
        core.fill(t, 7)
        core.copy(w[:8], t)
        core.store(w[element], 1)

    title = "warning: a scalar store and a copy share the cache line at GM bytes 0..63 (tensor w), core vector0"
    assert titles(run(body, WORDS, sync="auto")) == [title] * warnings


@pytest.mark.parametrize(
    ("steps", "severity"),
    [("store copy", "error"), ("load copy store", "error"), ("store clean copy", "warning"), ("copy store", "warning")],
)
def test_a_changed_line_goes_back_over_a_copy_that_it_missed(steps, severity):
    def body(core, w):
        t = core.ub.alloc(8, "int32")
        core.fill(t, 7)
        calls = {"store": (core.store, w[9], 1), "load": (core.load, w[9]), "copy": (core.copy, w[:8], t)}
        for call, *operands in (calls.get(step, [core.clean_cache]) for step in steps.split()):
            core.barrier("all")
            call(*operands)

    assert [each.severity for each in run(body, WORDS, sync="manual").diagnostics] == [severity]


@pytest.mark.parametrize(
    ("chip", "m", "k", "n", "rows", "loose"),
    [
        (A2, 32, 64, 64, 32, None),
        (A2, 64, 32, 64, 64, "a"),
        (A5, 64, 32, 64, 64, None),
        (A5, 32, 64, 64, 32, "a"),
        (A2, 64, 64, 32, 64, "b"),
        (A2, 16, 64, 64, 64, "c"),
        (A2, 50, 64, 64, 64, None),
        ("textbook", 16, 32, 32, 64, None),
    ],
)
def test_mmad_takes_only_dense_corners(chip, m, k, n, rows, loose):
    def body(core):
        a, b = core.l0a.alloc((64, 64), "fp16"), core.l0b.alloc((64, 64), "fp16")
        c = core.l0c.alloc((rows, 64), "fp32")
        core.mmad(c[:m, :n], a[:m, :k], b[:k, :n])

    found = refusal(body, "cube", hardware=chip)
    assert f"the fractals of '{loose}'" in found if loose else found is None


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("a store takes each from a block", lambda core, y, t: core.copy(y[:, 0], t[0])),
        ("overlap each other", lambda core, y, t: core.copy(y.as_strided((8, 8), (4, 1)), t)),
    ],
)
def test_a_store_has_only_the_strides_of_the_chip(message, call):
    with pytest.raises(npu.ProgramError, match=message):
        run(lambda core, y: call(core, y, core.ub.alloc((8, 8), "fp32")), {"y": npu.Output((8, 8), "fp32")})


@pytest.mark.parametrize(("chip", "peer", "legal"), [(A2, None, False), (A5, None, False), (A5, 0, True)])
def test_the_scalar_pipe_signals_only_where_the_chip_can(chip, peer, legal):
    def meet(*pipe):
        return lambda core: core.signal(0, *pipe, peer=peer) if core.has_cube else None

    assert refusal(meet(), "mixed", hardware=chip) is None
    assert (refusal(meet("s"), "mixed", hardware=chip) is None) == legal


@pytest.mark.parametrize(
    ("id", "across", "found"), [(3, True, []), (12, True, ["error"]), (14, True, ["warning"]), (12, False, [])]
)
def test_a_barrier_between_cores_has_ids_of_its_own(id, across, found):
    def body(core):
        if core.has_vector:
            core.signal(id)
        if across:
            core.sync_all()
        if core.has_cube:
            core.wait(id)
        core.sync_all()

    assert [each.severity for each in run(body, units="mixed").diagnostics] == found


@pytest.mark.parametrize(("second", "faults"), [(0, 1), (1, 0)])
def test_two_scopes_share_the_count_of_an_id(second, faults):
    def body(core):
        core.signal(0, scope="pair")
        core.signal(second, scope="all")
        core.wait(0, scope="pair")
        core.wait(second, scope="all")

    assert ["is under way in two scopes" in each for each in titles(run(body, cores=4))] == [True] * faults


@pytest.mark.parametrize(
    ("source", "target", "chips", "call"),
    [
        ("uint8", "uint8", [A5], lambda core, d, s: core.add(d, s, s)),
        ("int8", "int8", [], lambda core, d, s: core.mul(d, s, s)),
        ("int64", "int64", [A5], lambda core, d, s: core.fill(d, 1)),
        ("int32", "int32", [A5], lambda core, d, s: core.shift_left(d, s, s)),
        ("int32", "bit", [A5], lambda core, d, s: core.compare(d, s, s, "lt")),
        ("int32", "bit", [A2, A5], lambda core, d, s: core.compare(d, s, s, "eq")),
        ("int16", "uint32", [A5], lambda core, d, s: core.cast(d, s)),
        ("fp32", "fp16", [A2, A5], lambda core, d, s: core.cast(d, s, "odd")),
        ("fp32", "bf16", [], lambda core, d, s: core.cast(d, s, "odd")),
        ("fp32", "fp8_e4m3", [], lambda core, d, s: core.cast(d, s, "floor")),
    ],
)
def test_each_chip_has_its_own_types_and_modes(source, target, chips, call):
    def body(core):
        call(core, core.ub.alloc(256, target), core.ub.alloc(256, source))

    assert [chip for chip in (A2, A5) if refusal(body, hardware=chip) is None] == chips


def test_whole_numbers_divide_exactly_and_toward_zero():
    def body(core, x):
        t = core.ub.alloc(4, "int32")
        core.copy(t, x)
        core.div(t, t, 7)
        core.copy(x, t)

    x = np.int32([20, -20, 2**31 - 2, -6])
    result = run(body, {"x": npu.Input(4, "int32")}, sync="auto", hardware=A5, inputs={"x": x})
    assert result.tensors["x"].tolist() == [2, -2, 306783378, 0]


@pytest.mark.parametrize(("chip", "most"), [(A2, 256), (A5, 512)])
def test_a_scale_takes_eight_bytes_of_fb(chip, most):
    assert refusal(lambda core: core.fb.alloc(most, "fp32") and None, "cube", hardware=chip) is None
    assert "FB overflows" in refusal(lambda core: core.fb.alloc(most + 1, "fp32") and None, "cube", hardware=chip)


def test_the_last_8_kb_of_the_950s_ub_give_a_warning():
    def occupy(kilobytes):
        return lambda core: core.fill(core.ub.alloc(kilobytes * 256, "fp32"), 0)

    assert titles(run(occupy(248), hardware=A5)) == []
    assert [(each.kind, each.severity) for each in run(occupy(256), hardware=A5).diagnostics] == [
        ("capacity", "warning")
    ]
    assert "UB overflows" in refusal(occupy(257), hardware=A5)


@pytest.mark.parametrize(
    ("chip", "rtol", "refined", "warns"),
    [
        (A2, 1e-4, False, True),
        (A2, None, False, True),
        (A2, 1e-2, False, False),
        (A2, 1e-4, True, False),
        ("textbook", 1e-4, False, False),
    ],
)
def test_an_approximate_instruction_warns_only_if_its_error_would_fail_the_check(chip, rtol, refined, warns):
    @npu.kernel
    def invert(core, x):
        t, guess = core.ub.alloc(64, "fp32"), core.ub.alloc(64, "fp32")
        core.copy(t, x)
        core.reciprocal(guess, t)
        if refined:  # a step of Newton's method squares the error
            core.mul(t, t, guess)
            core.sub(t, 2, t)
            core.mul(guess, guess, t)
        core.copy(x, guess)

    x = np.linspace(1, 9, 64, dtype=np.float32)
    invert.tensors(lambda: {"x": npu.Input(64, "fp32")})
    invert.reference(lambda x: {"x": npu.Expect(1 / x, rtol=rtol) if rtol else 1 / x})
    result = npu.run({"kernel": invert, "cores": 1, "hardware": chip, "inputs": {"x": x}})
    assert [each.startswith("warning: reciprocal is exact here") for each in titles(result)] == [True] * warns
    np.testing.assert_allclose(result.tensors["x"], 1 / x, rtol=1e-6)


def test_an_approximation_is_held_to_what_a_later_step_is_expected_to_give():
    @npu.kernel
    def invert(core, x, y):
        t = core.ub.alloc(64, "fp32")
        core.copy(t, x)
        core.rsqrt(t, t)
        core.copy(y, t)

    invert.tensors(lambda: {"x": npu.Input(64, "fp32"), "y": npu.Output(64, "fp32")})
    steps = [
        {"kernel": invert, "cores": 1, "bind": {"x": "x", "y": "h"}},
        {"kernel": "elementwise", "params": {"op": "relu", "size": 64, "dtype": "fp32"}, "bind": {"x": "h", "z": "y"}},
    ]
    for rtol, warnings in ((1e-5, 1), (1e-2, 0)):
        expect = {"y": {"file": np.full(64, 0.5), "rtol": rtol}}
        result = npu.run({"steps": steps, "inputs": {"x": np.full(64, 4.0)}, "expect": expect})
        assert len(result.diagnostics) == warnings


@pytest.mark.parametrize(("chip", "count", "legal"), [(A2, 16, True), (A2, 17, False), (A2, -1, False), (A5, 17, True)])
def test_a_shift_stays_within_its_type(chip, count, legal):
    def body(core):
        t = core.ub.alloc(16, "int16")
        core.fill(t, 1)
        core.shift_right(t, t, count)

    with nullcontext() if legal else pytest.raises(npu.ProgramError, match="shifts int16 by 0 to 16 bits"):
        assert run(body, sync="auto", hardware=chip).diagnostics == []


def test_only_the_950_takes_a_bias_of_bf16():
    def body(core):
        core.copy(core.bt.alloc(64, "fp32"), core.l1.alloc(64, "bf16"))

    assert [refusal(body, "cube", hardware=chip) is None for chip in (A2, A5)] == [False, True]


STORE, READ = {"op": "store", "dst": "t[0]", "value": 1}, {"op": "abs", "dst": "t[8:9]", "src": "t[:1]"}
SIGNAL, COPY_IN = {"op": "signal", "id": 0, "scope": "all"}, {"op": "copy", "dst": "t[:8]", "src": "w[0]"}
TO_GM = {"op": "store", "dst": "w[0, 0]", "value": 1}


@pytest.mark.parametrize(
    ("fault", "faulty", "mended"),
    [
        ("Nothing orders S before V", [STORE, READ], [STORE, {"op": "barrier"}, READ]),
        ("stale read", [TO_GM, {"op": "barrier"}, COPY_IN], [TO_GM, {"op": "clean_cache", "line": "w[0]"}, COPY_IN]),
        ("its own source", [{"op": "abs", "dst": "t[8:]", "src": "t[:56]"}], []),
        ("a store takes each", [{"op": "copy", "dst": "w[:, 0]", "src": "t[:8]"}], []),
        ("cannot signal", [SIGNAL | {"pipe": "s"}], [SIGNAL, SIGNAL | {"op": "wait"}]),
    ],
)
def test_streams_are_held_to_the_same_rules(fault, faulty, mended):
    def said(stream):
        tensors = {
            "t": {"space": "ub", "shape": [64], "dtype": "fp32"},
            "w": {"shape": [8, 8], "dtype": "fp32", "init": "zeros"},
        }
        try:
            return str(npu.run({"tensors": tensors, "sync": "manual", "streams": {"vector0": stream}}).diagnostics)
        except npu.ProgramError as refused:
            return str(refused)

    assert fault in said(faulty)
    assert not mended or said(mended) == "[]"


@pytest.mark.parametrize(
    ("staggered", "byte", "rows"), [(False, 0xE4, "0123"), (True, 0x90, "0113"), (True, 0xE4, None)]
)
def test_the_places_of_sparse_weights(staggered, byte, rows):
    """0xE4 holds the places 0, 1, 2 and 3, and 0x90 holds 0, 0, 1 and 2. As `a` is the identity, c shows them."""

    def body(core, a, b, index, c):
        left, right = core.l1.alloc((32, 32), "int8"), core.l1.alloc((16, 16), "int8")
        places, result = core.l1.alloc((4, 16), "uint8"), core.l0c.alloc((32, 16), "int32")
        x, y = core.l0a.alloc((32, 32), "int8"), core.l0b.alloc((16, 16), "int8")
        for dst, src in ((left, a), (right, b), (places, index), (x, left)):
            core.copy(dst, src)
        core.load_sparse(y, right, places, staggered=staggered)
        core.mmad(result, x, y, sparse=True)
        core.copy(c, result)

    kernel = npu.kernel(units="cube")(body)
    inputs = {"a": np.eye(32, dtype="i1"), "b": np.ones((16, 16), "i1"), "index": np.full((4, 16), byte, "u1")}
    operands = {name: npu.Input(x.shape, x.dtype) for name, x in inputs.items()} | {"c": npu.Output((32, 16), "int32")}
    kernel.tensors(lambda: operands)
    with nullcontext() if rows else pytest.raises(npu.ProgramError, match="the place 3"):
        found = npu.run({"kernel": kernel, "cores": 1, "inputs": inputs}).tensors["c"]
        assert np.flatnonzero(found[:8, 0]).tolist() == [int(row) + 4 * (n > 1) for n, row in enumerate(rows)]


@pytest.mark.parametrize(("pitch", "sums"), [(8, [1, 2, 2, 1]), (0, [3, 3, 0, 0])])
def test_atomic_rows_that_overlap_all_count(pitch, sums):
    def body(core, w):
        ones = core.ub.alloc((3, 16), "int32")
        core.fill(ones, 1)
        core.copy(w.as_strided((3, 16), (pitch, 1)), ones, atomic="add")

    found = run(body, WORDS, sync="auto")
    assert (found.tensors["w"][::8].tolist(), found.diagnostics) == (sums, [])
