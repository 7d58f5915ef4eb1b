"""Footprints, atomics, the unit flag, order through other cores, and reads of what was never written."""

import pytest

import npusim as npu
from tests.support.checked import flag, run, titles

MATRIX = {"y": npu.Output((16, 64), "fp32", initial=0)}


def ones(core, shape=(16, 8)):
    t = core.ub.alloc(shape, "fp32")
    core.fill(t, 1)
    return t


def test_interleaved_columns_do_not_race_and_one_shared_column_does():
    def body(core, y, step=8):
        core.copy(y[:, core.index * step :][:, :8], ones(core))

    assert run(body, MATRIX, sync="auto", cores=8).diagnostics == []
    (race,) = run(body, MATRIX, sync="auto", cores=8, params={"step": 7}).diagnostics
    # Column 7 of 16 rows that are 256 bytes apart.
    assert race.message.startswith("race on 64 of GM bytes 28..3871 (tensor y), cores vector1 and vector0")
    assert race.count == 7


@pytest.mark.parametrize(("second", "races"), [("add", 0), ("max", 1), (None, 1)])
def test_only_atomics_of_one_kind_share_bytes(second, races):
    def body(core, y):
        core.copy(y[:, :8], ones(core), atomic=second if core.index else "add")

    assert [found.kind for found in run(body, MATRIX, sync="auto", cores=2).diagnostics] == ["race"] * races


def test_a_read_must_follow_every_atomic_and_not_only_the_last():
    def body(core, y):
        t = ones(core)
        core.copy(y[:, :8], t, atomic="add")
        if core.index:
            core.sync_all(cores=[1, 2])
        if core.index == 2:
            core.copy(t, y[:, :8])

    assert titles(run(body, MATRIX, sync="auto", cores=3)) == [
        "error: race on 512 of GM bytes 0..3871 (tensor y), cores vector2 and vector0"
    ]


def test_an_atomic_reads_what_it_updates():
    result = run(
        lambda core, y: core.copy(y, ones(core), atomic="add"), {"y": npu.Output((16, 8), "fp32")}, sync="auto"
    )
    assert titles(result) == ["error: uninitialised read of GM bytes 0..511 (tensor y), core vector0"]


def test_a_fault_in_every_iteration_on_every_core_is_reported_once():
    def body(core):
        t = core.ub.alloc(8, "fp32")
        for _ in range(1000):
            core.fill(t, 0)

    (found,) = run(body, cores=24).diagnostics
    assert found.count == 999 * 24
    assert found.message.endswith("This happens 23,976 times, on vector0, vector1, vector2 and 21 more.")


def test_a_long_list_of_faults_is_cut(tmp_path):
    head = "sync: manual\ntensors: {t: {space: ub, shape: [8], dtype: fp32}}\nstreams:\n  vector0:\n"
    (tmp_path / "many.yaml").write_text(head + "    - {op: fill, dst: t, value: 0}\n" * 61)
    found = titles(npu.run(tmp_path / "many.yaml"))
    assert (len(found), found[-1]) == (51, "warning: 10 more not shown. Mend those above, and run again.")


def test_a_read_that_races_with_its_write_is_not_also_uninitialised():
    def body(core, w):
        t = ones(core)
        core.copy(*((w, t) if core.index else (t, w)))

    assert [
        found.kind for found in run(body, {"w": npu.Workspace((16, 8), "fp32")}, sync="auto", cores=2).diagnostics
    ] == ["race"]


@pytest.mark.parametrize(
    ("pad", "expected"), [(0.0, []), (None, ["error: uninitialised read of UB bytes 20..31 (tensor t), core vector0"])]
)
def test_the_tail_of_a_loaded_block_is_rubbish_unless_padded(pad, expected):
    def body(core, x):
        t = core.ub.alloc(8, "fp32")
        core.fill(t, 0)
        core.copy(t[:5], x, pad=pad)
        core.reduce_sum(core.ub.alloc(1, "fp32"), t)

    assert titles(run(body, {"x": npu.Input(5, "fp32")}, sync="auto")) == expected


def test_the_tail_of_a_loaded_block_races():
    def body(core, x):
        t = core.ub.alloc(8, "fp32")
        core.copy(t[:5], x)
        core.store(t[7:], 1)

    assert titles(run(body, {"x": npu.Input(5, "fp32")})) == ["error: race on UB bytes 28..31 (tensor t), core vector0"]


def test_scopes_reuse_bytes_freely_but_do_not_inherit_values():
    def body(core, forget=False):
        for name in "abab":
            with core.scope():
                t = core.ub.alloc(64, "fp32", name=name)
                if not (forget and name == "b"):
                    core.fill(t, 1)
                core.load(t[9:10])

    assert run(body, sync="auto").diagnostics == []
    assert titles(run(body, sync="auto", params={"forget": True})) == [
        "error: tensors b and a overlap on UB bytes 36..39, core vector0"
    ]


def test_a_second_name_at_a_chosen_address_only_warns():
    def body(core):
        core.fill(core.ub.alloc(64, "fp32", name="a"), 1)
        core.load(core.ub.alloc(64, "int32", name="b", addr=0)[:1])

    assert titles(run(body, sync="auto")) == ["warning: tensors b and a overlap on UB bytes 0..3, core vector0"]


@pytest.mark.parametrize(("halves", "faults"), [((0, 8), 0), ((0, 0), 2)])
def test_steps_can_each_write_a_part_of_a_tensor(halves, faults):
    tensors = {"y": {"shape": [16], "dtype": "fp32"}, "t": {"space": "ub", "shape": [16], "dtype": "fp32"}}
    fill, load = {"op": "fill", "dst": "t", "value": 1}, {"op": "copy", "dst": "t", "src": "y"}
    streams = [[fill, {"op": "copy", "dst": f"y[{at}:{at + 8}]", "src": "t[:8]"}] for at in halves] + [[load]]
    found = npu.run({"tensors": tensors, "steps": [{"streams": {"vector0": each}} for each in streams]}).diagnostics
    assert ["GM bytes 32..63" in each.message for each in found] == [True] * faults


def test_launches_are_ordered_and_only_gm_outlives_them():
    tensors = {"w": {"space": "gm", "shape": [8], "dtype": "fp32"}, "t": {"space": "ub", "shape": [8], "dtype": "fp32"}}
    store, load = ({"op": "copy", "dst": dst, "src": src} for dst, src in ("wt", "tw"))
    first = {"name": "first", "streams": {"vector0": [{"op": "fill", "dst": "t", "value": 1}, store]}}
    for streams, expected in (
        ({"vector1": [load]}, []),
        ({"vector0": [store]}, ["error: uninitialised read of UB bytes 0..31 (tensor t), core vector0, in second"]),
    ):
        assert (
            titles(npu.run({"tensors": tensors, "steps": [first, {"name": "second", "streams": streams}]})) == expected
        )


def test_a_round_trip_through_another_core_orders_two_pipes_of_one():
    def body(core, x, pipe="mte2"):
        t = core.ub.alloc(8, "fp32")
        if core.has_cube:
            core.wait(0)
            core.signal(1)
            return
        core.copy(t, x)
        core.signal(0, pipe)
        core.wait(1)
        core.exp(t, t)

    tensors = {"x": npu.Input(8, "fp32")}
    assert run(body, tensors, "mixed").diagnostics == []
    assert [(found.kind, found.count) for found in run(body, tensors, "mixed", params={"pipe": "v"}).diagnostics] == [
        ("race", 2)
    ]


def test_a_wait_may_be_issued_before_its_set():
    def body(core, x):
        t = core.ub.alloc(8, "fp32")
        core.wait_flag("mte2", "v", 0)
        core.exp(t, t)
        core.copy(t, x)
        core.set_flag("mte2", "v", 0)

    assert run(body, {"x": npu.Input(8, "fp32")}).diagnostics == []


def operands_in_l0(core, x):
    staged = core.l1.alloc((16, 16), "fp16")
    a, b = core.l0a.alloc((16, 16), "fp16"), core.l0b.alloc((16, 16), "fp16")
    core.copy(staged, x)
    flag(core, "mte2", "mte1")
    core.copy(a, staged)
    core.copy(b, staged)
    flag(core, "mte1", "m")
    return staged, a, b, core.l0c.alloc((16, 16), "fp32", name="c")


TILES = {"x": npu.Input((16, 16), "fp16"), "y": npu.Output((2, 16, 16), "fp32", initial=0)}


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("again", []),
        ("reload", ["error: race on L0A bytes 0..511 (tensor a), core cube0"]),
        ("overwrite", ["error: race on L0C bytes 0..1023 (tensor c), core cube0"]),
        ("fill", ["error: L0C blocks are left full at exit, core cube0"]),
    ],
)
def test_the_unit_flag_orders_only_l0c_and_only_its_users(ending, expected):
    def body(core, x, y):
        staged, a, b, c = operands_in_l0(core, x)
        core.mmad(c, a, b, unit_flag=3)
        core.copy(y[0], c, unit_flag=3)
        if ending == "reload":
            flag(core, "fix", "mte1")
            core.copy(a, staged)
        else:
            core.mmad(c, a, b, unit_flag=0 if ending == "overwrite" else 3)
        if ending == "again":
            core.copy(y[1], c, unit_flag=3)

    assert titles(run(body, TILES, "cube")) == expected


@pytest.mark.parametrize("barrier", [True, False])
@pytest.mark.parametrize("plain_copy", ["before", "after"])
def test_a_plain_copy_out_can_lean_on_one_under_the_unit_flag(plain_copy, barrier):
    def body(core, x, y):
        _, a, b, c = operands_in_l0(core, x)
        core.mmad(c, a, b, unit_flag=3)
        if plain_copy == "before":
            flag(core, "m", "fix")
        core.copy(y[0], c, unit_flag=0 if plain_copy == "before" else 3)
        if barrier:
            core.barrier("fix")
        core.copy(y[1], c, unit_flag=3 if plain_copy == "before" else 0)
        if plain_copy == "before":
            core.mmad(c, a, b, unit_flag=2)

    assert titles(run(body, TILES, "cube")) == ["error: race on L0C bytes 0..1023 (tensor c), core cube0"] * (
        not barrier
    )


@pytest.mark.parametrize(("signals", "races"), [(True, 0), (False, 1)])
def test_a_cube_core_races_with_the_vector_core_whose_ub_it_writes(signals, races):
    def body(core, x, y):
        t = core.ub.alloc((16, 16), "fp32", name="t")
        if core.has_cube:
            _, a, b, c = operands_in_l0(core, x)
            core.mmad(c, a, b)
            core.copy(t, c, peer=1)
            core.copy(t, c, peer=1)  # automatic sync must keep these two apart
            core.signal(0, "fix" if signals else "mte2")
            return
        core.wait(0, "mte3")
        if core.lane:
            core.copy(y[0], t)
        else:
            core.fill(t, 0)

    found = titles(run(body, TILES, "mixed", "auto", hardware="ascend950pr"))
    assert len(found) == races and all(
        "race on UB bytes 0..1023 (tensor t), cores vector1 and cube0" in t for t in found
    )
