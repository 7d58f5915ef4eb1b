"""Run a few lines of kernel with hand-placed flags, and see what the checks say."""

from pathlib import Path

import npusim as npu


def run(body, tensors=None, units="vector", sync="manual", cores=1, **keys):
    kernel = npu.kernel(units=units, sync=sync)(body)
    kernel.tensors(lambda: tensors or {})
    return npu.run({"kernel": kernel, "cores": cores, **keys})


def titles(result):
    """The first line of each diagnostic."""
    return [f"{found.severity}: {found.message.splitlines()[0]}" for found in result.diagnostics]


def flag(core, source, target, id=0):
    core.set_flag(source, target, id)
    core.wait_flag(source, target, id)


def line_with(path, text):
    """`file:line` of the one line of a test that ends with a comment."""
    lines = Path(path).read_text(encoding="utf-8").splitlines()
    (number,) = [n for n, line in enumerate(lines, 1) if line.endswith(f"# {text}")]
    return f"{Path(path).name}:{number}"
