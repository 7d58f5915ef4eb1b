"""`npusim validate`, and the options for choosing and running measurements, which `calibrate` takes too."""

import argparse
from pathlib import Path

from npusim.cli import options
from npusim.cli.output import PICTURE_TYPES, progress_bar, save_picture
from npusim.cli.workers import add_workers
from npusim.errors import error
from npusim.explore.accuracy.measurements import PUBLISHED, Measurement, read_measurements, select
from npusim.explore.accuracy.prediction import MAX_INSTRUCTIONS, predictor
from npusim.explore.accuracy.scoring import score
from npusim.files.writing import check_outputs
from npusim.runner.pool import open_pool

QUICK_US = 60
"""`--quick` keeps the rows that took no longer than this on the chip."""


def add_measurements(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", metavar="FILE.csv", help="measurements (default: the published ones)")
    parser.add_argument("--hardware", metavar="CHIP", help="a preset or a file, in place of each row's own")
    parser.add_argument(
        "--only", nargs="+", default=[], metavar="NAME", help="the rows whose id, group, set or source starts so"
    )
    parser.add_argument(
        "--shorten-above",
        type=options.count,
        default=MAX_INSTRUCTIONS,
        metavar="N",
        help="extrapolate a run of more instructions from shorter ones, where that is possible (default: 1e7)",
    )
    parser.add_argument("--rows", action="store_true", help="print every row")
    add_workers(parser)
    options.add_json(parser)


def measurements(args: argparse.Namespace) -> list[Measurement]:
    return select(read_measurements(args.file or PUBLISHED, args.hardware), args.only)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_measurements(parser)
    parser.add_argument("--quick", action="store_true", help=f"only the rows of up to {QUICK_US} microseconds")
    parser.add_argument("--plot", metavar="FILE.png", help="default: validate.png; none for no plot")


def execute(args: argparse.Namespace) -> int:
    plot = Path(args.plot or "validate.png") if (args.plot or "").lower() != "none" else None
    if plot and plot.suffix.lower() not in PICTURE_TYPES:
        raise error("input", f"--plot takes a .png, .svg or .pdf file, or none, but got '{plot}'")
    rows = [row for row in measurements(args) if not args.quick or row.time_us <= QUICK_US]
    if not rows:
        raise error("input", f"--quick leaves no rows: all took over {QUICK_US} microseconds")
    check_outputs([args.plot and plot], {file for row in rows for file in row.files()}, [None if args.plot else plot])
    with open_pool(args.workers, args.scheduler) as pool, progress_bar() as progress:
        scores = score(rows, predictor(pool, progress), args.shorten_above)
    if args.json:
        args.reply(scores.to_dict())
    else:
        print(scores.text(args.rows))
    if plot and scores.scored:
        from npusim.explore.plots import plot_scores

        save_picture(plot_scores(scores), plot, named=bool(args.plot))
        print(f"\nThe plot is in {plot}.")
    return int(scores.failed)
