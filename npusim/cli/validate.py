"""`npusim validate`."""

import argparse
from pathlib import Path

from npusim.cli import measured
from npusim.cli.output import PICTURE_TYPES, save_picture
from npusim.errors import error
from npusim.explore.accuracy.scoring import score

QUICK_US = 60
"""`--quick` keeps the rows that took no longer than this on the chip."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    measured.add_arguments(parser)
    parser.add_argument("--quick", action="store_true", help=f"only the rows of up to {QUICK_US} microseconds")
    parser.add_argument(
        "--plot", type=Path, default="validate.png", metavar="FILE.png", help="default: validate.png; none for no plot"
    )


def execute(args: argparse.Namespace) -> int:
    plot = None if str(args.plot).lower() == "none" else args.plot
    if plot and plot.suffix.lower() not in PICTURE_TYPES:
        raise error("input", f"--plot takes a .png, .svg or .pdf file, or none, but got '{plot}'")
    rows = [row for row in measured.rows(args) if not args.quick or row.time_us <= QUICK_US]
    if not rows:
        raise error("input", f"--quick leaves no rows: all took over {QUICK_US} microseconds")
    measured.check_writes([plot] if plot else [], rows)
    with measured.predicting(args) as predictor:
        scores = score(rows, predictor, args.shorten_above)
    if args.json:
        args.reply(scores.to_dict())
    else:
        print(scores.text(args.rows))
    if plot and scores.scored:
        from npusim.explore.accuracy.plot import plot_scores

        save_picture(plot_scores(scores), plot)
        print(f"\nThe plot is in {plot}.")
    return int(scores.failed)
