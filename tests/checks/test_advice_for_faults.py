"""The advice names the slip that was made, and following it mends the kernel."""

from functools import partial

import numpy as np
import pytest

import npusim as npu
from tests.support.checked import flag, line_with, run, titles

ROWS = {"x": npu.Input((8, 64), "fp32"), "y": npu.Output((8, 64), "fp32")}
place = partial(line_with, __file__)


def line(comment):
    return "line " + place(comment).partition(":")[2]


def only(result):
    (found,) = result.diagnostics
    return found.message


def load_and_use(core, x, y, slip="none"):
    t = core.ub.alloc((8, 64), "fp32")
    if slip == "early set":
        core.set_flag("mte2", "v", 0)  # early set
    core.copy(t, x)  # load
    if slip == "reversed":
        core.set_flag("v", "mte2", 0)  # reversed
        core.wait_flag("v", "mte2", 0)
    elif slip != "early set":
        core.set_flag("mte2", "v", 0)  # set
    if slip in ("none", "early set"):
        core.wait_flag("mte2", "v", 0)
    core.exp(t, t)  # use
    if slip == "late wait":
        core.wait_flag("mte2", "v", 0)  # late wait
    flag(core, "v", "mte3")
    core.copy(y, t)


@pytest.mark.parametrize(
    ("slip", "advice"),
    [
        ("early set", f"The set_flag at {line('early set')} comes too early. Move it after {line('load')}."),
        ("late wait", f"The wait_flag at {line('late wait')} comes too late. Move it before {line('use')}."),
        ("no wait", f"No wait takes the set_flag at {line('set')}. Add wait_flag(MTE2, V, 0) before {line('use')}."),
        ("reversed", f"The flag at {line('reversed')} orders V before MTE2 instead."),
    ],
)
def test_a_flag_that_is_there_but_wrong_is_named(slip, advice):
    assert run(load_and_use, ROWS).diagnostics == []
    assert run(load_and_use, ROWS, params={"slip": slip}).diagnostics[0].message.endswith(advice)


@pytest.mark.parametrize(("buffers", "flags"), [(1, "the flag"), (2, "one id for each of the 2 buffers")])
def test_a_race_round_a_loop_says_to_prime_the_flag(buffers, flags):
    def body(core, x, y, added=False, primed=False):
        ring = core.ub.ring(buffers, (64,), "fp32")
        for slot in range(buffers * primed):
            core.set_flag("mte3", "mte2", slot)
        for row in range(8):
            slot = row % buffers
            if added:
                core.wait_flag("mte3", "mte2", slot)
            core.copy(ring[slot], x[row])
            flag(core, "mte2", "mte3", slot)
            core.copy(y[row], ring[slot])
            if added:
                core.set_flag("mte3", "mte2", slot)
        for slot in range(buffers * primed):
            core.wait_flag("mte3", "mte2", slot)

    race, lost_set = run(body, ROWS).diagnostics
    assert f"so also set {flags} before the loop, and wait after it." in race.message
    assert "Mend the race first: it lacks the same order, MTE3 before MTE2." in lost_set.message
    with pytest.raises(npu.ProgramError, match="deadlock"):
        run(body, ROWS, params={"added": True})
    assert run(body, ROWS, params={"added": True, "primed": True}).diagnostics == []


def test_cores_that_all_do_the_same_work_are_told_to_share_it():
    def body(core, x, y):
        t = core.ub.alloc((8, 64), "fp32")
        core.copy(t, x)
        core.copy(y, t)

    assert "Give each core its own bytes, or combine them" in only(run(body, ROWS, sync="auto", cores=2))


@pytest.mark.parametrize(
    ("sender", "receiver", "advice"),
    [
        ("mte3", "mte2", None),
        ("v", "mte2", f"The signal at {line('signal')} follows only the work of V. Give it the pipe MTE3."),
        ("mte3", "v", f"The wait at {line('wait')} holds only V. Give it the pipe MTE2."),
    ],
)
def test_a_cross_core_flag_on_the_wrong_pipe_is_named(sender, receiver, advice):
    def body(core, x, y):
        t = core.ub.alloc((8, 64), "fp32")
        if core.index == 0:
            core.copy(t, x)
            core.copy(y, t)
        core.signal(0, sender, scope="pair")  # signal
        core.wait(0, receiver, scope="pair")  # wait
        if core.index == 1:
            core.copy(t, y)

    found = run(body, ROWS, sync="auto", cores=2, hardware="ascend950pr").diagnostics
    assert [each.message.endswith(advice) for each in found] == [True] * bool(advice)


def test_a_hang_names_the_set_whose_pipes_are_swapped():
    def body(core):
        core.set_flag("v", "mte2", 0)
        for _ in range(3):
            core.wait_flag("v", "mte2", 0)
            core.set_flag("v", "mte2", 0)  # swapped
            core.wait_flag("mte2", "v", 0)
            core.set_flag("v", "mte2", 0)

    with pytest.raises(npu.ProgramError) as raised:
        run(body)
    assert f"The set at {place('swapped')} names another flag" in str(raised.value)
    assert str(raised.value).endswith("Should it be set_flag(MTE2, V, 0)?")


def test_a_hang_names_the_set_that_a_condition_skips():
    def body(core):
        for turn in range(4):
            if turn < 2:
                core.set_flag("mte2", "v", 0)  # skipped
            core.wait_flag("mte2", "v", 0)

    with pytest.raises(npu.ProgramError, match=f"The last one is at {place('skipped')}: if a condition skips it"):
        run(body)


@pytest.mark.parametrize("waits", [0, 1])
def test_a_spare_set_is_one_fault(waits):
    def body(core):
        core.set_flag("v", "mte2", 0)
        core.set_flag("v", "mte2", 0)
        for _ in range(waits):
            core.wait_flag("v", "mte2", 0)

    assert titles(run(body)) == ["error: flag V->MTE2 id 0 is set twice, core vector0"]


def whole_tile(core, x, y, then="store"):
    t, half = core.ub.alloc((8, 128), "fp32"), core.ub.alloc((8, 128), "fp16")
    core.copy(t[:, :100], x)
    core.add(t, t, t)
    if then == "sum":
        core.reduce_sum(core.ub.alloc(8, "fp32"), t[:, 64:])
    core.cast(half, t)
    core.copy(y, half[:, 16:116] if then == "store too far" else half[:, :100])


TAIL = {"x": npu.Input((8, 100), "fp32"), "y": npu.Output((8, 100), "fp16")}


def test_work_on_lanes_that_are_never_used_only_warns():
    result = run(whole_tile, TAIL, sync="auto")
    assert titles(result) == ["warning: spare lanes of tensor t are uninitialised, core vector0"]
    assert np.array_equal(result.tensors["y"], (2 * result.tensors["x"]).astype(np.float16))


@pytest.mark.parametrize("then", ["sum", "store too far"])
def test_rubbish_that_reaches_a_result_is_one_error(then):
    (title,) = titles(run(whole_tile, TAIL, sync="auto", params={"then": then}))
    assert title.startswith("error: uninitialised read of")


def test_a_tensor_with_no_values_has_no_spare_lanes():
    def body(core):
        t = core.ub.alloc(64, "fp32")
        core.exp(t, t)

    assert titles(run(body)) == ["error: uninitialised read of UB bytes 0..255 (tensor t), core vector0"]


@pytest.mark.parametrize("seed", range(30))
def test_the_verdict_on_spare_lanes_agrees_with_following_nans(seed):
    rng = np.random.default_rng(seed)
    loaded, stored = 8 * int(rng.integers(4, 8)), 8 * int(rng.integers(1, 5))
    sums = [[slice(8 * at, 8 * at + 16) for at in rng.integers(0, 7, 3).tolist()] for _ in range(4)]

    def body(core, x, y):
        t, total = core.ub.alloc(64, "fp32"), core.ub.alloc(16, "fp32")
        core.copy(t[:loaded], x)
        for dst, a, b in sums:
            core.add(total, t[a], t[b])
            core.abs(t[dst], total)
        core.copy(y, t[:stored])

    model = np.where(np.arange(64) < loaded, 1.0, np.nan)
    all_rubbish = False
    for dst, a, b in sums:
        model[dst] = model[a] + model[b]
        all_rubbish |= np.isnan(model[dst]).all()
    tensors = {"x": npu.Input(loaded, "fp32"), "y": npu.Output(stored, "fp32")}
    assert run(body, tensors, sync="auto").failed == (all_rubbish or np.isnan(model[:stored]).any())
