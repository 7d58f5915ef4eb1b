"""`core.repeat` gives the streams of plain calls, and hides no fault."""

import pytest

import npusim as npu
from npusim.runner import load_plan

ROWS = 40


def kernel_of(loop):
    @npu.kernel
    def scale(core, x, y):
        tiles = core.ub.ring(3, 64, "fp32")

        def row(dst, src, factor):
            core.copy(tile := tiles.next(), src)
            core.mul(tile, tile, factor)
            core.copy(dst, tile)
            return tile

        loop(core, row, x, y)

    scale.tensors(lambda: {"x": npu.Input((ROWS, 64), "fp32"), "y": npu.Output((ROWS, 64), "fp32")})
    return {"kernel": scale, "cores": 2}


def streams(run):
    (launch,) = load_plan(run).trace().launches
    return [
        [(each.op, repr(each.arguments()), place and place.offset) for each, place in launch.walk(stream)]
        for stream in launch.streams.values()
    ]


def test_repeats_are_the_plain_calls_and_most_do_not_run():
    ran, results = [], {True: [], False: []}

    def loop(repeats):
        def body(core, row, x, y):
            def counted(*arguments):
                ran.append(repeats)
                return row(*arguments)

            for i in core.my_tasks(ROWS):
                arguments = y[i], x[ROWS - 1 - i], -0.0 if i % 2 else 0.0
                results[repeats].append(repr(core.repeat(counted, *arguments) if repeats else counted(*arguments)))

        return kernel_of(body)

    assert streams(loop(True)) == streams(loop(False))
    assert results[True] == results[False]
    assert ran.count(True) == 2 * (1 + 3) + 6  # each core's fresh ring and each slot, and repeats 1, 2, 4, ... 32


class Scaler:
    def __init__(self, row, factor):
        self.row, self.factor = row, factor

    def scale(self, dst, src):
        self.row(dst, src, self.factor)


def closing_over_the_row(core, call, row, x, y):
    for i in core.my_tasks(ROWS):
        call(lambda dst, src: row(dst, src, 2.0 + (i == ROWS - 1)), y[i], x[i])  # noqa: B023


def asking_for_the_core(core, call, row, x, y):
    for i in range(core.index, ROWS if core.index == 0 else 8, 2):
        call(lambda dst, src: row(dst, src, 2.0 + core.index), y[i], x[i])


def methods_of_two_objects(core, call, row, x, y):
    scalers = Scaler(row, 2.0), Scaler(row, 3.0)
    for i in core.my_tasks(ROWS):
        call(scalers[i == ROWS - 1].scale, y[i], x[i])


def returning_a_place(core, call, row, x, y):
    for i in core.my_tasks(ROWS):
        row(y[i], call(lambda dst, src: (row(dst, src, 2.0), dst), y[i], x[i])[1], 3.0)


def beside_live_registers(core, call, row, x, y):
    live = []
    for i in core.my_tasks(ROWS):
        call(lambda dst, src: row(dst, src, core.load(src[0])), y[i], x[i])
        live.append(core.load(x[i, 1]))


@pytest.mark.parametrize(
    "loop",
    [closing_over_the_row, asking_for_the_core, methods_of_two_objects, returning_a_place, beside_live_registers],
)
def test_what_a_function_takes_from_around_it_needs_no_key(loop):
    plain = kernel_of(lambda core, *rest: loop(core, lambda function, *arguments: function(*arguments), *rest))
    assert streams(kernel_of(lambda core, *rest: loop(core, core.repeat, *rest))) == streams(plain)


def undeclared(wrong_row):
    def body(core, row, x, y):
        state = {}
        for state["i"] in core.my_tasks(ROWS):
            core.repeat(lambda dst, src: row(dst, src, 2.0 + (state["i"] == wrong_row)), y[state["i"]], x[state["i"]])

    return kernel_of(body)


@pytest.mark.parametrize("wrong_row", [12, 26, 39])
def test_a_run_with_values_refuses_any_call_that_differs(wrong_row):
    with pytest.raises(npu.InputError, match="did something else") as refusal:
        npu.run(undeclared(wrong_row))
    assert "test_repeat.py" in str(refusal.value)


def test_a_timing_only_run_refuses_a_place_that_is_not_among_the_arguments():
    def body(core, row, x, y):
        state = {}
        for state["i"] in core.my_tasks(ROWS):
            core.repeat(lambda dst: row(dst, x[state["i"]], 2.0), y[state["i"]])

    with pytest.raises(npu.InputError, match="did something else"):
        npu.run(kernel_of(body), timing_only=True)


def test_a_repeat_that_leaves_its_tensor_is_refused_at_the_functions_line():
    def body(core, row, x, y):
        def two_rows(src):
            core.copy(tile, src.as_strided((2, 64), (64, 1)))

        tile = core.ub.alloc((2, 64), "fp32")
        line.append(two_rows.__code__.co_firstlineno + 1)
        for i in range(ROWS):
            core.repeat(two_rows, x[i])

    line = []
    with pytest.raises(npu.NpusimError, match="out of bounds") as refusal:
        npu.run(kernel_of(body), timing_only=True)
    assert refusal.value.diagnostics[0].where[0].endswith(f":{line[0]}")


def test_a_function_that_reads_a_value_runs_every_time():
    seen = []

    def body(core, row, x, y):
        for i in core.my_tasks(ROWS):
            core.repeat(lambda src: seen.append(float(core.load(src[0]))), x[i])

    npu.run(kernel_of(body), timing_only=True)
    assert len(set(seen)) == ROWS


def test_a_function_may_return_nan():
    results = []

    def loop(core, row, x, y):
        def task(dst, src):
            row(dst, src, 2.0)
            return float("nan")

        results.extend(core.repeat(task, y[i], x[i]) for i in core.my_tasks(ROWS))

    npu.run(kernel_of(loop))
    assert list(map(str, results)) == ["nan"] * ROWS
