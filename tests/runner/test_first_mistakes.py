"""What newcomers really write, and chips that architects really try."""

import numpy as np
import pytest

import npusim as npu
from npusim.errors import Site


def assign(core, t):
    t[:] = 0


MISTAKES = {
    "arithmetic": (lambda core, t: t + 1, r"core\.add\(dst, a, b\)"),
    "assignment": (assign, r"core\.fill\(dst, 0\)"),
    "a ufunc": (lambda core, t: np.exp(t), "holds no values"),
    "a method": (lambda core, t: t.sum(), "holds no values"),
    "an array": (lambda core, t: core.add(t, t, np.ones(64)), "npu.Prepared"),
    "a misspelt call": (lambda core, t: core.reducesum(t, t), "Did you mean 'reduce_sum'"),
    "a whole ring": (lambda core, t: core.copy(core.ub.ring(2, 64, "fp16"), t), r"take a slot with next\(\)"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_numpy_habits_are_told_what_to_write(mistake):
    make, advice = MISTAKES[mistake]

    @npu.kernel
    def body(core, x):
        make(core, core.ub.alloc(64, "fp16"))

    with pytest.raises(npu.InputError, match=advice):
        npu.run({"kernel": body, "tensors": {"x": {"shape": [64], "dtype": "fp16", "init": "zeros"}}})


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"hardware": {"hbm_gbps": 800}}, "Did you mean 'memory.hbm_gbps'"),
        ({"hardware": {"l1": "1MB"}}, "Did you mean 'buffers.l1'"),
        ({"params": {"shape": "(4, 5)"}}, "square brackets"),
        ({"params": {"shape": "4x5"}}, "square brackets"),
    ],
)
def test_a_misplaced_key_or_a_python_tuple_is_told_its_spelling(keys, advice):
    with pytest.raises(npu.InputError, match=advice):
        npu.run({"kernel": "softmax", "params": {"shape": [4, 5]}} | keys)


def test_a_notebook_cell_is_not_named_by_its_hash():
    assert str(Site("/tmp/ipykernel_71/4095606609.py", 15)) == "<cell>:15"


@pytest.mark.parametrize("chip", [{"vector.bytes_per_repeat": 128}, {"vector.max_repeats": 4}], ids=str)
@pytest.mark.parametrize("kernel", ["softmax", "layernorm"])
@pytest.mark.parametrize("columns", [40, 300, 700])
def test_a_smaller_vector_unit_runs_the_library(chip, kernel, columns):
    result = npu.run({"hardware": chip, "kernel": kernel, "params": {"shape": [5, columns]}, "cores": 2})
    assert result.check.passed and not result.diagnostics
