"""The public surface, line by line. Run as a module to record it again."""

import argparse
import inspect
from importlib import import_module
from pathlib import Path

from npusim.cli.frame import COMMANDS
from npusim.hardware import Hardware
from npusim.runner.runfile import RunFile

RECORD = Path(__file__).with_name("surface.txt")


def call(name, function):
    """Without annotations, which can change freely."""
    signature = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return f"{name}{signature.replace(parameters=parameters, return_annotation=signature.empty)}"


def python_names(module):
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        yield call(path, value) if inspect.isfunction(value) else path
        if module.__name__ == "npusim" and name in ("Input", "Output", "Workspace", "Prepared", "Expect", "Diagnostic"):
            yield call(path, value)
        if module.__name__ == "npusim" and name in ("Core", "Result", "Kernel"):
            for member, found in inspect.getmembers(value):
                if not member.startswith("_"):
                    yield call(f"{path}.{member}", found) if inspect.isfunction(found) else f"{path}.{member}"


def options(command):
    parser = argparse.ArgumentParser(add_help=False)
    import_module(f"npusim.cli.{command}").add_arguments(parser)
    yield f"npusim {command}"
    for action in parser._actions:
        yield from (f"npusim {command} {word}" for word in action.option_strings or [action.dest.upper()])


def keys(label, model):
    schema = model.model_json_schema()
    for part in (schema, *schema.get("$defs", {}).values()):
        yield from (f"{label} key {key}" for key in part.get("properties", {}))


def surface():
    lines = {*keys("run file", RunFile), *keys("hardware file", Hardware)}
    for module in ("npusim", "npusim.gpu", "npusim.kernels.matmul"):
        lines.update(python_names(import_module(module)))
    for command in COMMANDS:
        lines.update(options(command))
    return lines


def test_the_surface_is_as_recorded():
    recorded, found = set(RECORD.read_text(encoding="utf-8").splitlines()), surface()
    assert not recorded - found, "users depend on these"
    assert not found - recorded, "these would have to be kept for ever; if that is meant, record the surface again"


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(surface())), encoding="utf-8")
