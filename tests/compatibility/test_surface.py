"""The public surface, line by line. Run as a module to record it again."""

import argparse
import inspect
import re
from importlib import import_module
from pathlib import Path

import npusim
from npusim.cli.dispatch import COMMANDS
from npusim.hardware import Hardware
from npusim.kernels import KERNELS, builtin
from npusim.runner.runfile import RunFile

RECORD = Path(__file__).with_name("surface.txt")
DOCS = Path(__file__).parents[2] / "docs"

# These classes also have members that the simulator's layers share, and that users may not rely on.
CHOSEN_MEMBERS = {
    "Sketch": "copy cycles loop mmad ring vector",
    "Kernel": "candidates defaults infer metrics prepare reference tensors tunable",
    "View": "shape size ndim dtype space address layout strides "
    "T transpose reshape broadcast_to as_strided reinterpret",
    "DType": "bits is_float name nbytes per_block per_whole_bytes",
    "Result": "buffers check checked cycles diagnostics failed hardware hardware_base hardware_changes instructions "
    "measured metrics notes params pipeline_efficiency pipes plot rates redundant_sync save steps summary tensors "
    "time_us timing_only to_dict version area_by_part area_mm2 bound cube_utilisation energy_by_part energy_uj "
    "hbm_bytes power_w roofline traffic time_range_us time_us_by_l2",
    "Ring": "next slot",
    "Core.ub": "alloc free ring size",
}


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


def members(name, value):
    chosen = CHOSEN_MEMBERS.get(name, "").split() or [member for member in dir(value) if not member.startswith("_")]
    for member in set(chosen) - {"builder"}:  # which only front ends use
        assert hasattr(value, member)
        path, found = f"npusim.{name}.{member}", getattr(type(value), member, None)
        yield call(path, found) if inspect.isfunction(found) else path


def object_members():
    """Taken from the objects of a real run, since their classes do not show attributes."""
    objects = {}

    @npusim.kernel
    def look(core, x):
        ring = core.ub.ring(1, 8, x.dtype)
        objects.update({"Kernel": look, "Core": core, "Core.ub": core.ub, "Ring": ring, "View": x, "DType": x.dtype})

    look.tensors(lambda: {"x": npusim.Input(8, "fp32")})
    objects["Result"] = npusim.run({"kernel": look, "cores": 1}, timing_only=True)
    return [line for name, value in objects.items() for line in members(name, value)]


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
    lines = {*object_members(), *keys("run file", RunFile), *keys("hardware file", Hardware), "hardware file key base"}
    for module in ("npusim", "npusim.gpu", "npusim.kernels.matmul"):
        lines.update(python_names(import_module(module)))
    for name in KERNELS:
        lines.update(f"kernel {name} takes {field.alias or key}" for key, field in builtin(name).parameters().items())
    for command in COMMANDS:
        lines.update(options(command))
    return lines


def test_the_surface_is_as_recorded():
    recorded, found = set(RECORD.read_text(encoding="utf-8").splitlines()), surface()
    assert not recorded - found, "users depend on these"
    assert not found - recorded, "these would have to be kept for ever; if that is meant, record the surface again"


def test_the_docs_name_every_member():
    text = "".join((DOCS / page).read_text(encoding="utf-8") for page in ("language.md", "python.md"))
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", text))))
    assert not {line.partition("(")[0].rpartition(".")[2] for line in object_members()} - words


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(surface())), encoding="utf-8")
