"""`npusim sweep`: runs a grid over the keys of a run file, to a table, a CSV file and a plot."""

import argparse
from pathlib import Path
from typing import Any

from npusim.cli.options import add_json, add_run_file, count, load_document
from npusim.cli.output import PICTURE_TYPES, progress_bar, save_picture
from npusim.cli.workers import add_workers, start_workers
from npusim.errors import error
from npusim.explore.sweeping import Sweep, as_text
from npusim.explore.tuning import DEFAULT_BUDGET
from npusim.files.documents import parse_value
from npusim.report.text import table

OUTCOME = ("status", "cycles", "time_us", "message")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_file(parser)
    parser.add_argument(
        "--over",
        action="append",
        required=True,
        metavar="KEY=A,B,...",
        help="a key and its values, such as params.m=512,1024 or hardware.buffers.l1=512KB,1MB; may be repeated",
    )
    parser.add_argument("--values", action="store_true", help="check values and hazards too")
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
    sweep = Sweep(load_document(args, args.out, picture).anchored(), _axes(args.over))
    budget = (args.budget or DEFAULT_BUDGET) if args.tune else None
    with start_workers(args, args.out) as journal, progress_bar() as progress:
        try:
            sweep.run(journal, args.values, budget, progress)
        finally:
            understood = any(point.status != "input" for point in sweep.points.values())
            # Part of a table is better than none, but not than an earlier one. The journal has the rows either way.
            if args.out and understood and (len(sweep.points) == len(sweep.grid) or not args.out.exists()):
                sweep.write_csv(args.out)
    if not understood:
        raise sweep.points[0].as_error()

    rows = sweep.rows()
    if args.json:
        args.reply({"rows": rows})
    else:
        print(_table(rows, list(sweep.over), args.tune))
    if picture:
        from npusim.explore.sweep_plot import plot_sweep

        save_picture(plot_sweep(sweep), picture)
    if written := [str(path) for path in (args.out, picture) if path]:
        print(f"\nWrote {' and '.join(written)}.")
    return 0 if any(point.ok for point in sweep.points.values()) else 1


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


def _table(rows: list[dict[str, Any]], swept: list[str], tuned: bool) -> str:
    """The swept keys and the outcome. After tuning, also the parameters in which the winners differ."""
    winners = [row for row in rows if tuned and row["status"] == "ok"]
    varied = [key for key in rows[0] if key not in (*swept, *OUTCOME) and len({as_text(w[key]) for w in winners}) > 1]
    columns = [*swept, "status", "cycles", "time_us", *varied]
    header = [key.removeprefix("params.") if key in varied else key for key in columns]
    cells = [header, *([_cell(key, row[key]) for key in columns] for row in rows)]
    lines, messages = table(cells, ">" * len(columns)), ["", *(row["message"] for row in rows)]
    return "\n".join(f"{line}  {message}".rstrip() for line, message in zip(lines, messages, strict=True))


def _cell(key: str, value: Any) -> str:
    if value is not None and key in ("cycles", "time_us"):
        return f"{value:,}" if key == "cycles" else f"{value:,.2f}"
    return as_text(value)
