"""`npusim run`."""

import argparse

from npusim.cli import options
from npusim.cli.output import progress_bar
from npusim.errors import NpusimError
from npusim.result import run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run_file(parser)
    options.add_json(parser)
    parser.add_argument(
        "--timing-only", action="store_true", help="skip values and hazard analysis; the cycles are the same"
    )
    parser.add_argument(
        "--save", metavar="DIR", help="write result.json, timeline.png, trace.json and each GM tensor as NAME.npy"
    )
    parser.add_argument(
        "--redundant-sync", action="store_true", help="also list the hand-placed flags and barriers that can go"
    )
    parser.add_argument(
        "--lowering", action="store_true", help="also show the machine instructions that each .pto op became"
    )


def execute(args: argparse.Namespace) -> int:
    with progress_bar() as progress:
        result = run(options.load_document(args), timing_only=args.timing_only, progress=progress)
    if args.redundant_sync:
        result.diagnostics += result.redundant_sync()
    figures, tables = {}, []
    if args.lowering:
        from npusim.report.lowering import lowering, show_lowering

        lines = lowering(result)
        figures["lowering"], tables = [line._asdict() for line in lines], [show_lowering(lines)]
    # Files come first, since a reader such as `head` may stop the printing. If they fail, the figures still come.
    try:
        if args.save:
            result.save(args.save)
    except NpusimError as failure:
        if not args.json:
            raise
        result.diagnostics += failure.diagnostics
        return failure.exit_status
    finally:
        if args.json:
            args.reply(result.to_dict() | figures)
        else:
            print(result.summary(), *tables, sep="\n\n")
    return int(result.failed)
