"""What is wrong with a kernel, and what the compiler does with one that is right."""

import numpy as np
import pytest

import npusim
from tests.triton_frontend.support import counts, launch, launch_cleanly, line_of, tl, triton


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr, STEP: tl.constexpr = None, MASKED: tl.constexpr = True):
    lanes = tl.program_id(0) * (BLOCK if STEP is None else STEP) + tl.arange(0, BLOCK)
    mask = lanes < n if MASKED else None
    a = tl.load(x + lanes, mask)
    b = tl.load(y + lanes, mask)
    tl.store(out + lanes, a + b, mask)


def arrays(n):
    return np.arange(n, dtype=np.float32), np.ones(n, np.float32), np.zeros(n, np.float32)


def test_an_unmasked_access_past_the_end_names_its_line_and_program():
    result = launch(add, (2,), *arrays(100), 100, 64, MASKED=False)
    assert [(each.kind, each.severity) for each in result.diagnostics] == [("bounds", "error")] * 3
    assert result.diagnostics[0].where == (line_of(add, "tl.store"),)
    assert "program 1, tl.store reaches elements 100 to 127 of 'out', which has 100" in result.diagnostics[0].message


@triton.jit
def differences(ends, out, FIRST: tl.constexpr):
    lanes = tl.arange(0, 4)
    tl.store(out + lanes, tl.load(ends + lanes) - tl.where(lanes == FIRST, 0, tl.load(ends + lanes - 1)))


@pytest.mark.parametrize(("first", "severity"), [(0, "warning"), (1, "error")])
def test_a_load_out_of_bounds_only_warns_if_where_drops_those_lanes(first, severity):
    (found,) = launch(differences, (1,), np.int32([1, 3, 6, 10]), np.zeros(4, np.int32), first).diagnostics
    assert (found.kind, found.severity) == ("bounds", severity)


def test_leaving_a_view_within_its_storage_only_warns():
    x, y, out = arrays(128)
    (warning,) = launch(add, (2,), x, y, out[:100], 128, 64).diagnostics
    assert (warning.kind, warning.severity) == ("bounds", "warning")


def test_programs_that_store_equal_bytes_only_warn():
    (warning,) = launch(add, (3,), *arrays(128), 128, 64, STEP=32).diagnostics
    assert (warning.kind, warning.severity, warning.where) == ("race", "warning", (line_of(add, "tl.store"),))


def test_a_load_of_what_another_program_stores_is_a_race():
    x, y, _ = arrays(96)
    found = launch(add, (2,), x, y, x, 96, 64, STEP=32).diagnostics
    assert {each.where for each in found if each.severity == "error"} == {
        (line_of(add, "tl.store"),),
        (line_of(add, "tl.store"), line_of(add, "a = ")),
    }


@triton.jit
def numbered(out):
    tl.store(out + tl.program_id(0) % 48, tl.program_id(0))


def test_programs_race_even_if_one_core_runs_both_but_may_share_a_cache_line():
    launch_cleanly(numbered, (48,), np.zeros(48, np.int32))
    (race,) = launch(numbered, (49,), np.zeros(48, np.int32)).diagnostics
    assert race.severity == "error"
    assert "out[0]" in race.message
    assert "program 48 stores" in race.message


def test_an_overflow_lists_the_tiles_and_a_block_that_then_fits():
    (overflow,) = launch(add, (1,), *arrays(100), 100, 32768).diagnostics
    assert (overflow.kind, overflow.severity) == ("capacity", "error")
    assert f"131,072 B  32768 fp32  load at {line_of(add, 'b = ')}" in overflow.message
    assert "BLOCK=24576, in place of 32768" in overflow.message  # two tiles of fp32 in 192 KB
    launch_cleanly(add, (1,), *arrays(100), 100, 24576)


@triton.jit
def many_temporaries(x, out, BLOCK: tl.constexpr):
    a = tl.load(x + tl.arange(0, BLOCK))
    b, c, d = a + 1, a + 2, a + 3
    tl.store(out + tl.arange(0, BLOCK), a * b * c * d)


def test_an_overflow_that_another_schedule_would_avoid_only_warns():
    x, out = np.ones(16384, np.float32), np.zeros(16384, np.float32)
    (warning,) = launch(many_temporaries, (1,), x, out, 16384).diagnostics
    assert (warning.kind, warning.severity, out[0]) == ("capacity", "warning", 24)


@triton.jit
def looped(x, out, n, BLOCK: tl.constexpr, AS: tl.constexpr = tl.float32):
    for first in range(0, n, BLOCK):
        lanes = first + tl.arange(0, BLOCK)
        tl.store(out + lanes, tl.where(lanes.to(AS) < n - 5, tl.load(x + lanes, lanes < n), 0), lanes < n)


def test_multibuffering_overlaps_a_loop_unless_it_is_off():
    x, _, out = arrays(8 * 1024)
    on, off = (launch_cleanly(looped, (1,), x, out, x.size, 1024, multibuffer=each) for each in (True, False))
    assert on.cycles < off.cycles - 7 * 200  # a load's latency, in each iteration but the first


def test_a_compare_falls_to_the_scalar_unit_only_if_it_is_of_integers_and_more_than_a_mask():
    x, _, out = arrays(1000)
    floats, integers = (launch_cleanly(looped, (1,), x, out, 1000, 1024, kind) for kind in (tl.float32, tl.int32))
    assert "lt loop" not in counts(floats)
    assert counts(integers)["lt loop"] == 1
    assert (integers.cycles - floats.cycles) / 1024 == pytest.approx(25.5, rel=0.05)
    assert f"{line_of(looped, 'tl.where')}: a compare of int32 is a scalar loop" in integers.summary()


def test_a_short_load_fills_its_tile_first():
    assert "fill" not in counts(launch_cleanly(add, (2,), *arrays(128), 128, 64))
    assert counts(launch_cleanly(add, (2,), *arrays(100), 100, 64))["fill"] == 2


@triton.jit
def calls(x, n, function: tl.constexpr):
    function(tl.load(x + tl.arange(0, 4)), n)


@pytest.mark.parametrize(
    ("function", "kind", "words"),
    [
        (lambda x, n: tl.inline_asm_elementwise(x), "unsupported", "npusim has no tl.inline_asm_elementwise"),
        (lambda x, n: tl.extra.cuda.gdc_wait(), "unsupported", "no triton.language.extra.cuda.gdc_wait"),
        (lambda x, n: tl.arange(0, n), "input", "Declare it as tl.constexpr"),
        (lambda x, n: x[0], "input", "only None and ':'"),
        (lambda x, n: bool(x > 0), "input", "needs a scalar"),
        (lambda x, n: x // 2, "input", "no // for fp32"),
        (lambda x, n: x + tl.arange(0, 3), "input", "could not be broadcast"),
        (lambda x, n: tl.static_assert(False, "too wide"), "input", "too wide"),
    ],
)
def test_a_refusal_names_its_cause_and_line(function, kind, words):
    with pytest.raises(npusim.NpusimError) as refusal:
        launch(calls, (1,), np.zeros(4, np.float32), 8, function)
    (found,) = refusal.value.diagnostics
    assert (found.kind, found.where) == (kind, (line_of(calls, "function(tl"),))
    assert words in found.message


def test_replaying_a_lowering_changes_nothing(monkeypatch):
    def run():
        x, y, out = arrays(5000)
        result = launch_cleanly(add, (100,), x, y, out, 4990, 50)
        assert np.array_equal(out[:4990], x[:4990] + 1)
        return result.cycles, counts(result)

    replayed = run()
    monkeypatch.setattr("npusim.frontends.triton.compiler.replay._MOST_KEPT", 0)
    assert run() == replayed


@triton.jit
def cleared_by_one(total, WHO: tl.constexpr):
    if tl.program_id(0) == WHO:
        tl.atomic_add(total, 1)
        tl.store(total, 0)
    tl.atomic_add(total, 1)


@triton.jit
def cleared_by_the_first(total):
    if tl.program_id(0) == 0:
        tl.store(total, 0)
    tl.atomic_add(total, 1)


def test_a_programs_own_atomic_does_not_hide_its_plain_store():
    for kernel, args in ((cleared_by_the_first, ()), (cleared_by_one, (2,))):
        assert launch(kernel, (3,), np.zeros(1, np.int32), *args).failed
    launch_cleanly(cleared_by_one, (3,), np.zeros(1, np.int32), 3)


@triton.jit
def halved(out, STEP: tl.constexpr):
    for turn in range(2):
        if STEP == 0:
            break
        tl.store(out + tl.arange(0, 8) // 2, tl.arange(0, 8) // STEP + turn)


def test_lanes_that_disagree_and_a_break():
    launch_cleanly(halved, (1,), np.zeros(4, np.int32), 2)
    (warning,) = launch(halved, (1,), np.zeros(4, np.int32), 1).diagnostics
    assert (warning.kind, warning.severity, warning.where) == ("race", "warning", (line_of(halved, "tl.store"),))
    with pytest.raises(npusim.InputError, match="Triton has no `break`"):
        launch(halved, (1,), np.zeros(4, np.int32), 0)


@triton.jit
def under_a_lock(lock, total, FAULT: tl.constexpr):
    early = tl.load(total) if FAULT == "loads early" else 0
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    new = (early if FAULT == "loads early" else tl.load(total)) + 1
    if FAULT != "stores late":
        tl.store(total, new)
    if FAULT == "none, with a plain release":
        tl.store(lock, 0)
    else:
        tl.atomic_xchg(lock, 0)
    if FAULT == "stores late":
        tl.store(total, new)


@triton.jit
def summed_by_the_last(count, parts, FAULT: tl.constexpr):
    if FAULT != "stores late":
        tl.store(parts + tl.program_id(0), 1)
    early = tl.load(parts + tl.arange(0, 4)) if FAULT == "loads early" else 0
    arrived = tl.atomic_add(count, 1)
    if FAULT == "stores late":
        tl.store(parts + tl.program_id(0), 1)
    if arrived == 3:
        tl.store(parts, tl.sum(early if FAULT == "loads early" else tl.load(parts + tl.arange(0, 4))))
        tl.store(count, 0)


@pytest.mark.parametrize("kernel", [under_a_lock, summed_by_the_last])
@pytest.mark.parametrize("fault", ["none", "none, with a plain release", "loads early", "stores late"])
def test_atomics_order_only_what_lies_between_them(kernel, fault):
    total = np.zeros(4, np.int32)
    found = launch(kernel, (4,), np.zeros(1, np.int32), total, fault).diagnostics
    assert {(each.kind, each.severity) for each in found} == (set() if "none" in fault else {("race", "error")})
    assert total[0] == 4


@triton.jit
def corner(x, out, width, CHECKED: tl.constexpr):
    tl.assume(width > 2)
    block = tl.make_block_ptr(x, (4, width), (width, 1), (0, 0), (2, 4), (1, 0))
    tl.store(out, tl.sum(tl.load(block, boundary_check=CHECKED)))


def test_a_block_that_runs_into_the_next_row_and_a_false_assumption():
    x, out = np.ones(12, np.float32), np.zeros(1, np.float32)
    launch_cleanly(corner, (1,), x, out, 3, (1,))
    assert out[0] == 6
    (found,) = launch(corner, (1,), x, out, 3, (0,)).diagnostics
    assert "0 to 3 of axis 1, which has 3" in found.message and found.where == (line_of(corner, "tl.load"),)
    (found,) = launch(corner, (1,), x, out, 2, (1,)).diagnostics
    assert found.where == (line_of(corner, "tl.assume"),)


@triton.jit
def unpadded(x, out, n, use: tl.constexpr):
    lanes = tl.arange(0, 8)
    tl.store(out + lanes, use(tl.load(x + lanes, lanes < n, care_padding=False), lanes < n), lanes < n)


def test_unset_padding_matters_only_where_it_reaches_a_store():
    x, _, out = arrays(8)
    launch_cleanly(unpadded, (1,), x, out, 5, lambda v, live: v + tl.sum(tl.where(live, v, 0)))
    assert out.tolist() == [10, 11, 12, 13, 14, 0, 0, 0]
    launch_cleanly(unpadded, (1,), x, out, 8, lambda v, live: v + tl.sum(v))
    (found,) = launch(unpadded, (1,), x, out, 5, lambda v, live: v + tl.sum(v)).diagnostics
    assert (found.kind, found.severity) == ("uninitialised", "error")


@triton.jit
def counting(out, step):
    total = 0
    while total != 7:
        total += step
    tl.store(out, total // (step - 7))


def test_a_counter_that_misses_its_end_and_a_division_by_zero(monkeypatch):
    monkeypatch.setattr("npusim.frontends.triton.jit._MOST_IDLE_TURNS", 1000)
    (found,) = launch(counting, (1,), np.zeros(1, np.int32), 7).diagnostics
    assert "divided by zero" in found.message and found.where == (line_of(counting, "tl.store"),)
    with pytest.raises(npusim.NpusimError, match="may never end"):
        launch(counting, (1,), np.zeros(1, np.int32), 2)
