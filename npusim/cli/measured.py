"""What `validate` and `calibrate` share: the measurements, and the workers that time them."""

import argparse
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from npusim.cli import options
from npusim.cli.output import progress_bar
from npusim.cli.workers import add_workers
from npusim.errors import NpusimError, error
from npusim.explore.accuracy.measurements import PUBLISHED, Measurement, chip_name, read_measurements, select
from npusim.explore.accuracy.prediction import Predictor, predictor
from npusim.explore.accuracy.shortening import MAX_INSTRUCTIONS
from npusim.explore.pool import open_pool
from npusim.files.documents import Document, load_yaml
from npusim.files.reading import CONFIGS
from npusim.files.writing import check_outputs
from npusim.hardware import load_hardware
from npusim.runner.paths import files_of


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
        chip = chip_name(args.hardware, Path())
        found = [row.model_copy(update={"hardware": chip}) for row in found]
    return found


def check_writes(outputs: list[Path], measurements: list[Measurement]) -> None:
    """Before hours of work, refuse a place that cannot be written, or that holds a preset or a file of the rows'."""
    for output in outputs:
        if blocker := next(filter(Path.is_file, output.parents), None):
            raise error("input", f"cannot write '{output}': '{blocker}' is not a folder")
    named = {file for row in measurements for file in _files_named(row)}
    check_outputs(outputs, [*CONFIGS.glob("*.yaml"), *_with_bases(named)])


def _files_named(row: Measurement) -> list[Path]:
    files = files_of(Document({"kernel": row.kernel, "hardware": row.chip}, row.file))
    with suppress(NpusimError):  # a row that cannot be read is reported when it is run
        files += files_of(row.run_file())
    return files


def _with_bases(files: Iterable[Path]) -> set[Path]:
    """With the files on which the hardware files among them are based."""
    found, waiting = set(), list(files)
    while waiting:
        if (file := waiting.pop()).resolve() not in found:
            found.add(file.resolve())
            if file.suffix.lower() in (".yaml", ".yml", ".json"):
                with suppress(NpusimError):
                    waiting += files_of(Document({"hardware": load_yaml(file).data.get("base")}, file))
    return found


@contextmanager
def predicting(args: argparse.Namespace) -> Iterator[Predictor]:
    with open_pool(args.workers, args.scheduler) as pool, progress_bar() as progress:
        yield predictor(pool, progress)
