"""What the commands that make many runs share: the workers and the journal."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from npusim.cli.options import count
from npusim.explore.trials import Journal, open_journal
from npusim.runner.pool import open_pool


def add_workers(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--workers", type=count, metavar="N", help="local processes (default: one for each core)")
    group.add_argument("--scheduler", metavar="ADDRESS", help="run on the Dask cluster with this scheduler")


@contextmanager
def start_workers(args: argparse.Namespace, output: Path | None) -> Iterator[Journal]:
    """The journal lies beside the output. If that is no ordinary file, it lies in the working directory."""
    if output is None or (output.exists() and not output.is_file()) or output.is_symlink():
        output = Path(Path(args.file[0] if isinstance(args.file, list) else args.file).stem)
    work = {key: vars(args).get(key) for key in ("file", "set", "over", "tune", "budget", "timing_only")}
    path = output.with_name(f"{output.name}.journal")
    with open_pool(args.workers, args.scheduler) as pool, open_journal(pool, path, work) as journal:
        yield journal
