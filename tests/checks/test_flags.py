"""Hangs, flag faults between cores, and sync that can go."""

from dataclasses import replace
from functools import partial

import pytest

import npusim as npu
from npusim.checks import check
from npusim.isa.program import Program, SyncRules
from tests.support.checked import flag, line_with, run, titles

line = partial(line_with, __file__)


def hang(body, **keys):
    """The lines under the title, without their places."""
    with pytest.raises(npu.ProgramError) as raised:
        run(body, **keys)
    *stops, advice = raised.value.diagnostics[0].message.splitlines()[1:]
    return [*(stop.split(maxsplit=1)[1] for stop in stops), advice.strip()]


def test_a_hang_lists_the_set_that_names_the_wrong_id():
    def body(core):
        core.set_flag("mte2", "v", 0)  # the wrong id
        core.wait_flag("mte2", "v", 1)
        core.barrier("all")

    assert hang(body) == [
        "wait_flag  V waits for flag MTE2->V id 1 (0 sets, 1 wait), on vector0",
        "barrier  S waits for every pipe to drain, on vector0",
        "set_flag  flag MTE2->V id 0 is left set (1 set, 0 waits), on vector0",
        f"The set at {line('the wrong id')} names another flag, and has no wait. Should it be set_flag(MTE2, V, 1)?",
    ]


def test_a_full_queue_can_keep_a_later_set_from_being_issued():
    def body(core, fills=8):
        t = core.ub.alloc((64, 8), "fp32")
        core.wait_flag("mte2", "v", 0)
        for row in range(fills):
            core.fill(t[row], 0)
        core.set_flag("mte2", "v", 0)  # the late set

    assert run(body).diagnostics == []
    assert hang(body, params={"fills": 40})[:2] == [
        f"wait_flag  V waits for flag MTE2->V id 0 (1 set, 1 wait), whose set at {line('the late set')} "
        "is never issued, on vector0",
        "fill  S cannot issue it, since the queue of V is full, iteration 33 of 40, on vector0",
    ]


def test_cores_that_wait_for_each_other_are_a_circle():
    def body(core):
        core.wait(core.has_cube + 0)
        core.signal(core.has_vector + 0)

    assert hang(body, units="mixed")[-1].startswith("These wait for each other in a circle")


def test_a_barrier_names_the_core_that_is_stuck_before_it():
    def body(core):
        if core.index == 1:
            core.wait_flag("v", "mte3", 0)
        core.sync_all()

    stops = hang(body, cores=3)
    assert stops[0].startswith("wait_flag  MTE3 waits for flag V->MTE3 id 0 (0 sets, 1 wait), on vector1")
    assert stops[1].startswith("sync_all  S waits for the barrier between cores, which vector1 cannot reach yet")


def test_a_copy_out_under_the_unit_flag_hangs_if_no_mmad_hands_over():
    def body(core, y):
        a, b = core.l0a.alloc((16, 16), "fp16"), core.l0b.alloc((16, 16), "fp16")
        c = core.l0c.alloc((16, 16), "fp32")
        core.mmad(c, a, b, unit_flag=2)
        core.copy(y, c, unit_flag=3)

    stop, advice = hang(body, tensors={"y": npu.Output((16, 16), "fp32")}, units="cube")
    assert stop == "copy  FIX waits under the unit flag for M to fill its L0C blocks, on cube0"
    assert advice.startswith("Give unit_flag=3 to a tile's last mmad")


def test_a_copy_out_that_is_issued_before_its_mmad_is_told_to_follow_it():
    def body(core, y):
        a, b = core.l0a.alloc((16, 16), "fp16"), core.l0b.alloc((16, 16), "fp16")
        c = core.l0c.alloc((16, 16), "fp32")
        core.copy(y, c, unit_flag=3)
        core.mmad(c, a, b, unit_flag=3)

    stop, advice = hang(body, tensors={"y": npu.Output((16, 16), "fp32")}, units="cube")
    assert stop.startswith("copy  FIX waits under the unit flag")
    assert "Issue its copy out after them" in advice


def test_a_signal_that_nobody_takes_is_an_error():
    def body(core):
        if core.has_cube:
            core.signal(3)
        elif core.lane == 0:
            core.wait(3)

    result = run(body, units="mixed")
    assert titles(result) == ["error: cross-core flag 3 (scope group) is left raised at exit, core cube0"]
    assert "no wait on vector1 takes it" in result.diagnostics[0].message


@pytest.mark.parametrize(
    ("senders", "receivers", "unordered"),
    [
        ("fix fix", "v v", None),
        ("fix fix", "s v", None),
        ("fix mte2", "v v", "signals"),
        ("fix fix", "v mte2", "waits"),
    ],
)
def test_two_pipes_that_share_a_cross_core_id_can_swap(senders, receivers, unordered):
    def body(core):
        for pipe in (senders if core.has_cube else receivers).split():
            (core.signal if core.has_cube else core.wait)(0, pipe)

    found = titles(run(body, units="mixed", hardware="ascend950pr"))
    assert [title.split()[1] for title in found] == [unordered] * bool(unordered)


@pytest.mark.parametrize(("work_between", "severity"), [(False, "warning"), (True, "error")])
def test_swapped_signals_are_an_error_once_work_can_start_on_the_wrong_one(work_between, severity):
    def body(core):
        if core.has_cube:
            core.signal(0, "fix")
            core.signal(0, "mte2")
        else:
            core.wait(0)
            if work_between:
                core.fill(core.ub.alloc(8, "fp32"), 0)
            core.wait(0)

    assert [found.severity for found in run(body, units="mixed").diagnostics] == [severity]


def kinds_under(rules, body):
    (launch,) = run(body).program.launches
    return [(found.kind, found.severity) for found in check(Program([], [replace(launch, rules=rules)]))]


@pytest.mark.parametrize(("calls", "strict", "lax"), [("set wait set wait", 1, 0), ("set set wait wait", 1, 1)])
def test_a_launch_may_ask_only_that_a_wait_is_issued_between_two_sets(calls, strict, lax):
    def body(core):
        for call in calls.split():
            (core.set_flag if call == "set" else core.wait_flag)("mte2", "v", 0)

    assert kinds_under(SyncRules(), body) == [("flag", "error")] * strict
    assert kinds_under(SyncRules(strict_sets=False), body) == [("flag", "error")] * lax


def test_a_launch_says_where_its_compiler_adds_barriers():
    def body(core):
        t = core.ub.alloc(64, "fp32")
        core.fill(t, 1)
        core.add(t, t, t)

    assert kinds_under(SyncRules(), body) == [("race", "warning")]
    assert kinds_under(SyncRules(compiler_barriers=()), body) == [("race", "error")]


def over_synchronised(core, x, y, spare=True):
    t = core.ub.alloc(256, "fp32")
    core.set_flag("mte3", "mte2", 0)
    for part in core.tiles(1024, 256):
        core.wait_flag("mte3", "mte2", 0)
        core.copy(t, x[part])
        core.set_flag("mte2", "v", 0)
        core.wait_flag("mte2", "v", 0)
        if spare:
            core.barrier("v")  # spare barrier
            core.set_flag("mte2", "mte3", 0)  # spare set
            core.wait_flag("mte2", "mte3", 0)  # spare wait
        core.exp(t, t)
        core.barrier("v")
        core.exp(t, t)
        core.set_flag("v", "mte3", 0)
        core.wait_flag("v", "mte3", 0)
        core.copy(y[part], t)
        core.set_flag("mte3", "mte2", 0)
    core.wait_flag("mte3", "mte2", 0)


X_TO_Y = {"x": npu.Input(1024, "fp32"), "y": npu.Output(1024, "fp32")}


def test_only_lines_that_no_iteration_needs_are_redundant():
    found = run(over_synchronised, X_TO_Y).redundant_sync()
    assert [(each.where, each.count) for each in found] == [
        ((line("spare barrier"),), 4),
        ((line("spare set"), line("spare wait")), 8),
    ]
    lean = run(over_synchronised, X_TO_Y, params={"spare": False})
    assert lean.diagnostics == lean.redundant_sync() == []


def test_of_two_barriers_that_do_one_job_only_one_can_go():
    def body(core, x):
        t = core.ub.alloc(1024, "fp32")
        core.copy(t, x)
        core.barrier("all")
        core.barrier("all")  # the second
        core.exp(t, t)

    assert [found.where for found in run(body, {"x": X_TO_Y["x"]}).redundant_sync()] == [(line("the second"),)]


def test_automatic_sync_and_faulty_programs_get_no_list():
    def faulty(core):
        flag(core, "v", "mte2")
        core.set_flag("mte2", "v", 0)

    assert run(faulty).redundant_sync() == []
    assert npu.run({"kernel": "elementwise", "params": {"size": 100_000, "tile": 512}}).redundant_sync() == []
