"""`npusim explain`."""

import argparse
from pathlib import Path

from npusim import runner
from npusim.analysis.dataflow import dependence_graph
from npusim.analysis.explanation import Explanation
from npusim.checks import check
from npusim.cli import options
from npusim.cli.output import progress_bar
from npusim.files.writing import atomic_write
from npusim.report.explanation import explanation_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run_file(parser)
    options.add_json(parser)
    parser.add_argument("--no-advice", action="store_true", help="try no changes; each costs one more simulation")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a report with a timeline that zooms")
    parser.add_argument("--graph", type=Path, metavar="FILE", help="also write the data dependences, for Graphviz")


def execute(args: argparse.Namespace) -> int:
    document = options.load_document(args, args.html, args.graph)
    with progress_bar() as progress:
        plan = runner.Plan(document)
        result = runner.execute(plan, timing_only=True, progress=progress)
        result.diagnostics += check(result.program)
        why = Explanation(result, None if args.no_advice else plan, progress=progress)
        answer = why.to_dict() if args.json else explanation_text(why)
    try:  # files first, since a reader such as `head` may stop the printing
        _write_files(why, args)
    finally:
        if isinstance(answer, str):
            print(answer)
        else:
            args.reply(answer)
    return int(result.failed)


def _write_files(why: Explanation, args: argparse.Namespace) -> None:
    if args.graph:
        with atomic_write(args.graph) as file:
            file.write(dependence_graph(why.timing))
    if args.html:
        from npusim.report.page import page

        with atomic_write(args.html) as file:
            file.write(page(why))
