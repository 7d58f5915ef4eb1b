"""`npusim explain`."""

import argparse
from contextlib import nullcontext
from pathlib import Path

from npusim.analysis.dataflow import dependence_graph
from npusim.cli import options
from npusim.cli.output import also_raising, as_error, progress_bar
from npusim.errors import NpusimError
from npusim.explaining import explained
from npusim.files.documents import Document
from npusim.files.writing import atomic_write
from npusim.lang.source import library_callers
from npusim.result import run
from npusim.runner.plan import load_plan
from npusim.runner.sources import source_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run_file(parser)
    options.add_json(parser)
    options.add_timing_only(parser)
    parser.add_argument("--no-advice", action="store_true", help="try no changes; each costs one more simulation")
    parser.add_argument(
        "--sensitivity", action="store_true", help="also say what doubling each resource of the chip gains"
    )
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a report with a timeline that zooms")
    parser.add_argument("--graph", type=Path, metavar="FILE", help="also write the data dependences, for Graphviz")


def execute(args: argparse.Namespace) -> int:
    document = options.load_document(args, args.html, args.graph)
    try:
        with progress_bar() as progress:
            with library_callers() if args.html else nullcontext():
                result = run(document, timing_only=args.timing_only, progress=progress)
            why = explained(result, document, not args.no_advice, args.sensitivity, progress)
    except Exception as cause:
        if args.html:  # so that no earlier verdict stands
            _write_failure(args.html, document, as_error(cause))
        raise
    try:  # files first, since a reader such as `head` may stop the printing
        if args.graph:
            with atomic_write(args.graph) as file:
                file.write(dependence_graph(why.result.timing))
        if args.html:
            from npusim.report.page import page

            with atomic_write(args.html) as file:
                file.write(page(why, why.sensitivity or ()))
    finally:
        if args.json:
            args.reply(why.to_dict())
        else:
            print(why)
    return int(why.result.failed)


def _write_failure(path: Path, document: Document, failure: NpusimError) -> None:
    from npusim.analysis.hangs import until_hang
    from npusim.report.page import failure_page

    hang = until_hang(load_plan(document)) if any(each.kind == "deadlock" for each in failure.diagnostics) else None
    with also_raising(failure), atomic_write(path) as file:
        file.write(failure_page(Path(source_name(document, "the run")).name, failure.diagnostics, hang))
