"""`npusim calibrate`."""

import argparse
from os.path import isabs, relpath
from pathlib import Path
from typing import Any

import yaml

from npusim.cli import measured, options
from npusim.errors import error
from npusim.explore.accuracy.fitting import Fit, Parameter, Problem, leave_one_source_out
from npusim.explore.accuracy.measurements import Measurement
from npusim.explore.accuracy.parameters import named_parameters, preset_parameters
from npusim.explore.accuracy.prediction import Prediction
from npusim.explore.accuracy.scoring import Errors, Scored, Scores
from npusim.files.writing import atomic_write
from npusim.hardware import load_hardware
from npusim.report.text import paragraphs, table

UNDETERMINED = 0.01
"""A figure with less influence than this on every row has not been measured by them."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    measured.add_arguments(parser)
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
    listed = measured.rows(args)
    rows, left_out = [row for row in listed if not row.skip], {row.id: row.skip for row in listed if row.skip}
    if not any(row.fit for row in rows):
        raise error("input", "there is nothing to fit to: every row has a 'skip', or 'fit' set to no")
    rows = [row.model_copy(update={"hardware": row.runs_on()}) for row in rows]
    if args.presets:
        parameters = [each for each in preset_parameters() if any(map(each.applies_to, rows))]
        fitted = {chip for each in parameters for chip in each.chips}
        left_out |= {row.id: "its chip is no preset with fitted figures" for row in rows if row.hardware not in fitted}
        rows = [row for row in rows if row.hardware in fitted]
        if not any(row.fit for row in rows):
            raise error("input", "--presets needs rows whose hardware is a preset with fitted figures")
        outputs = {str(row.hardware): args.out / f"{row.hardware}.yaml" for row in rows if row.fit and args.out}
    else:
        base = _one_chip(rows)
        parameters = named_parameters(load_hardware(base), args.fit)
        outputs = {base: args.out} if args.out else {}
    measured.check_writes(list(outputs.values()), listed)
    with measured.predicting(args) as predictor:
        if args.leave_one_out:
            held = leave_one_source_out(rows, parameters, predictor, args.steps, args.shorten_above)
            return _report_held_out(args, rows, held, left_out)
        rows = [row for row in rows if row.fit]
        fit = Problem(rows, parameters, predictor, args.shorten_above).solve(args.steps)
    _report_fit(args, rows, parameters, fit, left_out)
    for chip, path in outputs.items():
        _write(path, chip, parameters, fit)
    if not outputs:
        print("Nothing was written. --out saves these figures.")
    return 0


def _one_chip(rows: list[Measurement]) -> str:
    for row in rows:
        if not row.hardware:
            message = f"--fit needs a preset or a hardware file, but {row.run} describes its chip in place"
            raise error("input", f"{message}. Move those keys to a file, or give --hardware", row.site)
    chips = list(dict.fromkeys(str(row.hardware) for row in rows))
    if len(chips) > 1:
        found = f"the rows name {', '.join(chips)}"
        raise error("input", f"--fit changes one chip, but {found}. Give --hardware, or pick rows with --only")
    return chips[0]


def _report_held_out(
    args: argparse.Namespace,
    rows: list[Measurement],
    held: list[tuple[Measurement, Prediction]],
    left_out: dict[str, str],
) -> int:
    if not held:
        raise error("input", "--leave-one-out needs rows of one chip from two sources or more; see the column 'source'")
    scored = {row.id for row, _ in held}
    alone = {row.id: "no other source measured its chip" for row in rows if row.id not in scored}
    scores = Scores([Scored(*pair) for pair in held], left_out | alone)
    if args.json:
        args.reply(scores.to_dict())
    else:
        print(scores.text(args.rows))
    return 0


def _report_fit(
    args: argparse.Namespace, rows: list[Measurement], parameters: list[Parameter], fit: Fit, left_out: dict[str, str]
) -> None:
    before, after = (Scores(list(map(Scored, rows, found)), left_out) for found in (fit.before, fit.after))
    was, now = (Errors.of([each.error for each in scores.scored]).mean for scores in (before, after))
    figures: list[dict[str, Any]] = [
        {"keys": each.keys, "chips": each.chips, "start": each.start, "value": value, "influence": influence}
        for each, value, influence in zip(parameters, fit.values, fit.influence, strict=True)
    ]
    if args.json:
        args.reply({"figures": figures, "error_before": was, "error_after": now, **after.to_dict()})
        return
    lines = [
        [
            ": ".join([*figure["chips"][:1], figure["keys"][0]]),
            f"{figure['start']:g}",
            f"{figure['value']:g}",
            "these rows hardly depend on it" * (figure["influence"] < UNDETERMINED),
        ]
        for figure in figures
    ]
    changes = table([["figure", "start", "fitted", ""], *lines], "<>><")
    print(paragraphs([[after.text(args.rows)], changes, [f"Mean error: {was:.1%} before, {now:.1%} after."]]))


def _write(path: Path, base: str, parameters: list[Parameter], fit: Fit) -> None:
    own = [pair for pair in zip(parameters, fit.values, strict=True) if not pair[0].chips or base in pair[0].chips]
    values = {key: value for parameter, value in own for key in parameter.keys}
    named = Path(relpath(base, path.absolute().parent)).as_posix() if isabs(base) else base
    with atomic_write(path) as file:
        file.write("# Written by `npusim calibrate`. The figures below are fitted, and the rest are the base's.\n")
        keys = {"format_version": 1, "base": named, "measured": True, **values}
        yaml.safe_dump(keys, file, sort_keys=False, allow_unicode=True)
    print(f"Wrote {path}.")
