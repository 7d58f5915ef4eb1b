"""Options that several subcommands share."""

import argparse
from typing import Any

from pydantic import TypeAdapter, ValidationError

from npusim.errors import error
from npusim.files.documents import parse_value
from npusim.files.schema import Count, Size


def add_run_file(parser: argparse.ArgumentParser) -> None:
    """`FILE` and `--set`, which become `args.file` and `overrides(args)`."""
    parser.add_argument("file", metavar="FILE", help="a run file")
    add_set(parser)


def add_set(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a key of the run file, such as params.m=512 or hardware.buffers.l1=1MB; may be repeated",
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    """When `args.json` is set, the command hands its answer to `args.reply`."""
    parser.add_argument("--json", action="store_true", help="print one JSON object, and nothing else on stdout")


def add_limits(parser: argparse.ArgumentParser) -> None:
    """`--max-instructions` and `--max-memory`, which become `limits(args)`."""
    parser.add_argument("--max-instructions", type=count, metavar="N", help="the same as --set limits.instructions=N")
    parser.add_argument("--max-memory", type=size, metavar="SIZE", help="the same as --set limits.memory=SIZE")


def limits(args: argparse.Namespace) -> dict[str, int]:
    """The limits that were given, as overrides."""
    given = {"limits.instructions": args.max_instructions, "limits.memory": args.max_memory}
    return {key: value for key, value in given.items() if value is not None}


def overrides(args: argparse.Namespace) -> dict[str, Any]:
    """The values of `--set` by dotted key, in the order in which they apply."""
    values: dict[str, Any] = {}
    for assignment in args.set:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals and text):
            raise error("input", f"--set takes KEY=VALUE, such as params.m=512, but got '{assignment}'")
        values.pop(key, None)
        values[key] = parse_value(text, f"--set {key}")
    return values


def count(text: str) -> int:
    """The `type` of an option that takes a positive whole number, such as `500` or `1e6`."""
    return _convert(Count, text, "a positive whole number")


def size(text: str) -> int:
    """The `type` of an option that takes bytes, such as `8GB`."""
    return _convert(Size, text, "a size, such as 8GB")


def _convert(annotation: Any, text: str, expected: str) -> int:
    try:
        return int(TypeAdapter(annotation).validate_python(text))
    except ValidationError:
        raise argparse.ArgumentTypeError(f"'{text}' is not {expected}") from None
