"""Hand-written instruction streams."""

import re

import numpy as np
import pytest

import npusim
from npusim.cli import main
from npusim.errors import NpusimError
from npusim.files.reading import PROGRAMS
from npusim.frontends.streams.job import _KINDS, operations

HEAD = """hardware: ascend910b2
tensors:
  x: {space: gm, shape: [2, 64], dtype: fp32, init: random}
  y: {space: gm, shape: [2, 64], dtype: fp32}
  tile: {space: ub, shape: [64], dtype: fp32}
streams:
  vector0:
    - {op: copy, dst: tile, src: "x[0]"}
"""


@pytest.fixture
def run(tmp_path):
    def run(text):
        (tmp_path / "s.yaml").write_text(text)
        return npusim.run(tmp_path / "s.yaml")

    return run


def test_hand_placed_flags_double_a_vector():
    result = npusim.run(PROGRAMS / "stream_double.yaml")
    np.testing.assert_array_equal(result.tensors["y"], 2 * result.tensors["x"])
    assert (result.instructions, result.diagnostics) == (6, [])


def test_the_way_through_the_cube_takes_the_cycles_worked_by_hand():
    result = npusim.run(PROGRAMS / "stream_matmul.yaml")
    a, b = (result.tensors[name].astype(np.float64) for name in "ab")
    np.testing.assert_allclose(result.tensors["c"], a @ b, atol=1e-4)
    load = 64 * 64 * 2 // 64
    assert result.cycles == 3 * load + 4 * 4 * 4 + 2 * load


def test_registers_numbers_and_loose_spellings(run):
    result = run(
        HEAD + '    - {op: LOAD, src: "x[1, 5]", into: first}\n'
        "    - {op: compute, operation: Max, a: first, b: '1e1', into: factor}\n"
        "    - {op: mul, dst: tile, a: tile, b: factor}\n"
        "    - {op: barrier, pipe: V}\n"
        "    - {op: copy, dst: {tensor: y, offset: 256, shape: [64], strides: [1]}, src: tile, bypass: 'true'}\n"
    )
    np.testing.assert_array_equal(result.tensors["y"][1], result.tensors["x"][0] * 10)


def test_a_tensor_without_an_address_keeps_clear_of_later_ones_with_one(run):
    text = HEAD.replace("streams:", "  low: {space: ub, shape: [64], dtype: fp32, addr: 0}\nstreams:")
    result = run(text + '    - {op: fill, dst: low, value: 0}\n    - {op: copy, dst: "y[0]", src: tile}\n')
    np.testing.assert_array_equal(result.tensors["y"][0], result.tensors["x"][0])


@pytest.mark.parametrize(("may_alias", "severity"), [("false", "error"), ("true", "warning")])
def test_an_overlap_on_purpose_is_only_a_warning(run, may_alias, severity):
    over = f", addr: 0, may_alias: {may_alias}}}\n  over: {{space: ub, shape: [64], dtype: fp32, addr: 0}}\nstreams:"
    text = HEAD.replace("}\nstreams:", over).replace("fp32}", "fp32, init: zeros}")
    result = run(text + '    - {op: fill, dst: over, value: 0}\n    - {op: copy, dst: "y[0]", src: tile}\n')
    assert [found.severity for found in result.diagnostics] == [severity]


def test_cores_can_share_a_stream_and_others_stay_idle(run):
    result = run(HEAD.replace("vector0:", "Vector7: &same") + "  vector2: *same\n  cube0:\n")
    assert result.instructions == 2


@pytest.mark.parametrize(
    ("line", "kind", "message"),
    [
        ("{op: ad, dst: tile, a: tile, b: tile}", "input", "unknown op 'ad'. Did you mean 'add'?"),
        ("{op: peek, src: x}", "input", "unknown op 'peek'"),
        ("{op: exp, dst: tile, scr: tile}", "input", "exp has no key 'scr'. Did you mean 'src'?"),
        ("{op: add, dst: tile, a: tile}", "input", "add needs 'b'. Its required keys are dst, a, b"),
        ("{dst: tile}", "input", "has no 'op'"),
        ("barrier", "input", "an instruction is a mapping"),
        ("{op: exp, dst: tile, src: tlie}", "input", "unknown tensor 'tlie'. Did you mean 'tile'?"),
        ("{op: exp, dst: tile, src: 3}", "input", "'src' of exp must be a tensor, but is 3"),
        ("{op: fill, dst: tile, value: r0}", "input", "unknown register 'r0'"),
        ("{op: fill, dst: tile, value: true}", "input", "must be a register or a number, but is true"),
        ("{op: set_flag, from: mte2, to: v, id: 0.5}", "input", "must be a whole number"),
        ("{op: barrier, pipe: mte}", "input", "unknown pipe 'mte'"),
        ('{op: copy, dst: tile, src: "x[2]"}', "bounds", "out of bounds"),
    ],
)
def test_a_bad_instruction_gets_its_line(run, line, kind, message):
    with pytest.raises(NpusimError) as raised:
        run(f"{HEAD}    - {line}\n")
    (found,) = raised.value.diagnostics
    assert (found.kind, found.where) == (kind, ("s.yaml:9",))
    assert message in found.message


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("vector0", "core0", "s.yaml:7: there is no core 'core0': ascend910b2 has cube0 to cube23 and vector0 to"),
        ("vector0", "vector48", "s.yaml:7: there is no core 'vector48'"),
        ("    - {", "    {", "s.yaml:7: vector0 must be a list"),
        ("[64], dtype: fp32", "[64], dtype: fp32, init: zeros", "s.yaml:5: tensors.tile: only a tensor in GM"),
        ("[64], dtype: fp32", "[64], dtype: fp32, addr: 8", "s.yaml:5: 'tile' is at byte 8 of UB"),
        ("[64], dtype: fp32", "[64], dtype: fp32, addr: 192KB", "UB overflows"),
    ],
)
def test_a_bad_core_or_tensor_gets_its_line(run, old, new, message):
    with pytest.raises(NpusimError) as raised:
        run(HEAD.replace(old, new))
    assert message in str(raised.value)


def test_a_stream_in_a_dict_is_numbered_by_instruction():
    with pytest.raises(NpusimError, match="vector0:2: unknown op"):
        npusim.run({"streams": {"vector0": [{"op": "barrier"}, {"op": "nop"}]}})


def test_every_key_of_every_op_can_be_written():
    keys = {(op, key): parameter for op, parameters in operations().items() for key, parameter in parameters.items()}
    assert [name for name, parameter in keys.items() if not parameter.kinds & _KINDS.keys()] == []


def test_every_op_is_in_the_manual_and_listed_with_its_keys(capsys):
    page = (PROGRAMS.parent / "docs" / "language.md").read_text(encoding="utf-8")
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", page))))
    assert [op for op in operations() if op not in words] == []
    assert main(["list", "ops"]) == 0
    assert re.search(r"set_flag +from to id\n", capsys.readouterr().out)
