"""npusim's Triton by name, so that tests can define kernels at the top of a file, and a way to launch them."""

from npusim.frontends.triton.modules import stand_in
from npusim.triton import simulate

triton, tl = stand_in("triton"), stand_in("triton.language")


def launch(kernel, grid, *args, hardware="ascend910b2", **named):
    """The Result of one launch on NumPy arrays, which it changes in place."""
    with simulate(hardware) as results:
        kernel[grid](*args, **named)
    return results[0]


def launch_cleanly(*args, **named):
    result = launch(*args, **named)
    assert result.diagnostics == []
    return result


def counts(result):
    """How often each kind of instruction ran, with copies named by their path."""
    (traced,) = result.program.launches
    found = {}
    for instruction, count in zip(traced.instructions, traced.counts.tolist(), strict=True):
        name = getattr(instruction, "path_name", instruction.op)
        found[name] = found.get(name, 0) + count
    return found


def line_of(kernel, text):
    """`file:line` of the first line of a kernel that holds this text."""
    site = kernel.function.site
    with open(site.file) as source:
        lines = source.readlines()
    return str(site._replace(line=next(n for n in range(site.line, len(lines) + 1) if text in lines[n - 1])))
