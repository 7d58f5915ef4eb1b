"""What newcomers really write, and chips that architects really try."""

import numpy as np
import pytest

import npusim as npu
from npusim.errors import Site
from npusim.files.reading import CONFIGS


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
        ({"clock_mhz": 1000}, "Did you mean 'hardware.clock_mhz'"),
        ({"buffers": {"l1": "1MB"}}, "Did you mean 'hardware.buffers.l1'"),
        ({"hbm_gbps": 800}, "Did you mean 'hardware.memory.hbm_gbps'"),
        ({"stages": 2}, "Did you mean 'params.stages'"),
        ({"kernel": "mine.py:k", "rows": 2}, "write 'params.rows'"),
        ({"kernel": "mine.py:k", "core": 2}, "Did you mean 'cores'"),
        ({"name": "mine"}, "unknown key 'name'. Choose from"),
        ({"params": {"shape": "(4, 5)"}}, "square brackets"),
        ({"params": {"shape": "4x5"}}, "square brackets"),
    ],
)
def test_a_misplaced_key_or_a_python_tuple_is_told_its_spelling(keys, advice):
    with pytest.raises(npu.InputError, match=advice):
        npu.run({"kernel": "softmax", "params": {"shape": [4, 5]}} | keys)


@pytest.mark.parametrize("preset", ["ascend910b2", "ascend910b3"])
def test_a_hardware_file_is_not_taken_for_a_run_file(preset):
    with pytest.raises(npu.InputError) as refusal:
        npu.run(CONFIGS / f"{preset}.yaml")
    (found,) = refusal.value.diagnostics
    assert found.message == f"this is a hardware file. Name it in a run file, as 'hardware: {preset}.yaml'"


@pytest.mark.parametrize(
    ("keys", "holder"),
    [({"params": {"shape": [[]] * 20_000}}, "params"), (dict.fromkeys(map(str, range(20_000))), "the file")],
)
def test_a_flood_of_mistakes_is_only_counted(keys, holder):
    with pytest.raises(npu.InputError, match=f"{holder} holds 20,000 mistakes"):
        npu.run({"kernel": "softmax"} | keys)


def test_a_variant_is_not_listed_as_having_what_it_lacks():
    with pytest.raises(npu.ProgramError, match="this variant of ascend910b2 has no path from GM to UB"):
        npu.run({"hardware": {"paths.gm_to_ub": None}, "kernel": "softmax", "params": {"shape": [4, 5]}})


def empty(core):
    pass


def generator(core):
    yield


async def coroutine(core):
    pass


@pytest.mark.parametrize(
    ("declare", "words"),
    [
        (lambda: npu.kernel(generator), "cannot use yield or async"),
        (lambda: npu.kernel(coroutine), "cannot use yield or async"),
        (lambda: npu.kernel("cube"), "@npu.kernel goes above a function, but was given 'cube'"),
        (lambda: npu.kernel(params={"size": 4})(empty), "subclass of npu.Params, not a mapping"),
        (lambda: npu.kernel(empty).tensors({}), "@empty.tensors goes above a function, but was given a mapping"),
    ],
)
def test_a_kernel_that_is_declared_wrongly_is_refused_at_once(declare, words):
    with pytest.raises(npu.InputError, match=words):
        declare()


def test_a_recursion_shows_its_line_once():
    def endless(core):
        endless(core)

    kernel = npu.kernel(endless)
    kernel.tensors(dict)
    with pytest.raises(npu.InputError, match="RecursionError") as refusal:
        npu.run({"kernel": kernel})
    assert str(refusal.value).count("in endless") == 1


def test_a_fault_in_a_users_kernel_is_not_blamed_on_an_option(tmp_path):
    source = "import npusim\n@npusim.kernel\ndef idle(core, y, tile=1): pass\n"
    (tmp_path / "k.py").write_text(source + "idle.tensors(lambda: {'y': npusim.Output(8, 'fp32')})\n")
    (tmp_path / "run.yaml").write_text("hardware: textbook\nkernel: k.py:idle\n")
    (unwritten,) = npu.run(tmp_path / "run.yaml", overrides={"params.tile": 2}).diagnostics
    assert unwritten.where == ("run.yaml:2",)


def test_a_notebook_cell_is_not_named_by_its_hash():
    assert str(Site("/tmp/ipykernel_71/4095606609.py", 15)) == "<cell>:15"


@pytest.mark.parametrize("chip", [{"vector.bytes_per_repeat": 128}, {"vector.max_repeats": 4}], ids=str)
@pytest.mark.parametrize("kernel", ["softmax", "layernorm"])
@pytest.mark.parametrize("columns", [40, 300, 700])
def test_a_smaller_vector_unit_runs_the_library(chip, kernel, columns):
    result = npu.run({"hardware": chip, "kernel": kernel, "params": {"shape": [5, columns]}, "cores": 2})
    assert result.check.passed and not result.diagnostics
