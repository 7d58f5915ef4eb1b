"""`npusim sweep`: runs a grid over the keys of a run file, to a table, a CSV file and a plot."""

import argparse
from pathlib import Path
from typing import Any

from npusim.cli.options import add_json, add_run_file, add_timing_only, count, load_document
from npusim.cli.output import PICTURE_TYPES, progress_bar, save_picture
from npusim.cli.workers import add_workers, start_workers
from npusim.errors import error
from npusim.explore.sweeping import Sweep
from npusim.explore.tuning import DEFAULT_BUDGET
from npusim.files.documents import parse_value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_file(parser)
    parser.add_argument(
        "--over",
        action="append",
        required=True,
        metavar="KEY=A,B,...",
        help="a key and its values, such as params.m=512,1024 or hardware.buffers.l1=512KB,1MB; may be repeated",
    )
    add_timing_only(parser)
    parser.add_argument(
        "--values", dest="timing_only", action="store_false", help="check values and hazards (the default)"
    )
    parser.add_argument("--tune", action="store_true", help="tune each point")
    parser.add_argument("--budget", type=count, metavar="N", help=f"simulations for each tuning ({DEFAULT_BUDGET})")
    parser.add_argument("--out", type=Path, metavar="FILE.csv", help="write the table, and its plot as FILE.png")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="write the plot here, as .png, .svg or .pdf")
    add_workers(parser)
    add_json(parser)


def execute(args: argparse.Namespace) -> int:
    if args.budget and not args.tune:
        raise error("input", "--budget is for tuning; add --tune")
    picture = args.plot or (args.out.with_suffix(".png") if args.out and args.out.suffix.lower() == ".csv" else None)
    if picture and picture.suffix.lower() not in PICTURE_TYPES:
        raise error("input", f"--plot must end in {', '.join(PICTURE_TYPES)}, but is '{picture}'")
    document = load_document(args, args.out, args.plot, unnamed=[] if args.plot else [picture]).anchored()
    sweep = Sweep(document, _axes(args.over), args.timing_only, (args.budget or DEFAULT_BUDGET) if args.tune else None)
    with start_workers(args, args.out) as journal, progress_bar() as progress:
        try:
            sweep.run(journal, progress)
        finally:
            understood = any(point.status != "input" for point in sweep.points.values())
            # Part of a table is better than none, but not than an earlier one. The journal has the rows either way.
            if args.out and understood and (len(sweep.points) == len(sweep.grid) or not args.out.exists()):
                sweep.write_csv(args.out)
    if args.json:
        args.reply({"rows": sweep.rows()})
    else:
        print(sweep.summary())
    if picture:
        from npusim.explore.plots import plot_sweep

        save_picture(plot_sweep(sweep), picture, named=bool(args.plot))
    if written := [str(path) for path in (args.out, picture) if path]:
        print(f"\nWrote {' and '.join(written)}.")
    return int(sweep.failed)


def _axes(options: list[str]) -> dict[str, list[Any]]:
    axes = {}
    for option in options:
        key, _, text = (part.strip() for part in option.partition("="))
        values = parse_value(f"[{text}]", f"--over {key}")
        if not (key and values and isinstance(values, list)):
            raise error("input", f"--over takes KEY=A,B,..., such as params.m=512,1024, but got '{option}'")
        if key in axes:
            raise error("input", f"--over names {key} twice; list all its values in one, with commas between")
        axes[key] = values
    return axes
