"""`npusim sweep`: runs a grid over the keys of run files or models, to a table, a CSV file and a plot."""

import argparse
from pathlib import Path
from typing import Any

from npusim.cli.model import add_model_options, model_options
from npusim.cli.options import add_json, add_set, add_timing_only, count, overrides, run_file
from npusim.cli.output import PICTURE_TYPES, progress_bar, save_picture
from npusim.cli.workers import add_workers, start_workers
from npusim.errors import error
from npusim.explore.sweeping import Sweep, load_workload
from npusim.explore.tuning import DEFAULT_BUDGET
from npusim.files.documents import parse_value
from npusim.files.writing import check_outputs
from npusim.models.config import is_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="+", metavar="FILE", help="a run file or a model, or several")
    add_set(parser)
    parser.add_argument(
        "--over",
        action="append",
        default=[],
        metavar="KEY=A,B,...",
        help="a key and its values, such as params.m=512,1024 or hardware.buffers.l1=512KB,1MB; may be repeated",
    )
    parser.add_argument(
        "--pareto", default=(), metavar="A,B", help="mark and draw the best trades of columns, such as time_us,area_mm2"
    )
    add_timing_only(parser)
    parser.add_argument(
        "--values", dest="timing_only", action="store_false", help="check values and hazards (the default)"
    )
    parser.add_argument("--tune", action="store_true", help="tune each point")
    parser.add_argument("--budget", type=count, metavar="N", help=f"simulations for each tuning ({DEFAULT_BUDGET})")
    parser.add_argument("--out", type=Path, metavar="FILE.csv", help="write the table, and its plot as FILE.png")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="write the plot here, as .png, .svg or .pdf")
    add_model_options(parser)
    add_workers(parser)
    add_json(parser)


def execute(args: argparse.Namespace) -> int:
    if not args.over and len(args.file) == 1:
        raise error("input", "name a key to sweep, as in --over params.m=512,1024, or several run files")
    if args.budget and not args.tune:
        raise error("input", "--budget is for tuning; add --tune")
    picture = args.plot or (args.out.with_suffix(".png") if args.out and args.out.suffix.lower() == ".csv" else None)
    if picture and picture.suffix.lower() not in PICTURE_TYPES:
        raise error("input", f"--plot must end in {', '.join(PICTURE_TYPES)}, but is '{picture}'")
    settings = model_options(args)
    if (unfit := settings.keys() - {"hardware"}) and not all(map(is_model, args.file)):
        raise error("input", f"--{min(unfit)} is for models. Change a key of a run file with --set")
    workloads = [load_workload(run_file(name), settings | overrides(args)) for name in dict.fromkeys(args.file)]
    budget = (args.budget or DEFAULT_BUDGET) if args.tune else None
    sweep = Sweep(workloads, _axes(args.over), args.timing_only, budget, args.pareto)
    check_outputs([args.out, args.plot], sweep.files, [] if args.plot else [picture])
    if args.out and args.out.suffix.lower() in (*PICTURE_TYPES, ".xlsx", ".xls"):
        raise error("input", f"--out writes CSV, so '{args.out}' would not open. For a picture, use --plot")
    with start_workers(args, args.out) as journal, progress_bar() as progress:
        try:
            sweep.run(journal, progress)
        finally:
            understood = any(point.status != "input" for point in sweep.points.values())
            # Part of a table is better than none, but not than an earlier one. The journal has the rows either way.
            if args.out and understood and (len(sweep.points) == len(sweep.grid) or not args.out.exists()):
                sweep.table().save(args.out)
    table = sweep.table()
    if args.json:
        args.reply({"rows": table})
    else:
        print(table)
    if picture:
        save_picture(table.picture(), picture, named=bool(args.plot))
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
