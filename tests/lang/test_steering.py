"""Kernels that loop, branch and index on values that they compute."""

import inspect
import json
import math

import numpy as np
import pytest
import yaml

import npusim as npu
from npusim.cli import main
from npusim.isa.vector import Elementwise
from npusim.runner import load_plan
from tests.support.random_programs import GM_TYPES, NUMPY_TYPES, SIDE, RandomKernel, SequentialCore

RNG = np.random.default_rng(0)
QUEUED_WAITS = {"base": "ascend910b2", "sync": {"cross_core_wait": "pipe"}}


def declared(body, tensors, **options):
    kernel = npu.kernel(**options)(body)
    kernel.tensors(lambda: tensors)
    return kernel


def keys(body, y, *, cores=1, sync=None, spare=(), hardware="ascend910b2", **inputs):
    """A run of `body(core, *inputs, y, *spare)`, where y starts as zeros of this shape."""
    tensors = {name: npu.Input(a.shape, "int32" if a.dtype.kind == "i" else "fp32") for name, a in inputs.items()}
    tensors |= {"y": npu.Output(y, "fp32", initial=0), **dict(spare)}
    return {"kernel": declared(body, tensors, sync=sync), "cores": cores, "inputs": inputs, "hardware": hardware}


def clean(run):
    """The result of a run that has no faults, and takes the same cycles without its values."""
    result = npu.run(run)
    assert not result.diagnostics
    assert npu.run(run, timing_only=True).cycles == result.cycles
    return result


def faults(run, **options):
    try:
        return npu.run(run, **options).diagnostics
    except npu.NpusimError as failure:
        return failure.diagnostics


def line(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_steering.py:{first + next(n for n, each in enumerate(lines) if text in each)}"


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def lookup(core, table, ids, y):
    index, rows = core.ub.alloc(ids.shape, "int32"), core.ub.ring(2, table.shape[1], "fp32")
    core.copy(index, ids)
    core.mul(index, index, 3)
    for n in core.my_tasks(len(ids)):
        row = rows.next()
        core.copy(row, table[core.load(index[n])])
        core.copy(y[n], row)


def test_a_lookup_by_indices_that_the_vector_unit_computed():
    table, ids = normal(60, 32), RNG.integers(0, 20, 24, np.int32)
    result = clean(keys(lookup, (24, 32), cores=3, table=table, ids=ids))
    assert np.array_equal(result.tensors["y"], table[3 * ids])
    assert f"steered by its own values at {line(lookup, 'core.load')}: the checks" in result.summary()


def halve(core, x, y):
    tile, top = core.ub.alloc(64, "fp32"), core.ub.alloc(8, "fp32")
    core.copy(tile, x)
    while True:
        core.reduce_max(top[:1], tile)
        if core.load(top[0]) < 1:
            break
        core.mul(tile, tile, 0.5)
    core.copy(y, tile)


@pytest.mark.parametrize(("peak", "halvings"), [(0.5, 0), (5, 3), (1000, 10)])
def test_a_loop_until_a_maximum_is_small(peak, halvings):
    x = np.linspace(0, peak, 64, dtype=np.float32)
    assert np.array_equal(clean(keys(halve, 64, x=x)).tensors["y"], x / 2**halvings)


class Following:
    """A core whose every load is followed, and noted."""

    def __init__(self, core):
        self.core, self.seen = core, []

    def __getattr__(self, name):
        return getattr(self.core, name)

    def load(self, src):
        self.seen.append(float(self.core.load(src)))
        return self.seen[-1]


@pytest.mark.parametrize("units", ["vector", "cube"])
@pytest.mark.parametrize("seed", range(12))
def test_random_kernels_see_the_values_of_a_sequential_run(units, seed):
    rng, cores = np.random.default_rng(seed), []
    gm = {name: rng.integers(-1, 2, (2 * SIDE,) * 2).astype(NUMPY_TYPES[kind]) for name, kind in GM_TYPES.items()}

    def body(core, x, y, a, h):
        cores.append(Following(core))
        RandomKernel(cores[-1], {"x": x, "y": y, "a": a, "h": h}, seed).run()

    kernel = declared(body, {name: npu.Input(gm[name].shape, kind) for name, kind in GM_TYPES.items()}, units=units)
    run = {"kernel": kernel, "cores": 1, "inputs": {name: each.copy() for name, each in gm.items()}}
    result = npu.run(run)
    assert not result.failed  # their scalar stores may share a cache line with a copy, which warns
    assert npu.run(run, timing_only=True).cycles == result.cycles
    body(SequentialCore(cores[0].chip, cores[0].builder.core), **gm)
    assert cores[0].seen == cores[1].seen == cores[2].seen
    assert all(np.array_equal(result.tensors[name], gm[name]) for name in gm)


def test_each_instruction_is_computed_once(monkeypatch):
    ran, execute = [], Elementwise.execute
    monkeypatch.setattr(Elementwise, "execute", lambda self, memory: (ran.append(self.op), execute(self, memory)))
    npu.run(keys(halve, 64, x=np.full(64, 5, np.float32)))
    assert ran == ["mul"] * 3


def packing(barrier):
    def pack(core, x, keep, y, counts):
        """Each core keeps some of its 8 rows, and stores them behind those that the cores after it keep."""
        flags, total = core.ub.alloc(8, "fp32"), core.ub.alloc(8, "fp32")
        totals, row = core.ub.alloc(counts.shape, "fp32"), core.ub.alloc(8, "fp32")
        core.copy(flags, keep[core.index])
        core.fill(total, 0)
        core.reduce_sum(total[:1], flags)
        core.copy(counts[core.index], total)
        if barrier:
            core.sync_all()
        core.copy(totals, counts)
        at = int(sum(core.load(totals[other, 0]) for other in range(core.index + 1, core.count)))
        for n in range(8):
            if core.load(flags[n]):
                core.copy(row, x[core.index, n])
                core.copy(y[at], row)
                at += 1

    x, keep = normal(4, 8, 8), (normal(4, 8) > 0).astype(np.float32)
    return keys(pack, (32, 8), cores=4, spare={"counts": npu.Workspace((4, 8), "fp32")}, x=x, keep=keep)


def test_cores_pack_their_rows_behind_each_others():
    run = packing(barrier=True)
    kept = run["inputs"]["x"][::-1][run["inputs"]["keep"][::-1] > 0]
    assert np.array_equal(clean(run).tensors["y"], np.pad(kept, ((0, 32 - len(kept)), (0, 0))))


@pytest.mark.parametrize("timing_only", [False, True])
def test_packing_without_its_barrier_is_a_race(timing_only):
    first = faults(packing(barrier=False), timing_only=timing_only)[0]
    assert first.kind == "race"
    assert {line(packing, "copy(totals"), line(packing, "copy(counts")} <= set(first.where)


def test_a_wait_that_is_issued_before_its_set():
    def late(core, x, y):
        tile = core.ub.alloc(8, "fp32")
        core.wait_flag("mte2", "v", 0)
        core.add(tile, tile, 2)
        core.set_flag("v", "s", 0)
        early = int(core.load(x[1]))  # known while V still waits
        core.copy(tile, x[8 * early : 8 * early + 8])
        core.set_flag("mte2", "v", 0)
        core.wait_flag("v", "s", 0)
        core.store(y[int(core.load(tile[0]))], 7)

    assert np.array_equal(clean(keys(late, 16, x=np.arange(16, dtype=np.float32))).tensors["y"], 7 * np.eye(16)[10])


def test_automatic_sync_is_honoured_before_it_is_placed():
    def exchange(core, x, y, box):
        mine, theirs = core.ub.alloc(8, "int32"), core.ub.alloc(8, "int32")
        core.wait(0, "mte2", "pair")
        core.copy(theirs, box[1 - core.index])
        core.fill(mine, core.load(x[core.index]).item())
        core.copy(box[core.index], mine)
        core.signal(0, "mte3", "pair")
        core.store(y[core.index, core.load(theirs[0])], 1)

    spare = {"box": npu.Workspace((2, 8), "int32")}
    run = keys(exchange, (2, 32), cores=2, spare=spare, hardware=QUEUED_WAITS, x=np.array([3, 5], np.int32))
    assert np.array_equal(clean(run).tensors["y"], np.eye(32)[[5, 3]])


def test_a_second_trace_starts_from_the_same_memory_and_prints_once(capsys):
    traces = []

    def count(core, y):
        traces.append(core.index)
        tile = core.ub.alloc(8, "fp32")
        core.copy(tile, y[0])
        core.add(tile, tile, 1)
        core.copy(y[0], tile)
        core.print("now", tile[:2])
        at = int(core.load(y[0, 0]))
        core.ub.alloc(core.ub.size - 32, "uint8")  # fits only without padding
        core.copy(y[at], tile)

    result = npu.run(run := keys(count, (3, 8)))
    assert traces == [0, 0]
    assert capsys.readouterr().out == f"vector0 {line(count, 'core.print')}: now [1. 1.]\n"
    assert result.tensors["y"][:, 0].tolist() == [1, 1, 0]
    assert clean(run).cycles == result.cycles


@npu.kernel
def bump(core, n):
    core.store(n[0], core.load(n[0]) + 2)


bump.tensors(lambda: {"n": npu.Input(1, "int32")})


@pytest.mark.parametrize("read", [lambda core, n: core.peek(n)[0], lambda core, n: core.load(n[0])])
def test_a_step_follows_an_earlier_steps_output(read):
    def marks(core, n, y):
        for at in range(read(core, n)):
            core.store(y[at], 1)

    second = declared(marks, {"n": npu.Input(1, "int32"), "y": npu.Output(8, "fp32", initial=0)})
    steps = [{"kernel": kernel, "cores": 1, "bind": {"n": "n"}} for kernel in (bump, bump, second, bump)]
    result = clean({"steps": steps, "inputs": {"n": [1]}})
    assert result.tensors["marks.y"].tolist() == [1] * 5 + [0] * 3
    assert result.tensors["n"].tolist() == [7]


def test_timing_alone_makes_only_the_values_that_steer():
    def never(rng, shape):
        raise AssertionError("the weights were made")

    def heavy(core, n, w, y):
        tile = core.ub.alloc(8, "fp32")
        for _ in range(2):
            for row in range(core.load(n[0])):
                core.copy(tile, w[row])
                core.copy(y[row], tile)

    tensors = {"n": npu.Input(1, "int32"), "w": npu.Input((4, 8), "fp32", random=never)}
    layer = declared(heavy, tensors | {"y": npu.Output((4, 8), "fp32")})
    steps = [{"kernel": kernel, "cores": 1, "bind": {"n": "n"}} for kernel in (layer, bump, layer)]
    launches = load_plan({"steps": steps, "inputs": {"n": [1]}}).trace().launches
    assert [len(stream.places) for launch in launches for stream in launch.streams.values()] == [6, 2, 14]


def test_a_skipped_step_still_reads_what_it_would_have():
    def save(core, n, old):
        core.store(old[0], core.load(n[0]))

    def compare(core, n, old):
        core.store(n[0], 10 * core.peek(n)[0] + core.peek(old)[0])

    tensors = {"n": npu.Input(1, "int32"), "old": npu.Workspace(1, "int32")}
    steps = [{"kernel": declared(body, tensors), "bind": {"n": "n", "old": "old"}} for body in (save, compare)]
    steps.insert(1, {"kernel": bump, "bind": {"n": "n"}})
    last = load_plan({"steps": [each | {"cores": 1} for each in steps], "inputs": {"n": [1]}}).trace().launches[-1]
    assert [stream.immediates for stream in last.streams.values()] == [[(31,)]]


def test_peek_refuses_what_no_step_has_written():
    def early(core, y, spare):
        core.store(spare[0], 1)
        core.peek(spare)

    (found,) = faults(keys(early, 8, spare={"spare": npu.Workspace(8, "int32")}))
    assert (found.kind, found.where) == ("uninitialised", (line(early, "core.peek"),))


def test_a_register_works_wherever_python_takes_a_number():
    def uses(core, x, n, y):
        two, ring = core.load(n[0]), core.ub.ring(2, 16, "fp32")
        tile = ring.next(4 * two)
        core.copy(tile, x[two : np.int64(8) + two])
        core.signal(two, scope="all")
        core.wait(2, scope="all")
        core.copy(y[: 4 * two], tile)
        assert (float(two), [5, 6, 7][two], f"{two:02}", round(two / 3), min(two, 1)) == (2.0, 7, "02", 1, 1)

    x = normal(16)
    assert np.array_equal(clean(keys(uses, 8, x=x, n=np.array([2], np.int32))).tensors["y"], x[2:10])
    (found,) = faults(keys(lambda core, x, y: y[core.load(x[0])], 8, x=x))
    assert "where a whole number is needed" in found.message


def test_an_unwritten_value_is_named_before_what_it_derails():
    def blind(core, y):
        tile = core.ub.alloc(8, "fp32")
        value = core.load(tile[0])
        core.store(y[int(value)], 1)

    cause, effect = faults(keys(blind, 8))
    assert (cause.kind, cause.where[0]) == ("uninitialised", line(blind, "core.load"))
    assert effect.where == (line(blind, "core.store"),)


def test_a_race_that_leads_to_a_deadlock_is_reported_as_a_race():
    def split(core, y):
        if core.index == 1:
            core.store(y[0], 1)
        if core.load(y[0]):
            core.sync_all()

    assert [found.kind for found in faults(keys(split, 8, cores=2))] == ["race", "deadlock"]


@pytest.mark.parametrize("timing_only", [False, True])
def test_a_value_behind_an_endless_wait_is_a_deadlock(timing_only):
    def waits(core, y):
        core.wait_flag("v", "s", 0)
        if core.load(y[0]):
            pass

    (found,) = faults(keys(waits, 8), timing_only=timing_only)
    assert (found.kind, found.where) == ("deadlock", (line(waits, "wait_flag"),))


def test_polling_is_refused_by_line():
    def polls(core, y):
        if core.index == 1:
            core.store(y[0], 1)
        while not core.load(y[0]):
            pass

    (found,) = faults(keys(polls, 8, cores=2))
    assert (found.kind, found.where) == ("unsupported", (line(polls, "while"),))
    assert "polls 'y'" in found.message


def test_reading_one_element_often_is_not_polling():
    def rereads(core, y):
        core.store(y[core.index, 1], sum(int(core.load(y[core.index, 0])) + 1 for _ in range(300)))

    assert clean(keys(rereads, (2, 32), cores=2)).tensors["y"][:, 1].tolist() == [300, 300]


@pytest.mark.parametrize("limits", [{"instructions": 2000}, {}])
def test_an_endless_loop_is_refused_by_line(limits, monkeypatch):
    monkeypatch.setattr("npusim.lang.budget._INSTRUCTIONS_PER_WORK", 20_000)
    (found,) = faults(keys(halve, 64, x=np.full(64, np.inf, np.float32)) | {"limits": limits})
    assert "limits.instructions" in found.message
    assert found.where[0] in [line(halve, text) for text in ("reduce_max", "core.load", "core.mul")]


def test_a_failure_unwinds_the_cores_that_wait():
    unwound = []

    def fails(core, y):
        try:
            if core.index == 1:
                raise ValueError("no")
            core.sync_all()
            int(core.load(y[0]))
        finally:
            unwound.append(core.index)

    (found,) = faults(keys(fails, 8, cores=2))
    assert found.message.startswith("ValueError: no")
    assert unwound == [1, 0]


def test_cores_that_pause_take_turns():
    mail = []

    def serve(core, y):
        while len(mail) < 1 - core.index:
            core.builder.pause()
        mail.append(core.index)

    npu.run(keys(serve, 8, cores=2))
    assert mail == [1, 0]
    mail.clear()
    assert faults(keys(serve, 8))[0].kind == "deadlock"


def test_print_shows_values_at_that_point_and_costs_nothing(capsys):
    def shows(core, x, y):
        tile = core.ub.alloc((2, 8), "fp32")
        core.copy(tile, x)
        value = core.load(tile[0, 1])
        core.print("before", tile[0, :2], value)
        core.mul(tile, tile, 2)
        core.print(tile[:, :2], "after")
        core.copy(y, tile)

    run = keys(shows, (2, 8), x=np.arange(16, dtype=np.float32).reshape(2, 8))
    first = f"vector0 {line(shows, 'before')}: before [0. 1.] 1.0\n"
    for timing_only in (False, True):
        result = npu.run(run, timing_only=timing_only)
        assert capsys.readouterr().out == f"{first}vector0 {line(shows, 'after')}:\n[[ 0.  2.]\n [16. 18.]] after\n"
    assert not any("steered" in note for note in result.notes)
    assert load_plan(run).trace().instruction_count == result.instructions
    assert not capsys.readouterr().out


KERNEL = """
import npusim as npu

@npu.kernel
def settle(core, x, y, *, step=2):
    tile, top = core.ub.alloc(64, "fp32"), core.ub.alloc(8, "fp32")
    core.copy(tile, x)
    core.reduce_max(top[:1], tile)
    while core.load(top[0]) > 0:
        core.sub(tile, tile, step)
        core.reduce_max(top[:1], tile)
    core.print("settled at", top[0])
    core.copy(y, tile)

settle.tensors(lambda: {"x": npu.Input(64, "fp32"), "y": npu.Output(64, "fp32")})
settle.tunable(lambda: {"step": [1, 2, 8]})
settle.reference(lambda x: {"y": x - 16})
"""


def test_the_commands_take_a_steered_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "k.py").write_text(KERNEL)
    run = {"kernel": "k.py:settle", "cores": 1, "inputs": {"x": [16] * 64}}
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(run))

    def command(*words):
        assert main(list(words)) == 0
        return capsys.readouterr()

    out, err = command("run", "a.yaml", "--json")
    assert err == "vector0 k.py:12: settled at 0.0\n"
    explained = command("explain", "a.yaml").out
    assert explained.count("settled at") == 1
    assert "k.py:9" in explained
    command("dump", "a.yaml", "--out", "b.yaml")
    assert npu.run("b.yaml").cycles == json.loads(out)["cycles"]
    command("tune", "a.yaml")
    assert yaml.safe_load((tmp_path / "a.tuned.yaml").read_text())["params"]["step"] == 8
    command("sweep", "a.yaml", "--over", "params.step=2,4")


def test_a_register_takes_the_rest_of_pythons_arithmetic():
    def body(core, x, y):
        n, tile = core.load(x[0]), core.ub.alloc(8, "fp32")
        found = [n**2, 2**n, n**n, +n, *divmod(7, n), math.trunc(n / 2), len([0] * n)]
        assert list(map(int, found)) == [9, 8, 27, 3, 2, 1, 1, 3]
        core.iota(tile, 1, n)
        core.copy(y, tile)

    assert clean(keys(body, 8, x=np.array([3], np.int32))).tensors["y"].tolist() == list(range(1, 25, 3))


def test_an_integer_register_cannot_be_divided_by_zero():
    def body(core, x, y):
        core.store(y[0], 5 // core.load(x[0]))

    [fault] = faults(keys(body, 8, x=np.array([0], np.int32)))
    assert (fault.kind, fault.where) == ("bounds", (line(body, "//"),))


@pytest.mark.parametrize(("index", "kinds"), [(65535, []), (65536, ["bounds"])])
def test_a_gather_of_halves_reaches_only_so_far_on_the_950(index, kinds):
    def body(core, y):
        table, found, at = core.ub.alloc(66000, "fp16"), core.ub.alloc(16, "fp16"), core.ub.alloc(16, "int32")
        core.fill(table, 1)
        core.fill(at, index)
        core.gather(found, table, at)

    assert [each.kind for each in faults(keys(body, 8, hardware="ascend950pr"))] == kinds
    assert not faults(keys(body, 8))


@pytest.mark.parametrize(
    ("cut", "kinds"),
    [(lambda x, n: x[n], ["bounds"]), (lambda x, n: x[n : n + 1], ["bounds"]), (lambda x, n: x[n:][0], [])],
)
def test_a_negative_register_is_no_place_in_a_table(cut, kinds):
    def body(core, x, y):
        core.load(cut(x, core.load(x[0])))

    assert [each.kind for each in faults(keys(body, 8, x=np.array([-2, 5, 6], np.int32)))] == kinds


def test_a_store_keeps_the_low_bits_of_a_register():
    def body(core, x, y):
        word = core.ub.alloc(1, "int32")
        core.store(word[0], core.load(x[0]) * 2**16 + 7)
        core.store(y[0], core.load(word[0]))

    assert npu.run(keys(body, 1, x=np.array([2**16], np.int32))).tensors["y"].tolist() == [7]
