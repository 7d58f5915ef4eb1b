"""Kernels as users declare them: parameters, hooks, and what is said when they go wrong."""

import textwrap

import numpy as np
import pytest

import npusim as npu
from npusim.runner import load_plan

DOUBLE = """\
import npusim as npu

@npu.kernel
def double(core, x, y, tile=64):
    tiles = core.ub.ring(2, tile, x.dtype)
    for part in core.my_tiles(x.size, tile):
        t = tiles.next(part)
        core.copy(t, x[part])
        core.add(t, t, t)
        core.copy(y[part], t)

@double.tensors
def _(size, dtype="fp16"):
    return {"x": npu.Input(size, dtype), "y": npu.Output(size, dtype)}

@double.reference
def _(x):
    return {"y": 2 * x}
"""


def copy_through_ub(core, dst, src):
    if core.index == 0:
        tile = core.ub.alloc(src.shape, src.dtype)
        core.copy(tile, src)
        core.copy(dst, tile)


def copier(**tensors):
    @npu.kernel
    def copy(core, x, y):
        copy_through_ub(core, y, x)

    copy.tensors(lambda: {"x": npu.Input(16, "fp32"), "y": npu.Output(16, "fp32"), **tensors})
    return copy


@pytest.fixture
def run_file(tmp_path):
    def write(source=DOUBLE, keys="params: {size: 200}", function="double"):
        (tmp_path / "mine.py").write_text(source)
        (tmp_path / "run.yaml").write_text(f"kernel: mine.py:{function}\n{textwrap.dedent(keys)}\n")
        return tmp_path / "run.yaml"

    return write


def refusal(source, kind=npu.InputError):
    with pytest.raises(kind) as raised:
        npu.run(source)
    return str(raised.value)


def test_a_kernel_in_a_file(run_file):
    result = npu.run(run_file())
    assert result.check.passed
    assert result.params == {"tile": 64, "size": 200, "dtype": "fp16"}
    np.testing.assert_array_equal(result.tensors["y"], 2 * result.tensors["x"])


def test_size_and_type_come_from_the_first_input(run_file, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(5, dtype=np.float32))
    result = npu.run(run_file(keys="inputs: {x: x.npy}"))
    assert result.params == {"tile": 64, "size": 5, "dtype": "fp32"}
    assert result.tensors["y"].tolist() == [0, 2, 4, 6, 8]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ("{size: 8, tiel: 3}", "run.yaml:2: unknown key 'params.tiel'. Did you mean 'tile'?"),
        ("{size: 8, tile: big}", "run.yaml:2: params.tile must be a whole number, but is 'big'"),
        ("{size: 8, dtype: fp61}", "run.yaml:2: params.dtype: unknown type 'fp61'"),
        ("{size: 8, x: 3}", "run.yaml:2: 'x' is a tensor, not a parameter"),
        ("{tile: 8}", "run.yaml:2: 'params.size' is missing"),
    ],
)
def test_bad_parameters(run_file, params, message):
    assert message in refusal(run_file(keys=f"params: {params}"))


def test_an_exception_shows_the_users_frames_only(run_file):
    source = DOUBLE.replace("core.add(t, t, t)", "half(0)") + "def half(n):\n    return 1 / n\n"
    assert refusal(run_file(source)).splitlines() == [
        "error: ZeroDivisionError: division by zero",
        "  mine.py:9  in double: half(0)",
        "  mine.py:20  in half: return 1 / n",
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def _(x):", "def _(x)", "mine.py:17: SyntaxError"),
        ("import npusim as npu", "import sys; sys.exit(3)", "SystemExit: 3"),
        ("2 * x", "2 * x[:5]", "must be numbers of shape [200]"),
        ('{"y": 2 * x}', "2 * x", "must return a dict"),
        ('{"y": 2 * x}', '{"yy": 2 * x}', "Did you mean 'y'?"),
        ("npu.Input(size, dtype)", "(size, dtype)", "'x' must be an npu.Input"),
        ("npu.Input(size, dtype)", "npu.Input(size / 3, dtype)", "mine.py:14: a shape is a whole number"),
        ("@npu.kernel", '@npu.kernel(units="cueb")', "Did you mean 'cube'?"),
        ("core, x, y,", "core, x, z,", "is not one of the tensors (x, y)"),
    ],
)
def test_mistakes_in_the_file(run_file, old, new, message):
    assert message in refusal(run_file(DOUBLE.replace(old, new)))


def test_the_function_must_be_a_kernel(run_file):
    assert "Did you mean 'double'?" in refusal(run_file(function="dubble"))
    assert "Put @npu.kernel above it" in refusal(run_file(DOUBLE + "def plain(core): pass\n", function="plain"))


def test_a_kernel_file_imports_its_neighbours(run_file, tmp_path):
    (tmp_path / "neighbour_of_mine.py").write_text("TILE = 32\n")
    source = "from neighbour_of_mine import TILE\n" + DOUBLE.replace("tile=64", "tile=TILE")
    assert npu.run(run_file(source)).params["tile"] == 32


def test_the_run_file_can_declare_the_tensors(run_file):
    keys = """
    tensors:
      x: {shape: 100, dtype: fp32, init: random}
      y: {shape: 100, dtype: fp32}
    """
    body = DOUBLE.partition("@double.tensors")[0]
    result = npu.run(run_file(body, keys))
    assert result.check is None
    np.testing.assert_array_equal(result.tensors["y"], 2 * result.tensors["x"])
    assert "@double.tensors" in refusal(run_file(body, ""))


def test_a_wrong_kernel_names_the_first_bad_element(run_file):
    x = np.zeros(200, np.float16)
    x[130:132] = 3
    path = run_file(DOUBLE.replace("core.add(t, t, t)", "core.mul(t, t, t)"))
    result = npu.run(path, overrides={"inputs.x": x})
    assert (result.check.passed, result.check.max_abs_error, result.failed) == (False, 3, True)
    [mismatch] = result.diagnostics
    assert mismatch.kind == "mismatch"
    assert "2 of the 200 elements of y. The first is y[130], which is 9.0 and should be 6.0" in mismatch.message


def test_the_reference_sees_the_inputs_of_a_kernel_that_works_in_place(run_file):
    source = DOUBLE.replace("core.copy(y[part], t)", "core.copy(x[part], t)").replace('{"y": 2', '{"x": 2')
    source = source.replace("npu.Output", "npu.Workspace")
    result = npu.run(run_file(source), overrides={"inputs.x": np.ones(200, np.float16)})
    assert result.check.passed
    assert (result.tensors["x"] == 2).all()


def test_prepare_runs_only_for_values():
    calls = []
    kernel = copier(a=npu.Input(16, "fp32", host_only=True), x=npu.Prepared(16, "fp32"))
    kernel.prepare(lambda a: calls.append(a) or {"x": a[::-1]})
    kernel.reference(lambda a: {"y": a[::-1]})
    npu.run({"kernel": kernel}, timing_only=True)
    assert not calls
    result = npu.run({"kernel": kernel, "inputs": {"a": np.arange(16.0)}})
    assert len(calls) == 1
    assert result.check.passed
    assert result.tensors["y"].tolist() == list(range(15, -1, -1))


def test_timing_only_makes_no_inputs():
    kernel = copier(x=npu.Input(16, "fp32", random=lambda rng, shape: 1 / 0))
    assert npu.run({"kernel": kernel}, timing_only=True).cycles > 0
    assert "ZeroDivisionError" in refusal({"kernel": kernel})


def test_an_optional_input_is_none_unless_given():
    kernel = copier(extra=npu.Input(1, "fp32", optional=True))
    kernel.metrics(lambda extra: {"extra": -1 if extra is None else extra[0]})
    assert npu.run({"kernel": kernel}).metrics == {"extra": -1}
    assert npu.run({"kernel": kernel, "inputs": {"extra": 5.0}}).metrics == {"extra": 5}


def test_initial_values():
    kernel = copier(x=npu.Workspace(16, "fp32", initial=7))
    result = npu.run({"kernel": kernel})
    assert result.diagnostics == []
    assert result.tensors["y"].tolist() == [7] * 16


def test_control_flow_can_peek_at_an_input():
    @npu.kernel
    def pick(core, rows, which, y):
        copy_through_ub(core, y, rows[int(core.peek(which)[0])])

    pick.tensors(
        lambda: {"rows": npu.Input((4, 8), "fp32"), "which": npu.Input(1, "int32"), "y": npu.Output(8, "fp32")}
    )
    tensors = npu.run({"kernel": pick, "inputs": {"which": [2]}}).tensors
    np.testing.assert_array_equal(tensors["y"], tensors["rows"][2])


def test_defaults_and_candidates_leave_what_the_file_set():
    class Sizes(npu.Params):
        tile: int | None = None
        stages: int | None = None
        depth: int = 1

    kernel = npu.kernel(params=Sizes)(lambda core: None)
    kernel.tensors(lambda: {"y": None})
    kernel.defaults(lambda chip, cores: {"tile": chip.buffers["ub"] // cores, "stages": 2})
    kernel.tunable(lambda tile: {"tile": [tile, 64], "stages": [2, 1], "depth": [1, 2]})
    job = load_plan({"hardware": "textbook", "kernel": kernel, "cores": 4, "params": {"stages": 3}}).steps[0].job
    assert job.params == {"tile": 65536, "stages": 3, "depth": 1}
    assert job.fixed == {"stages"}
    assert [tuple(point.values()) for point in job.candidates()] == [(65536, 1), (65536, 2), (64, 1), (64, 2)]


def test_sync_auto_in_the_run_file_mends_a_manual_kernel(run_file):
    source = DOUBLE.replace("@npu.kernel", '@npu.kernel(sync="manual")')
    assert "race" in {each.kind for each in npu.run(run_file(source)).diagnostics}
    assert npu.run(run_file(source), overrides={"sync": "auto"}).diagnostics == []


def test_touching_the_cube_says_what_to_write(run_file):
    assert 'units="vector", "cube" or "mixed"' in refusal(
        run_file(DOUBLE.replace("core.ub", "core.l1")), npu.NpusimError
    )


def test_a_nul_in_the_source_is_refused_at_its_line(run_file):
    assert "mine.py:4: this line holds a NUL" in refusal(run_file(DOUBLE.replace("def double", "def\0 double")))
