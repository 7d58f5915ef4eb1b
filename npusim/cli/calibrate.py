"""`npusim calibrate`."""

import argparse
from pathlib import Path

from npusim.cli import options
from npusim.cli.output import progress_bar
from npusim.cli.validate import add_measurements, measurements
from npusim.explore.accuracy.calibration import Calibration
from npusim.explore.accuracy.prediction import predictor
from npusim.files.reading import CONFIGS
from npusim.files.writing import check_outputs
from npusim.runner.pool import open_pool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_measurements(parser)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--fit", nargs="+", action="extend", metavar="KEY[=START]", help="such as memory.hbm_gbps")
    what.add_argument("--presets", action="store_true", help="fit all that the presets mark as fitted")
    parser.add_argument("--steps", type=options.count, default=12, metavar="N", help="at most so many (default: 12)")
    parser.add_argument("--out", type=Path, metavar="PATH", help="the hardware file to write; with --presets, a folder")
    parser.add_argument(
        "--leave-one-out", action="store_true", help="then predict each source's rows from the other sources"
    )


def execute(args: argparse.Namespace) -> int:
    rows = measurements(args)
    calibration = Calibration(rows, args.fit)
    outputs = {chip: args.out if args.fit else args.out / f"{chip}.yaml" for chip in calibration.chips if args.out}
    inputs = {*CONFIGS.glob("*.yaml"), *(file for row in rows for file in row.files())}
    check_outputs(outputs.values() if args.fit else [], inputs, [] if args.fit else outputs.values())
    if args.leave_one_out:
        calibration.testable()  # so that a refusal does not wait for the fit
    with open_pool(args.workers, args.scheduler) as pool, progress_bar() as progress:
        calibration.solve(predictor(pool, progress), args.steps, args.shorten_above)
        held = calibration.cross_validate() if args.leave_one_out else None
    if args.json:
        args.reply(calibration.to_dict() | (held.to_dict() | {"time_range": held.time_range()} if held else {}))
    else:
        print(calibration.text(args.rows))
        if held:
            print("\nWith each source left out:", held.text(args.rows), held.range_text(), sep="\n\n")
    if outputs or not held:
        calibration.require_success()
        for chip, path in outputs.items():
            calibration.save(chip, path, named=bool(args.fit))
        print("\n".join(f"Wrote {path}." for path in outputs.values()) or "Nothing was written. --out saves the fit.")
    return 0
