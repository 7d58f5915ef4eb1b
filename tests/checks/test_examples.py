"""The exact words for each example in programs/faults/."""

import pytest

import npusim as npu
from npusim.cli import main
from npusim.files.reading import PROGRAMS

FAULTS = PROGRAMS / "faults"
EXPECTED = {
    "counter_overflow": [
        "flag",
        "error: cross-core flag 0 (scope group) can count past 15, cores cube0 and vector0",
        "  counter_overflow.py:8   signal  FIX of cube0 can raise the count of vector0 to 16, iteration 16 of 20",
        "  counter_overflow.py:10  wait    S of vector0 may not have lowered it yet, iteration 1 of 20",
        "  Signals past the limit are lost. Wait for a signal back at least once in every 15.",
        "  This happens 120 times, on cube0, cube1, cube2 and 21 more.",
    ],
    "deadlock": [
        "deadlock",
        "error: deadlock in move: 96 pipes wait for ever",
        "  deadlock.py:10  wait_flag  MTE2 waits for flag MTE3->MTE2 id 1 (3 sets, 4 waits), whose set at "
        "deadlock.py:15 is stuck too, iteration 2 of 6, on vector0, vector1, vector2 and 45 more",
        "  deadlock.py:13  wait_flag  MTE3 waits for flag MTE2->MTE3 id 1 (3 sets, 3 waits), whose set at "
        "deadlock.py:12 is stuck too, iteration 2 of 6, on vector0, vector1, vector2 and 45 more",
        "  This wait comes before its set. Prime the flag with set_flag(MTE3, MTE2, 1) before it.",
    ],
    "flag_id": [
        "flag",
        "error: flag_id.yaml:5: flag id 8 does not exist: ascend910b2 has 8 ids for each pair of pipes, 0 to 7",
    ],
    "left_set": [
        "flag",
        "error: flag V->MTE2 id 1 is left set at exit, core vector0",
        "  left_set.yaml:5  set_flag  V sets it, and no wait takes it",
        "  It outlives the kernel, and can release a wait of the next too early. Add a last wait_flag.",
    ],
    "misaligned": [
        "alignment",
        "error: misaligned.yaml:6: 't' (UB, 64 fp32) starts at byte 16, but a vector instruction needs a multiple of "
        "32 bytes",
    ],
    "missed_barrier": [
        "deadlock",
        "error: deadlock in streams: 1 pipe waits for ever",
        "  missed_barrier.yaml:5  sync_all  S waits for the barrier between cores, which vector1 will reach only "
        "once, on vector0",
        "  Every core that takes part must reach the barrier, and equally often.",
    ],
    "out_of_bounds": [
        "bounds",
        "error: out_of_bounds.yaml:9: [8:16] is out of bounds for axis 0 of 'scales' (GM, 9 fp32), by 7",
    ],
    "overlap": [
        "uninitialised",
        "error: tensors table and scratch overlap on UB bytes 128..255, core vector0",
        "  overlap.yaml:10  copy  MTE3 reads them as table",
        "  overlap.yaml:9   fill  V wrote them last, as scratch",
        "  The values of table are lost. Move one of the tensors, or finish with table before writing scratch.",
    ],
    "race": [
        "race",
        "error: race on UB bytes 0..8191 (tensor a), core vector0",
        "  race.py:8   copy  MTE2 writes them, iteration 2 of 6",
        "  race.py:11  copy  MTE3 may still be reading them, iteration 1 of 6",
        "  Nothing orders MTE3 before MTE2. Add set_flag(MTE3, MTE2) after line 11 and wait_flag before line 8.",
        "  The wait belongs to a later iteration, so also set the flag before the loop, and wait after it.",
        "  This happens 208 times, on vector0, vector1, vector2 and 45 more.",
    ],
    "race_between_cores": [
        "race",
        "error: race on 512 of GM bytes 96..3967 (tensor w), cores vector2 and vector0",
        "  race_between_cores.yaml:10  copy  MTE2 of vector2 reads them",
        "  race_between_cores.yaml:8   copy  MTE3 of vector0 may be writing them",
        "  Nothing orders vector0 and vector2. Add sync_all between them, or give each core its own bytes.",
    ],
    "race_in_pipe": [
        "race",
        "warning: race on UB bytes 0..1023 (tensor a), core vector0",
        "  race_in_pipe.yaml:8  add   V writes them",
        "  race_in_pipe.yaml:7  fill  V may still be writing them",
        "  V can overlap its own instructions. Add barrier(V) before line 8, as the vendor's compiler would.",
    ],
    "redundant_sync": [
        "flag",
        "warning: barrier(ALL) orders nothing that is not ordered without it",
        "  redundant_sync.yaml:11  barrier",
        "  Remove this line, to save 1 instruction.",
    ],
    "set_twice": [
        "flag",
        "error: flag MTE2->V id 0 can be set twice before a wait, core vector0",
        "  set_twice.yaml:7  set_flag   MTE2 sets it again",
        "  set_twice.yaml:6  wait_flag  V may not have taken the last set",
        "  A flag is one bit, so a set can be lost and a wait hang. Use another id, or add set_flag(V, MTE2) after "
        "line 6 and wait_flag before line 7.",
    ],
    "shared_cache_line": [
        "race",
        "error: scalar stores share the cache line at GM bytes 0..63 (tensor counts), cores vector1 and vector0",
        "  shared_cache_line.yaml:8  store  S of vector1 writes GM bytes 4..7",
        "  shared_cache_line.yaml:6  store  S of vector0 writes GM bytes 0..3",
        "  Each core writes the whole line back, so values can be lost. Keep the cores' values 64 bytes apart, or "
        "copy them out of UB.",
    ],
    "uninitialised": [
        "uninitialised",
        "error: uninitialised read of UB bytes 192..255 (tensor t), core vector0",
        "  uninitialised.yaml:9  reduce_sum  V reads them",
        "  Nothing has written them. Write them first, or read only the part that holds values.",
    ],
    "unwritten_output": [
        "uninitialised",
        "error: unwritten_output.yaml:3: output y is left partly unwritten",
        "  Nothing writes GM bytes 384..399, so they hold whatever was there before.",
        "  Write them, or give the tensor initial values.",
    ],
}


def test_every_example_is_listed():
    assert sorted(path.stem for path in FAULTS.glob("*.yaml")) == sorted(EXPECTED)


@pytest.mark.parametrize("name", EXPECTED)
def test_the_message(name):
    try:
        result = npu.run(FAULTS / f"{name}.yaml")
        (found,) = result.diagnostics + result.redundant_sync()
    except npu.ProgramError as refusal:
        (found,) = refusal.diagnostics
    kind, *lines = EXPECTED[name]
    assert (found.kind, str(found).splitlines()) == (kind, lines)


def test_errors_fail_a_run_and_warnings_do_not():
    assert [main(["run", str(FAULTS / f"{name}.yaml")]) for name in ("race", "deadlock", "race_in_pipe")] == [1, 1, 0]


def test_a_timing_only_run_skips_races_but_still_hangs():
    assert [main(["run", str(FAULTS / f"{name}.yaml"), "--timing-only"]) for name in ("race", "deadlock")] == [0, 1]


def test_redundant_sync_is_listed_only_on_request(capsys):
    for options in ([], ["--redundant-sync"]):
        assert main(["run", str(FAULTS / "redundant_sync.yaml"), *options]) == 0
        assert ("redundant_sync.yaml:11" in capsys.readouterr().out) == bool(options)
