"""`npusim tune`: finds the fastest settings of the parameters that a run file leaves unset."""

import argparse
from pathlib import Path
from typing import Any

import yaml

from npusim.cli.options import add_json, add_run_file, count, load_document
from npusim.cli.output import progress_bar
from npusim.cli.workers import add_workers, start_workers
from npusim.explore.points import Point
from npusim.explore.tuning import DEFAULT_BUDGET, Tuning, tune
from npusim.files.writing import atomic_write, plain
from npusim.report.text import yaml_value
from npusim.runner.paths import moved_to

MAX_REJECTIONS_SHOWN = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_file(parser)
    parser.add_argument(
        "--budget", type=count, default=DEFAULT_BUDGET, metavar="N", help="simulations to spend (default: %(default)s)"
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help="the run file to write (default: ./NAME.tuned.yaml)")
    parser.add_argument("--timing-only", action="store_true", help="do not verify the winner's values")
    add_workers(parser)
    add_json(parser)


def execute(args: argparse.Namespace) -> int:
    out = args.out or Path(f"{Path(args.file).stem}.tuned.yaml")
    document = load_document(args, out).anchored()
    simulated = 0

    def on_point(point: Point) -> None:
        nonlocal simulated
        simulated += point.ok
        if progress:
            progress("tuning", min(simulated, args.budget), args.budget)

    with start_workers(args, out) as journal, progress_bar() as progress:
        ((_, tuning),) = tune([document], journal, args.budget, not args.timing_only, on_point)
        if tuning.best.ok:
            _write(tuning, out)  # while the journal is still there, in case this fails
    if not tuning.best.ok:
        raise tuning.best.as_error()
    if args.json:
        args.reply(_as_json(tuning, out))
    else:
        print("\n".join(_summary(tuning, out, args.timing_only)))
    return 0


def _write(tuning: Tuning, out: Path) -> None:
    with atomic_write(out) as file:
        file.write(f"# Written by npusim tune: {tuning.best.cycles:,} cycles.\n")
        data = plain(moved_to(tuning.document, out.parent))
        yaml.safe_dump(data, file, sort_keys=False, default_flow_style=None, allow_unicode=True, width=120)


def _as_json(tuning: Tuning, out: Path) -> dict[str, Any]:
    data, best = tuning.document.data, tuning.best
    steps = data.get("steps")
    params = [step.get("params") or {} for step in steps] if steps else data.get("params") or {}
    return {
        "best": {"params": params, "cycles": best.cycles, "time_us": best.time_us, "verified": best.checked},
        "baseline": {"status": tuning.baseline.status, "cycles": tuning.baseline.cycles},
        "candidates": tuning.candidates,
        "simulations": tuning.simulated,
        "pruned": tuning.pruned,
        "refused": tuning.refused,
        "rejected": [{"params": tried, "status": p.status, "message": p.message} for tried, p in tuning.rejected],
        "file": str(out),
    }


def _summary(tuning: Tuning, out: Path, timing_only: bool) -> list[str]:
    before, best = tuning.baseline, tuning.best
    lines = [
        f"Of {tuning.candidates:,} candidates and the run as given: {tuning.simulated:,} simulated, "
        f"{tuning.pruned:,} pruned by their bound, {tuning.refused:,} could not run."
        if tuning.candidates
        else "Nothing to search: the kernel has no tunable parameter that the run file leaves unset."
    ]
    for settings, point in tuning.rejected[:MAX_REJECTIONS_SHOWN]:
        lines += [f"Rejected {yaml_value(settings)}, though faster:", f"  {point.message.splitlines()[0]}"]
    if len(tuning.rejected) > MAX_REJECTIONS_SHOWN:
        lines.append(f"Rejected {len(tuning.rejected) - MAX_REJECTIONS_SHOWN:,} more.")
    gain = f"  {before.cycles / best.cycles:.2f} times as fast" if before.cycles and best.cycles else ""
    lines += ["", f"as given  {_time(before)}", f"best      {_time(best)}{gain}"]
    for step, settings in enumerate(tuning.chosen):
        prefix = f"steps.{step}." if len(tuning.chosen) > 1 else ""
        for name, value in settings.items():
            was = before.params[step].get(name)
            change = "" if was == value else f"  (was {'unset' if was is None else yaml_value(was)})"
            lines.append(f"  {prefix}{name}: {yaml_value(value)}{change}")
    if timing_only:
        verdict = "Values were not checked."
    else:
        verdict = (
            "Its values are right, with no race." if best.checked else "It has no race, and no reference to check."
        )
    return [*lines, "", f"{verdict} Wrote {out}."]


def _time(point: Point) -> str:
    return f"{point.cycles:>11,} cycles  {point.time_us:9.2f} µs" if point.ok else f"does not run ({point.status})"
