"""`npusim explain`."""

import argparse
from pathlib import Path

from npusim.analysis.dataflow import dependence_graph
from npusim.cli import options
from npusim.cli.output import progress_bar
from npusim.explaining import explain
from npusim.files.writing import atomic_write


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
    asked = {"timing_only": args.timing_only, "advice": not args.no_advice, "sensitivity": args.sensitivity}
    with progress_bar() as progress:
        why = explain(document, progress=progress, **asked)
    try:  # files first, since a reader such as `head` may stop the printing
        if args.graph:
            with atomic_write(args.graph) as file:
                file.write(dependence_graph(why.result.timing))
        if args.html:
            from npusim.report.page import page

            with atomic_write(args.html) as file:
                file.write(page(why))
    finally:
        if args.json:
            args.reply(why.to_dict())
        else:
            print(why)
    return int(why.result.failed)
