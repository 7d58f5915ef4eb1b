"""`npusim tune`: finds the fastest settings of the parameters that a run file leaves unset."""

import argparse
from pathlib import Path

from npusim.cli.options import add_json, add_run_file, add_timing_only, count, load_document
from npusim.cli.output import progress_bar
from npusim.cli.workers import add_workers, start_workers
from npusim.explore.tuning import DEFAULT_BUDGET, tune_each


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_file(parser)
    parser.add_argument(
        "--budget", type=count, default=DEFAULT_BUDGET, metavar="N", help="simulations to spend (default: %(default)s)"
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help="the run file to write (default: ./NAME.tuned.yaml)")
    add_timing_only(parser)
    add_workers(parser)
    add_json(parser)


def execute(args: argparse.Namespace) -> int:
    out = args.out or Path(f"{Path(args.file).stem}.tuned.yaml")
    document = load_document(args, args.out, unnamed=[] if args.out else [out]).anchored()
    with start_workers(args, out) as journal, progress_bar() as progress:
        ((_, tuning),) = tune_each([document], journal, args.budget, args.timing_only, progress)
        if tuning.best.ok and tuning.candidates:
            tuning.save(out, named=bool(args.out))  # while the journal is still there, in case this fails
    if not tuning.best.ok:
        raise tuning.best.as_error()
    if args.json:
        args.reply(tuning.to_dict() | {"file": str(out) if tuning.candidates else None})
    else:
        print(tuning.summary(), f"Wrote {out}." if tuning.candidates else "No file was written.")
    return 0
