"""`npusim calibrate`."""

import argparse
from pathlib import Path

from npusim.cli import options
from npusim.cli.output import progress_bar
from npusim.cli.validate import add_measurements, measurements
from npusim.explore.accuracy.calibration import Calibration
from npusim.explore.accuracy.prediction import predictor
from npusim.explore.accuracy.scoring import Scores
from npusim.files.reading import CONFIGS
from npusim.files.writing import check_outputs
from npusim.runner.pool import open_pool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_measurements(parser)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--fit", nargs="+", action="extend", metavar="KEY[=START]", help="such as memory.hbm_gbps")
    what.add_argument("--presets", action="store_true", help="fit all that the presets mark as fitted")
    parser.add_argument("--steps", type=options.count, default=4, metavar="N", help="at most so many (default: 4)")
    result = parser.add_mutually_exclusive_group()
    result.add_argument("--out", type=Path, metavar="PATH", help="the hardware file to write; with --presets, a folder")
    result.add_argument(
        "--leave-one-out", action="store_true", help="predict each source's rows from a fit to the other sources"
    )


def execute(args: argparse.Namespace) -> int:
    rows = measurements(args)
    calibration = Calibration(rows, args.fit)
    outputs = {chip: args.out if args.fit else args.out / f"{chip}.yaml" for chip in calibration.chips if args.out}
    inputs = {*CONFIGS.glob("*.yaml"), *(file for row in rows for file in row.files())}
    check_outputs(outputs.values() if args.fit else [], inputs, [] if args.fit else outputs.values())
    found: Calibration | Scores = calibration
    with open_pool(args.workers, args.scheduler) as pool, progress_bar() as progress:
        if args.leave_one_out:
            found = calibration.cross_validate(predictor(pool, progress), args.steps, args.shorten_above)
        else:
            calibration.solve(predictor(pool, progress), args.steps, args.shorten_above)
    if args.json:
        args.reply(found.to_dict())
    else:
        print(found.text(args.rows))
    if not args.leave_one_out:
        calibration.require_success()
        for chip, path in outputs.items():
            calibration.save(chip, path, named=bool(args.fit))
        print("\n".join(f"Wrote {path}." for path in outputs.values()) or "Nothing was written. --out saves the fit.")
    return 0
