"""Faults that users of the real hardware have reported, each reduced to a few lines."""

from functools import partial

import numpy as np
import pytest

import npusim as npu
from tests.support.checked import flag, line_with, run, titles

line = partial(line_with, __file__)
X_TO_Y = {"x": npu.Input(1024, "fp32"), "y": npu.Output(1024, "fp32")}


def refusal(*arguments, **keys):
    with pytest.raises(npu.ProgramError) as raised:
        run(*arguments, **keys)
    (found,) = raised.value.diagnostics
    return found


def guarded_only_in_a_loop(core, x, y, n=1):
    t = core.ub.alloc(1024, "fp32")
    core.copy(t, x)  # the load
    for _ in range(1, n):
        flag(core, "mte2", "v")
    core.div(t, t, 2.0)  # the divide
    flag(core, "v", "mte3")
    core.copy(y, t)


def test_a_wait_in_a_loop_of_no_trips_guards_nothing():
    result = run(guarded_only_in_a_loop, X_TO_Y)
    (race,) = result.diagnostics
    assert (race.kind, race.severity, race.where) == ("race", "error", (line("the divide"), line("the load")))
    assert "UB bytes 0..4095" in race.message and "Nothing orders MTE2 before V" in race.message
    assert np.array_equal(result.tensors["y"], result.tensors["x"] / 2), "the race is found though the values are right"
    assert run(guarded_only_in_a_loop, X_TO_Y, params={"n": 2}).diagnostics == []


def k_loop(core, a, b, c, primed=2, guard_l1=True):
    """Six steps of K through two slots of L1 and of L0."""
    a1, b1, a0, b0 = (
        buffer.ring(2, (64, 64), "fp16", name=name)
        for name, buffer in (("a1", core.l1), ("b1", core.l1), ("a0", core.l0a), ("b0", core.l0b))
    )
    total = core.l0c.alloc((64, 64), "fp32")
    for slot in range(primed):
        core.set_flag("m", "mte1", slot)
    for step, k in enumerate(core.tiles(384, 64)):
        slot = step % 2
        if guard_l1 and step >= 2:
            core.wait_flag("mte1", "mte2", slot)
        core.copy(a1[slot], a[:, k])  # the reload
        core.copy(b1[slot], b[k])
        flag(core, "mte2", "mte1", step)
        core.wait_flag("m", "mte1", slot)  # the first wait
        core.copy(a0[slot], a1[slot])  # the copy to L0
        core.copy(b0[slot], b1[slot])
        if guard_l1 and step < 4:
            core.set_flag("mte1", "mte2", slot)
        flag(core, "mte1", "m", slot)
        core.mmad(total, a0[slot], b0[slot], step > 0)
        core.set_flag("m", "mte1", slot)
    for slot in range(2):
        core.wait_flag("m", "mte1", slot)
    flag(core, "m", "fix")
    core.copy(c, total)


PRODUCT = {"a": npu.Input((64, 384), "fp16"), "b": npu.Input((384, 64), "fp16"), "c": npu.Output((64, 64), "fp32")}


def test_a_flag_that_is_never_primed_hangs():
    assert run(k_loop, PRODUCT, "cube").diagnostics == []
    hang = refusal(k_loop, PRODUCT, "cube", params={"primed": 1})
    title, first, *others, advice = hang.message.splitlines()
    assert (hang.kind, hang.where[0]) == ("deadlock", line("the first wait"))
    assert title == "deadlock in k_loop: 4 pipes wait for ever"
    assert "MTE1 waits for flag M->MTE1 id 1 (3 sets, 4 waits)" in first and "iteration 2 of 6" in first
    assert sorted(text.split()[2] for text in others) == ["FIX", "M", "MTE2"]
    assert "Prime the flag with set_flag(M, MTE1, 1)" in advice


@pytest.mark.parametrize("hbm_gbps", [10, 100_000])
def test_reloading_a_slot_that_is_still_read_races_at_any_speed(hbm_gbps):
    hardware = {"base": "ascend910b2", "memory": {"hbm_gbps": hbm_gbps}}
    race, _ = run(k_loop, PRODUCT, "cube", params={"guard_l1": False}, hardware=hardware).diagnostics
    title, reload, read, fix, *_ = race.message.splitlines()
    assert title == "race on L1 bytes 0..8191 (tensor a1_0), core cube0"
    assert reload == f"  {line('the reload')}  copy  MTE2 writes them, iteration 3 of 6"
    assert read == f"  {line('the copy to L0')}  copy  MTE1 may still be reading them, iteration 1 of 6"
    assert "set_flag(MTE1, MTE2)" in fix and race.count == 4


def test_a_set_under_a_condition_hangs_only_at_some_sizes():
    def body(core, size=8):
        for i in range(8):
            if i < size:
                core.set_flag("mte2", "v", i)
            core.wait_flag("mte2", "v", i)

    assert run(body).diagnostics == []
    assert "id 6 (0 sets, 1 wait), iteration 7 of 8" in refusal(body, params={"size": 6}).message


def test_a_ninth_id_is_refused():
    found = refusal(lambda core: flag(core, "mte2", "v", 8))
    assert (found.kind, found.message) == (
        "flag",
        "flag id 8 does not exist: ascend910b2 has 8 ids for each pair of pipes, 0 to 7",
    )


def test_a_pair_of_pipes_with_no_flags_is_refused():
    found = refusal(lambda core: flag(core, "m", "mte3"), units="cube")
    assert (found.kind, found.message) == (
        "flag",
        "a cube core of ascend910b2 has no flags from M to MTE3; use a barrier",
    )


def test_a_full_barrier_in_place_of_a_flag_is_right_but_slower():
    def body(core, x, y, barrier=False):
        tiles = core.ub.ring(8, 128, "fp32")
        for i, part in enumerate(core.tiles(1024, 128)):
            core.copy(tiles[i], x[part])
            if barrier:
                core.barrier("all")
            else:
                flag(core, "mte2", "mte3", i)
            core.copy(y[part], tiles[i])

    flags, barriers = (run(body, X_TO_Y, params={"barrier": barrier}) for barrier in (False, True))
    assert flags.diagnostics == barriers.diagnostics == []
    assert np.array_equal(flags.tensors["y"], barriers.tensors["y"]) and barriers.cycles > flags.cycles


def test_each_pair_of_pipes_has_its_own_ids():
    def two_pairs(core):
        core.set_flag("mte3", "v", 2)
        core.set_flag("v", "mte2", 2)
        core.wait_flag("mte3", "v", 2)
        core.wait_flag("v", "mte2", 2)

    def one_pair(core):
        for call in (core.set_flag, core.set_flag, core.wait_flag, core.wait_flag):
            call("mte3", "v", 2)

    assert run(two_pairs).diagnostics == []
    assert titles(run(one_pair)) == ["error: flag MTE3->V id 2 can be set twice before a wait, core vector0"]


@pytest.mark.parametrize(("preset", "warnings"), [("ascend910b2", 1), ("ascend910c", 1), ("ascend950pr", 0)])
def test_dependent_vector_instructions_warn_where_the_chip_needs_a_barrier(preset, warnings):
    def body(core, x):
        a, b = core.ub.alloc(1024, "fp32"), core.ub.alloc(1024, "fp32")
        core.copy(a, x)
        flag(core, "mte2", "v")
        core.add(a, a, a)
        core.add(b, a, a)

    result = run(body, {"x": X_TO_Y["x"]}, hardware=preset)
    assert titles(result) == ["warning: race on UB bytes 0..4095 (tensor a), core vector0"] * warnings
    assert not result.failed


@pytest.mark.parametrize(("m", "n", "races"), [(48, 48, 1), (32, 80, 0), (128, 128, 0)])
def test_only_a_small_matmul_chain_needs_a_barrier(m, n, races):
    def body(core, x):
        staged = core.l1.alloc((128, 128), "fp16")
        a, b, c = core.l0a.alloc((m, 16), "fp16"), core.l0b.alloc((16, n), "fp16"), core.l0c.alloc((m, n), "fp32")
        core.copy(staged, x)
        flag(core, "mte2", "mte1")
        core.copy(a, staged[:m, :16])
        core.copy(b, staged[:16, :n])
        flag(core, "mte1", "m")
        for step in range(4):
            core.mmad(c, a, b, step > 0)

    found = run(body, {"x": npu.Input((128, 128), "fp16")}, "cube").diagnostics
    assert [(each.severity, each.count, "Add barrier(M)" in each.message) for each in found] == [
        ("error", 3, True)
    ] * races


def test_a_flag_from_the_wrong_pipe_orders_nothing():
    def body(core, y):
        t = core.ub.alloc(1024, "fp32")
        core.iota(t)
        flag(core, "s", "mte3")
        core.copy(y, t)

    (race,) = run(body, {"y": X_TO_Y["y"]}).diagnostics
    assert "copy  MTE3 reads them" in race.message and "iota  V may still be writing them" in race.message


def test_a_round_trip_through_gm_needs_a_flag():
    def body(core, y):
        t, u = core.ub.alloc(1024, "fp32"), core.ub.alloc(1024, "fp32")
        core.iota(t)
        flag(core, "v", "mte3")
        core.copy(y, t)
        core.copy(u, y)

    result = run(body, {"y": X_TO_Y["y"]})
    assert titles(result) == ["error: race on GM bytes 0..4095 (tensor y), core vector0"]
    assert "Nothing orders MTE3 before MTE2" in result.diagnostics[0].message


def producer_and_consumer(core, w, tiles=16, slots=16, answer=False):
    for i in range(tiles):
        if core.has_cube:
            if answer and i >= slots:
                core.wait(1)
            core.store(w[i % slots, :1], 1)
            core.clean_cache()
            core.signal(0)
        else:
            core.wait(0)
            core.load(w[i % slots, :1])
            core.clean_cache()
            if answer and i < tiles - slots:
                core.signal(1)


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"tiles": 2}, []),
        ({"tiles": 15}, []),
        ({"tiles": 16}, ["flag"]),
        ({"tiles": 16, "slots": 2}, ["race", "flag"]),
        ({"tiles": 40, "slots": 15, "answer": True}, []),
        ({"tiles": 40, "slots": 16, "answer": True}, ["flag", "flag"]),
    ],
)
def test_a_cross_core_count_can_pass_15_however_kind_the_timing(params, expected):
    found = run(producer_and_consumer, {"w": npu.Workspace((16, 16), "int32")}, "mixed", params=params).diagnostics
    assert [each.kind for each in found] == expected
    assert all(each.severity == "error" and (each.kind == "race" or "count past 15" in each.message) for each in found)


@pytest.mark.parametrize(("stride", "by_copy", "faults"), [(1, False, 1), (16, False, 0), (1, True, 0)])
def test_scalar_stores_into_one_cache_line_are_an_error(stride, by_copy, faults):
    def body(core, y):
        word = y[core.index * stride :][:1]
        if by_copy:
            t = core.ub.alloc(1, "int32")
            core.store(t, 7)
            core.barrier("all")
            core.copy(word, t)
        else:
            core.store(word, 7)

    result = run(body, {"y": npu.Output(256, "int32", initial=0)}, cores=16)
    title = "error: scalar stores share the cache line at GM bytes 0..63 (tensor y), cores vector1 and vector0"
    assert titles(result) == [title] * faults
    assert [found.count for found in result.diagnostics] == [16 * 15 // 2] * faults  # each pair of cores


def test_an_overflow_of_ub_gives_the_table_and_the_size_that_fits():
    def body(core, size=48000):
        a, b = core.ub.alloc(size, "fp32"), core.ub.alloc(size, "fp32")
        core.fill(a, 0)
        core.fill(b, 0)

    found = refusal(body)
    title, a, b, fits = found.message.splitlines()
    assert found.kind == "capacity" and "384,000 B needed, 196,608 B available" in title
    assert a.split()[:2] == ["a", "192,000"] and b.split()[:2] == ["b", "192,000"] and "24,576" in fits
    assert run(body, params={"size": 24576}).diagnostics == []


@pytest.mark.parametrize(("on_purpose", "severity"), [(False, "error"), (True, "warning")])
def test_scratch_over_a_live_table_corrupts_it_and_is_named(on_purpose, severity):
    def body(core, y):
        table = core.ub.alloc(1024, "fp32", addr=0)
        scratch = core.ub.alloc(512, "fp32", addr=2048)
        table.tensor.may_alias = on_purpose
        core.fill(table, 1)
        core.fill(scratch, 2)  # the last writer
        core.copy(y, table)

    result = run(body, {"y": X_TO_Y["y"]}, sync="auto")
    assert result.tensors["y"].tolist() == [1] * 512 + [2] * 512
    assert titles(result) == [f"{severity}: tensors table and scratch overlap on UB bytes 2048..4095, core vector0"]
    assert result.diagnostics[0].where[1] == line("the last writer")


@pytest.mark.parametrize("width", [1, 100, 126, 128])
def test_rows_of_any_width_are_exact_or_refused(width):
    def body(core, x, y, blocks=False):
        t = core.ub.alloc((8, width), "fp32")
        core.copy(t, x, blocks=blocks)
        core.add(t, t, t)
        core.copy(y[1:-1, 1:-1], t, blocks=blocks)

    tensors = {"x": npu.Input((8, width), "fp32"), "y": npu.Output((10, width + 2), "fp32", initial=-7)}
    for blocks in (False, True):
        if blocks and width % 8:
            assert refusal(body, tensors, sync="auto", params={"blocks": True}).kind == "alignment"
            continue
        result = run(body, tensors, sync="auto", params={"blocks": blocks})
        assert result.diagnostics == []
        assert np.array_equal(result.tensors["y"], np.pad(2 * result.tensors["x"], 1, constant_values=-7))


@pytest.mark.parametrize("dtype", ["int8", "fp16", "fp32"])
@pytest.mark.parametrize("shape", [[8, 8], [16, 8], [17, 33]])
def test_the_library_transposes_partial_blocks_exactly(shape, dtype):
    result = npu.run({"kernel": "transpose", "params": {"shape": shape, "dtype": dtype}})
    assert result.diagnostics == [] and np.array_equal(result.tensors["y"], result.tensors["x"].T)


def test_a_raw_transpose_of_a_partial_block_is_refused():
    found = refusal(lambda core: core.transpose(core.ub.alloc((8, 8), "fp32"), core.ub.alloc((8, 8), "fp32")))
    assert found.kind == "alignment" and "16×8" in found.message


def test_a_side_output_has_bounds_of_its_own():
    def body(core, scales):
        t = core.ub.alloc(8, "fp32")
        core.fill(t, 1)
        for first in range(0, 9, 8):
            core.copy(scales[first : first + 8], t)  # the overrun

    found = refusal(body, {"scales": npu.Output(9, "fp32"), "after": npu.Output(64, "fp32")}, sync="auto")
    assert (found.kind, found.where) == ("bounds", (line("the overrun"),))
    assert found.message == "[8:16] is out of bounds for axis 0 of 'scales' (GM, 9 fp32), by 7"
