"""`npusim explain`."""

import argparse
from functools import partial
from pathlib import Path

from npusim import runner
from npusim.analysis.dataflow import dependence_graph
from npusim.analysis.explanation import Explanation
from npusim.cli import options
from npusim.cli.output import progress_bar
from npusim.files.writing import atomic_write
from npusim.report.explanation import explanation_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run_file(parser)
    options.add_json(parser)
    options.add_timing_only(parser)
    parser.add_argument("--no-advice", action="store_true", help="try no changes; each costs one more simulation")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a report with a timeline that zooms")
    parser.add_argument("--graph", type=Path, metavar="FILE", help="also write the data dependences, for Graphviz")


def execute(args: argparse.Namespace) -> int:
    rebuild = partial(runner.load_plan, options.load_document(args, args.html, args.graph))
    with progress_bar() as progress:
        record = runner.execute(rebuild({}), timing_only=args.timing_only, progress=progress)
        why = Explanation(record, None if args.no_advice else rebuild, progress)
    try:  # files first, since a reader such as `head` may stop the printing
        if args.graph:
            with atomic_write(args.graph) as file:
                file.write(dependence_graph(record.timing))
        if args.html:
            from npusim.report.page import page

            with atomic_write(args.html) as file:
                file.write(page(why))
    finally:
        if args.json:
            args.reply(why.to_dict())
        else:
            print(explanation_text(why))
    return int(record.failed)
