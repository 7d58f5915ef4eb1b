"""Calls that cannot mean what they say are refused at their own line, and not left to give wrong values."""

import numpy as np
import pytest

import npusim as npu


def attempt(call, units="vector", hardware="ascend950pr"):
    """Run `call(core, x, y, t)` with two tensors in GM and one in UB."""

    @npu.kernel(units=units)
    def kernel(core, x, y):
        t = core.ub.alloc(64, "fp32")
        call(core, x, y, t)

    kernel.tensors(lambda: {"x": npu.Input(64, "fp32"), "y": npu.Workspace(64, "fp32")})
    return npu.run({"hardware": hardware, "kernel": kernel, "cores": 1})


MISUSES = {
    "has no path from GM to GM. Copy through UB.": lambda core, x, y, t: core.copy(y, x),
    "a copy within UB does not take 'atomic'": lambda core, x, y, t: core.copy(t[:8], t[8:16], atomic="add"),
    "unknown atomic 'sum'. Choose from: add, max, min.": lambda core, x, y, t: core.copy(y, t, atomic="sum"),
    "Load them into one column of a tensor of 8×8.": lambda core, x, y, t: core.copy(t[:8], x[::8], pad=0),
    "pad must be a number or a register, not 'a'": lambda core, x, y, t: core.copy(t[:3], x[:3], pad="a"),
    "an npu.Input or npu.Prepared tensor": lambda core, x, y, t: core.add(t, t, np.ones(64)),
    "the operand of load must be a tensor or a slice of one, not 3": lambda core, x, y, t: core.load(3),
    "the operand of peek must be a tensor or a slice of one, not 3": lambda core, x, y, t: core.peek(3),
    "Load an element into a register first": lambda core, x, y, t: core.store(t[0], t[1]),
    "scalar mul must be a number or a register, not 'a'": lambda core, x, y, t: core.load(x[0]) * "a",
    "does not fit a register's 64 bits": lambda core, x, y, t: core.load(x[0]) + 2**70,
    "the step of iota must be a number, not 'a'": lambda core, x, y, t: core.iota(t, 0, "a"),
    "gather needs a multiple of 32 bytes": lambda core, x, y, t: core.gather(
        t[9:17], t[:8], t[:8].reinterpret("int32")
    ),
    "must be in L0A or L0B, not 't' (UB, 64 fp32)": lambda core, x, y, t: core.im2col(t, t, 3, 3),
    "a group's vector cores, 0 to 1, not 2": lambda core, x, y, t: core.signal(0, peer=2),
    "cannot lie at the negative address -32": lambda core, x, y, t: core.ub.alloc(8, "fp32", addr=-32),
    "cannot cut [8, 8] into tiles of [2]": lambda core, x, y, t: core.tiles((8, 8), (2,)),
    "cannot cut [8] into tiles of [0]": lambda core, x, y, t: core.tiles(8, 0),
}


@pytest.mark.parametrize("ending", MISUSES)
def test_a_misuse_is_refused_at_its_line(ending):
    with pytest.raises(npu.NpusimError) as raised:
        attempt(MISUSES[ending])
    (found,) = raised.value.diagnostics
    assert found.message.endswith(ending)
    assert found.where == (f"test_misuse.py:{MISUSES[ending].__code__.co_firstlineno}",)


def test_a_missing_path_names_a_detour_and_the_chips_that_have_it():
    def load(core, x, y, t):
        core.copy(core.l1.alloc(64, "fp32"), t)

    with pytest.raises(npu.ProgramError, match=r"no path from UB to L1\. Copy through GM\. These have: .*ascend950pr"):
        attempt(load, hardware="ascend910b2")


def test_an_offset_needs_a_scale():
    def drain(core, x, y, t):
        core.copy(y.reinterpret("int8").reshape(16, 16), core.l0c.alloc((16, 16), "int32"), offset=1)

    chip = {"base": "textbook", "fixpipe": {"casts": {"int32": ["int8"]}}}
    with pytest.raises(npu.ProgramError, match="only a scaled 8-bit integer result takes an offset"):
        attempt(drain, "cube", chip)


@pytest.mark.parametrize(("refusal", "kind"), [(npu.InputError, "input"), (npu.ProgramError, "unsupported")])
def test_a_kernel_refuses_with_a_plain_message(refusal, kind):
    def refuse(*_):
        raise refusal("tile must be even")

    with pytest.raises(refusal) as raised:
        attempt(refuse)
    line = refuse.__code__.co_firstlineno + 1
    assert raised.value.diagnostics == (npu.Diagnostic(kind, "tile must be even", (f"test_misuse.py:{line}",)),)
