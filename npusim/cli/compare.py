"""`npusim compare`."""

import argparse

from npusim.analysis.comparison import Comparison
from npusim.cli import options
from npusim.cli.output import progress_bar
from npusim.report.explanation import comparison_text
from npusim.result import run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a run file")
    parser.add_argument("b", metavar="B", nargs="?", help="another; by default the same, for use with --set-b")
    options.add_set(parser)
    parser.add_argument("--set-b", action="append", default=[], metavar="KEY=VALUE", help="as --set, but for B alone")
    options.add_json(parser)


def execute(args: argparse.Namespace) -> int:
    a_file, b_file = options.run_file(args.a), options.run_file(args.b or args.a)
    both, only_b = options.overrides(args), options.overrides(args, "--set-b")
    with progress_bar() as progress:
        a = run(a_file, timing_only=True, overrides=both, progress=progress)
        b = run(b_file, timing_only=True, overrides=both | only_b, progress=progress)
    if args.json:
        args.reply(Comparison(a, b).to_dict())
    else:
        print(comparison_text(Comparison(a, b), (a_file, b_file)))
    return 0
