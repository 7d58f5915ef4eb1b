"""`npusim triton`."""

import argparse
import runpy
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any
from unittest.mock import patch

from npusim.cli import options
from npusim.errors import Diagnostic, NpusimError, ProgramError, Site
from npusim.files.reading import read_text
from npusim.frontends.user_code import guarded
from npusim.hardware import DEFAULT_PRESET
from npusim.result import Result
from npusim.triton import simulate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", metavar="SCRIPT", help="a Python file that launches Triton kernels")
    parser.add_argument("arguments", nargs="*", metavar="ARG", help="for the script; put -- before any option")
    parser.add_argument("--hardware", default=DEFAULT_PRESET, help="a preset or a hardware file")
    options.add_set(parser, of="each launch, such as l2=warm or")
    options.add_json(parser)


def execute(args: argparse.Namespace) -> int:
    launches: list[dict[str, Any]] = []
    seen, failed, times = set[tuple[Any, ...]](), [], []

    def report(result: Result) -> None:
        """A launch that has nothing new to say takes one line."""
        name = result.steps[0].kernel
        failed.append(result.failed)
        times.append(result.time_us)
        if args.json:
            launches.append(result.to_dict())
        elif (key := (name, *((each.kind, each.where, each.severity) for each in result.diagnostics))) in seen:
            print(f"{name}: {result.cycles:,} cycles, {result.time_us:,.2f} µs{', with errors' * result.failed}")
        else:
            seen.add(key)
            print(result.summary(), end="\n\n")

    stopped: tuple[Diagnostic, ...] = ()
    try:
        with simulate(args.hardware, overrides=options.overrides(args), on_launch=report):
            _run_script(Path(args.script), args.arguments)
        status = int(any(failed))
    except NpusimError as failure:
        if not args.json:
            raise
        stopped, status = failure.diagnostics, failure.exit_status
    if args.json:
        found = [each for launch in launches for each in launch["diagnostics"]] + list(map(asdict, stopped))
        args.reply({"launches": launches, "time_us": sum(times), "diagnostics": found})
    else:
        errors = f", {sum(failed)} with errors" * any(failed)
        print(f"{len(times):,} launch{'es' * (len(times) != 1)}, {sum(times):,.2f} µs in all{errors}")
        if not times:
            print(f"To run a kernel that no script launches, write a run file with 'kernel: {args.script}:function'.")
    return status


def _run_script(path: Path, arguments: list[str]) -> None:
    """As `python SCRIPT` does. A failed assertion of the script's counts as a wrong result."""
    read_text(path)
    try:
        with (
            guarded(Site(str(path), 0)),
            patch.multiple(sys, argv=[str(path), *arguments], path=[str(path.parent), *sys.path]),
        ):
            try:
                runpy.run_path(str(path), run_name="__main__")
            except SystemExit as stop:
                if stop.code:
                    raise
    except NpusimError as failure:
        first = failure.diagnostics[0]
        if first.message.startswith(("AssertionError", "SystemExit")):
            raise ProgramError(Diagnostic("mismatch", first.message, first.where)) from None
        raise
