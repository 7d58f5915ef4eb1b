"""`npusim compare`."""

import argparse

from npusim.cli import options
from npusim.cli.output import progress_bar
from npusim.explaining import compare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a run file")
    parser.add_argument("b", metavar="B", nargs="?", help="another; by default the same, for use with --set-b")
    options.add_set(parser)
    parser.add_argument("--set-b", action="append", default=[], metavar="KEY=VALUE", help="as --set, but for B alone")
    options.add_json(parser)
    options.add_timing_only(parser)


def execute(args: argparse.Namespace) -> int:
    a_file, b_file = options.run_file(args.a), options.run_file(args.b or args.a)
    both, only_b = options.overrides(args), options.overrides(args, "--set-b")
    with progress_bar() as progress:
        comparison = compare(
            a_file, b_file, overrides=both, overrides_b=only_b, timing_only=args.timing_only, progress=progress
        )
    if args.json:
        args.reply(comparison.to_dict())
    else:
        print(comparison)
    return int(comparison.failed)
