"""`npusim list`."""

import argparse
import json
import textwrap
from collections.abc import Iterator, Sequence
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from npusim.cli import options
from npusim.cli.copy import examples, headline
from npusim.errors import error, suggest
from npusim.files.schema import Model
from npusim.frontends.streams.job import operations
from npusim.hardware import DEFAULT_PRESET, Hardware, preset_names, presets
from npusim.kernels import KERNELS, builtin

WIDTH = 120
Section = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "topic",
        nargs="?",
        metavar="WHAT",
        help="presets, kernels or examples; a kernel, for its parameters; keys, of a hardware file; ops, of a stream",
    )
    options.add_json(parser)


def execute(args: argparse.Namespace) -> int:
    sections = {
        "presets": (_presets, _show_presets),
        "kernels": (_kernels, _show_kernels),
        "examples": (_examples, _show_examples),
    }
    references = {"keys": (lambda: dict(_keys(Hardware)), _show_keys), "ops": (_ops, _show_ops)}
    topic = args.topic and args.topic.lower()
    if topic in KERNELS:
        sections = {"kernels": (lambda: {topic: _kernel(topic)}, _show_parameters)}
    elif topic in (every := sections | references):
        sections = {topic: every[topic]}
    elif topic and topic in (*preset_names(), *examples()):
        raise error("input", f"'{topic}' is described by its own file, which 'npusim copy {topic}' writes out")
    elif topic:
        raise error("input", f"cannot list '{args.topic}'. {suggest(topic, [*every, *KERNELS])}")
    if args.json:
        args.reply({name: gather() for name, (gather, _) in sections.items()})
    else:
        print("\n\n".join("\n".join(show(gather())) for gather, show in sections.values()))
    return 0


def _presets() -> Section:
    keys = {"description", "measured", "clock_mhz", "cube_cores"}
    return {
        name: {**chip.model_dump(include=keys), "vector_cores": chip.vector_cores, "coupled": chip.coupled}
        for name, chip in presets().items()
    }


def _kernels() -> Section:
    return {name: _kernel(name) for name in KERNELS}


def _kernel(name: str) -> Section:
    kernel = builtin(name)
    parameters = {field.alias or key: _parameter(field) for key, field in kernel.parameters().items()}
    return {"description": kernel.summary, "parameters": parameters}


def _parameter(field: FieldInfo) -> Section:
    default = None if field.is_required() else field.get_default(call_default_factory=True)
    is_union = get_origin(field.annotation) in (Union, UnionType)
    kinds = get_args(field.annotation) if is_union else [field.annotation]
    return {
        "required": field.is_required(),
        "default": to_jsonable_python(default),
        "description": field.description,
        "choices": [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)],
    }


def _keys(model: type[Model], prefix: str = "") -> Iterator[tuple[str, Section]]:
    """Every dotted key. NAME stands for an entry of a table, such as a path."""
    for key, field in model.model_fields.items():
        if field.description:
            yield prefix + key, _parameter(field)
        for part in (field.annotation, *get_args(field.annotation)):
            if isinstance(part, type) and issubclass(part, Model):
                yield from _keys(part, f"{prefix}{key}." + "NAME." * (get_origin(field.annotation) is dict))


def _ops() -> Section:
    return {op: {key: {"required": each.required} for key, each in keys.items()} for op, keys in operations().items()}


def _examples() -> Section:
    return {name: {"description": headline(path), "path": str(path)} for name, path in examples().items()}


def _show_presets(chips: Section) -> Iterator[str]:
    yield "Presets (hardware: NAME)"
    rows = []
    for name, chip in chips.items():
        cores = "coupled cores" if chip["coupled"] else f"cube + {chip['vector_cores']} vector"
        description = chip["description"] + " (default)" * (name == DEFAULT_PRESET)
        evidence = "measured" if chip["measured"] else ""
        rows.append((name, f"{chip['cube_cores']} {cores}", f"{chip['clock_mhz']:g} MHz", evidence, description))
    yield from _table(rows)


def _show_kernels(kernels: Section) -> Iterator[str]:
    yield "Kernels (kernel: NAME). 'npusim list NAME' describes the parameters."
    rows = []
    for name, kernel in kernels.items():
        rows += [(name, kernel["description"]), ("", f"params: {', '.join(kernel['parameters'])}")]
    yield from _table(rows)


def _show_parameters(kernels: Section) -> Iterator[str]:
    for name, kernel in kernels.items():
        yield f"{name}: {kernel['description']}\n"
        yield from _with_defaults("parameter", kernel["parameters"], unset="-")
        yield "\nA default of - follows from the inputs, the other parameters and the chip."


def _show_keys(keys: Section) -> Iterator[str]:
    yield "The keys of a hardware file. Times are cycles, sizes are bytes, and gbps is 10⁹ bytes a second.\n"
    yield from _with_defaults("key", keys, unset="null")
    yield "\nDefaults are for a file with no base. 'npusim copy PRESET' writes out a preset's figures."


def _with_defaults(heading: str, entries: Section, unset: str) -> Iterator[str]:
    rows = [(heading, "default", "")]
    for key, entry in entries.items():
        default = unset if entry["default"] is None else json.dumps(entry["default"]).strip('"')
        choices = f" ({', '.join(map(str, entry['choices']))})" if entry["choices"] else ""
        rows.append((key, "required" if entry["required"] else default, (entry["description"] or "") + choices))
    return _table(rows)


def _show_ops(ops: Section) -> Iterator[str]:
    yield "The ops of an instruction stream, and their keys. Those in brackets are optional."
    yield from _table(
        [(op, " ".join(key if keys[key]["required"] else f"[{key}]" for key in keys)) for op, keys in ops.items()]
    )


def _show_examples(found: Section) -> Iterator[str]:
    yield "Examples. 'npusim copy NAME' copies one out to run and edit."
    yield from _table([(name, example["description"]) for name, example in found.items()])


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Aligned columns, of which the last wraps."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for *cells, last in rows:
        lead = "  " + "".join(cell.ljust(width + 2) for cell, width in zip(cells, widths, strict=False))
        yield textwrap.fill(last, WIDTH, initial_indent=lead, subsequent_indent=" " * len(lead)) or lead.rstrip()
