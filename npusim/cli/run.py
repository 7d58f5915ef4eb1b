"""`npusim run`."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from npusim.cli import options
from npusim.cli.output import also_raising, as_error, failure_json, progress_bar
from npusim.errors import NpusimError, error
from npusim.files.watching import watch_arrays
from npusim.files.writing import among, plain
from npusim.result import Result, run_plan
from npusim.runner import Plan
from npusim.runner.paths import files_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run_file(parser)
    options.add_json(parser)
    options.add_timing_only(parser)
    parser.add_argument(
        "--save",
        type=options.path,
        metavar="DIR",
        help="write result.json, timeline.png, trace.json and each GM tensor as NAME.npy",
    )
    parser.add_argument(
        "--redundant-sync", action="store_true", help="also list the hand-placed flags and barriers that can go"
    )
    parser.add_argument(
        "--lowering",
        action="store_true",
        help="also show the machine instructions that each op of an imported kernel became",
    )
    parser.add_argument(
        "--watch", action="append", default=[], metavar="ELEMENT", help="follow an element such as 'y[3, 5]' back"
    )
    parser.add_argument(
        "--baseline", type=options.path, metavar="FILE", help="exit with 1 if slower than this result.json"
    )
    parser.add_argument("--tolerance", metavar="SHARE", help="how much slower it may be (default: 2%%)")


def execute(args: argparse.Namespace) -> int:
    against_baseline = _read_baseline(args)
    if args.watch and args.timing_only:
        raise error("input", "--watch follows values, which --timing-only skips")
    result, trails = _run_for_saving(args, args.save) if args.save else _run(args, Plan(options.load_document(args)))
    if args.redundant_sync:
        result.diagnostics += result.redundant_sync()
    figures: dict[str, Any] = {}
    tables: list[str] = []
    if trails:
        from npusim.report.summary import show_trail

        figures["watch"] = plain([[row._asdict() for row in trail] for trail in trails], strict=True)
        tables += map(show_trail, trails)
    if args.lowering:
        from npusim.report.lowering import lowering, show_lowering

        lines = lowering(result)
        figures["lowering"] = [line._asdict() for line in lines]
        tables.append(show_lowering(lines))
    if regression := against_baseline(result):
        figures["baseline"] = regression.to_dict()
        tables.append(str(regression))
    # Files come first, since a reader such as `head` may stop the printing. If they fail, the figures still come.
    try:
        if args.save:
            result.save(args.save)
    except NpusimError as failure:
        if not args.json:
            raise
        result.diagnostics += failure.diagnostics
        return failure.exit_status
    finally:
        if args.json:
            args.reply(result.to_dict() | figures)
        else:
            print(result.summary(), *tables, sep="\n\n")
    return int(result.failed or bool(regression and not regression.passed))


def _read_baseline(args: argparse.Namespace) -> Callable[[Result], Any]:
    """Refuses a bad file before the run. What it returns compares a result with the baseline, if there is one."""
    if not args.baseline:
        if args.tolerance:
            raise error("input", "--tolerance is for a comparison; add --baseline FILE")
        return lambda result: None
    from npusim.report.baseline import DEFAULT_TOLERANCE, Baseline, Regression, as_tolerance

    if args.save and among(args.save / "result.json", [args.baseline]):
        raise error("input", f"--save would replace the baseline '{args.baseline}'; save elsewhere")
    saved, tolerance = Baseline.read(args.baseline), as_tolerance(args.tolerance or DEFAULT_TOLERANCE)
    return lambda result: Regression(saved, Baseline.of(result), tolerance)


def _run(args: argparse.Namespace, plan: Plan) -> tuple[Result, list[Any]]:
    """The result, and the trail of each element that is watched."""
    if args.watch:
        from npusim.runner import watching
    elements = [watching.parse_element(plan, text) for text in args.watch]
    with progress_bar() as progress:
        result = run_plan(plan, args.timing_only, progress)
    return result, [watching.watch(plan, result, *element) for element in elements]


def _run_for_saving(args: argparse.Namespace, folder: Path) -> tuple[Result, list[Any]]:
    """Refuse early if a file is in the way. If the run stops, save why, so that no earlier verdict stands."""
    from npusim.files.folders import REPORTS, SavedFolder, array_files, json_file

    inputs = list(folder.glob("*.npy"))  # until the run file has been read, any of them may be an input

    opened: list[Path] = []

    @contextmanager
    def watched() -> Iterator[None]:
        try:
            with watch_arrays(opened):
                yield
        except Exception as cause:
            with also_raising(failure := as_error(cause)):
                content = json_file(failure_json(failure, of_run=True))
                SavedFolder(folder, inputs + opened).save([("result.json", content)])

    with watched():
        document = options.load_document(args)
        inputs = files_of(document) + [file for file in inputs if file.name in str(document.data)]
        plan = Plan(document)
    inputs = files_of(document)
    SavedFolder(folder, inputs + opened).check([*REPORTS, *array_files(() if args.timing_only else plan.shared)])
    with watched():
        result, trails = _run(args, plan)
    result.files += opened
    return result, trails
