"""What a call carries, what lies beside a stream, and the budget."""

import sys
from functools import reduce

import numpy as np
import pytest
import yaml

import npusim as npu
from npusim.errors import Site
from npusim.frontends.streams.dump import dump_program
from npusim.runner import load_plan


def keys(body, dtype="fp32", sync=None, **more):
    """A run of `body(core, y, t)` on one core, with 64 zeros in GM and a tensor like them in UB."""

    @npu.kernel(sync=sync)
    def kernel(core, y):
        t = core.ub.alloc(64, dtype)
        body(core, y, t)

    kernel.tensors(lambda: {"y": npu.Output(64, dtype, initial=0)})
    return {"kernel": kernel, "cores": 1, **more}


def launch_of(body, **more):
    return load_plan(keys(body, **more)).trace().launches[0]


def refusal(body, **more):
    with pytest.raises(npu.NpusimError) as raised:
        npu.run(keys(body, **more))
    return raised.value.diagnostics[0]


def line(function, offset=0):
    return f"test_builder.py:{function.__code__.co_firstlineno + offset}"


def test_each_allocation_takes_the_name_of_its_own_variable():
    def body(core, y, t):
        a, _n, b = core.ub.alloc(8, "fp32"), 3, core.l1.alloc(8, "fp32")
        c, d = (core.ub.alloc(8, "fp32") for _ in range(2))
        e = core.ub.alloc(8, "fp32"); f = core.ub.alloc(16, "fp32")[:8]  # fmt: skip # noqa: E702
        g, h = (
            core.ub.ring(1, 8, "fp32").next(),
            core.ub.alloc(8, "fp32"),
        )
        assert [view.tensor.name for view in (a, b, c, d, e, f, g, h)] == list("abcdefgh")

    launch_of(body, hardware="textbook")


def test_a_call_carries_its_line_and_its_callers():
    def clear(core, t):
        core.fill(t, 0)

    def body(core, y, t):
        clear(core, t)
        clear(core, t)

    fills = [each for each in launch_of(body).instructions if each.op == "fill"]
    assert [(str(each.site), str(each.callers[0])) for each in fills] == [
        (line(clear, 1), line(body, 1)),
        (line(clear, 1), line(body, 2)),
    ]


def test_a_front_end_says_where_a_statement_is_and_what_it_is_called():
    here, caller = Site("add.cpp", 12), Site("add.cpp", 40)

    def body(core, y, t):
        for _ in range(3):
            core.builder.at(here, (caller,), "DeQue")
            core.fill(t, 0)
            core.copy(y, t)

    launch = launch_of(body, sync="manual")
    assert {(each.site, each.callers, each.word) for each in launch.instructions} == {(here, (caller,), "DeQue")}
    assert launch.iteration(*launch.streams.values(), 3) == (2, 3)


@pytest.mark.parametrize(
    "body",
    [
        lambda core, y, t: core.ub.alloc((2, 2), "int4", layout="nz")[1:, :].T[:, ::2],
        lambda core, y, t: t.as_strided((1,), (1, 1)).T,
        lambda core, y, t: reduce(core.exp, [t, y]),
        lambda core, y, t: np.full(core.load(t[0]), 1),
    ],
)
def test_a_fault_below_a_library_points_at_the_kernel(body):
    assert refusal(body).where == (line(body),)


def test_flags_run_as_written_unless_sync_is_auto():
    def body(core, y, t):
        core.fill(t, 1)
        core.set_flag("v", "mte3", 0)
        core.wait_flag("v", "mte3", 1)
        core.copy(y, t)

    assert refusal(body).kind == "deadlock"
    assert not npu.run(keys(body, sync="auto")).diagnostics


def test_padding_between_banks_keeps_the_alignment():
    def body(core, y, t):
        assert [core.ub.alloc(8, "fp32").address for _ in range(3)] == [512, 1024, 1536]

    launch_of(body, hardware={"base": "ascend910b2", "alignment": {"ub": 512}})


def squares(core, y, t):
    core.iota(t, 0, 1)
    for i in range(64):
        core.store(t[i], core.load(t[i]) * i)
    core.copy(y, t)


def test_a_new_offset_or_number_is_not_a_new_instruction():
    assert sum(not each.is_sync for each in launch_of(squares).instructions) < 10
    result = npu.run(keys(squares))
    assert not result.diagnostics
    assert result.tensors["y"].tolist() == [i * i for i in range(64)]


def test_a_dump_has_each_run_s_own_offset_and_number():
    dumped = yaml.safe_load("\n".join(dump_program(load_plan(keys(squares)).trace(), {}, False)))
    result = npu.run(dumped)
    assert (result.cycles, result.tensors["y"][63]) == (npu.run(keys(squares)).cycles, 63 * 63)


def test_one_line_keeps_the_two_zeros_apart():
    def body(core, y, t):
        for i, zero in enumerate([0.0, -0.0]):
            core.fill(t[:32], zero)
            core.copy(y[32 * i : 32 * i + 32], t[:32])

    assert np.signbit(npu.run(keys(body)).tensors["y"]).tolist() == [False] * 32 + [True] * 32


def test_cores_with_the_same_calls_are_checked_at_their_own_offsets():
    def body(core, y, t):
        core.fill(t[:8], 1)
        core.load(t[7 + core.index])

    (found,) = npu.run(keys(body, cores=2)).diagnostics
    assert (found.kind, "core vector1" in found.message) == ("uninitialised", True)


@pytest.mark.parametrize("seed", range(20))
def test_scalar_accesses_are_synchronised_as_if_each_had_its_own_line(seed):
    """Automatic sync does not cut cells at elements. The checks do, and NumPy gives the values."""
    rng, expected = np.random.default_rng(seed), np.zeros(64, np.float32)
    moves = rng.integers(0, 64, (30, 3)).tolist()

    def body(core, y, t):
        core.copy(t, y)
        for kind, i, j in moves:
            part = slice(i // 8 * 8, i // 8 * 8 + 1 + j % 8)
            if kind % 2:
                core.store(t[j], core.load(t[i]) + kind)
                expected[j] = expected[i] + kind
            else:
                core.add(t[part], t[part], j)
                expected[part] += j
        core.copy(y, t)

    result = npu.run(keys(body))
    assert not result.diagnostics
    assert result.tensors["y"].tolist() == expected.tolist()


def test_a_load_waits_only_for_the_writer_of_its_own_element():
    def flags(index):
        def body(core, y, t):
            core.store(t[8], 1)
            core.fill(t[:8], 0)
            core.load(t[index])

        return sum(each.op == "wait_flag" for each in launch_of(body).instructions)

    assert (flags(7), flags(8)) == (1, 0)


@pytest.mark.parametrize(
    ("dtype", "body", "says"),
    [
        ("int16", lambda core, y, t: core.mul(t, t, 0.5), "0.5 would lose its fraction as int16"),
        ("int16", lambda core, y, t: [core.mul(t, t, n) for n in (2, 2.5)], "2.5 would lose"),
        ("int16", lambda core, y, t: core.fill(t, 70000), "70000 does not fit int16"),
        ("int32", lambda core, y, t: core.fill(t, -np.inf), "-inf does not fit int32"),
        ("uint16", lambda core, y, t: core.store(t[0], -1), "-1 does not fit uint16"),
        ("fp16", lambda core, y, t: core.fill(t, -1e9), "does not fit fp16"),
        ("fp16", lambda core, y, t: core.add(t, t, np.float32(65520)), "65520.0 does not fit fp16"),
        ("fp16", lambda core, y, t: core.compare(core.ub.alloc(64, "bit"), t, 1e5, "lt"), "does not fit fp16"),
        ("int16", lambda core, y, t: core.copy(t[:3], y[:3], pad=0.5), "would lose its fraction"),
        ("int16", lambda core, y, t: core.iota(t, 32760), "32823 does not fit int16"),
        ("int32", lambda core, y, t: core.iota(t, 0, 0.5), "would lose its fraction"),
        ("fp32", lambda core, y, t: core.load(y[0]) * 1e39, "does not fit fp32"),
    ],
)
def test_a_number_that_its_type_would_change_is_refused(dtype, body, says):
    found = refusal(body, dtype=dtype)
    assert says in found.message
    assert found.where == (line(body),)


@pytest.mark.parametrize(
    ("dtype", "number", "c_casts", "held"),
    [
        ("fp16", 65519, False, 65504),
        ("fp16", -np.inf, False, -np.inf),
        ("fp16", 1e-30, False, 0),
        ("int16", -32768.0, False, -32768),
        ("uint16", -1, True, 65535),
        ("int16", -2.75, True, -2),
        ("fp16", 1e9, True, np.inf),
    ],
)
def test_rounding_is_legal_and_another_language_may_cast(dtype, number, c_casts, held):
    def body(core, y, t):
        core.builder.c_casts = c_casts
        core.fill(t, number)
        core.copy(y, t)

    assert npu.run(keys(body, dtype)).tensors["y"][0] == held


@pytest.mark.parametrize(
    ("call", "limits", "says"),
    [
        (lambda core, t, i: core.fill(t, i), {"instructions": 5000}, "5,001 instructions"),
        (lambda core, t, i: core.set_flag("v", "s", 0), {"instructions": 5000}, "5,001 instructions"),
        (lambda core, t, i: core.fill(t, i), {"memory": "65MB"}, "Raise limits.memory"),
        (lambda core, t, i: core.ub.alloc(64, "fp32"), {}, "UB overflows"),
    ],
)
def test_an_endless_loop_is_refused_at_its_line(call, limits, says):
    def body(core, y, t):
        for i in range(sys.maxsize):
            call(core, t, i)

    found = refusal(body, sync="auto", limits=limits)
    assert says in found.message
    assert found.where == (line(call),)


def test_distinct_instructions_count_against_memory():
    def body(lengths):
        def fills(core, y, t):
            wide = core.ub.alloc(2048, "fp32")
            for i in range(2048):
                core.fill(wide[: i % lengths + 1], 0)

        return fills

    more = {"sync": "manual", "limits": {"memory": "66MB"}}
    assert launch_of(body(8), **more).instruction_count == 2048
    assert "Raise limits.memory" in refusal(body(2048), **more).message
