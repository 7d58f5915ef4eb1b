"""The examples' values, their sync when a line of it is lost, and the other commands on them."""

import re

import numpy as np
import pytest
import yaml

import npusim
from npusim.cli import main
from tests.support.ascendc import needs_compiler
from tests.support.examples import PROGRAMS

pytestmark = needs_compiler
FOLDER = PROGRAMS / "ascendc"
SYNC = re.compile(r"^( +)((?:\w+ = )?\w+\.(?:EnQue|DeQue|FreeTensor)\b.*|(?:Set|Wait)Flag<.*)$", re.MULTILINE)


def keys_of(name):
    keys = yaml.safe_load((FOLDER / f"{name}.yaml").read_text())
    return keys | {"kernel": str(FOLDER / keys["kernel"])}


def softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


@pytest.mark.parametrize(
    ("name", "inputs", "output", "reference"),
    [("add", "xy", "z", np.add), ("softmax", "x", "y", softmax), ("matmul", "ab", "c", np.matmul)],
)
def test_an_example_is_right_within_the_tolerance_of_its_own_arithmetic(name, inputs, output, reference):
    first = npusim.run(keys_of(name))
    wanted = reference(*(np.array(first.tensors[each], np.float64) for each in inputs))
    checked = npusim.run(keys_of(name) | {"expect": {output: wanted}})
    assert checked.diagnostics == []
    assert checked.check.passed


def test_the_race_is_told_in_ascend_c():
    [race] = npusim.run(FOLDER / "race.yaml").diagnostics
    assert race.where == ("race.cpp:18", "race.cpp:22")
    assert "Add SetFlag<HardEvent::V_MTE2> after line 22 and WaitFlag before line 18" in race.message


def source_of(name):
    source = (FOLDER / f"{name}.cpp").read_text()
    mended = "Muls(y, x, 2.0f, TILE);\n SetFlag<HardEvent::V_MTE2>(0);\n WaitFlag<HardEvent::V_MTE2>(0);"
    return source.replace("Muls(y, x, 2.0f, TILE);", mended)


def run_mutant(name, lost, folder):
    """One build serves all of an example's mutants: a first argument says which statement to skip."""
    numbers = iter(range(100))
    source = SYNC.sub(lambda found: f"{found[1]}if (lost != {next(numbers)}) {found[2]}", source_of(name))
    source = re.sub(r"(__global__[^(]*\()([^{]*\{)", r"\1int which, \2 lost = which;", source)
    (folder / f"{name}.cpp").write_text(source.replace("using namespace", "int lost; using namespace"))
    keys = keys_of(name)
    keys |= {"kernel": keys["kernel"].replace(str(FOLDER), str(folder)), "args": [lost, *keys["args"]]}
    try:
        return npusim.run(keys).diagnostics
    except npusim.ProgramError as fault:
        return fault.diagnostics


@pytest.mark.parametrize("name", ["add", "softmax", "matmul", "race"])
def test_every_lost_queue_call_or_flag_is_reported_at_a_line(name, tmp_path):
    assert run_mutant(name, -1, tmp_path) == []
    for lost, (_, statement) in enumerate(SYNC.findall(source_of(name))):
        errors = [each for each in run_mutant(name, lost, tmp_path) if each.severity == "error"]
        if statement == "queueC.FreeTensor(total);":  # nothing takes that buffer again
            assert errors == []
            continue
        kinds = {each.kind for each in errors}
        assert kinds & ({"race", "deadlock", "flag"}), statement
        assert all(each.where and each.where[0].startswith(f"{name}.cpp:") for each in errors), statement
        if "DeQue" in statement and not statement.startswith(("a", "b")):  # either of theirs follows both copies
            assert errors[0].kind == "race" and "DeQue" in errors[0].message, errors[0]


def test_advice_names_the_queues(capsys):
    assert main(["explain", str(FOLDER / "add.yaml"), "--set", "define.BUFFERS=1", "--timing-only"]) == 0
    printed = capsys.readouterr().out
    assert "give `inQueueX` two buffers (add.cpp:25)" in printed
    assert re.search(r"add\.cpp:37 +DataCopy at add\.cpp:33", printed)


def test_advice_offers_more_blocks_and_leaves_the_flags_of_queues_alone():
    keys = keys_of("add") | {"cores": 2}
    keys["args"][3]["fields"]["tileLength"] = 4096
    advice = {each.topic: each for each in npusim.explain(keys, timing_only=True).advice}
    blocks = int(re.fullmatch(r"set cores=(\d+), in place of 2", advice["idle cores"].change)[1])
    assert npusim.run(keys | {"cores": blocks}).cycles == advice["idle cores"].cycles
    assert "flags" not in advice


def test_a_sweep_over_a_macro_and_a_tiling_field():
    over = {"define.BUFFERS": [1, 2], "args.3.fields.tileLength": [2048, 8192]}
    cycles = [row["cycles"] for row in npusim.sweep(FOLDER / "add.yaml", over=over, timing_only=True)]
    assert max(cycles) == cycles[0] and min(cycles) == cycles[3]


@pytest.mark.parametrize("name", ["add", "softmax", "matmul"])
def test_a_dump_is_as_clean_and_as_quick(name, tmp_path):
    assert main(["dump", str(FOLDER / f"{name}.yaml"), "--out", str(tmp_path / "dump.yaml")]) == 0
    dumped = npusim.run(tmp_path / "dump.yaml")
    assert (dumped.diagnostics, dumped.cycles) == ([], npusim.run(keys_of(name), timing_only=True).cycles)


def test_a_chain_passes_its_values_on():
    step = keys_of("softmax")
    done = npusim.run({"steps": [step | {"bind": {"x": "a", "y": "b"}}, step | {"bind": {"x": "b", "y": "c"}}]})
    assert done.diagnostics == []
    np.testing.assert_allclose(done.tensors["c"], softmax(softmax(np.array(done.tensors["a"]))), rtol=1e-5)


@pytest.mark.parametrize(("before", "encoding", "cause"), [("", "utf-16", "UTF-16"), ("```cpp\n", "utf-8", "fence")])
def test_a_source_that_was_saved_or_pasted_wrongly_is_told_why(tmp_path, before, encoding, cause):
    (tmp_path / "add.cpp").write_text(before + (FOLDER / "add.cpp").read_text(), encoding=encoding)
    with pytest.raises(npusim.InputError, match=f"add.cpp:1: .*{cause}"):
        npusim.run(keys_of("add") | {"kernel": f"{tmp_path}/add.cpp"})
