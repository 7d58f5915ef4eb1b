"""Options that several subcommands share."""

import argparse
from collections.abc import Sequence
from os.path import isfile
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from npusim.errors import error
from npusim.files.documents import Document, parse_value
from npusim.files.schema import Count
from npusim.files.writing import check_outputs
from npusim.runner import sources
from npusim.runner.paths import files_of


def add_run_file(parser: argparse.ArgumentParser) -> None:
    """`FILE` and `--set`, which `load_document` reads."""
    parser.add_argument("file", metavar="FILE", help="a run file")
    add_set(parser)


def add_set(parser: argparse.ArgumentParser, of: str = "the run file, such as params.m=512 or") -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help=f"override a key of {of} hardware.buffers.l1=1MB; may be repeated",
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    """When `args.json` is set, the command hands its answer to `args.reply`."""
    parser.add_argument("--json", action="store_true", help="print one JSON object, and nothing else on stdout")


def add_timing_only(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--timing-only", action="store_true", help="skip values and hazards; the cycles are the same")


def load_document(args: argparse.Namespace, *named: Path | None, unnamed: Sequence[Path | None] = ()) -> Document:
    """The run file after `--set`, once `check_outputs` has allowed the command's outputs."""
    document = sources.load_document(run_file(args.file), overrides(args))
    if any(named) or any(unnamed):
        check_outputs(named, files_of(document), unnamed)
    return document


def run_file(name: str) -> str:
    """A run file's name from the command line. An example that has not been copied out is refused with the way."""
    if isfile(name):
        return name
    from npusim.cli.copy import example_name, examples

    if (example := example_name(name)) in examples():
        raise error("input", f"there is no file '{name}'. 'npusim copy {example}' writes out the example of that name")
    return name


def overrides(args: argparse.Namespace, option: str = "--set") -> dict[str, Any]:
    """The values of `--set`, or of an option like it, by dotted key and in the order in which they apply."""
    values: dict[str, Any] = {}
    for assignment in getattr(args, option.lstrip("-").replace("-", "_")):
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals and text):
            raise error("input", f"{option} takes KEY=VALUE, such as params.m=512, but got '{assignment}'")
        values.pop(key, None)
        values[key] = parse_value(text, f"{option} {key}")
    return values


def count(text: str) -> int:
    """The `type` of an option that takes a positive whole number, such as `500` or `1e6`."""
    from pydantic import TypeAdapter

    try:
        return TypeAdapter(Count).validate_python(text)
    except ValidationError:
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive whole number") from None


def path(text: str) -> Path:
    """The `type` of an option that takes a path. An empty one, as an unset shell variable leaves, is refused."""
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text)
