"""What `validate` and `calibrate` share: the measurements, and the workers that time them."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from os.path import abspath, isfile

from npusim.cli import options
from npusim.cli.output import progress_bar
from npusim.cli.workers import add_workers
from npusim.explore.accuracy.measurements import PUBLISHED, Measurement, read_measurements, select
from npusim.explore.accuracy.prediction import Predictor, predictor
from npusim.explore.accuracy.shortening import MAX_INSTRUCTIONS
from npusim.explore.pool import open_pool
from npusim.hardware import load_hardware


def add_arguments(parser: argparse.ArgumentParser) -> None:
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


def rows(args: argparse.Namespace) -> list[Measurement]:
    found = select(read_measurements(args.file or PUBLISHED), args.only)
    if args.hardware:
        load_hardware(args.hardware)  # so that a bad one is reported once, not for each row
        chip = abspath(args.hardware) if isfile(args.hardware) else args.hardware
        found = [row.model_copy(update={"hardware": chip}) for row in found]
    return found


@contextmanager
def predicting(args: argparse.Namespace) -> Iterator[Predictor]:
    with open_pool(args.workers, args.scheduler) as pool, progress_bar() as progress:
        yield predictor(pool, progress)
