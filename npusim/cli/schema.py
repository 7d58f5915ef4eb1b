"""`npusim schema`."""

import argparse
import json
from typing import Any

from npusim.files.schema import Model
from npusim.hardware import Hardware, preset_names
from npusim.kernels import KERNELS, builtin
from npusim.runner.runfile import RunFile

Schema = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", choices=("run", "hardware"), type=str.lower, help="the kind of file")


def execute(args: argparse.Namespace) -> int:
    definitions: Schema = {}
    schema = run_schema(definitions) if args.kind == "run" else hardware_schema(definitions)
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": f"npusim {args.kind} file"}
    print(json.dumps({**head, **schema, "$defs": definitions}, indent=2))
    return 0


def hardware_schema(definitions: Schema) -> Schema:
    """A whole chip or, since it may have a `base`, any part of one."""
    own: Schema = {}
    schema = _schema_of(Hardware, "hardware", own)
    for each in (schema, *own.values()):
        each.pop("required", None)
        each["patternProperties"] = {r"\.": {"description": "A nested key, written with dots"}}
        for member in each["properties"].values():
            member.pop("default", None)  # the base's value is the default
            if isinstance(entry := member.get("additionalProperties"), dict):
                member["additionalProperties"] = {"anyOf": [entry, {"type": "null"}]}
    schema["properties"]["base"] = {"description": "The preset or file that this changes", **_text(preset_names())}
    definitions.update(own)
    return schema


def run_schema(definitions: Schema) -> Schema:
    """A run file, in which `params` follows the built-in kernel that is named."""
    schema = _schema_of(RunFile, "run", definitions)
    definitions["hardware"] = hardware_schema(definitions)
    hardware = schema["properties"]["hardware"]
    del hardware["type"]
    hardware["anyOf"] = [_text(preset_names()), {"$ref": "#/$defs/hardware"}]
    rules = []
    for name in KERNELS:
        params = definitions[name] = _schema_of(builtin(name).model, name, definitions)
        params.pop("required", None)  # sizes may come from the input files
        named = {"properties": {"kernel": {"const": name}}, "required": ["kernel"]}
        rules.append({"if": named, "then": {"properties": {"params": {"$ref": f"#/$defs/{name}"}}}})
    for launch in (schema, definitions["run.StepKeys"]):
        launch["properties"]["kernel"].update(_text(list(KERNELS)))
        launch["allOf"] = rules
    return schema


def _schema_of(model: type[Model], prefix: str, definitions: Schema) -> Schema:
    """A model's schema. Those of its parts go into `definitions`, under a prefix that keeps the names apart."""
    schema = model.model_json_schema(ref_template=f"#/$defs/{prefix}.{{model}}")
    definitions.update({f"{prefix}.{name}": part for name, part in schema.pop("$defs", {}).items()})
    del schema["title"]
    return schema


def _text(suggestions: list[str]) -> Schema:
    """Any text, with names for an editor to offer."""
    return {"anyOf": [{"enum": suggestions}, {"type": "string"}]}
